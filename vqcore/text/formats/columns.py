"""Which columns of a table hold the text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vqcore.errors import option
from vqcore.text.choices import Choices, UnclearData

TEXT_NAMES = ("text", "sentence", "content", "utterance", "line", "message", "body")
SPEAKER_NAMES = ("speaker", "role", "from", "character", "sender")
# In the order of preference where a file has several.
PROMPT_NAMES = ("prompt", "input", "question", "context")
REPLY_NAMES = ("reply", "response", "completion", "output", "answer")
# These count only where there is none of the above: "source" is as often where a row came from.
_OTHER_TEXT_NAMES = ("sentences", "review", "comment", "tweet", "paragraph", "document")
_OTHER_PROMPT_NAMES = ("source", "src", "query", "user", "human", "inputs")
_OTHER_REPLY_NAMES = ("target", "tgt", "assistant", "bot", "targets")
_INSTRUCTION_INPUTS = ("input", "context")
_CONVERSATION_NAMES = (
    *("messages", "conversations", "conversation", "dialog", "dialogue"),
    *("turns", "utterances", "chat"),
)
_GROUP_NAMES = (
    *("conversation_id", "conv_id", "dialogue_id", "dialog_id", "chat_id", "thread_id"),
    *("session_id", "episode", "scene"),
)
USUAL_NAMES = frozenset(
    (
        *(*TEXT_NAMES, *_OTHER_TEXT_NAMES, *SPEAKER_NAMES, *_CONVERSATION_NAMES, *_GROUP_NAMES),
        *(*PROMPT_NAMES, *_OTHER_PROMPT_NAMES, *REPLY_NAMES, *_OTHER_REPLY_NAMES),
        *("instruction", "id", "label"),
    )
)
_COLUMNS_SHOWN = 30


class Layout(NamedTuple):
    """The columns that are taken, by their names in the file."""

    text: str | None = None
    prompt: tuple[str, ...] = ()  # joined: an instruction, then its input
    reply: str | None = None
    conversation: str | None = None  # its turns; or beside `text`, which one a row belongs to
    speaker: str | None = None
    groups: tuple[str, ...] = ()  # a conversation ends where one of them changes
    passed_over: tuple[str, ...] = ()  # other columns that would have done

    @property
    def columns(self) -> list[str]:
        names = self.conversation, *self.groups, self.speaker, self.text, *self.prompt, self.reply
        return [name for name in names if name is not None]


def plain_name(column: str) -> str:
    """Without what does not matter: case, spacing, and the number given to a repeated name."""
    return re.sub(r"[\s-]+", "_", re.sub(r" \(\d+\)$", "", column).strip().lower())


def sentence_layout(columns: Sequence[str], choices: Choices) -> Layout | None:
    if choices.text_column is not None:
        found = _chosen(columns, str(choices.text_column))
    else:
        found = _texts(columns)
    return Layout(text=found[0], passed_over=tuple(found[1:])) if found else None


def dialogue_layout(columns: Sequence[str], choices: Choices) -> Layout | None:
    chosen = {keyword: _chosen(columns, name) for keyword, name in choices.columns.items()}
    if not all(chosen.values()):
        return None
    taken = {name for names in chosen.values() for name in names}
    free = [column for column in columns if column not in taken]
    conversations = chosen.get("conversation_column") or _among(free, _CONVERSATION_NAMES)

    if not chosen.keys() & {"text_column", "conversation_column"}:
        prompts = [(name,) for name in chosen.get("prompt_column", ())] or _prompts(free)
        replies = chosen.get("reply_column") or _among(free, REPLY_NAMES, _OTHER_REPLY_NAMES)
        if prompts and replies:
            rivals = [prompt[0] for prompt in prompts[1:]] + replies[1:]
            rivals += [] if chosen else _among(free, ("messages", "conversations"))
            return Layout(prompt=prompts[0], reply=replies[0], passed_over=tuple(rivals))
        if chosen:
            return None

    speakers, groups = _among(free, SPEAKER_NAMES), tuple(_among(free, _GROUP_NAMES))
    texts = chosen.get("text_column") or _texts(free)
    if speakers and not texts and not chosen:  # a script: character, dialogue
        texts = _among(free, ("dialogue", "dialog", "value"))
        conversations = [name for name in conversations if name not in texts]
    if chosen.keys() == {"text_column"}:
        conversations, groups = [], (*groups, *_among(free, ("conversation", "dialogue", "dialog")))
    # A column of text alone may as well be of unrelated sentences.
    if not (conversations or (texts and (chosen or speakers or groups or choices.separator))):
        return None
    return Layout(
        text=next(iter(texts), None),
        conversation=next(iter(conversations), None),
        speaker=speakers[0] if speakers and texts else None,
        groups=groups if texts and "conversation_column" not in chosen else (),
        passed_over=(*texts[1:], *conversations[1:]),
    )


def unclear_columns(
    place: str, columns: Sequence[str], choices: Choices, for_pairs: bool, has_header: bool = True
) -> UnclearData:
    shown = ", ".join(repr(name[:40]) for name in columns[:_COLUMNS_SHOWN])
    shown += ", ..." * (len(columns) > _COLUMNS_SHOWN)
    found = f"found {len(columns)} column(s){'' if has_header else ' and no header'}: {shown}"
    for keyword, name in choices.columns.items():
        if not _chosen(columns, name):
            return UnclearData(f"{place}: {option(keyword, name)} is not there; {found}")
    if not for_pairs:
        return UnclearData(f"{place}: {found}; say which has the text with {option('text_column')}")
    return UnclearData(
        f"{place}: {found}; choose with {option('prompt_column')} and {option('reply_column')}, "
        f"with {option('conversation_column')} for a list of messages, with "
        f"{option('text_column')} for a turn a row, or with {option('turn_separator')} for a "
        "conversation a line"
    )


def _chosen(columns: Sequence[str], name: str) -> list[str]:
    """By its exact name, its name in any case, or its number."""
    if name in columns:
        return [name]
    numbered = [column for number, column in enumerate(columns, 1) if str(number) == name]
    return _among(columns, (plain_name(name),)) or numbered


def _among(columns: Sequence[str], *tiers: Sequence[str]) -> list[str]:
    """The columns with a name of the first tier that has any, in that tier's order."""
    plain = list(zip(map(plain_name, columns), columns, strict=True))
    matches = ([column for name in tier for key, column in plain if key == name] for tier in tiers)
    return next(filter(None, matches), [])


def _texts(columns: Sequence[str]) -> list[str]:
    # Beside a better name, "line" is a line's number.
    return _among(columns, [n for n in TEXT_NAMES if n != "line"], _OTHER_TEXT_NAMES, ("line",))


def _prompts(columns: Sequence[str]) -> list[tuple[str, ...]]:
    names = _among(columns, (*PROMPT_NAMES, "instruction"), _OTHER_PROMPT_NAMES)
    if not (instruction := _among(columns, ("instruction",))):
        return [(name,) for name in names]
    joined = (instruction[0], *_among(columns, _INSTRUCTION_INPUTS))
    return list(dict.fromkeys(joined if name in joined else (name,) for name in names))
