"""Every way in which pandas saves a table gives the table back."""

from functools import partial

import pytest
from data_files import PAIRS, TEXTS, read_conversations, read_sentences

pd = pytest.importorskip("pandas")

WRITERS = {
    "index.csv": lambda frame: frame.to_csv,
    "plain.csv": lambda frame: partial(frame.to_csv, index=False),
    "excel.csv": lambda frame: partial(frame.to_csv, sep=";", decimal=",", encoding="utf-8-sig"),
    "gaps.csv": lambda frame: partial(frame.to_csv, na_rep="NaN", lineterminator="\r\n"),
    "quoted.csv": lambda frame: partial(frame.to_csv, quoting=1),
    "unicode.txt": lambda frame: partial(frame.to_csv, sep="\t", encoding="utf-16"),
    "lines.jsonl": lambda frame: partial(
        frame.to_json, orient="records", lines=True, date_format="iso"
    ),
    "a.parquet": lambda frame: partial(frame.to_parquet, index=True),
    **{
        f"{orient}.json": lambda frame, o=orient: partial(
            frame.to_json, orient=o, date_format="iso"
        )
        for orient in ("records", "columns", "index", "split", "table")
    },
}
INDEXES = [[0, 1, 2, 3, 4], [7, 3, 9, 1, 5], ["a", "b", "c", "d", "e"]]


@pytest.fixture(params=[*WRITERS, "the frame"])
def saved(request, tmp_path):
    def save(frame):
        if request.param not in WRITERS:
            return frame
        WRITERS[request.param](frame)(tmp_path / request.param)
        return tmp_path / request.param

    return save


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("name", ["text", "0"])
def test_sentences(saved, index, name):
    assert (
        read_sentences(saved(pd.DataFrame({name: [*TEXTS, None]}, index=index, dtype="string")))
        == TEXTS
    )


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("names", [["prompt", "reply"], ["0", "1"]])
def test_pairs(saved, index, names):
    assert read_conversations(saved(pd.DataFrame([*PAIRS, ["Well?", None]], index, names))) == PAIRS


def test_turns_with_float_ids_and_datetimes(saved):
    frame = pd.DataFrame(
        {
            "conversation_id": [1.0, 2.0, 1.0, 2.0],
            "speaker": pd.Categorical(list("AABB")),
            "timestamp": pd.date_range("2024-12-31 23:58", periods=4, freq="min", tz="Europe/Oslo"),
            "text": TEXTS,
        }
    )
    assert read_conversations(saved(frame[::-1])) == [TEXTS[1::2], TEXTS[::2]]


def test_a_named_index_is_a_column(tmp_path):
    frame = pd.DataFrame({"chat_id": [1, 2, 1, 2], "text": TEXTS}).set_index("chat_id")
    frame.to_parquet(tmp_path / "a.parquet")
    for data in frame, tmp_path / "a.parquet":
        assert read_conversations(data) == [TEXTS[::2], TEXTS[1::2]]


@pytest.mark.parametrize("orient", ["index", "split", "records", "table"])
def test_a_series(tmp_path, orient):
    series = pd.Series([*TEXTS, None], dtype="string")
    series.to_json(tmp_path / "a.json", orient=orient)
    assert read_sentences(tmp_path / "a.json") == read_sentences(series) == TEXTS
