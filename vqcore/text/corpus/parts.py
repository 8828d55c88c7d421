"""Which files are for training, validation and test, going by their names."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile
from pathlib import PurePosixPath

from vqcore.errors import UserError, option
from vqcore.text.formats.records import PARTS, part_called, part_in, words_in
from vqcore.text.sources.files import Source
from vqcore.text.sources.folders import ARCHIVE_ENDING

_TITLE = re.compile("[A-Z][a-z]+[._-]?[A-Z][a-z]")
_WHOLE = {"all", "full", "whole", "complete", "combined", "merged"}


def find_split(sources: list[Source]) -> dict[Source, str]:
    """The part of each file that is to be read, or nothing if the data does not come split.

    The names must be meant as such: among many films, a few have "test" in their title.
    """
    parts = name_parts(sources)
    named = set(parts.values())
    others = [source for source in sources if source not in parts]
    are_most = len(parts) >= len(others)
    if "train" not in named:  # then the files without a part's name are for training
        stems = {(), *map(_pattern, others)}
        meant = (s for s in parts if not _is_title(s) and (are_most or _pattern(s) in stems))
        plain = {source: parts[source] for source in meant}
        is_split = plain and len({plain.get(source) for source in sources}) > 1
        if is_split and len(others) == 1 and _WHOLE & {*words_in(_name(others[0]).name)}:
            raise UserError(
                f"{others[0].label} may include {next(iter(plain)).label}, which is held out: "
                "if it does not, put 'train' in its name, and otherwise give it by itself"
            )
        return {source: plain.get(source, "train") for source in sources} if is_split else {}
    if named == {"train"}:
        return {}
    patterns = defaultdict(set)
    for source, part in parts.items():
        patterns[_pattern(source)].add(part)
    are_alike = any({"train"} < alike for alike in patterns.values())
    are_meant = named == set(PARTS) or not others or not any(map(_is_title, parts))
    return parts if are_alike or (are_most and are_meant) else {}


def name_parts(sources: list[Source]) -> dict[Source, str]:
    """The part of each source that has one, such as ptb.valid.txt or valid/1999/001.txt.

    Folders come first, for train/The Test.txt, unless they leave a part out, as dev/train.txt does.
    """
    # A folder that holds them all, such as test_corpus/, tells nothing.
    levels = zip(*(source.plain_name.parent.parts for source in sources), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    by_folder, by_file = (
        {source: part for source in sources if (part := _part(source, shared, folders_first))}
        for folders_first in (True, False)
    )
    return max(by_folder, by_file, key=lambda parts: len(set(parts.values())))


def missing_parts(given: Collection[str], label: str) -> list[str]:
    """Those that are to be drawn from the training part."""
    if "train" not in given:
        raise UserError(
            f"{label} has only {' and '.join(sorted(given))} data, and none to train on"
        )
    return [name for name in ("valid", "test") if name not in given]


def shares(missing: list[str]) -> str:
    return "90/5/5" if len(missing) > 1 else f"as given, with 5% of train as {missing[0]}"


def part_to_evaluate(given: Collection[str], split: str, label: str) -> str:
    """Data that does not come split is all one part, which goes by the name of train."""
    if set(given) <= {"train"}:
        return "train"
    if split not in given:
        other = "valid" if split == "test" else "test"
        raise UserError(f"{label} has no {split} part: give {option('split', other)}")
    return split


def _part(source: Source, shared: int, folders_first: bool) -> str | None:
    folders = _folders(source)[: -shared or None]
    of_folder = next(filter(None, map(part_called, folders)), None)
    of_file = part_in(_name(source).name)
    found = (of_folder or of_file) if folders_first else (of_file or of_folder)
    return found or next(filter(None, map(part_in, folders)), None)


def _name(source: Source) -> PurePosixPath:
    """With its capitals, which part the words of "myTest"."""
    return source.member or source.plain_name


def _folders(source: Source) -> list[str]:
    return [ARCHIVE_ENDING.sub("", folder.name) for folder in source.plain_name.parents][:-1]


def _pattern(source: Source) -> tuple[str, ...]:
    """The words of the name that tells its part, or else of its own, but for that part."""
    name, folders = source.plain_name, _folders(source)
    stem = (name.name if part_called(name.suffix[1:]) else name.stem).partition("-of-")[0]
    if any(map(part_called, folders)) and not part_called(stem):
        return ()
    stem = _name(source).name[: len(stem)]
    telling = next((text for text in (stem, *folders) if part_in(text)), stem)
    words = (word for word in words_in(telling) if word not in ("set", "data"))
    return tuple(word for word in words if not part_called(word))


def _is_title(source: Source) -> bool:
    """Whether it has a part's name as "The Train" or "Val" has it."""
    if not _pattern(source):
        return _name(source).name.startswith("Val.") and not any(map(part_called, _folders(source)))
    return any(" " in name or _TITLE.match(name) for name in filter(part_in, _name(source).parts))
