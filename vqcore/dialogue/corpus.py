"""The dialogue model's corpus, and how a run folder keeps it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from vqcore.dialogue.pairs import ID, PAIR, Pairs
from vqcore.dialogue.settings import Settings
from vqcore.progress import Progress
from vqcore.text.corpus.dataset import Dataset
from vqcore.text.corpus.pairs import PairCorpus
from vqcore.text.corpus.scan import scan_dataset
from vqcore.text.vocabulary import Vocabulary
from vqcore.training.folder import RunFolder
from vqcore.training.runs import VOCABULARY_FILE

HELD_OUT_FILES = {"valid": "valid.tsv", "test": "test.tsv"}
# In the run folder until training ends.
TRAINING_FILES = _IDS, _COUNTS, _PAIRS = "ids.bin", "counts.bin", "pairs.bin"


class Corpus(PairCorpus):
    @property
    def text_files(self) -> dict[str, list[str]]:
        held_out = {name: self.held_out[part] for part, name in HELD_OUT_FILES.items()}
        return {VOCABULARY_FILE: self.vocabulary.words, **held_out}

    def store(self, folder: RunFolder) -> None:
        for name, lines in self.text_files.items():
            folder.write_lines(name, lines)
        with folder.writing(_IDS) as file:
            for ids in self.ids():
                file.write(ids.astype(ID).tobytes())
        folder.write(_COUNTS, self.word_counts().astype("<i8").tobytes())
        with folder.writing(_PAIRS) as file:
            for pairs in self.training_pairs():
                file.write(pairs[list(PAIR.names or ())].astype(PAIR).tobytes())


@contextmanager
def read_corpus(dataset: Dataset, settings: Settings, progress: Progress) -> Iterator[Corpus]:
    with scan_dataset(dataset, settings.max_length, settings.deduplicate, progress) as scan:
        yield Corpus(scan, settings.vocabulary_size, settings.min_count, settings.seed)


def is_stored(folder: RunFolder) -> bool:
    return all((folder.path / name).exists() for name in TRAINING_FILES)


def open_training_pairs(folder: RunFolder, size: int, words: int) -> tuple[Pairs, np.ndarray]:
    """The pairs, and how often each word comes in them."""
    advice = "delete it to have the text read again"
    with folder.reading(_PAIRS, advice) as path:
        index = np.memmap(path, PAIR, "r", shape=size)
    with folder.reading(_IDS, advice) as path:
        ids = np.memmap(path, ID, "r", shape=int(sum(index[-1].tolist())))
    with folder.reading(_COUNTS, advice) as path:
        counts = np.fromfile(path, "<i8").reshape(words)
    return Pairs(np.asarray(ids), np.asarray(index)), counts


def encode_pairs(lines: list[str], vocabulary: Vocabulary) -> Pairs:
    """From lines of tokens with a tab between prompt and reply."""
    sides = (line.split("\t") for line in lines)
    return Pairs.from_lists(
        (vocabulary.encode(prompt.split()), vocabulary.encode(reply.split()))
        for prompt, reply in sides
    )
