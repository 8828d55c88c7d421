"""A time as people and programs write it, as a number that sorts."""

import re
import warnings
from contextlib import suppress
from datetime import datetime, timezone

from dateutil import parser

from vqcore.text.formats.cells import NUMBER

CLOCK = re.compile(r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?:\s?[ap]\.?m\.?)?", re.IGNORECASE)

_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)[./-](\d\d?)[./-]\d{2,4}\b")
_DOT_IN_CLOCK = re.compile(r"(?<!:\d\d)\.(?=\d\d\b)")  # 9.30, but not 9:30:00.25
_START = datetime(2000, 1, 1)


def read_time(text: str) -> tuple[float | None, float | None]:
    """With the month first in a date such as 3/4/24, and with the day first. None if it is none."""
    if NUMBER.fullmatch(text):
        return (float(text.replace(",", ".")),) * 2
    if found := _DAY_AND_MONTH.search(text):
        first, second = int(found[1]), int(found[2])
        text = text[: found.end()] + _DOT_IN_CLOCK.sub(":", text[found.end() :])
        return (
            _seconds(text, day_first=False) if first <= 12 else None,
            _seconds(text, day_first=True) if second <= 12 else None,
        )
    if CLOCK.fullmatch(text) and not text.lower().rstrip(".").endswith("m"):  # maybe past 24 hours
        places = reversed(text.replace(",", ".").split(":"))
        return (sum(float(place) * 60**power for power, place in enumerate(places)),) * 2
    return (_seconds(text, day_first=False),) * 2


def _seconds(text: str, day_first: bool) -> float | None:
    moment = None
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)  # far quicker
    with suppress(ValueError, OverflowError, Warning), warnings.catch_warnings():
        warnings.simplefilter("ignore", parser.UnknownTimezoneWarning)
        moment = moment or parser.parse(text, dayfirst=day_first, default=_START)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    return None
