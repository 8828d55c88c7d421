"""The paper's Table 3: a blinded sheet for people to rate, and the scoring of filled ones."""

import csv
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vqcore.errors import UserError, naming_file, option
from vqcore.text.sources.files import read_file_lines

RATED_DECODERS = ("lv", "sample")
RATED_PROMPTS, RATED_REPLIES = 50, 5

_COLUMNS = ("id", "prompt", "reply", "acceptable")
_FORMULA_STARTS = ("=", "+", "-", "@")
_YES, _NO = ("1", "y", "yes", "true"), ("0", "n", "no", "false")
# What a spreadsheet's number format may add to 1 and 0.
_NUMBER_FORMAT = re.compile(r"(?<=^[01])(?:[.,]0+)?(?:e\+0+)?$")
_KEY_VERSION = 1


class Item(NamedTuple):
    prompt_number: int
    decoder: str
    prompt: str
    reply: str


def key_of(sheet: Path) -> Path:
    return sheet.parent / f"{sheet.stem}.key.json"


def write_sheet(sheet: Path, items: list[Item], figures: dict[str, Any], seed: int) -> None:
    """A prompt's rows stay together, in a random order. Only the key tells who wrote which."""
    for path in sheet, key_of(sheet):
        if path.exists():
            raise UserError(f"{path} exists, and ratings may depend on it: choose another name")
    order = np.random.default_rng(seed).permutation(len(items))
    items = sorted((items[index] for index in order), key=lambda item: item.prompt_number)
    # The stamp ties a sheet to its key. The letter keeps a spreadsheet from seeing a number.
    stamp = hashlib.sha256(json.dumps(items).encode()).hexdigest()[:6]
    rows = {f"s{stamp}-{number}": item for number, item in enumerate(items, 1)}

    # Without the byte-order mark, Excel does not read UTF-8.
    with naming_file(sheet), sheet.open("x", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for name, item in rows.items():
            writer.writerow((name, _as_text(item.prompt), _as_text(item.reply), ""))
    key = {
        "format_version": _KEY_VERSION,
        "figures": figures,
        "rows": {name: [item.decoder, item.prompt_number] for name, item in rows.items()},
    }
    with naming_file(key_of(sheet)):
        key_of(sheet).write_text(json.dumps(key) + "\n", encoding="utf-8")


def score_ratings(
    sheets: Sequence[str | Path], *, key: str | Path | None = None, encoding: str = "utf-8"
) -> dict[str, Any]:
    """How many of a prompt's replies were acceptable, from one filled sheet for each rater.

    `key` is the file that was written with the sheet; by default, the first sheet's.
    """
    if isinstance(sheets, str | Path):
        sheets = [sheets]
    if not sheets:
        raise UserError("there is no sheet to score")
    rows, figures = _read_key(Path(key) if key else key_of(Path(sheets[0])))
    ratings = np.array([_read_ratings(Path(sheet), list(rows), encoding) for sheet in sheets])
    decoders, prompts = map(np.array, zip(*rows.values(), strict=True))
    scores = {}
    for decoder, known in figures.items():
        own = decoders == decoder
        accepted = np.array([np.bincount(prompts[own], rater[own]) for rater in ratings])
        scores[decoder] = {
            "mean": accepted.mean().item(),
            "std_over_prompts": accepted.mean(0).std().item(),
            "std_over_raters": accepted.mean(1).std().item() if len(sheets) > 1 else None,
            **known,
        }
    return {"raters": len(sheets), "prompts": len(set(prompts)), "decoders": scores}


def _as_text(cell: str) -> str:
    return "'" + cell if cell.startswith(_FORMULA_STARTS) else cell


def _read_key(path: Path) -> tuple[dict[str, tuple[str, int]], dict[str, Any]]:
    if not path.is_file():
        raise UserError(
            f"{path} does not exist: give the key written with the sheet as {option('key')}"
        )
    try:
        key = json.loads(path.read_bytes())
        if key["format_version"] <= _KEY_VERSION:
            rows = {name: (str(who), int(prompt)) for name, (who, prompt) in key["rows"].items()}
            return rows, {who: dict(key["figures"][who]) for who in RATED_DECODERS}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{path} is not the key of a rating sheet") from None
    raise UserError(f"{path} has a newer format_version than this vqcore reads: upgrade vqcore")


def _read_ratings(path: Path, names: list[str], encoding: str) -> list[bool]:
    """In the order of `names`, however the sheet has been sorted."""
    found: dict[str, bool] = {}
    known = set(names)
    for place, name, rating in _cells(path, encoding):
        if name not in known:
            raise UserError(f"{place}: the id {name[:30]!r} is not in the key")
        if name in found:
            raise UserError(f"{place}: the id {name} comes twice; give each rater a sheet")
        if rating not in _YES + _NO:
            raise UserError(
                f"{place}: acceptable must be yes or no (or 1 or 0), got {rating[:30]!r}"
            )
        found[name] = rating in _YES
    if lacking := [name for name in names if name not in found]:
        raise UserError(f"{path} lacks {len(lacking)} row(s), such as {lacking[0]}")
    return [found[name] for name in names]


def _cells(path: Path, encoding: str) -> Iterator[tuple[str, str, str]]:
    """Each row's place, id and rating. A spreadsheet's delimiter depends on its language."""
    lines = read_file_lines(path, encoding)
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip().lower() for cell in row] for row in reader)
        try:
            header = next((row for row in rows if {"id", "acceptable"} <= set(row)), None)
            if header is None:
                continue
            for row in filter(any, rows):
                cells = dict(zip(header, row, strict=False))
                place = f"{path}, line {reader.line_num}"
                yield (
                    place,
                    cells.get("id", ""),
                    _NUMBER_FORMAT.sub("", cells.get("acceptable", "")),
                )
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}") from None
        return
    raise UserError(f"{path} is not a rating sheet: it needs the columns id and acceptable")
