"""Splitting a line into tokens. Stored vocabularies depend on these rules staying as they are."""

import re
import unicodedata
from collections.abc import Container, Sequence
from functools import lru_cache

# Colour codes, control characters, zero-width spaces, byte-order marks, direction overrides, and
# the halves of surrogate pairs that JSON lets through.
_INVISIBLE = re.compile(
    "\x1b\\[[0-9;]*m|[\x00-\x1f\x7f-\x9f\u200b\ufeff\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

# \w leaves out combining marks, which are the vowels of many scripts.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")
_LETTER = f"[\\w{_MARKS}\u200c\u200d]"
_CLITIC = r"(?:n't|'(?:s|m|d|re|ve|ll))\b"
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_TOKEN = re.compile(
    rf"""<unk>
    | {_CLITIC}
    | (?:[a-z]\.){{2,}} | (?:mrs|mr|ms|dr|prof|st|vs|etc|inc|corp)\.
    | \d+(?:[.,:]\d+)+
    | {_LETTER}(?:(?!{_CLITIC})[-'&]?{_LETTER})*
    | \.{{2,}} | -{{2,}} | \S""",
    re.VERBOSE,
)
_ATTACHED_PUNCTUATION = re.compile(r"""\w[,;:!?](?:\s|$)|\w[.!?]["')\u201d\u2019]*\s*$""")


def split_tokenized(line: str) -> list[str]:
    """Split at white space and change nothing else."""
    visible = line if line.isprintable() else _INVISIBLE.sub(" ", line)
    return unicodedata.normalize("NFC", visible).split()


def split_raw(line: str) -> list[str]:
    """Lower-case, and split off punctuation and English clitics: "Isn't it?" -> is n't it ?"""
    return [token for word in split_tokenized(line) for token in tokens_of(word)]


@lru_cache(1 << 16)
def tokens_of(word: str) -> tuple[str, ...]:
    """The tokens of what stands between two spaces. No rule looks across a space."""
    return tuple(_TOKEN.findall(word.lower().translate(_PLAIN_QUOTES)))


def split_to_match(line: str, known: Container[str]) -> list[str]:
    """Split a line, raw or not, for a vocabulary that someone else's tokenizer made.

    Known words stay whole. Others are split as raw text and, as in Penn Treebank, lose
    punctuation that the vocabulary lacks and have unknown numbers replaced by N.
    """
    tokens = []
    for word in split_tokenized(line):
        pieces = [word] if word in known else split_raw(word)
        pieces = [p for p in pieces if p in known or any(map(str.isalnum, p))] or [word]
        tokens += ["N" if p not in known and _NUMBER.fullmatch(p) else p for p in pieces]
    return tokens


def looks_tokenized(lines: Sequence[str]) -> bool:
    """Whether under a tenth of the lines have punctuation stuck to a word ("inc." explains few)."""
    sample = lines[:: max(1, len(lines) // 2000)]
    return 10 * sum(bool(_ATTACHED_PUNCTUATION.search(line)) for line in sample) < len(sample)
