"""The account of what was read, which each trainer gives before it trains."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

log = logging.getLogger(__name__)

Report = dict[str, Any]  # as `train` prints it in JSON

_NAMES_SHOWN = 5
_REASONS = {
    "above_header": "row(s) above a header",
    "repeated_header": "repeated header(s)",
    "missing_column": "record(s) without the columns",
    "empty": "row(s) or message(s) with no text",
    "system_messages": "system or tool message(s)",
    "further_replies": "further replies to one prompt",
    "no_words": "line(s) with nothing spoken",
    "too_long": "sentence(s) over the length limit",
    "unpaired": "sentence(s) left with no neighbour",
    "repeated_films": "file(s) or conversation(s) that came before",
    "broken_files": "unreadable file(s)",
    "other_parts": "row(s) of a part that is not train, valid or test",
    "between_parts": "pair(s) between two parts",
    "not_in_subset": "sentence(s) outside the random subset",
}


def log_dropped(dropped: Mapping[str, int]) -> None:
    for reason, count in dropped.items():
        if count:
            log.warning("left out %d %s", count, _REASONS[reason])


def make_report(
    account: Report,
    parts: Mapping[str, int],
    split: str,
    dropped: Mapping[str, int],
    words: int,
    unknown_share: float,
    examples: list[Any],
) -> Report:
    """`account` says which files were read and skipped."""
    return account | {
        "kept": sum(parts.values()),
        "parts": dict(parts),
        "split": split,
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "words": words,
        "unknown_share": unknown_share,
        "examples": examples,
    }


def example_places(size: int) -> list[int]:
    """The first, the middle and the last, since a fault may begin anywhere."""
    return sorted({0, size // 2, size - 1})


def report_lines(report: Report) -> list[str]:
    return [printable(f"{topic:<8} {text}") for topic, text in _topics(report)]


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def printable(text: str) -> str:
    """With line breaks and control characters spelt out, so that a terminal only shows them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _topics(report: Report) -> Iterator[tuple[str, str]]:
    alike = defaultdict(list)
    for file in report["files"]:
        columns = f"; column(s) {', '.join(file['columns'])}" if file["columns"] else ""
        alike[file["format"] + columns].append(file["name"])
    for how, names in alike.items():
        yield "read", f"{some_of(names)} ({how})"
    if report["skipped"]:
        yield "skipped", some_of(report["skipped"])
    are_pairs = not isinstance(report["examples"][0], str)
    sizes = ", ".join(f"{size:,} {name}" for name, size in report["parts"].items())
    unit = "pairs" if are_pairs else "sentences"
    yield "kept", f"{report['kept']:,} {unit}: {sizes} ({report['split']})"
    dropped = (f"{count:,} {_REASONS[reason]}" for reason, count in report["dropped"].items())
    yield "dropped", "; ".join(dropped) or "nothing"
    yield "words", f"{report['words']:,}; {report['unknown_share']:.1%} of the tokens are <unk>"
    for example in report["examples"]:
        yield "example", "  ->  ".join(example) if are_pairs else example
