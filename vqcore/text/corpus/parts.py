"""Which files are for training, validation and test, going by their names."""

import re
from collections import defaultdict

from vqcore.errors import UserError, option
from vqcore.text.files import Source

PARTS = ("train", "valid", "test")
PART_NAMES = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
}


def find_split(sources: list[Source]) -> dict[Source, str]:
    """The part of each file that has one, or nothing if the data does not come split.

    It comes split if it names train and another part, and the names are meant as such: among
    thousands of films, a few have "train" or "test" in their title.
    """
    parts = name_parts(sources)
    named = set(parts.values())
    if not {"train"} < named:
        return {}
    needed = len(sources) / 2 if named == set(PARTS) else len(sources)
    return parts if len(parts) >= needed or _are_named_alike(parts) else {}


def name_parts(sources: list[Source]) -> dict[Source, str]:
    """The part of each source that has one, such as ptb.valid.txt or valid/1999/001.txt.

    Folders come first, for train/The Test.txt, unless they leave a part out, as dev/train.txt does.
    """
    by_folder, by_file = (
        {source: part for source in sources if (part := _part(source, folders_first))}
        for folders_first in (True, False)
    )
    if set(by_folder.values()) == set(PARTS):
        return by_folder
    return by_file if set(by_file.values()) == set(PARTS) else max(by_folder, by_file, key=_variety)


def missing_part(label: str, split: str) -> UserError:
    other = "valid" if split == "test" else "test"
    return UserError(f"{label} has no {split} part: give {option('split', other)}")


def _variety(parts: dict[Source, str]) -> int:
    return len(set(parts.values()))


def _part(source: Source, folders_first: bool) -> str | None:
    folders, words = _folders(source), re.findall("[a-z]+", source.plain_name.name)[::-1]
    ordered = folders + words if folders_first else words + folders
    return next((PART_NAMES[word] for word in ordered if word in PART_NAMES), None)


def _folders(source: Source) -> list[str]:
    return [folder.name.removesuffix(".zip") for folder in source.plain_name.parents]


def _are_named_alike(parts: dict[Source, str]) -> bool:
    """Whether every part has a name that differs from the others' only in the part and numbers."""
    patterns = defaultdict(set)
    for source, part in parts.items():
        words = re.findall("[a-z]+", source.plain_name.name.partition("-of-")[0])
        is_folder = any(PART_NAMES.get(folder) == part for folder in _folders(source))
        rest = [w for w in words if w not in PART_NAMES and f".{w}" != source.plain_name.suffix]
        patterns[() if is_folder else tuple(rest)].add(part)
    return set(parts.values()) in patterns.values()
