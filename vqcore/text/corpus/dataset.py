"""The conversations in a file, a folder, an archive or a list, as a stream of sentences."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from vqcore.errors import UserError, option
from vqcore.ops.arguments import any_integer_argument
from vqcore.text.choices import NO_CHOICES, Choices
from vqcore.text.files import MAX_TEXT_BYTES
from vqcore.text.formats import film_of
from vqcore.text.inputs import Inputs, open_inputs
from vqcore.text.readers import (
    LIST_LABEL,
    Data,
    DialogueReader,
    Sentences,
    as_records,
    is_path,
    label_of,
)
from vqcore.text.report import Notes

MAX_UNPACKED_MIB = MAX_TEXT_BYTES >> 20  # by default
_SURVEY_BYTES = 1 << 20  # read at a time


@dataclass(frozen=True)
class DialogueFile:
    label: str
    part: str  # one of PARTS if the data comes split, else "all"
    film: str | None  # shared by the uploads of one film, where the path shows it
    sentences: Callable[[], Sentences]  # raises UserError if the file is broken
    notes: Notes  # filled in as the sentences are read


@dataclass(frozen=True)
class Dataset:
    files: list[DialogueFile]
    skipped_files: list[str]
    broken_zips: list[UserError]
    sha256: str

    @property
    def skipped(self) -> int:
        return len(self.skipped_files)


@contextmanager
def open_dataset(
    data: Data,
    encoding: str,
    max_unpacked_mib: int,
    choices: Choices = NO_CHOICES,
    by_first_rules: bool = False,
) -> Iterator[Dataset]:
    """`data` is "demo", a path or a list. Its files can be read while the context is open."""
    reader = DialogueReader(encoding, choices)
    if any_integer_argument(max_unpacked_mib, "max_unpacked_mib") < 1:
        raise UserError(f"{option('max_unpacked_mib')} must be at least 1, got {max_unpacked_mib}")
    if not is_path(data):
        yield _listed(as_records(data), reader)
        return
    if data == "demo":
        choices.refuse(f"is for your own data, not for {option('data', 'demo')}")
        yield _demo()
        return
    path = Path(label_of(data))
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a file or a folder: save the text first")
    with open_inputs(path, reader, max_unpacked_mib << 20, by_first_rules) as inputs:
        files = []
        for source, part in inputs.parts.items():
            notes = Notes(source.label, part)
            read = partial(inputs.reader.read, source, notes)
            files.append(DialogueFile(source.label, part, film_of(source), read, notes))
        yield Dataset(files, inputs.skipped, inputs.broken_zips, _digest(_content(inputs), choices))


def _digest(content: Iterable[bytes], choices: Choices) -> str:
    """Identifies the data without parsing it, so that resuming is quick."""
    digest = hashlib.sha256(json.dumps(choices.given).encode() if choices.given else b"")
    for piece in content:
        digest.update(piece)
    return digest.hexdigest()


def _content(inputs: Inputs) -> Iterator[bytes]:
    yield inputs.reader.encoding.encode()
    for source in *inputs.parts, *inputs.reader.targets.values():
        yield ascii(str(source.member)).encode()
        # A broken file is reported when it is parsed.
        with suppress(UserError), source.unpacked() as stream:
            yield from iter(partial(stream.read, _SURVEY_BYTES), b"")


def _listed(records: list[Any], reader: DialogueReader) -> Dataset:
    notes = Notes(LIST_LABEL)
    file = DialogueFile(LIST_LABEL, "all", None, partial(reader.read_list, records, notes), notes)
    content = (json.dumps(record, default=str, skipkeys=True).encode() for record in records)
    return Dataset([file], [], [], _digest(content, reader.choices))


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
    file = DialogueFile("demo", "all", None, lambda: iter(sentences), Notes("demo"))
    return Dataset([file], [], [], hashlib.sha256(json.dumps(sentences).encode()).hexdigest())
