"""Which files of a folder or an archive are the corpus."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath

from vqcore.errors import UserError
from vqcore.text.choices import Choices, UnclearData
from vqcore.text.corpus.parts import find_split, name_parts
from vqcore.text.formats import FORMATS, TEXT, format_by_name, parallel_files, parquet, read_records
from vqcore.text.formats.cells import is_running_text
from vqcore.text.formats.records import Reading, look_ahead, part_in
from vqcore.text.sources.files import Source
from vqcore.text.sources.folders import ARCHIVE_ENDING, Folders, PastLimit

_NOT_CORPUS = ("readme", "license", "licence")
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SEARCHED_FOR_WORDS = 10_000  # records at the start of a file


@dataclass
class Selection:
    parts: dict[Source, str] = field(default_factory=dict)  # in stored order; one of PARTS or "all"
    targets: dict[Source, Source] = field(default_factory=dict)  # the replies to a file of prompts
    skipped: list[str] = field(default_factory=list)
    broken_archives: dict[str, UserError] = field(default_factory=dict)


def select(path: Path, folders: Folders, choices: Choices, for_pairs: bool) -> Selection:
    """Raises PastLimit before anything is parsed."""
    chosen = Selection()
    found = _with_archives_opened(folders.files_at(path), folders, chosen, for_pairs)
    if for_pairs:
        if len(found) == 1 and found[0].member is None:
            found = parallel_files.with_other_half(found[0])
        chosen.targets = parallel_files.find_targets(found)
    replies = set(chosen.targets.values())
    sources = [s for s in found if s in chosen.targets or (_is_readable(s) and s not in replies)]
    _check_size([*sources, *replies], choices.max_unpacked_mib << 20, for_pairs)
    if len(sources) > 1:
        sources = _without_strays(sources, lambda s: Reading(s.label, choices, for_pairs), chosen)
    chosen.parts = (len(sources) > 1 and find_split(sources)) or dict.fromkeys(sources, "all")
    if not (chosen.parts or chosen.broken_archives):
        endings = ", ".join(f".{ending}" for ending in FORMATS)
        raise UserError(f"{path} holds no {'dialogue' if for_pairs else 'text'} files ({endings})")
    used = {*chosen.parts, *map(chosen.targets.get, chosen.parts)}
    chosen.skipped = [source.label for source in found if source not in used]
    return chosen


def _is_readable(source: Source) -> bool:
    name = source.plain_name
    is_about_it = name.stem in _NOT_CORPUS or name.name in _HUB_METADATA
    return source.member is None or (format_by_name(source) is not None and not is_about_it)


def _with_archives_opened(
    listed: list[Source], folders: Folders, chosen: Selection, for_pairs: bool
) -> list[Source]:
    """Subtitles often come a zip a film. But a download may also lie beside what came out of it."""
    loose = {source.plain_name.name for source in listed if _is_readable(source)}
    sources = []
    for source in listed:
        is_archive = source.member and not source.in_archive and ARCHIVE_ENDING.search(source.label)
        # Text that was edited after unpacking would pass for new sentences.
        if not is_archive or (loose and not for_pairs and not part_in(source.plain_name.name)):
            sources.append(source)
            continue
        try:
            inside = folders.files_at(Path(source.label))
        except UserError as error:
            chosen.broken_archives[source.label] = error
            continue
        if (names := {s.plain_name.name for s in inside if _is_readable(s)}) and names <= loose:
            sources.append(source)
        else:
            sources += [
                replace(s, member=(source.member or PurePosixPath()) / str(s.member))
                for s in inside
            ]
    return sources


def _without_strays(
    sources: list[Source], reading_of: Callable[[Source], Reading], chosen: Selection
) -> list[Source]:
    """Leaves out the labels and the metadata that lie beside a corpus."""
    verdicts = {s: "corpus" if s in chosen.targets else _judge(s, reading_of(s)) for s in sources}
    sure = [source for source, verdict in verdicts.items() if verdict == "corpus"]
    kinds = {format_by_name(source) or TEXT for source in sure}
    parts = name_parts(sources)
    sure_parts = {None, *map(parts.get, sure)}

    def is_stray(source: Source) -> bool:
        if verdicts[source] != "doubtful":
            return verdicts[source] == "wordless"
        is_lone_json = format_by_name(source) is FORMATS["json"] and FORMATS["json"] not in kinds
        is_beside = is_lone_json or not all(kind.is_table for kind in kinds)
        return is_beside and parts.get(source) in sure_parts  # no part may lose its only file

    return [source for source in sources if not (sure and is_stray(source))]


def _judge(source: Source, reading: Reading) -> str:
    """By its start: "corpus", "wordless", "doubtful", or "broken", which reading will report."""
    kind = format_by_name(source) or TEXT
    if kind.is_film:  # there may be half a million
        return "corpus"
    try:
        head, texts = look_ahead(record.text for record in read_records(source, reading))
        has_words = any(any(map(str.isalpha, text)) for text in islice(texts, _SEARCHED_FOR_WORDS))
    except UnclearData:
        if kind.is_table:
            return "doubtful"
        head, _ = look_ahead(reading.lines(source, limit=None))
        return "broken" if any(map(str.isalpha, "".join(head))) else "wordless"
    except UserError:
        return "broken"
    if not has_words:
        return "wordless" if head else "broken"
    is_sure = not kind.is_table or reading.has_usual_columns or is_running_text(head)
    return "corpus" if is_sure else "doubtful"


def _check_size(sources: list[Source], room: int, for_pairs: bool) -> None:
    """Sentences are held in memory, so their plain files count too."""
    for source in sources:
        passes: list[Iterator[int]] = []
        if source.is_packed or not for_pairs:
            passes.append(map(len, source.chunks()))
        if format_by_name(source) is FORMATS["parquet"]:
            passes.append(parquet.unpacked_sizes(source, room))
        size = 0
        with suppress(UserError):  # a broken file is reported when it is parsed
            for pieces in passes:
                size = 0
                for piece in pieces:
                    if (size := size + piece) > room:
                        raise PastLimit
        room -= size
