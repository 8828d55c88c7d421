"""From a line of dialogue to tokens, and back to text for people.

Stored vocabularies depend on `split_utterance` staying as it is.
"""

import re
from collections.abc import Sequence
from operator import itemgetter

from vqcore.text.tokenizer import split_tokenized, tokens_of

# Corpora that were tokenized with their markup in place have "< i >" and "{ y : i}".
_NOT_SPEECH = re.compile(
    r"""< \s? /? \s? (?:[ibus] | font (?:\s[^<>]{0,200})?) \s? >
    | \{ \s? (?:\\ | [a-z] \s? :) [^{}]{0,200} \}
    | \[ [^\[\]]{0,200} \]
    | [\u2669-\u266c] | (?<!\S) \#+ (?!\S)""",
    re.VERBOSE | re.IGNORECASE,
)
_SIGN_OF_MARKUP = re.compile(r"[<{\[#\u2669-\u266c]")
# Accents often stand in for the apostrophe. A soft hyphen is no part of its word.
_PLAIN_MARKS = str.maketrans("\u2019\u02bc\u00b4`", "''''", "\u00ad")
# A dash marks a change of speaker, and parentheses at the start hold a sound or a name.
_LEAD_IN = re.compile(r"(?:[\s\u2010-\u2015]|-(?!\d)|>>|\.\.\.|\([^()]{0,200}\))*")
# A sentence over two cues has one ellipsis at the end of the first and one before the second.
_ELLIPSES = re.compile(r"(?:\.{2,} ?|\u2026 ?)+")

# What the tokenizers of OPUS took apart: "don' t", "it ' s", "o' clock", "year- old".
# A pattern that opens with its marks, and only then looks behind, is found much faster.
_PARTED_CLITIC = re.compile(
    r"""(?: (?<=\w )' ?|'(?<=\w') ?|"(?<=\w") )(t|s|m|d|re|ve|ll|il)\b(?!')"""
)
_PARTED_WORD = re.compile(r"""(\b(?:[cdjlmnosty]|ma|qu)'|(?<=\w)-) (?=\w)""")

_NO_SPACE_BEFORE = re.compile(r"[.,!?;:%)\]]+|n't|'(?:s|m|d|re|ve|ll)")
_NO_SPACE_AFTER = ("(", "[", "$", "#", "\u00bf", "\u00a1")
_CLIPPED_WORDS = ("bout", "cause", "cos", "em", "til")


def split_utterance(line: str) -> list[str]:
    """The lower-case tokens of what is said, the same for raw and for tokenized text."""
    # Each rule is tried only on a line that has its sign, which makes the whole much faster.
    if line.isascii() and line.isprintable() and "  " not in line and "`" not in line:
        line = line.strip().lower()
    else:
        line = " ".join(split_tokenized(line)).lower().translate(_PLAIN_MARKS)
    if _SIGN_OF_MARKUP.search(line):
        line = _NOT_SPEECH.sub(" ", line)
    if ".." in line or "\u2026" in line:
        line = _ELLIPSES.sub("... ", line)
    if not line[:1].isalnum():
        line = _LEAD_IN.sub("", line, count=1)
    if '" ' in line or ("'" in line and ("' " in line or " '" in line or "'il" in line)):
        # "I'il" is how character recognition reads "I'll" off a DVD.
        line = _PARTED_CLITIC.sub(lambda match: "'" + match[1].replace("il", "ll"), line)
    if "' " in line or "- " in line:
        line = _PARTED_WORD.sub(itemgetter(1), line)
    tokens: list[str] = []
    for word in line.split() if line.isascii() else split_tokenized(line):
        tokens += tokens_of(word)
    return tokens


def without_markup(line: str) -> str:
    """What is said in a line of subtitles, as it is written."""
    return " ".join(_LEAD_IN.sub("", _NOT_SPEECH.sub(" ", line), count=1).split())


def detokenize(tokens: Sequence[str]) -> str:
    """i do n't know , do you ? -> I don't know, do you?"""
    text = []
    attach, starts_sentence, in_quotes = True, True, False
    for index, token in enumerate(tokens):
        opens, closes = token in _NO_SPACE_AFTER, bool(_NO_SPACE_BEFORE.fullmatch(token))
        if token == '"':
            opens, closes, in_quotes = not in_quotes, in_quotes, not in_quotes
        elif token == "'":
            opens = index + 1 < len(tokens) and tokens[index + 1] in _CLIPPED_WORDS
            closes = not opens
        if token == "i" or (starts_sentence and not closes):
            token = token[0].upper() + token[1:]
        text.append(token if attach or closes else " " + token)
        attach = opens
        starts_sentence = token in (".", "!", "?") or (starts_sentence and not token[0].isalnum())
    return "".join(text)
