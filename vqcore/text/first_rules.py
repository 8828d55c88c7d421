"""How vqcore chose files before it read tables. A run that began by these rules ends by them.

They took a table for plain lines, or passed it over, so today's rules may find other text in the
same data. A run made by today's rules has the key READING among the facts about its data.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from vqcore.text.columns import PROMPT_NAMES, REPLY_NAMES, plain_name
from vqcore.text.files import Source
from vqcore.text.formats import SUBTITLE_FORMATS, is_text
from vqcore.text.splits import PARTS, name_parts

READING = "reading"


def made_run(config: Path) -> bool:
    """Whether this is the config.json of a run that began by these rules."""
    try:
        return READING not in json.loads(config.read_bytes())["data"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False  # no run, or a damaged one, which the run folder reports


def reads(source: Source, for_pairs: bool) -> bool:
    suffix = source.plain_name.suffix
    if not for_pairs:
        return is_text(source)
    if suffix in (*SUBTITLE_FORMATS, ".tsv", ".jsonl", ".ndjson"):
        return True
    return is_text(source) and suffix not in (".csv", ".json")


def knows_columns(columns: Iterable[str]) -> bool:
    return set(map(plain_name, columns)) <= {*PROMPT_NAMES, *REPLY_NAMES, "1", "2"}


def choose(found: list[Source], for_pairs: bool) -> dict[Source, str]:
    """The files to read, with the part of each."""
    sources = [source for source in found if reads(source, for_pairs)]
    parts = name_parts(sources)
    is_split = set(parts.values()) == set(PARTS) and not (
        for_pairs and 2 * len(parts) < len(sources)
    )
    return parts if is_split else dict.fromkeys(sources, "all")
