"""What a caller sees of a run: its progress, and the states from which it can go on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import vqcore._C as _C
from vqcore.ops.ranks import Ranks

Progress = bool | Callable[[str, int], object] | None
State = dict[str, Any]  # tensors and numbers, the same on all ranks


class Checkpoints(Protocol):
    """Going on from any state saved gives the result of a run that never stopped."""

    latest: State | None

    def save(self, state: State) -> None:
        """Called on all ranks. It need not keep every state."""


class Monitor:
    """One made with no arguments watches nothing."""

    def __init__(
        self,
        tell: Callable[[str, int, int], object] | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._tell, self._checkpoints = tell, checkpoints
        self.done = 0  # as last reported

    @property
    def saves(self) -> bool:
        return self._checkpoints is not None

    def report(self, stage: str, done: int, expected: int) -> None:
        self.done = done
        if self._tell:
            self._tell(stage, done, expected)

    def follow(self, stage: str, expected: int, op: Callable[..., Any], *arguments: object) -> Any:
        """Runs an op that takes a whole stage, and reports each of its steps."""
        self.report(stage, 0, expected)
        if not self._tell:
            return op(*arguments)
        return _C.watched(lambda done: self.report(stage, done, expected), op, *arguments, True)

    def save(self, stage: str, **state: Any) -> None:
        if self._checkpoints:
            self._checkpoints.save({"stage": stage, **state})

    def saved(self) -> State | None:
        return self._checkpoints.latest if self._checkpoints else None


@contextmanager
def watching(
    progress: Progress, ranks: Ranks, checkpoints: Checkpoints | None = None
) -> Iterator[Monitor]:
    """The ranks may differ in `progress`. What it raises on one is raised on all."""
    with ranks.together():
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"progress must be True or a function, got {progress!r}")
    is_wanted = any(ranks.gather(progress is True or callable(progress)))
    with ExitStack() as stack:
        draw = _bars(stack) if progress is True else None

        def tell(stage: str, done: int, expected: int) -> None:
            with ranks.together():
                if draw:
                    draw(stage, done, expected)
                elif callable(progress):
                    progress(stage, done)

        yield Monitor(tell if is_wanted else None, checkpoints)


def _bars(stack: ExitStack) -> Callable[[str, int, int], None]:
    """One bar at a time, for the stage that is running."""
    from vqcore.progress import Progress as Display  # rich is slow to import

    display, shown = Display(), ""
    advance: Callable[[str], None]

    def draw(stage: str, done: int, expected: int) -> None:
        nonlocal shown, advance
        if stage != shown or done == 0:
            stack.close()
            shown, advance = stage, stack.enter_context(display.bar(stage, max(expected, 1), done))
            display.say_if_barless(f"{stage}: started")
        elif done <= expected:
            advance(f"step {done}")

    return draw
