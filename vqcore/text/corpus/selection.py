"""The one way in: which files of a path are read, and as which part."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from vqcore.errors import UserError, option
from vqcore.text import first_rules, parquet
from vqcore.text.choices import UnclearData
from vqcore.text.files import Source, ZipReader, open_sources
from vqcore.text.formats import RECORD_FORMATS, SUBTITLE_FORMATS, is_readable
from vqcore.text.parallel_files import find_targets, with_other_half
from vqcore.text.readers import Reader
from vqcore.text.report import Notes
from vqcore.text.splits import PARTS, find_split, name_parts

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 16
_SEARCHED_FOR_WORDS = 10_000  # sentences at the start of a file


@dataclass(frozen=True)
class Inputs:
    reader: Reader
    parts: dict[Source, str]  # the files in stored order; a part is one of PARTS, or "all"
    skipped: list[str]
    broken_zips: list[UserError]


@contextmanager
def open_inputs(
    path: Path, reader: Reader, limit: int, by_first_rules: bool = False
) -> Iterator[Inputs]:
    """The files can be read while the context is open. They may unpack to `limit` bytes."""
    with open_sources(path, limit) as found, closing(ZipReader()) as zips:
        broken_zips: list[UserError] = []
        # Beside a corpus of sentences, a zip is most often the download that it came out of.
        if reader.for_pairs or not (by_first_rules or any(map(is_readable, found))):
            found, broken_zips = _look_into_zips(found, zips)
        if by_first_rules:
            parts = first_rules.choose(found, reader.for_pairs)
            _check_size(path, list(parts), reader, limit)
        else:
            if reader.for_pairs:
                if len(found) == 1 and found[0].member is None:
                    found = with_other_half(found[0])
                reader = replace(reader, targets=find_targets(found))
            parts = _choose(path, found, reader, limit)
        if not parts and broken_zips:
            raise broken_zips[0]
        if not parts:
            raise UserError(
                f"{path} holds no {'dialogue' if reader.for_pairs else 'text'} files "
                f"({', '.join(('.txt', *RECORD_FORMATS, *SUBTITLE_FORMATS))})"
            )
        used = {*parts, *(reader.targets.get(source) for source in parts)}
        yield Inputs(reader, parts, [s.label for s in found if s not in used], broken_zips)


def _look_into_zips(listed: list[Source], zips: ZipReader) -> tuple[list[Source], list[UserError]]:
    """Subtitles are often downloaded a zip a film. Also gives the errors of the broken zips."""
    sources, errors = [], []
    for source in listed:
        if source.member and not source.is_packed and source.plain_name.suffix == ".zip":
            try:
                inside = zips.members(Path(source.label))
            except UserError as error:
                errors.append(error)
            else:
                sources += [replace(s, member=source.member / str(s.member)) for s in inside]
        else:
            sources.append(source)
    return sources, errors


def _choose(path: Path, found: list[Source], reader: Reader, limit: int) -> dict[Source, str]:
    targets = set(reader.targets.values())
    sources = [s for s in found if s in reader.targets or (is_readable(s) and s not in targets)]
    # A whole split in the plainer formats is the corpus, and tables beside it are about it.
    plain = find_split([s for s in sources if reader.read_by_first_rules(s)])
    if set(plain.values()) == set(PARTS) and not (reader.choices.columns or targets):
        sources = list(plain)
    _check_size(path, [*sources, *reader.targets.values()], reader, limit)
    _check_choices_apply(path, sources, reader)
    if len(sources) < 2:
        return dict.fromkeys(sources, "all")

    trials = _without_strays({source: _try(source, reader) for source in sources}, reader)
    parts = find_split(list(trials))
    # Such files have always been pooled, and must go on giving the same split.
    if set(parts.values()) != set(PARTS) and all(t.is_as_before for t in trials.values()):
        parts = {}
    if not parts:
        named = name_parts(list(trials))
        if len(set(named.values())) > 1 and 2 * len(named) >= len(trials):
            log.warning("%s lacks one of train, valid and test, so its files are pooled", path)
        parts = dict.fromkeys(trials, "all")
    for source in parts:
        if isinstance(error := trials[source].error, UnclearData):
            raise error
    return parts


@dataclass(frozen=True)
class _Trial:
    """What the start of a file shows."""

    is_as_before: bool  # the first rules read it, and in this way
    error: UserError | None = None
    lacks_words: bool = False
    doubt: str | None = None  # why it may be no part of the corpus


def _try(source: Source, reader: Reader) -> _Trial:
    was_read = reader.read_by_first_rules(source) and not reader.choices.given
    if source.plain_name.suffix in SUBTITLE_FORMATS and reader.for_pairs:
        return _Trial(was_read)  # there may be half a million
    notes, has_text, has_words = Notes(source.label), False, False
    try:
        for sentence in filter(None, islice(reader.read(source, notes), _SEARCHED_FOR_WORDS)):
            has_text = True
            if has_words := any(map(str.isalpha, sentence)):
                break
    except UserError as error:
        return _Trial(was_read, error, doubt=str(error))
    doubt = None if has_text else f"{source.label} has no text"
    if notes.columns_are_guessed:
        doubt = f"{source.label} has no column with a usual name"
    is_as_before = was_read and first_rules.knows_columns(notes.columns)
    return _Trial(is_as_before, None, has_text and not has_words, doubt)


def _without_strays(trials: dict[Source, _Trial], reader: Reader) -> dict[Source, _Trial]:
    """Leaves out the labels and the metadata that lie beside a corpus."""
    good = [s for s, trial in trials.items() if not (trial.error or trial.lacks_words)]
    has_plain_corpus = not reader.choices.columns and any(map(reader.read_by_first_rules, good))
    json_is_beside = bool(good) and all(source.plain_name.suffix != ".json" for source in good)
    kept = {}
    for source, trial in trials.items():
        is_table = source.plain_name.suffix in RECORD_FORMATS
        if trial.lacks_words and good:
            log.warning("skipped: %s has no words", source.label)
        elif has_plain_corpus and trial.doubt and not reader.read_by_first_rules(source):
            log.warning("skipped: %s", trial.doubt)
        elif json_is_beside and source.plain_name.suffix == ".json" and trial.error:
            log.warning("skipped: %s", trial.error)
        elif has_plain_corpus and is_table:
            kept[source] = replace(trial, error=None)  # if it fails, it counts as a broken file
        else:
            kept[source] = trial
    return kept


def _check_choices_apply(path: Path, sources: list[Source], reader: Reader) -> None:
    tables = [source for source in sources if source.plain_name.suffix in RECORD_FORMATS]
    if reader.choices.columns and sources and not tables:
        flag = option(next(iter(reader.choices.columns)))
        raise UserError(f"{flag} is for tables ({', '.join(RECORD_FORMATS)}), and {path} has none")


def _check_size(path: Path, sources: list[Source], reader: Reader, limit: int) -> None:
    """Before any of it is parsed. Sentences are held in memory, so their plain files count too."""
    total = 0
    for source in sources:
        with suppress(UserError):  # a broken file is reported when it is parsed
            size = 0
            if source.is_packed or not reader.for_pairs:
                with source.unpacked() as stream:
                    while total + size <= limit and (chunk := stream.read(_CHUNK_BYTES)):
                        size += len(chunk)
            total += size
            if source.plain_name.suffix == ".parquet" and total <= limit:
                total -= size
                for size in parquet.unpacked_sizes(source, limit - total):
                    if (total := total + size) > limit:
                        break
        if total > limit:
            advice = f": raise {option('max_unpacked_mib')} if you trust it" * reader.for_pairs
            raise UserError(f"{path} unpacks past the limit of {limit >> 20} MiB{advice}")
