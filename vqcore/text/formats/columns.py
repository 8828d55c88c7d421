"""Which column of a table holds what."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vqcore.errors import option
from vqcore.text.choices import Choices, UnclearData
from vqcore.text.formats.cells import are_labels, are_numbers, is_running_text
from vqcore.text.formats.records import Reading

# Each name is a pattern for a `plain_name`. Those after a semicolon count only where there is none
# before it: "source" is as often where a row came from, and "line" a line's number.
_TEXTS = (
    "text sentence content utterance message body; "
    "sentences review comment tweet paragraph document; line"
)
_PROMPTS = "prompt input question context instruction; source src query user human inputs"
_REPLIES = "reply response completion output answer; target tgt assistant bot targets"
_MESSAGES = "messages conversations conversation dialog dialogue turns utterances chat"
_SPEAKERS = "speaker role from character sender"
_AUTHORS = "author user (user|speaker|sender|author)name name"  # who may not be in a conversation
_NUMBERED = r"(index|idx|number|num|nr|no\.?|#)"
_GROUPS = (
    f"(conversation|convo?|dialog|dialogue|chat|thread|session)(id|uuid|{_NUMBERED}) "
    "(channel|room|call|ticket|messagetree)id thread session; convo? room (case|episode)id"
)
_SCENES = "season episode scene"
_TURNS = (
    f"turn (turn|utterance|utt|message|msg)({_NUMBERED}|order|position|seq) turnid; "
    f"position order (seq|sequence){_NUMBERED}?"
)
_EVENT = "(created?|creation|sent|send|posted|published|message|msg|event|unix)"
_TIMES = (
    f"timestamp.* date/?time.* {_EVENT}(at|on|utc|datetime|timestamp|ts) "
    f"created ts (date|time){_EVENT}(time)?"
)
_IDS = "(message|msg|comment|tweet|utterance)id id postid uuid"
_PARENTS = (
    "parent(message|msg|comment|post)?(id|uuid) parent (in)?repl(y|ied)to(id)? "
    "in(reply|response)to(status|tweet|message)id"
)
_QUOTED = "replyto(message|msg)id"  # in a chat, whose other messages answer the one before them
_PARTS = (
    "(data|dataset|traintest)?split(s|name|type)?; partition subset set fold phase dataset part"
)
INDEX = re.compile(r"unnamed(?:: \d+)?|__index_level_\d+__|index|level_\d", re.IGNORECASE)
_COLUMNS_SHOWN = 30


class Layout(NamedTuple):
    """The columns that are taken, by their names in the file."""

    text: str | None = None
    prompt: tuple[str, ...] = ()  # joined: an instruction, then its input
    reply: str | None = None
    conversation: str | None = None  # its turns; or beside `text`, which one a row belongs to
    speaker: str | None = None
    groups: tuple[str, ...] = ()  # together they name a row's conversation
    scenes: tuple[str, ...] = ()  # a conversation ends where one of them changes
    time: tuple[str, ...] = ()  # joined: a date, then the time of day
    turn: str | None = None
    id: str | None = None
    parent: str | None = None
    quoted: str | None = None
    part: str | None = None

    @property
    def columns(self) -> list[str]:
        where = self.conversation, *self.groups, *self.scenes, *self.time, self.turn
        links = (self.id, self.parent, self.quoted) if self.parent or self.quoted else ()
        what = self.speaker, self.text, *self.prompt, self.reply
        return [name for name in (*where, *links, *what) if name]


@lru_cache(1024)
def plain_name(column: str) -> str:
    """Without what does not matter: case, spacing, and the number given to a repeated name."""
    return re.sub(r" \(\d+\)$|[\s_-]+|\b\.\b", "", column.lower())


_USUAL = " ".join((_TEXTS, _PROMPTS, _REPLIES, _MESSAGES, _SPEAKERS, _GROUPS, _SCENES, "id label"))
_USUAL_NAMES = re.compile("|".join(_USUAL.replace(";", "").split()))


def count_known(names: Iterable[str], choices: Choices) -> int:
    """How much the names look like a header's. One that the user gave counts twice."""
    plain = {plain_name(name) for name in names if len(name) < 100}
    chosen = {plain_name(name) for name in choices.columns.values() if not name.isdigit()}
    return len([*filter(_USUAL_NAMES.fullmatch, plain)]) + 2 * len(plain & chosen)


def find_layout(columns: Sequence[str], reading: Reading, place: str) -> Layout | None:
    """By the usual names and the user's. It stops where two columns would do."""
    chosen = {key: _chosen(columns, name) for key, name in reading.choices.columns.items()}
    if not all(chosen.values()):
        return None
    free = [column for column in columns if [column] not in chosen.values()]
    order = chosen.pop("order_column", [])

    def only(found: Sequence[Any]) -> Any:
        if len(found) > 1:
            raise unclear_columns(place, columns, reading)
        return _first(found)

    part = _first(_among(free, _PARTS))
    texts, speaker = (
        chosen.get("text_column") or _among(free, _TEXTS),
        _first(_among(free, _SPEAKERS)),
    )
    if not reading.for_pairs:
        speaker = speaker or _first(_among(free, _AUTHORS))
        return Layout(text=only(texts), speaker=speaker, part=part) if texts else None

    if not chosen.keys() & {"text_column", "conversation_column"}:
        prompts = [(name,) for name in chosen.get("prompt_column", ())] or _prompts(free)
        replies = chosen.get("reply_column") or _among(free, _REPLIES)
        if prompts and replies:
            rivals = [] if chosen else _among(free, "messages conversations")
            return Layout(prompt=only(prompts), reply=only(replies + rivals), part=part)
        if chosen:
            return None

    conversations = chosen.get("conversation_column") or _among(free, _MESSAGES)
    if speaker and not texts and not chosen:  # a script: character, dialogue
        texts = _among(free, "dialogue dialog value")
        conversations = [name for name in conversations if name not in texts]
    groups, scenes = _among(free, _GROUPS), _among(free, _SCENES)
    if chosen.keys() == {"text_column"}:
        conversations, groups = [], groups + _among(free, "conversation dialogue dialog chat")
    elif "conversation_column" in chosen:
        groups, scenes = [], []
    turn = _turn_layout(free, order, reading.choices)
    # A column of text alone may as well be of unrelated sentences.
    is_linked = turn.parent or turn.quoted or _among(free, f"turn{_NUMBERED}?")
    is_talk = chosen or order or speaker or groups or scenes or is_linked
    if not (conversations or (texts and (is_talk or reading.choices.separator))):
        return None
    if not texts:
        return Layout(conversation=only(conversations), part=part)
    return turn._replace(
        text=only(texts),
        conversation=only(conversations),
        groups=tuple(groups),
        scenes=tuple(scenes),
        part=part,
    )


def message_layout(keys: Sequence[str], choices: Choices) -> Layout:
    """Of a message in a list."""
    text = _first(_among(keys, _TEXTS + "; value"))
    return _turn_layout(keys, [], choices)._replace(text=text)


def guess_layout(
    columns: list[str],
    rows: Sequence[Mapping[str, Any]],
    has_names: bool,
    reading: Reading,
    place: str,
) -> Layout:
    """For a table without a usual name, if its shape leaves only one reading."""
    part = _first(_among(columns, _PARTS))
    left = [name for name in columns if name != part and not INDEX.fullmatch(name)]
    cells = {name: [row.get(name) for row in rows] for name in left}
    if reading.choices.columns:
        pass
    elif len(left) == 1 and (not reading.for_pairs or reading.choices.separator):
        return Layout(text=left[0], part=part)
    elif has_names:
        pass
    elif not reading.for_pairs:
        if len(running := [name for name in left if is_running_text(cells[name])]) == 1:
            return Layout(text=running[0], part=part)
    elif len(left) == 2 and are_turns(list(cells.values())):
        return Layout(prompt=(left[0],), reply=left[1], part=part)
    raise unclear_columns(place, columns, reading, has_names)


def are_turns(columns: list[Sequence[Any]]) -> bool:
    """Whether no column without a name is one of ids, speakers or classes."""
    return not any(map(are_numbers, columns)) and len(set(map(are_labels, columns))) == 1


def unclear_columns(
    place: str, columns: Sequence[str], reading: Reading, has_header: bool = True
) -> UnclearData:
    shown = ", ".join(repr(name[:40]) for name in columns[:_COLUMNS_SHOWN])
    shown += ", ..." * (len(columns) > _COLUMNS_SHOWN)
    found = f"found {len(columns)} column(s){'' if has_header else ' and no header'}: {shown}"
    for keyword, name in reading.choices.columns.items():
        if not _chosen(columns, name):
            return UnclearData(f"{place}: {option(keyword, name)} is not there; {found}")
    advice = f"say which has the text with {option('text_column')}"
    if reading.for_pairs:
        advice = (
            f"choose with {option('prompt_column')} and {option('reply_column')}, with "
            f"{option('conversation_column')} for a list of messages, with {option('text_column')} "
            f"for a turn a row, or with {option('turn_separator')} for a conversation a line"
        )
    if reading.format in ("CSV", "TSV"):
        advice += f"; {option('format', 'txt')} reads whole lines"
    return UnclearData(f"{place}: {found}; {advice}")


def _turn_layout(columns: Sequence[str], order: list[str], choices: Choices) -> Layout:
    """Who says a turn, and where it stands among the others."""
    speaker = _first(_among(columns, f"{_SPEAKERS}; {_AUTHORS}"))
    if choices.keeps_file_order:
        return Layout(speaker=speaker)
    turns = _among(order or columns, _TURNS)
    times = _among(columns, _TIMES)[:1] or _among(
        columns, f"{_EVENT}?date {_EVENT}?time; starttime"
    )
    return Layout(
        speaker=speaker,
        time=tuple(([] if turns else order) if order else times),
        turn=_first(turns),
        id=_first(_among(columns, _IDS)),
        parent=_first(_among(columns, _PARENTS)),
        quoted=_first(_among(columns, _QUOTED)),
    )


def _first(found: Sequence[Any]) -> Any:
    return found[0] if found else None


def _chosen(columns: Sequence[str], name: str) -> list[str]:
    """By its exact name, its name in any case, or its number."""
    if name in columns:
        return [name]
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    return alike or [column for number, column in enumerate(columns, 1) if str(number) == name]


def _among(columns: Sequence[str], names: str) -> list[str]:
    """The columns with a name of the first tier that has any, in that tier's order."""
    for tier in names.split(";"):
        if found := [c for n in tier.split() for c in columns if re.fullmatch(n, plain_name(c))]:
            return found
    return []


def _prompts(columns: Sequence[str]) -> list[tuple[str, ...]]:
    names = _among(columns, _PROMPTS)
    if not (instruction := _among(columns, "instruction")):
        return [(name,) for name in names]
    joined = (instruction[0], *_among(columns, "input context"))
    return list(dict.fromkeys(joined if name in joined else (name,) for name in names))
