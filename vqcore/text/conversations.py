"""The conversations in a file, a folder or an archive, as a stream of sentences."""

import hashlib
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from itertools import chain, islice
from pathlib import Path

from vqcore.errors import UserError, option
from vqcore.ops.arguments import any_integer_argument
from vqcore.text.corpus import PARTS, is_text, name_parts
from vqcore.text.files import (
    MAX_TEXT_BYTES,
    Source,
    ZipReader,
    decode_lines,
    not_text,
    open_sources,
)
from vqcore.text.subtitles import opus_sentences, subtitle_sentences

log = logging.getLogger(__name__)

# Sentences in order, with None between conversations.
Sentences = Iterator[str | None]

MAX_UNPACKED_MIB = MAX_TEXT_BYTES >> 20  # by default
_SURVEY_BYTES = 1 << 20  # read at a time
_MAX_LINE = 1 << 20  # characters
_MAX_FILM_MIB = 32  # subtitles are parsed whole; a film's are under 2 MiB
_HEADER_ROWS = 10  # searched for a table's header, which may have a title above it
_PROMPT_NAMES = ("prompt", "input", "question", "context")
_REPLY_NAMES = ("reply", "response", "completion", "output", "answer")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_OPUS_MEMBER = re.compile(r"(.*/\d{4}/\d+)/\d+\.xml(?:\.gz)?")  # YEAR/FILM/UPLOAD.xml


@dataclass(frozen=True)
class DialogueFile:
    label: str
    part: str  # one of PARTS if the data comes split, else "all"
    film: str | None  # shared by the uploads of one film, where the path shows it
    sentences: Callable[[], Sentences]  # raises UserError if the file is broken


@dataclass(frozen=True)
class Dataset:
    files: list[DialogueFile]
    skipped: int  # files of other kinds
    broken_zips: list[UserError]
    sha256: str


@contextmanager
def open_dataset(data: str | Path, encoding: str, max_unpacked_mib: int) -> Iterator[Dataset]:
    """`data` is "demo" or a path. Its files can be read while the context is open."""
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"{option('encoding', encoding)} is not a known text encoding") from None
    if any_integer_argument(max_unpacked_mib, "max_unpacked_mib") < 1:
        raise UserError(f"{option('max_unpacked_mib')} must be at least 1, got {max_unpacked_mib}")
    if data == "demo":
        yield _demo()
        return
    path = Path(data)
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a file or a folder: save the text first")
    with open_sources(path, max_unpacked_mib << 20) as listed, closing(ZipReader()) as zips:
        found, broken_zips = _look_into_zips(listed, zips)
        sources = [source for source in found if _reader(source)]
        parts = name_parts(sources)
        named = set(parts.values())
        # Among thousands of films, a few have "train" or "test" in their title.
        is_split = named == set(PARTS) and 2 * len(parts) >= len(sources)
        if is_split:
            sources = list(parts)
        elif {"train"} < named and len(parts) == len(sources):
            log.warning("%s lacks one of train, valid and test, so its files are pooled", data)
        if not sources and broken_zips:
            raise broken_zips[0]
        if not sources:
            raise UserError(f"{data} holds no dialogue files ({', '.join(_READERS)})")
        files = [_describe(s, parts[s] if is_split else "all", encoding) for s in sources]
        digest = _survey(path, sources, encoding, max_unpacked_mib)
        yield Dataset(files, len(found) - len(sources), broken_zips, digest)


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


def _reader(source: Source) -> Callable[[Source, str], Sentences] | None:
    suffix = source.plain_name.suffix
    if suffix != ".txt" and suffix in _READERS:
        return _READERS[suffix]
    # Tables are not lines of dialogue, even when the user names the file.
    return _plain if is_text(source) and suffix not in (".csv", ".json") else None


def _describe(source: Source, part: str, encoding: str) -> DialogueFile:
    reader = _reader(source)
    assert reader
    upload = _OPUS_MEMBER.fullmatch(source.label.lower())
    film = upload[1] if upload else None
    return DialogueFile(source.label, part, film, partial(reader, source, encoding))


def _survey(root: Path, sources: list[Source], encoding: str, limit_mib: int) -> str:
    """Identify the data, and refuse what unpacks to too much before any of it is parsed."""
    digest, unpacked = hashlib.sha256(encoding.encode()), 0
    for source in sources:
        digest.update(ascii(str(source.member)).encode())
        # A broken file is reported when it is parsed.
        with suppress(UserError), source.unpacked() as stream:
            while unpacked <= limit_mib << 20 and (chunk := stream.read(_SURVEY_BYTES)):
                digest.update(chunk)
                unpacked += len(chunk) if source.is_packed else 0
        if unpacked > limit_mib << 20:
            raise UserError(
                f"{root} unpacks past the limit of {limit_mib} MiB: "
                f"raise {option('max_unpacked_mib')} if you trust it"
            )
    return digest.hexdigest()


def _lines(source: Source, encoding: str) -> Iterator[tuple[int, str]]:
    with source.unpacked() as stream:
        text = io.TextIOWrapper(stream, encoding)
        try:
            for number, line in enumerate(iter(partial(text.readline, _MAX_LINE), ""), 1):
                if "\0" in line:
                    raise not_text(source.label, encoding)
                if len(line) == _MAX_LINE:
                    raise UserError(
                        f"{source.label}, line {number}: over the limit of {_MAX_LINE:,} characters"
                    )
                yield number, line.lstrip("\ufeff").rstrip("\n")
        except UnicodeError:
            raise not_text(source.label, encoding) from None


def _plain(source: Source, encoding: str) -> Sentences:
    for number, line in _lines(source, encoding):
        if number == 1 and "\t" in line.strip():
            log.warning("%s is read as a sentence a line; name it .tsv for pairs", source.label)
        yield line.strip() or None


def _tsv(source: Source, encoding: str) -> Sentences:
    """Not by the csv module, for which a prompt that opens with a quote swallows later lines."""
    lines = _lines(source, encoding)
    rows = ((n, [_unquote(cell.strip()) for cell in line.split("\t")]) for n, line in lines)
    rows = (row for row in rows if any(row[1]))
    first = list(islice(rows, _HEADER_ROWS))
    columns, width = [0, 1], 2
    for place, (number, cells) in enumerate(first):
        if header := _find_pair({cell.lower(): index for index, cell in enumerate(cells)}):
            if place:
                log.warning("%s: left out what is above the header, line %d", source.label, number)
            columns, width, first = header, len(cells), first[place + 1 :]
            break
    for number, cells in chain(first, rows):
        if len(cells) <= max(columns) or any(cells[width:]):
            raise UserError(
                f"{source.label}, line {number}: found {len(cells)} column(s); give a prompt, a "
                "tab and a reply on each line, or name the columns prompt and reply in a header"
            )
        yield from (cells[columns[0]], cells[columns[1]], None)


def _unquote(cell: str) -> str:
    """As a spreadsheet quotes it."""
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _json_lines(source: Source, encoding: str) -> Sentences:
    for number, line in _lines(source, encoding):
        if not line.strip():
            continue
        try:
            pair = json.loads(line)
        except (ValueError, RecursionError):
            pair = None
        if isinstance(pair, dict):
            pair = _find_pair({name.lower(): value for name, value in pair.items()})
        if not isinstance(pair, list) or list(map(type, pair)) != [str, str]:
            raise UserError(
                f'{source.label}, line {number}: expected {{"prompt": "...", "reply": "..."}}'
            )
        yield from (*pair, None)


def _find_pair(fields: dict[str, object]) -> list | None:
    found = [[fields[n] for n in names if n in fields] for names in (_PROMPT_NAMES, _REPLY_NAMES)]
    return [values[0] for values in found] if all(found) else None


def _whole(source: Source) -> bytes:
    with source.unpacked() as stream:
        content = stream.read((_MAX_FILM_MIB << 20) + 1)
    if len(content) > _MAX_FILM_MIB << 20:
        raise UserError(f"{source.label} is over the limit of {_MAX_FILM_MIB} MiB for one film")
    return content


def _subtitles(source: Source, encoding: str) -> Sentences:
    lines = decode_lines(_whole(source), source.label, encoding)
    yield from subtitle_sentences(lines, source.plain_name.suffix[1:], source.label)


def _opus(source: Source, _: str) -> Sentences:
    """XML names its own encoding."""
    yield from opus_sentences(_whole(source), source.label)


_READERS = {
    ".xml": _opus,
    ".srt": _subtitles,
    ".vtt": _subtitles,
    ".ass": _subtitles,
    ".ssa": _subtitles,
    ".txt": _plain,
    ".tsv": _tsv,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
}


def _demo() -> Dataset:
    """The English conversations of chatterbot-corpus."""
    try:
        import yaml  # type: ignore[import-untyped, unused-ignore]

        topics = resources.files("chatterbot_corpus") / "data" / "english"
    except ImportError:
        raise UserError(
            f"{option('data', 'demo')} needs two packages: "
            "pip install chatterbot-corpus==1.3.3 pyyaml"
        ) from None
    conversations: dict[tuple[str, ...], None] = {}  # some are there a hundred times
    for topic in sorted(topics.iterdir(), key=lambda topic: topic.name):
        if topic.name != "coding.yml":  # program listings
            listed = yaml.load(topic.read_bytes(), yaml.BaseLoader)["conversations"]
            conversations |= {tuple(turns): None for turns in listed if isinstance(turns, list)}
    sentences = [sentence for turns in conversations for sentence in (*turns, None)]
    file = DialogueFile("demo", "all", None, lambda: iter(sentences))
    return Dataset([file], 0, [], hashlib.sha256(json.dumps(sentences).encode()).hexdigest())
