"""Putting messages in order, where a file scatters conversations, or gives times or parents.

They are sorted in a temporary database, since they need not fit in memory.
"""

import marshal
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from vqcore.errors import option
from vqcore.text.choices import UnclearData
from vqcore.text.corpus.times import CLOCK, read_time
from vqcore.text.formats.records import ROOT, Reading, Record, Records

_DATE_ORDERS = ("month_first", "day_first")
_MESSAGES = """CREATE TABLE messages (
    row INTEGER PRIMARY KEY, conversation, id, parent, turn, month_first, day_first, content
)"""
_STEPS = """SELECT total(step > 0), total(step < 0) FROM (
    SELECT {0} - lag({0}) OVER (PARTITION BY conversation ORDER BY row) AS step FROM messages
)"""
_TURN_COMES_BACK = """SELECT 1 FROM (
    SELECT conversation, turn, lag(turn) OVER (PARTITION BY conversation ORDER BY row) AS last
    FROM messages
) WHERE turn IS NOT last GROUP BY conversation, turn HAVING count(turn) > 1"""
_SORTED = "SELECT {} FROM messages ORDER BY min(row) OVER (PARTITION BY conversation), {}"
# Of the table `said`, which has the messages in order.
_LINKS = """CREATE TABLE links AS SELECT rowid AS child, (
    SELECT min(other.rowid) FROM said AS other
    WHERE other.conversation = said.conversation AND other.id = said.parent
        AND other.id != said.id
) AS parent, parent IS NULL AS follows FROM said"""
_FOLLOWING = """UPDATE links SET parent = child - 1 WHERE follows AND 1 = (
    SELECT a.conversation = b.conversation FROM said a, said b
    WHERE a.rowid = child AND b.rowid = child - 1
)"""
_TREES = """WITH RECURSIVE tree (child, parent, root) AS (
    SELECT child, NULL, child FROM links WHERE parent IS NULL
    UNION ALL
    SELECT links.child, links.parent, root FROM tree JOIN links ON links.parent = tree.child
)
SELECT root, child, tree.parent, reply.content, prompt.content FROM tree
JOIN said AS reply ON reply.rowid = child LEFT JOIN said AS prompt ON prompt.rowid = tree.parent
ORDER BY root, child != root, child"""


def in_order(records: Records, reading: Reading) -> Records:
    """Records that need no sorting pass straight through."""
    for record in records:
        is_placed = record.time is not None or record.turn is not None
        if is_placed or record.id is not None or record.parent or type(record.conversation) is str:
            break
        yield record
    else:
        return
    # With no name, SQLite keeps a small cache in memory and the rest in a temporary file.
    with closing(sqlite3.connect("")) as database:
        yield from _Threads(database, reading).sorted(chain([record], records))


class _Threads:
    def __init__(self, database: sqlite3.Connection, reading: Reading) -> None:
        self._database, self._reading = database, reading
        self._date_orders = list(_DATE_ORDERS)  # in which every time so far can be read
        self._has_times = self._has_turns = self._has_dates = self._dates_differ = False
        self._are_named = False
        self._parents: set[str] = set()  # the first two

    def sorted(self, records: Records) -> Records:
        self._database.execute(_MESSAGES)
        self._database.executemany(
            "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._rows(records)
        )
        order = self._order()
        if self._parents:
            said = _SORTED.format("conversation, id, parent, content", order)
            self._database.execute(f"CREATE TABLE said AS {said}")
            if self._link():
                return self._trees()
        return self._chains(order)

    def _rows(self, records: Records) -> Iterator[tuple]:
        times: tuple[float | None, ...] = (None, None)
        for row, record in enumerate(records):
            if record.time is not None:  # or else it has the time of the row before
                times = self._read_time(record.time)
            self._has_turns |= record.turn is not None
            self._are_named |= type(record.conversation) is str
            if record.parent and len(self._parents) < 2:
                self._parents.add(record.parent)
            keys = (record.conversation, record.part), record.id, record.parent
            content = marshal.dumps((record.text, record.speaker, record.part, record.conversation))
            yield row, *(key and ascii(key) for key in keys), record.turn, *times, content

    def _read_time(self, text: str) -> tuple[float | None, ...]:
        times = read_time(text)
        self._has_times = True
        self._has_dates = self._has_dates or not CLOCK.fullmatch(text)
        self._dates_differ |= times[0] != times[1]
        if None in times:
            failed = [name for name, time in zip(_DATE_ORDERS, times, strict=True) if time is None]
            self._date_orders = [name for name in self._date_orders if name not in failed]
            if not self._date_orders:
                raise self._unclear(f"{text[:40]!r} is not a time like the others")
        return times

    def _order(self) -> str:
        """As SQL, within a conversation."""
        if not (self._has_times or self._has_turns):
            return "row"
        key = self._time_column() if self._has_times else "turn"
        rises, falls = self._one(_STEPS.format(key))
        if self._has_turns and not (rises or falls):
            rises, falls = self._one(_STEPS.format("turn"))
        rows = "row DESC" if falls > rises else "row"  # for ties, as the file itself runs
        if self._has_turns and not self._one(_TURN_COMES_BACK):
            return f"turn, {key}, {rows}"
        if not self._has_times:  # the numbers start again with each conversation
            return rows
        # Long runs in order are no shuffle: they are other conversations, or other days.
        starts_again = 0 < 4 * min(rises, falls) < rises + falls
        is_safe = (self._are_named and self._has_dates) or self._parents or self._has_turns
        if starts_again and not (is_safe or self._reading.choices.order_column):
            raise self._unclear(
                "the times are in order but for a few jumps, as if conversations or days changed "
                f"there; give {option('conversation_column')}, or {option('order_column')} with "
                "the column to sort by"
            )
        return f"{key}, turn, {rows}"

    def _time_column(self) -> str:
        if len(self._date_orders) == 1 or not self._dates_differ:
            return self._date_orders[0]
        first, second = (
            self._database.execute(_SORTED.format("row", name)) for name in _DATE_ORDERS
        )
        if all(a == b for a, b in zip(first, second, strict=True)):
            return _DATE_ORDERS[0]
        in_file_order = [name for name in _DATE_ORDERS if not min(self._one(_STEPS.format(name)))]
        if len(in_file_order) != 1:
            raise self._unclear(
                "its dates may have the day or the month first; write them as 2024-03-31"
            )
        return in_file_order[0]

    def _link(self) -> bool:
        """Whether the messages have parents. One value alone, such as 0, may stand for none."""
        self._database.execute("CREATE INDEX ids ON said (conversation, id)")
        self._database.execute(_LINKS)
        if not self._one("SELECT 1 FROM links WHERE parent"):
            if len(self._parents) > 1:
                raise self._unclear("no message's parent is among the ids of its conversation")
            return False
        self._database.execute(_FOLLOWING)
        self._database.execute("CREATE INDEX parents ON links (parent)")
        return True

    def _chains(self, order: str) -> Records:
        number, last_name, last_turn = 0, None, None
        query = _SORTED.format("conversation, turn, content", order)
        for name, turn, content in self._database.execute(query):
            number += name != last_name or (None not in (turn, last_turn) and turn < last_turn)
            last_name, last_turn = name, turn
            yield _record(content, str(number))

    def _trees(self) -> Records:
        """A parent with several answers is said again before each."""
        last, (left,) = None, self._one("SELECT count(*) FROM said")
        for root, child, parent, reply, prompt in self._database.execute(_TREES):
            # The trees of a named conversation are held out together.
            named = marshal.loads(reply)[-1]
            conversation = named if type(named) is str else str(root)
            if parent not in (None, last):
                yield _record(prompt, conversation, ROOT)
            yield _record(reply, conversation, ROOT if parent is None else None)
            last, left = child, left - 1
        self._reading.dropped["unpaired"] += left  # each is its own ancestor

    def _one(self, query: str) -> Any:
        return self._database.execute(query).fetchone()

    def _unclear(self, cause: str) -> UnclearData:
        flag = option("order_column", "none")
        return UnclearData(f"{self._reading.name}: {cause}; {flag} takes the rows as they stand")


def _record(content: bytes, conversation: str, parent: str | None = None) -> Record:
    text, speaker, part, _ = marshal.loads(content)
    return Record(text, conversation, speaker=speaker, part=part, parent=parent)
