"""Tables, subtitles and prose as the sentence model reads them."""

import json
import os
import textwrap

import pytest
from data_files import (
    REPLIES,
    TEXTS,
    every_packing,
    json_lines,
    parquet,
    read_conversations,
    read_sentences,
    sentence_report,
    table,
    write,
)

from vqcore.errors import UserError
from vqcore.text.corpus import prose
from vqcore.text.sources import files

ROWS = [(117 + number, text, "pos") for number, text in enumerate(TEXTS)]
HEADER = ("id", "text", "label")
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
BY_COLUMN = {"id": {"0": 7, "1": 8, "2": 9, "3": 3}, "text": dict(enumerate(TEXTS))}
FILES = {
    "commas.csv": table([HEADER, *ROWS]),
    "semicolons.csv": table([HEADER, *ROWS], ";"),
    "breaks.csv": table([HEADER, *((n, text.replace(" ", "\n"), tag) for n, text, tag in ROWS)]),
    "titled.csv": table([("Reviews, May", "", ""), (), HEADER, *ROWS]),
    "excel.csv": "sep=;\n"
    + table([("", "Text", ""), *((n, text, "") for n, text, _ in ROWS)], ";"),
    "joined.csv": table([HEADER, *ROWS[:2], ("", "", ""), HEADER, *ROWS[2:]]),
    "one-column.csv": table([("Sentence",), *zip(TEXTS)]),
    "unquoted.csv": "\n".join(["text", *TEXTS]),
    "lines.csv": "\n".join(TEXTS),
    "quoted.csv": table(zip(TEXTS)),
    "headless.csv": table(ROWS),
    "labelled.tsv": table([("sentence", "label"), *(row[1:] for row in ROWS)], "\t"),
    "headless.tsv": "".join(f"{text}\tcomment\n" for text in TEXTS),
    "fenced.tsv": "```tsv\n"
    + table([("text", "id"), *((text, 1) for text in TEXTS)], "\t")
    + "```",
    "write-table.csv": '"text" "n"\n'
    + "".join(
        f'"{n}" {json.dumps(t, ensure_ascii=False)} NA\n' if n else '"0" NA 1\n'
        for n, t in enumerate([0, *TEXTS])
    ),
    "r-vector.csv": table([("", "x"), *enumerate(TEXTS, 1)]),
    "markdown.csv": "| id | text |\n|---|---|\n" + "".join(f"| 1 | {text} |\n" for text in TEXTS),
    "records.jsonl": json_lines(RECORDS),
    "records.json": json.dumps(RECORDS, indent=2),
    "chat.jsonl": json_lines([{"messages": [{"role": "user", "content": t} for t in TEXTS]}]),
    "strings.json": json.dumps(TEXTS),
    "lines.json": json_lines(RECORDS),
    "wrapped.json": json.dumps({"version": 2, "tags": ["a"], "data": RECORDS}),
    "by-column.json": json.dumps(BY_COLUMN),
    "by-index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": HEADER, "index": [0, 1, 2, 3], "data": ROWS}),
    "lists.json": json.dumps({"id": [1, 2, 3, 4], "text": TEXTS}),
    "records.parquet": RECORDS,
    "film.xml": "<document>" + "".join(f"<s>- {text}</s>" for text in TEXTS) + "</document>",
}
NOT_TOLD_BY_CONTENT = ("film.xml", "records.parquet", "quoted.csv")
STORY = [*TEXTS, "Dr. Ames paid $3.50 for a well-known map of the U.S. in May.", *REPLIES]


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_text_however_it_is_saved_or_packed(tmp_path, name):
    content = parquet(FILES[name]) if name.endswith(".parquet") else FILES[name]
    for data in every_packing(tmp_path, name, content):
        assert read_sentences(data) == TEXTS, data


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_plain_lines_under_a_tables_name_keep_their_quotes(tmp_path, name):
    lines = ['"Go on."', *TEXTS, '"Never', 'again."']
    assert read_sentences(write(tmp_path, {name: "\n".join(lines)})) == lines


def test_opus_gives_the_sentences_that_dialogue_reads_and_one_upload_of_a_film(tmp_path):
    xml = "<d><s><w>Not</w><w>yet</w><w>.</w></s><s>We have<time/>time.</s></d>"
    write(tmp_path, {"1999/7/1.xml": xml, "1999/7/2.xml": xml})
    assert read_sentences(tmp_path) == ["Not yet .", "We have time."]
    assert read_conversations(tmp_path / "1999/7/1.xml") == [read_sentences(tmp_path)]


@pytest.mark.parametrize("read_ahead", [1, 7, 50])
def test_json_may_be_cut_anywhere_as_it_is_read(tmp_path, monkeypatch, read_ahead):
    monkeypatch.setattr(files, "_CHUNK_BYTES", read_ahead)
    records = [{**record, "score": float("nan"), "ok": True} for record in RECORDS]
    assert read_sentences(write(tmp_path, {"a.json": json.dumps(records, indent=1)})) == TEXTS


@pytest.mark.parametrize("name", ["EN", "2", 2])
def test_a_column_is_chosen_by_name_or_number(tmp_path, name):
    records = [{"text": "no", "en": text} for text in TEXTS]
    assert (
        read_sentences(write(tmp_path, {"a.jsonl": json_lines(records)}), text_column=name) == TEXTS
    )
    rows = [("text", "en"), *(record.values() for record in records)]
    assert read_sentences(write(tmp_path, {"a.csv": table(rows)}), text_column=name) == TEXTS


def test_a_nested_field_has_a_dotted_name(tmp_path):
    records = [{"translation": {"de": "Nein.", "en": text}, "image": b"\xff"} for text in TEXTS]
    path = write(tmp_path, {"a.parquet": parquet(records)})
    assert read_sentences(path, text_column="translation.en") == TEXTS


@pytest.mark.parametrize(
    "name, content, columns",
    [
        (
            "a.csv",
            table([("id", "left", "right"), *((1, t, t) for t in TEXTS)]),
            "'id', 'left', 'right'",
        ),
        (
            "a.csv",
            table([("Text", "sentence"), *zip(TEXTS, TEXTS, strict=True)]),
            "'Text', 'sentence'",
        ),
        (
            "a.csv",
            table([("text", "text"), *zip(TEXTS, TEXTS, strict=True)]),
            r"'text', 'text \(2\)'",
        ),
        ("a.tsv", table(zip(TEXTS, REPLIES, strict=True), "\t"), "no header: '1', '2'"),
        ("a.jsonl", json_lines([{"a": "One two.", "\x1b[2J": "Three."}]), r"'a', '\\x1b\[2J'"),
    ],
    ids=range(5),
)
def test_an_unclear_table_stops_with_its_columns_and_the_option(tmp_path, name, content, columns):
    write(tmp_path, {name: content, "b.csv": FILES["commas.csv"]})
    for data in tmp_path / name, tmp_path:
        with pytest.raises(UserError, match=f"{name}.*{columns}.* text_column"):
            read_sentences(data)


@pytest.mark.parametrize(
    "name, content, choices, cause",
    [
        ("a.csv", FILES["commas.csv"], {"text_column": "txet"}, "'txet' is not there.*'text'"),
        ("a.txt", "One.\n", {"text_column": "text"}, "text_column is for tables"),
        ("a.txt", "One.\n", {"split_sentences": "no"}, "must be of type bool"),
        ("a.csv", 'id,text\n1,Fine.\n2,"Never closed\n3,Lost.\n', {}, "line 3: not valid CSV"),
        ("a.csv", "id,text\n1,Oh no, a comma.\n", {}, "line 2: found 3 column.*in quotes"),
        ("a.csv", "id,text\n1,\n", {}, "expected text in 'text'"),
        ("a.csv", "id,text\n1,café".encode("cp1252"), {}, "needs encoding"),
        ("a.json", '["Hi."]'.encode("utf-16-le"), {}, "needs encoding"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', {}, "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}', {}, "not valid JSON"),
        ("a.json", "[" * 100_000, {}, "not valid JSON"),
        ("a.json", '["a"]\n["b"]', {}, "give format='jsonl'"),
        ("a.parquet", "version https://git-lfs", {}, "cannot read .* as Parquet"),
    ],
    ids=range(13),
)
def test_a_mistake_is_named(tmp_path, name, content, choices, cause):
    with pytest.raises(UserError, match=cause):
        read_sentences(write(tmp_path, {name: content}), **choices)


@pytest.mark.parametrize("layout", ["wrapped", "narrow", "a paragraph a line", "cells"])
def test_prose_is_split_when_asked_and_otherwise_stops_it(tmp_path, layout):
    paragraphs = ["Chapter One", " ".join(STORY * 2), " ".join(STORY)]
    layouts = {
        "wrapped": {"a.txt": "\n\n".join(textwrap.fill(text, 70) for text in paragraphs)},
        "narrow": {"a.txt": "\n".join(textwrap.fill(text, 48) for text in paragraphs)},
        "a paragraph a line": {"a.txt": "\n".join(paragraphs)},
        "cells": {"a.csv": table([("text",), *zip(paragraphs)])},
    }
    path = write(tmp_path, layouts[layout])
    assert read_sentences(path, split_sentences=True) == ["Chapter One", *STORY * 3]
    with pytest.raises(UserError, match=r"split_sentences=True to split.*split_sentences=False"):
        read_sentences(path)
    assert read_sentences(path, split_sentences=False)[0] == "Chapter One"
    if layout != "cells":
        with pytest.raises(UserError, match="split_sentences=True"):
            read_conversations(path)


def test_short_reviews_and_messages_without_a_full_stop_are_not_prose(tmp_path):
    reviews = [f"A fine ferry. I would take number {n} again." for n in range(9)]
    assert read_sentences(write(tmp_path, {"a.csv": table(zip(["review", *reviews]))})) == reviews
    messages = ["so late. Ferry gone", *(f"ferry {n} lol" for n in range(9))]
    assert read_sentences(write(tmp_path, {"a.txt": "\n".join(messages)})) == messages


def test_prose_without_blank_lines_is_handed_on_in_pieces(monkeypatch):
    monkeypatch.setattr(prose, "_LONGEST_PARAGRAPH", 150)
    lines = iter(textwrap.wrap(" ".join(STORY * 60), 70))
    found = prose.split_prose(lines)
    assert [next(found) for _ in STORY * 9] == STORY * 9
    assert next(lines, None) is not None


@pytest.mark.parametrize("lines", [STORY, ["the rate fell N % to N", "mr. ames said no"]])
def test_a_sentence_a_line_gets_no_warning(tmp_path, caplog, lines):
    assert read_sentences(write(tmp_path, {"a.txt": "\n".join(lines)})) == lines
    assert not caplog.text


@pytest.mark.parametrize("name", [name for name in FILES if name not in NOT_TOLD_BY_CONTENT])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_named_as_text_is_read_as_what_it_is(tmp_path, name, encoding):
    assert read_sentences(write(tmp_path, {"a.txt": FILES[name].encode(encoding)})) == TEXTS


def test_every_row_is_kept_or_counted(tmp_path):
    good = [{"text": f"Line {number}."} for number in range(20)]
    bad = [{"text": None}, {"text": " "}, {"text": float("nan")}, {"id": 1}, {"text": "a " * 101}]
    report = sentence_report(write(tmp_path, {"a.jsonl": json_lines(bad + good)}), max_sentences=10)
    assert report["kept"] == 12
    assert report["dropped"] == {"too_long": 1, "empty": 3, "missing_column": 1, "not_in_subset": 8}


def test_a_pipe_is_read_once():
    output, entry = os.pipe()
    os.write(entry, "\n".join(TEXTS).encode())
    os.close(entry)
    assert read_sentences(f"/dev/fd/{output}") == TEXTS
    os.close(output)


def test_a_book_is_noticed_among_many_plain_lines(tmp_path):
    write(tmp_path, {"book.txt": f"{' '.join(STORY)}\n" * 3, "lines.txt": "Go on.\n" * 99})
    with pytest.raises(UserError, match=r"book\.txt looks like paragraphs"):
        read_sentences(tmp_path)


def test_a_column_may_be_chosen_in_a_folder_that_also_has_plain_text(tmp_path):
    write(tmp_path, {"a.txt": "\n".join(TEXTS), "b.csv": table([("n", "en"), *enumerate(REPLIES)])})
    assert read_sentences(tmp_path, text_column="en") == TEXTS + REPLIES
