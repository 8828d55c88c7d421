"""Which turn answers which, and what is not its words: the same in every format."""

import json
import random
import tracemalloc

import pytest
from data_files import (
    dialogue_report,
    json_lines,
    parquet,
    read_conversations,
    read_pairs,
    read_sentences,
    table,
    write,
)

from vqcore.errors import UserError

TALK = ["Is it ready?", "Not yet.", "When, then?", "At noon.", "Good.", "See you."]


@pytest.fixture(params=["csv", "tsv", "txt", "json", "jsonl", "parquet", "list"])
def saved(request, tmp_path):
    def save(rows):
        cells = [rows[0], *(row.values() for row in rows)]
        writers = {
            "csv": lambda: table(cells),
            "tsv": lambda: table(cells, "\t"),
            "txt": lambda: table(cells, "\t").encode("utf-16"),
            "json": lambda: json.dumps(rows),
            "jsonl": lambda: json_lines(rows),
            "parquet": lambda: parquet(rows),
        }
        kind = request.param
        return rows if kind == "list" else write(tmp_path, {f"a.{kind}": writers[kind]()})

    return save


def turns(column, values, **others):
    rows = enumerate(zip(TALK, values, strict=True))
    return [{**others, "speaker": "AB"[n % 2], column: v, "text": text} for n, (text, v) in rows]


ORDERS = [
    ("turn", range(8, 14)),
    ("Turn Index", [f"turn_{n}" for n in range(8, 14)]),
    ("timestamp", [999_999_997.0 + n for n in range(6)]),
    ("createdAt", [f"2024-03-04T{9 + 2 * n:02}:00:00+0{n}:00" for n in range(6)]),
    ("timestamp", [f"{day}/3/24 9:00" for day in range(9, 15)]),
    (
        "timestamp",
        [
            f"3/4/2024 {t}"
            for t in ("9:00 AM", "11:00 AM", "12:30 PM", "1:00 PM", "2:00 PM", "10:00 PM")
        ],
    ),
    ("date", [f"{month} 4, 2024" for month in ("Jan", "Feb", "Mar", "Apr", "May", "Jun")]),
    ("time", [f"{n}:05" for n in range(7, 13)]),
]


@pytest.mark.parametrize("column, values", ORDERS)
def test_turns_follow_their_column_and_not_the_rows(saved, column, values):
    rows = turns(column, values)
    for order in rows, rows[::-1], [rows[n] for n in (3, 0, 5, 1, 4, 2)]:
        assert read_conversations(saved(order)) == [TALK]
    assert read_conversations(saved(rows[::-1]), order_column="none") == [TALK[::-1]]


@pytest.mark.parametrize(
    "column", ["Date/Time", "Timestamp (UTC)", "create_time", "date_sent", "Turn #", "msg.index"]
)
@pytest.mark.parametrize("group", ["conversation.id", "Convo No.", "dialogue_idx"])
def test_a_usual_name_has_many_spellings(column, group):
    rows = turns(column, range(6), **{group: 1}) + turns(column, range(6), **{group: 2})
    assert read_conversations(rows[::-1]) == [TALK, TALK]


@pytest.mark.parametrize("column", ["parent_msg_id", "parentUuid", "reply_to_message_id"])
def test_so_has_that_of_the_parent(column):
    links = {"a": None, "b": "a", "c": "a", "d": None, "e": "d"}
    rows = [{"id": key, column: parent, "text": key} for key, parent in links.items()]
    assert read_pairs(rows) == [["a", "b"], ["a", "c"], ["d", "e"]]


def test_equal_times_keep_the_way_that_the_file_runs(saved):
    rows = turns("timestamp", [f"2024-03-04 09:0{n // 2}" for n in range(6)])
    assert read_conversations(saved(rows)) == read_conversations(saved(rows[::-1])) == [TALK]


def test_numbers_that_start_again_start_a_conversation(saved):
    rows = turns("turn", [0, 1, 2, 3, 0, 1])
    for order in rows, rows[::-1]:
        assert read_conversations(saved(order)) == [TALK[:4], TALK[4:]]


def test_the_order_may_have_any_name(saved):
    assert read_conversations(saved(turns("when", range(6))[::-1]), order_column="when") == [TALK]


def test_a_date_that_reads_two_ways_goes_by_the_one_that_is_in_order(saved):
    dates = ["11/1/24", "12/1/24", "1/2/24", "2/2/24", "1/3/24", "2/3/24"]
    rows = turns("date", dates, conversation_id=1)
    assert read_conversations(saved(rows[::-1])) == [TALK]
    with pytest.raises(UserError, match=r"day or the month first.*order_column"):
        read_conversations(saved([rows[n] for n in (3, 0, 5, 1, 4, 2)]))


@pytest.mark.parametrize(
    "values, cause",
    [
        (["soon"] * 6, "'soon' is not a time"),
        (["23:57", "23:58", "23:59", "0:00", "0:01", "0:02"], "jumps"),
    ],
)
def test_times_that_give_no_sure_order_stop_it(saved, values, cause):
    with pytest.raises(UserError, match=f"{cause}.*order_column='none'"):
        read_conversations(saved(turns("time", values)))


def test_messages_in_a_list_follow_their_times():
    assert read_conversations([{"messages": turns("timestamp", range(6))[::-1]}]) == [TALK]


@pytest.mark.parametrize(
    "ids", [range(40), [float(n) for n in range(40)], [f"c{n}" for n in range(40)]]
)
def test_chats_that_overlap_lose_no_pair(saved, ids):
    chats = [
        [{"conversation_id": key, "speaker": "A", "text": f"{key} says {n}"} for n in range(4)]
        for key in ids
    ]
    rows = [row for half in (slice(2), slice(2, 4)) for chat in chats for row in chat[half]]
    assert read_conversations(saved(rows)) == [[row["text"] for row in chat] for chat in chats]
    report = dialogue_report(saved(rows))
    assert (report["kept"], report["dropped"]) == (120, {})


@pytest.mark.parametrize("none", [None, 0.0])
def test_each_message_goes_with_its_parent(saved, none):
    rows, expected = [], []
    for n in range(1, 90, 3):
        rows.append({"message_id": n, "parent_id": none, "text": f"Why {n}?"})
        for k in 1, 2:  # with a gap in it, pandas makes a column of floats
            rows.append({"message_id": n + k, "parent_id": float(n), "text": f"So {n + k}."})
            expected.append([f"Why {n}?", f"So {n + k}."])
    assert read_pairs(saved(rows)) == expected
    random.Random(0).shuffle(rows)
    assert sorted(read_pairs(saved(rows))) == sorted(expected)
    # A question is held out with both its answers.
    assert dialogue_report(saved(rows))["parts"] == {"train": 52, "valid": 4, "test": 4}


def test_parents_that_are_missing_or_go_round_make_no_pair():
    links = {"a": None, "b": "t1_a", "c": "b", "d": "gone", "e": "f", "f": "e", "g": "g"}
    rows = [{"id": key, "parent_id": parent, "text": key} for key, parent in links.items()]
    assert read_pairs(rows) == [["a", "b"], ["b", "c"]]
    with pytest.raises(UserError, match="no message's parent"):
        read_pairs([row | {"id": number} for number, row in enumerate(rows)])


def test_in_a_chat_only_a_quoting_message_goes_with_an_earlier_one():
    rows = [{"id": number, "from": "Ann", "text": text} for number, text in enumerate("abcd")]
    rows[2]["reply_to_message_id"] = 0
    assert read_pairs(rows) == [["a", "b"], ["a", "c"], ["c", "d"]]


def test_sorting_takes_no_memory_for_each_row(tmp_path):
    peaks = []
    for count in 600, 600, 3000:  # the first warms the caches
        rows = [("chat_id", "turn", "text"), *((n % 50, -n, "Well? " * 20) for n in range(count))]
        path = write(tmp_path, {"a.csv": table(rows)})
        tracemalloc.start()
        assert dialogue_report(path)["kept"] > 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 60 * 2400  # a further row has over 120 characters


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
@pytest.mark.parametrize("speaker", [{"from": "Ann"}, {"chat_id": 1}])
def test_a_message_in_pieces_is_one_turn(tmp_path, name, speaker):
    pieces = ["please re", {"type": "bold", "text": "ad this"}, " today"]
    rows = [speaker | {"text": pieces}, speaker | {"text": "I did"}]
    as_csv = table([rows[0], *(row.values() for row in rows)])
    path = write(
        tmp_path, {name: {"a.json": json.dumps(rows), "a.csv": as_csv}.get(name, json_lines(rows))}
    )
    assert (
        read_conversations(path) == [read_sentences(path)] == [["please read this today", "I did"]]
    )


@pytest.mark.parametrize("mark", [",", "\t"])
def test_only_an_unquoted_na_is_missing(tmp_path, mark):
    text = 'prompt|reply\n"One?"|NA\n"Two?"|"NA"\nNA|"NA"\n"Four?"|#N/A\nFive?|None\n'
    path = write(tmp_path, {"a.csv": text.replace("|", mark)})
    assert read_conversations(path) == [["Two?", "NA"], ["Five?", "None"]]


def test_the_neighbours_of_a_missing_turn_are_no_pair_but_those_of_a_tool_are(saved):
    rows = [{"speaker": "A", "text": text} for text in ("a", "b", None, "c", None, "x", "d")]
    rows[5]["speaker"] = "tool"
    assert read_pairs(saved(rows)) == [["a", "b"], ["c", "d"]]


@pytest.fixture(params=["srt", "vtt", "ass", "txt"])
def film(request, tmp_path):
    def save(*cues):
        if request.param == "ass":
            events = (
                f"Dialogue: 0,0:00:{n:02}.00,0:00:{n:02}.90,A,,0,0,0,,{t}"
                for n, t in enumerate(cues)
            )
            text = "[Script Info]\n[Events]\n" + "\n".join(e.replace("\n", r"\N") for e in events)
        else:
            times = (f"00:00:{n:02}.000 --> 00:00:{n:02}.900" for n in range(len(cues)))
            text = "".join(f"1\n{t}\n{cue}\n\n" for t, cue in zip(times, cues, strict=True))
        path = write(tmp_path, {f"a.{request.param}": text})
        assert read_conversations(path) == [read_sentences(path)]
        return read_sentences(path)

    return save


@pytest.mark.parametrize("shown", [2, 3])
def test_scrolling_captions_say_each_line_once(film, shown):
    assert film(*("\n".join(TALK[n : n + shown]) for n in range(len(TALK) - shown + 1))) == TALK


def test_growing_captions_say_each_word_once(film):
    assert film("Is it", "Is it ready?", "Is it ready?\nNot", "Not yet.") == TALK[:2]


def test_a_name_may_stand_only_where_the_speaker_changes(film):
    assert film(f"Ann: {TALK[0]}", *TALK[1:3], f"[Bob]: {TALK[3]}", *TALK[4:]) == TALK


def test_a_line_that_is_said_twice_in_a_film_stays(film):
    assert film(*TALK, "No.", "No.\nNever.") == [*TALK, "No.", "No.", "Never."]


def test_a_sentence_goes_on_with_its_speaker(film):
    expected = ["I think that it is ready.", "But we", "Go."]
    cues = [("Ann", "I think that it"), ("Ann", "is ready."), ("Ann", "But we"), ("Bob", "Go.")]
    for form in "{}: {}", "- {}: {}":
        assert film(*(form.format(*cue) for cue in cues)) == expected


def test_a_voice_is_a_speaker(tmp_path):
    cues = "<v Ann>I think that it", "<v.loud Ann>is ready.</v>", "<v Ann>But we\n<v Bob>Go."
    text = "".join(f"00:0{n}.000 --> 00:0{n}.900\n{cue}\n\n" for n, cue in enumerate(cues))
    path = write(tmp_path, {"a.vtt": "WEBVTT\n\n" + text})
    assert read_conversations(path) == [["I think that it is ready.", "But we", "Go."]]


def test_a_rare_label_goes_only_if_it_is_in_capitals(film):
    assert film("MAN (ON TV): Hello.", *TALK, "Look: a boat.") == ["Hello.", *TALK, "Look: a boat."]


@pytest.mark.parametrize(
    "form",
    [
        "3/4/24, 9:0{n} - {name}: {text}",
        "\u200e[04.03.2024, 9:0{n}:00\u202fAM] {name} \U0001f600: {text}",
        "2024-03-04 09:0{n}:00 +1 555 010{k}: {text}",
        "[09:0{n}] <{name}> {text}",
        "{name} (9:0{n} PM): {text}",
        "[00:00:0{n}] {text}",
        "Mon 04.03.24, 09.0{n} - {name}: {text}",
        "2024-03-1{n} - {name}: {text}",
        "{name} 9:0{n} AM: {text}",
        "{name}: {text}",
        "**{name}:** {text}",
        "- {name} (host):{text}",
        "<{name}> {text}",
    ],
)
def test_names_and_times_before_a_line_are_not_its_words(tmp_path, form):
    names = ["Ann", "Bob"] * 3
    lines = [form.format(n=n, k=n % 2, name=names[n], text=text) for n, text in enumerate(TALK)]
    for data in write(tmp_path, {"a.txt": "\n".join(lines)}), lines:
        assert read_conversations(data) == [read_sentences(data)] == [TALK]
    if "{n}" in form:
        assert read_conversations(lines[::-1]) == [TALK]


def test_lines_keep_their_labels_when_the_format_is_given(tmp_path):
    lines = [f"{level}: disk {n} is full." for n, level in enumerate(["Warning", "Error"] * 3)]
    assert read_sentences(write(tmp_path, {"a.txt": "\n".join(lines)}), format="txt") == lines


def test_a_chat_log_has_notices_attachments_and_messages_of_several_lines(tmp_path):
    log = """3/4/24, 9:00 - Messages and calls are end-to-end encrypted. Learn more: here
3/4/24, 9:00 - Ann: Bring:
milk

and tea
3/4/24, 9:01 - Bob: At 9:30: yes.
3/4/24, 9:02 - Ann: <Media omitted>
3/4/24, 9:03 - Bob: Nice.
"""
    expected = [["Bring: milk and tea", "At 9:30: yes."], ["Nice."]]
    assert read_conversations(write(tmp_path, {"a.txt": log})) == expected


@pytest.mark.parametrize("first", [["Ann", "Bob"] * 6, range(12)])
@pytest.mark.parametrize("name", ["a.tsv", "a.txt", "a.json"])
def test_speakers_or_ids_without_a_header_are_not_prompts(tmp_path, first, name):
    rows = list(zip(first, (f"It is {n} now." for n in range(12)), strict=True))
    path = write(tmp_path, {name: json.dumps(rows) if "json" in name else table(rows, "\t")})
    with pytest.raises(UserError, match="text_column"):
        read_conversations(path)
    assert read_conversations(path, text_column=2) == [[text for _, text in rows]]
