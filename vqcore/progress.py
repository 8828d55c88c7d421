"""Progress on standard error: a bar on a terminal, occasional lines anywhere else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, visible: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not visible, markup=False, highlight=False)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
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
        task = self._bars.add_task(label, total=total, completed=done, status="")
        started = last_line = monotonic()
        steps = 0

        def advance(remark: str) -> None:
            nonlocal steps, last_line
            steps += 1
            now = monotonic()
            left = timedelta(seconds=round((now - started) / steps * (total - done - steps)))
            status = f"{(done + steps) / total:4.0%}, {left} left{remark and ', '}{remark}"
            self._bars.update(task, advance=1, status=status)
            if not self._console.is_interactive and now - last_line >= _SECONDS_BETWEEN_LINES:
                self.say(f"{label}: {status.lstrip()}")
                last_line = now

        if outermost:
            self._bars.start()
        try:
            yield advance
        finally:
            self._bars.remove_task(task)
            if outermost:
                self._bars.stop()

    def track(self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        with self.bar(label, len(items)) as advance:
            for item in items:
                yield item
                advance("")
