"""What tells one run's rows from another's, and which file makes the difference."""

import hashlib
import zlib
from typing import Any

import torch

from vqcore.errors import UserError
from vqcore.ops.ranks import Ranks
from vqcore.ops.validation import find_bad_rows
from vqcore.progress import Progress
from vqcore.rows.shard import Shard
from vqcore.rows.shards import Shards
from vqcore.rows.source import even_slices
from vqcore.training.parallel import own_part

_CHECKED_ELEMENTS = 2**23  # at a time. Stored digests depend on it.


def identify(shards: Shards, ranks: Ranks, progress: Progress) -> dict[str, Any]:
    """Checks every row. Returns digests of all and of each file, alike for any number of ranks."""
    longest = max(_CHECKED_ELEMENTS // shards.dim, 1)
    parts = [
        file.part(rows) for file in shards.files for rows in even_slices(0, len(file), longest)
    ]
    with ranks.together():
        own = [_checksum(part) for part in progress.track("check", own_part(parts, ranks))]
    checksums = [checksum for of_rank in ranks.gather(own) for checksum in of_rank]
    of_files: dict[str, list[int]] = {}
    for part, checksum in zip(parts, checksums, strict=True):
        of_files.setdefault(str(part.path), []).append(checksum)
    return {
        "sha256": _digest((shards.dim, checksums)),
        "files": {name: _digest(own)[:16] for name, own in of_files.items()},
    }


def changed_file(stored: dict[str, str], files: dict[str, str]) -> str | None:
    """A few words on the first file that differs. One that has only moved is the same file."""
    before, now = set(stored.values()), set(files.values())
    changed = [name for name in files if stored.get(name, files[name]) != files[name]]
    faults = [f"{name} has changed" for name in changed]
    faults += [f"{name} is missing" for name in stored if stored[name] not in now]
    faults += [f"{name} is new" for name in files if files[name] not in before]
    faults += [f"{name} is missing" for name in stored if name not in files]
    faults += [f"{name} is new" for name in files if name not in stored]
    return faults[0] if stored and faults else None


def _checksum(part: Shard) -> int:
    rows = part[:].contiguous()
    if found := find_bad_rows(rows):
        raise UserError(f"row {part.span[int(found[0].nonzero()[0])]} of {part.path} {found[1]}")
    return zlib.crc32(rows.view(-1).view(torch.uint8).numpy().data)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
