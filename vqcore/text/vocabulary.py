"""Words to ids and back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

EOS, UNK = 0, 1
_SPECIAL_WORDS = ["<eos>", "<unk>"]


class Vocabulary:
    """<eos>, <unk>, then the words from most to least frequent."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        if self.words[:2] != _SPECIAL_WORDS or len(set(self.words)) != len(self.words):
            raise ValueError("a vocabulary starts with <eos> and <unk> and has no word twice")
        # A literal "<eos>" in the text must not end the sentence, so it is an unknown word.
        self._ids = {word: index for index, word in enumerate(self.words) if index != EOS}

    @classmethod
    def build(cls, sentences: Iterable[Iterable[str]], size: int, min_count: int) -> "Vocabulary":
        counts = Counter(word for sentence in sentences for word in sentence)
        return cls.from_counts(counts, size, min_count)

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], size: int, min_count: int) -> "Vocabulary":
        words = [w for w, count in counts.items() if count >= min_count and w not in _SPECIAL_WORDS]
        words.sort(key=lambda word: (-counts[word], word))
        return cls((_SPECIAL_WORDS + words)[:size])

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """The ids of a sentence, with <eos> at the end."""
        return [self._ids.get(token, UNK) for token in tokens] + [EOS]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.words[index] for index in ids if index != EOS]

    def as_seen(self, sentence: str) -> str:
        """Tokens with spaces between, as a model sees them: with <unk> for the unknown ones."""
        return " ".join(self.decode(self.encode(sentence.split())))
