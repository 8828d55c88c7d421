"""The turns of conversations, from lines of text or the rows of a table."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vqcore.errors import UserError, option
from vqcore.text.choices import Choices, UnclearData
from vqcore.text.columns import Layout
from vqcore.text.files import look_ahead
from vqcore.text.messages import as_list, message_text, message_texts
from vqcore.text.prose import split_prose
from vqcore.text.report import Notes
from vqcore.text.tables import Row, cell_text
from vqcore.text.tokenizer import split_tokenized

# In order, with None between conversations.
Turns = Iterator[str | None]

_ROLE = re.compile(r"(?:#+ ?)?(user|human|bot|chatbot|assistant|ai|gpt|system) ?:\s*", re.I)
_LABEL = re.compile(r"(#?[^\W\d][\w.'#-]{0,19}(?: [\w.'-]{1,20}){0,2}) ?:(?:\s+|$)")
_TURN_MARK = re.compile(
    r"__eo[ut]__|\[(?:sep|eos|eo[ut])\]|<\|?(?:/s|sep|eos|eo[ut]|endoftext)\|?>|\|\|\||\t", re.I
)


def turns_of_lines(lines: Iterable[str], choices: Choices, notes: Notes) -> Turns:
    """A turn a line, or with a separator a conversation a line."""
    if choices.split_sentences:
        return split_prose(lines)
    if (separator := choices.separator) not in (None, "\n"):
        parted = (turn for line in lines for turn in (*_parted(line, separator), None))
        return without_labels(parted, notes, of_names=True)
    turns = without_labels((line.strip() or None for line in lines), notes, of_names=True)
    return turns if separator else _unless_marked(turns, notes)


def turns_of_rows(rows: Iterator[Row], choices: Choices, notes: Notes) -> Turns:
    head, rows = look_ahead(rows)
    turns = _turns_of_rows(rows, choices.separator, notes)
    turns = without_labels(turns, notes, of_names=bool(choices.separator))
    is_turn_a_row = not choices.separator and any(layout.text for _, layout, _ in head)
    return _unless_marked(turns, notes) if is_turn_a_row else turns


def without_labels(turns: Turns, notes: Notes, of_names: bool) -> Turns:
    """Drops "User:" and, `of_names`, "Anna:", where a file's turns begin so as a rule."""
    head, turns = look_ahead(turns)
    spoken = [_visible(turn) for turn in head if turn]
    roles = [found[1].lower() for turn in spoken if (found := _ROLE.match(turn))]
    names = [found[1] for turn in spoken if (found := _LABEL.match(turn))] if of_names else []
    if len(set(roles)) > 1 and 3 * len(roles) > len(spoken) and len(roles) >= len(names) / 2:
        patterns = [_ROLE]
    elif 5 * len(names) >= 4 * len(spoken) and 1 < len(set(names)) <= len(names) / 2:
        patterns = [_ROLE, _LABEL]
    else:
        yield from turns
        return
    notes.format += ", without the speakers' labels"
    for turn in turns:
        text = _visible(turn or "")
        label = next(filter(None, (pattern.match(text) for pattern in patterns)), None)
        if label is None:
            yield turn
        elif label[1].lower() == "system":
            notes.dropped["system_messages"] += 1
        else:
            yield text[label.end() :]


def _visible(turn: str) -> str:
    """Without the colour codes that a chat's log may have around a label."""
    return "\t".join(" ".join(split_tokenized(piece)) for piece in turn.split("\t"))


def _unless_marked(turns: Turns, notes: Notes) -> Turns:
    """Stops at lines that are whole conversations."""
    head, turns = look_ahead(turns)
    spoken = list(filter(None, head))
    marks = list(filter(None, map(_inner_mark, spoken)))
    if 2 * len(marks) > len(spoken):
        mark = marks[0].replace("\t", "tab")
        line_break = option("turn_separator", r"\n")
        raise UnclearData(
            f"{notes.name} seems to have a conversation a line: give "
            f"{option('turn_separator', mark)}, or {line_break} if each line is one turn"
        )
    yield from turns


def _inner_mark(line: str) -> str | None:
    """A mark with words on both sides."""
    for found in _TURN_MARK.finditer(line, 0, 5000):
        sides = line[: found.start()], _TURN_MARK.sub("", line[found.end() : 5000])
        if all(any(map(str.isalpha, side)) for side in sides):
            return found[0]
    return None


def _turns_of_rows(rows: Iterator[Row], separator: str | None, notes: Notes) -> Turns:
    first, has_text, group = None, False, None
    for place, layout, cells in rows:
        first = first or (place, layout)
        turns = _conversation(layout, cells, separator, notes)
        if turns is not None:
            yield from (*turns, None) if turns else ()
        else:  # a row is one turn
            key = [
                cell_text(cells.get(name or "")) for name in (layout.conversation, *layout.groups)
            ]
            # A spreadsheet may name a conversation only in its first row.
            if any(key) and key != group:
                yield from [None] if group else ()
                group = key
            speaker, text = cells.get(layout.speaker or ""), cells.get(layout.text or "")
            yield from (turns := message_text(speaker, text, notes))
        has_text = has_text or bool(turns)
    if first and not has_text:
        where = " and ".join(repr(name) for name in first[1].columns if name) or "its lists"
        raise UserError(f"{notes.name}, {first[0]}: expected text in {where}, and no row has any")


def _conversation(
    layout: Layout, cells: Mapping[str, Any], separator: str | None, notes: Notes
) -> list[str] | None:
    """The turns of a row that is a whole conversation."""
    if layout.reply is not None:
        parts = [cells.get(name) for name in layout.prompt]
        prompt = parts[0] if len(parts) == 1 else " ".join(filter(None, map(cell_text, parts)))
        reply = cells.get(layout.reply)
        if isinstance(reply, list) and all(isinstance(answer, str) for answer in reply):
            # They are alternatives, and do not answer each other.
            notes.dropped["further_replies"] += len(reply[1:])
            reply = reply[:1]
        sides = [
            message_texts(side, notes) if isinstance(side, list) else _parted(side, separator)
            for side in (prompt, reply)
        ]
        turns = sides[0] + sides[1] if all(sides) else []
    elif layout.conversation is not None and (
        (listed := as_list(cells.get(layout.conversation))) is not None
    ):
        if listed:
            return message_texts(listed, notes)
        turns = []
    elif layout.text is not None and isinstance(cells.get(layout.text), list):
        return message_texts(cells[layout.text], notes)
    elif separator and (layout.text is None or not (layout.speaker or layout.conversation)):
        turns = _parted(cells.get(layout.text or layout.conversation or ""), separator)
    elif layout.text is not None:
        return None
    elif cell_text(cells.get(layout.conversation or "")):
        line_break = option("turn_separator", r"\n")
        raise UnclearData(
            f"{notes.name}: the column {layout.conversation!r} has text, not lists of messages: "
            f"give the mark between its turns, such as {line_break}, or {option('text_column')} "
            "if a row is one turn"
        )
    else:
        turns = []
    notes.dropped["empty"] += not turns
    return turns


def _parted(cell: Any, separator: str | None) -> list[str]:
    text = cell_text(cell)
    return list(filter(None, map(str.strip, text.split(separator) if separator else [text])))
