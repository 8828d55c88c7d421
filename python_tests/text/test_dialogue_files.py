"""Tables, chats and parallel files as the dialogue model reads them."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from data_files import (
    PAIRS,
    REPLIES,
    TEXTS,
    dialogue_report,
    every_packing,
    json_lines,
    numbered_pairs,
    parquet,
    read_conversations,
    table,
    write,
)

from vqcore.errors import UserError
from vqcore.text.choices import Choices
from vqcore.text.corpus.dataset import open_dataset
from vqcore.text.corpus.turns import turns_of
from vqcore.text.sources import files

CHATS = [PAIRS[0] + PAIRS[1], PAIRS[2] + PAIRS[3]]
RECORDS = [{"id": 1, "Question": prompt, "Answer": reply} for prompt, reply in PAIRS]


def messages(chat, role="role", content="content", names=("user", "assistant")):
    turns = [{role: names[number % 2], content: turn} for number, turn in enumerate(chat)]
    return [{role: "system", content: "Be kind."}, *turns]


def labelled(chat, *labels):
    return [f"{labels[number % 2]} {turn}" for number, turn in enumerate(chat)]


def turn_rows(*header):
    rows = [
        (key, "AB"[n % 2], turn) for key, chat in enumerate(CHATS) for n, turn in enumerate(chat)
    ]
    return [header, *rows]


PAIR_FILES = {
    "named.csv": table([("Prompt", "Reply"), *PAIRS]),
    "headless.csv": table(PAIRS, ";"),
    "records.json": json.dumps(RECORDS),
    "answers.jsonl": json_lines({"question": p, "answer": [r, "Or not."]} for p, r in PAIRS),
    "lists.json": json.dumps(PAIRS),
    "records.parquet": RECORDS,
    "two-lines.tsv": table(
        [("prompt", "reply"), *((p.replace(" ", "\n"), r) for p, r in PAIRS)], "\t"
    ),
    "two-lines-no-header.tsv": table([(p, r.replace(" ", "\n\n")) for p, r in PAIRS], "\t"),
    "tab-in-cell.tsv": table([(p.replace(" ", "\t"), r) for p, r in PAIRS], "\t"),
    "source-target.tsv": table([("source", "target"), *PAIRS], "\t"),
    "provenance.csv": table([("source", "instruction", "response"), *(("web", *p) for p in PAIRS)]),
    "labels.tsv": "".join(f"User: {prompt}\tBot: {reply}\n" for prompt, reply in PAIRS),
}
CHAT_FILES = {
    "messages.jsonl": json_lines({"messages": messages(chat)} for chat in CHATS),
    "parts.jsonl": json_lines(
        {"prompt": chat[0], "messages": messages([{"type": "text", "text": t}] for t in chat)}
        for chat in CHATS
    ),
    "shared.json": json.dumps(
        [{"conversations": messages(chat, "from", "value", ("human", "gpt"))} for chat in CHATS]
    ),
    "dialog.jsonl": json_lines({"dialog": chat, "act": [1, 2, 1, 2]} for chat in CHATS),
    "messages.parquet": [{"messages": messages(chat)} for chat in CHATS],
    "as-json.csv": table([("messages",), *((json.dumps(messages(chat)),) for chat in CHATS)]),
    "as-python.csv": table([("id", "dialog"), *((1, repr(chat)) for chat in CHATS)]),
    "as-numpy.csv": table([("dialog",), *((str(np.array(chat)),) for chat in CHATS)]),
    "numpy-messages.csv": table([("chat",), *((str(np.array(messages(c))),) for c in CHATS)]),
    "speakers.csv": table(turn_rows("Conversation ID", "Speaker", "Text")),
    "script.tsv": table(turn_rows("scene", "character", "dialogue"), "\t"),
    "roles.txt": "\n\n".join(
        "\n".join(["System: Be kind.", *labelled(chat, "User:", "\x1b[1mBot:\x1b[0m")])
        for chat in CHATS
    ),
    "names.txt": "\n\n".join("\n".join(labelled(chat, "Anna:", "Mr. Ames:\t")) for chat in CHATS),
}


@pytest.mark.parametrize("name", [*PAIR_FILES, *CHAT_FILES])
def test_a_file_gives_its_turns_however_it_is_saved_or_packed(tmp_path, name):
    content = (PAIR_FILES | CHAT_FILES)[name]
    for data in every_packing(tmp_path, name, parquet(content) if ".parquet" in name else content):
        assert read_conversations(data) == (PAIRS if name in PAIR_FILES else CHATS), data


@pytest.mark.parametrize("names", [("input", "output"), ("context", "response")])
@pytest.mark.parametrize("suffix", ["jsonl", "tsv", "csv"])
def test_an_instruction_comes_before_its_input(tmp_path, names, suffix):
    header = ("instruction", *names)
    rows = [(f"Name {n}.", "Be brief." if n % 5 < 2 else "", f"It is {n}.") for n in range(300)]
    content = json_lines(dict(zip(header, row, strict=True)) for row in rows)
    if suffix != "jsonl":
        content = table([header, *rows], "," if suffix == "csv" else "\t")
    path = write(tmp_path, {f"a.{suffix}": content})
    assert read_conversations(path)[1:3] == [
        ["Name 1. Be brief.", "It is 1."],
        ["Name 2.", "It is 2."],
    ]
    report = dialogue_report(path)
    assert (report["kept"], report["dropped"]) == (300, {})


def test_a_table_of_speakers_gives_neighbouring_lines(tmp_path):
    path = write(
        tmp_path, {"a.tsv": table([row[1:] for row in turn_rows("", "speaker", "text")], "\t")}
    )
    assert read_conversations(path) == [CHATS[0] + CHATS[1]]


@pytest.mark.parametrize(
    "rows, choices, expected",
    [
        (
            [("n", "out", "in"), *((1, r, p) for p, r in PAIRS)],
            {"prompt_column": "IN", "reply_column": "out"},
            PAIRS,
        ),
        (
            [("context", "ask", "answer"), *(("x", *p) for p in PAIRS)],
            {"prompt_column": "ask"},
            PAIRS,
        ),
        ([(1, *pair) for pair in PAIRS], {"prompt_column": 2, "reply_column": 3}, PAIRS),
        (
            [("n", "log"), *((1, json.dumps(c)) for c in CHATS)],
            {"conversation_column": "log"},
            CHATS,
        ),
        (
            turn_rows("call", "who", "said"),
            {"conversation_column": "call", "text_column": "said"},
            CHATS,
        ),
        (
            [("n", "dialogue"), *((1, "\n".join(c)) for c in CHATS)],
            {"turn_separator": r"\n"},
            CHATS,
        ),
    ],
)
def test_options_settle_what_would_otherwise_stop(tmp_path, rows, choices, expected):
    path = write(tmp_path, {"a.csv": table(rows)})
    assert read_conversations(path, **choices) == expected
    if rows[0][0] != "context":  # which has usual names for both sides
        with pytest.raises(UserError, match=next(iter(choices))):
            read_conversations(path)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_two_columns_that_could_be_the_prompt_stop_it(tmp_path, suffix):
    records = [{"context": "Long ago.", "question": p, "answer": r} for p, r in PAIRS]
    path = write(tmp_path, {f"a.{suffix}": as_format(suffix, records)})
    with pytest.raises(UserError, match=r"'context', 'question', 'answer'.*prompt_column"):
        read_conversations(path)
    assert read_conversations(path, prompt_column="question") == PAIRS


def test_a_first_row_that_may_be_a_header_stops_it(tmp_path):
    path = write(tmp_path, {"a.tsv": table([("left", "right"), *numbered_pairs(30)], "\t")})
    with pytest.raises(UserError, match=r"'left', 'right' may be a header.*header=False"):
        dialogue_report(path)
    assert dialogue_report(path, header=False)["kept"] == 31
    assert dialogue_report(path, header=True, prompt_column=1, reply_column=2)["kept"] == 30
    assert dialogue_report(path, prompt_column="left", reply_column="right")["kept"] == 30


def test_quotation_marks_in_a_tsv_do_not_join_its_rows(tmp_path):
    pairs = [["Well?", '"Go on'], ["And then?", 'and stop."'], ['"No', 'never."'], ['"A" is', "B"]]
    path = write(tmp_path, {"a.tsv": "".join(f"{prompt}\t{reply}\n" for prompt, reply in pairs)})
    assert read_conversations(path) == pairs


@pytest.mark.parametrize(
    "source, target",
    [
        ("train.source.txt", "train.target.txt"),
        ("train.src", "train.tgt"),
        ("source/a.txt", "target/a.txt"),
    ],
)
def test_parallel_files_give_line_n_with_line_n(tmp_path, source, target):
    sides = {source: ["Unanswered.", "", *TEXTS], target: ["", "", *REPLIES, "", ""]}
    folder = write(tmp_path / "both", {name: "\n".join(lines) for name, lines in sides.items()})
    archive = shutil.make_archive(str(tmp_path / "both"), "gztar", folder)
    for data in folder, archive, *([folder / source] if "/" not in source else []):
        assert read_conversations(data) == PAIRS
    write(folder, {target: "\n".join(REPLIES)})
    with pytest.raises(UserError, match=r"line 5: .* same number of lines"):
        read_conversations(folder)


def test_the_replies_are_part_of_what_identifies_parallel_files(tmp_path):
    digests = set()
    for reply in "Yes.", "No.":
        write(tmp_path, {"a.source": "Well?", "a.target": reply})
        with open_dataset(tmp_path, Choices(), for_pairs=True) as dataset:
            digests.add(dataset.sha256)
    assert len(digests) == 2
    write(tmp_path, {"b.source": "Well?"})
    with pytest.raises(UserError, match=r"b\.source has no file of replies"):
        read_conversations(tmp_path)


@pytest.mark.parametrize(
    "name, mark, flag",
    [
        ("a.txt", " __eou__ ", "__eou__"),
        ("a.txt", "\t", "tab"),
        ("a.txt", "\t", r"\t"),
        ("a.tsv", "\t", "\t"),
        ("a.txt", " </s> ", "</s>"),
    ],
)
def test_a_conversation_a_line_needs_its_mark(tmp_path, name, mark, flag):
    path = write(tmp_path, {name: "".join(mark.join([*chat, "\n"]) for chat in CHATS)})
    assert read_conversations(path, turn_separator=flag) == CHATS
    write(tmp_path, {"b.csv": PAIR_FILES["named.csv"]})
    for data in path, tmp_path:
        with pytest.raises(UserError, match="turn_separator"):
            read_conversations(data)


def test_marks_in_a_column_of_text_are_noticed_too(tmp_path):
    path = write(tmp_path, {"a.jsonl": json_lines({"text": " __eou__ ".join(c)} for c in CHATS)})
    assert read_conversations(path, turn_separator="__eou__") == CHATS
    with pytest.raises(UserError, match="turn_separator='__eou__'"):
        read_conversations(path, text_column="text")


def test_marks_and_labels_that_are_not_the_rule_stay(tmp_path):
    lines = ["MAN: Who's there? </s>", "Note: nobody. </s>", *TEXTS, "User: me"]
    assert read_conversations(write(tmp_path, {"a.txt": "\n".join(lines)})) == [lines]
    path = write(tmp_path, {"b.txt": "Who\tis it?\nIt\tis me.\n"})
    assert read_conversations(path, turn_separator=r"\n") == [["Who is it?", "It is me."]]


def test_prose_becomes_turns(tmp_path):
    path = write(tmp_path, {"a.txt": "\n\n".join(" ".join(chat) for chat in CHATS)})
    assert read_conversations(path, split_sentences=True) == CHATS


def test_files_without_words_are_skipped_and_named(tmp_path, caplog):
    text = "".join(f"{prompt} __eou__ {reply} __eou__\n" for prompt, reply in numbered_pairs(40))
    labels = {"acts.txt": "2 1 3 2 1\n" * 40, "topics.txt": "1\t4\n" * 40}
    folder = write(tmp_path / "daily", {"text.txt": text, **labels})
    archive = shutil.make_archive(str(folder), "zip", folder)
    report = dialogue_report(archive, turn_separator="__eou__")
    assert (report["kept"], report["dropped"]) == (40, {})
    assert report["skipped"] == [f"{archive}/{name}" for name in labels]
    assert "acts.txt" in caplog.text
    assert read_conversations(folder / "acts.txt") == [["2 1 3 2 1"] * 40]  # they may be word ids


def test_every_row_is_kept_or_counted(tmp_path):
    good = [{"prompt": prompt, "reply": reply} for prompt, reply in numbered_pairs(20)]
    bad = [
        {"prompt": "Well?", "reply": None},
        {"prompt": "", "reply": "Yes."},
        {"prompt": "Well?"},
        {"prompt": "a " * 51, "reply": "Yes."},
        {"prompt": "Well?", "reply": "[sighs]"},
        {
            "messages": [
                {"role": "System", "content": "Be kind."},
                {"role": "user", "content": "Hi"},
            ]
        },
    ]
    report = dialogue_report(write(tmp_path, {"a.jsonl": json_lines(good + bad)}))
    counts = {"empty": 2, "missing_column": 1, "too_long": 1, "no_words": 1, "system_messages": 1}
    assert (report["kept"], report["dropped"]) == (20, {**counts, "unpaired": 3})


def as_format(suffix, records):
    if suffix in ("csv", "tsv"):
        rows = [records[0], *(record.values() for record in records)]
        return table(rows, "," if suffix == "csv" else "\t")
    return {"json": json.dumps, "jsonl": json_lines, "parquet": parquet}[suffix](records)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_records_are_read_in_memory_that_does_not_grow(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 1024)
    peaks = []
    for count in 600, 600, 3000:  # the first warms the caches
        records = [{"prompt": "Well?\nGo on." * 9, "reply": "Yes."}] * count
        path = write(tmp_path, {f"a.{suffix}": as_format(suffix, records)})
        with open_dataset(path, Choices(), for_pairs=True) as dataset:
            tracemalloc.start()
            (file,) = dataset.files
            assert sum(1 for _ in turns_of(file.records(), file.reading)) == 2 * count
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] - peaks[1] < 20 * 2400  # a further row has over 100 characters


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_a_record_has_the_limit_of_a_line(tmp_path, suffix):
    def read(size):
        records = [{"prompt": "a" * size, "reply": "Yes."}]
        return read_conversations(write(tmp_path, {f"a.{suffix}": as_format(suffix, records)}))

    assert len(read(1_000_000)[0][0]) == 1_000_000
    with pytest.raises(UserError, match="over the limit of 1,048,576 characters"):
        read(1 << 20)


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_parquet_counts_as_packed(tmp_path, use_dictionary):
    records = [{"prompt": "a" * 1000, "reply": "Yes."}] * 1500
    path = write(tmp_path, {"a.parquet": parquet(records, use_dictionary=use_dictionary)})
    assert path.stat().st_size < 1 << 17
    with pytest.raises(UserError, match="past the limit of 1 MiB: raise max_unpacked_mib"):
        read_conversations(path, limit=1)
    assert len(read_conversations(path, limit=2)) == 1500
