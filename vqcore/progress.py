"""Progress on standard error: a bar on a terminal, occasional lines anywhere else."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, visible: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not visible, markup=False, highlight=False)
        self._time_left = bars.TimeRemainingColumn()
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TaskProgressColumn(),
            self._time_left,
            bars.TextColumn("left{task.fields[remark]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            speed_estimate_period=math.inf,  # one step may outlast any window
            get_time=monotonic,
        )

    def say(self, line: str) -> None:
        self._console.out(line)

    def say_if_barless(self, line: str) -> None:
        if not self._console.is_interactive:
            self.say(line)

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
        """Gives a function to call, with a remark, after each step. Bars may nest."""
        outermost = not self._bars.tasks and self._console.is_interactive
        number = self._bars.add_task(label, total=total, completed=done, remark="")
        self._bars.advance(number, 0)  # so that the first step is timed too
        task, last_line = self._bars.tasks[-1], 0.0

        def advance(remark: str) -> None:
            nonlocal last_line
            remark = remark and f", {remark}"
            self._bars.advance(number)
            self._bars.update(number, remark=remark)
            if (now := task.elapsed or 0) - last_line >= _SECONDS_BETWEEN_LINES:
                left = self._time_left.render(task)
                self.say_if_barless(f"{label}: {task.percentage:.0f}%, {left} left{remark}")
                last_line = now

        if outermost:
            self._bars.start()
        try:
            yield advance
        finally:
            self._bars.remove_task(number)
            if outermost:
                self._bars.stop()

    def track(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        with self.bar(label, len(items)) as advance:
            for item in items:
                yield item
                advance("")
