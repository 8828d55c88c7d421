"""No layout lets held-out text into training or the vocabulary, and no file is lost in silence."""

import json
import shutil
from pathlib import Path

import pytest
from data_files import (
    dialogue_report,
    json_lines,
    numbered_pairs,
    parquet,
    read_parts,
    sentence_report,
    table,
    write,
)

from vqcore import dialogue, sentences
from vqcore.cli import main
from vqcore.errors import UserError

TRAINING, TEST = numbered_pairs(40), [(f"Zebra {n}?", f"Yak {n}.") for n in range(7)]
both_models = pytest.mark.parametrize("report_of", [sentence_report, dialogue_report])


def saved(name, pairs, parts=None):
    rows = [{"text": p, "prompt": p, "reply": r} for p, r in pairs]
    rows = [row | {"Split": part} for row, part in zip(rows, parts, strict=True)] if parts else rows
    cells, turns = [rows[0], *(row.values() for row in rows)], [t for pair in pairs for t in pair]
    times = (f"00:{n // 60:02}:{n % 60:02}" for n in range(len(turns)))
    cues = (f"1\n{t},000 --> {t},900\n{turn}\n\n" for t, turn in zip(times, turns, strict=True))
    return {
        ".csv": lambda: table(cells),
        ".tsv": lambda: table(cells, "\t"),
        ".json": lambda: json.dumps(rows),
        ".jsonl": lambda: json_lines(rows),
        ".parquet": lambda: parquet(rows),
        ".srt": lambda: "".join(cues),
        ".xml": lambda: "<d>" + "".join(f"<s>{turn}</s>" for turn in turns) + "</d>",
    }.get(Path(name).suffix, lambda: "".join(f"{p}\n{r}\n\n" for p, r in pairs))()


def assert_kept_apart(report, part="test"):
    assert report["parts"][part] in (7, 13, 14)  # rows, a film's pairs, or lines
    assert report["split"].startswith("as given")
    # <eos>, <unk>, the numbers, and: when is ferry ? at , i hope .
    assert report["words"] <= 2 + 40 + 9 and "zebra" not in str(report["examples"])


@both_models
@pytest.mark.parametrize("ending", ["txt", "csv", "tsv", "json", "jsonl", "parquet", "srt", "xml"])
def test_train_and_test_alone_are_kept_apart_in_every_format(tmp_path, report_of, ending):
    names = {f"train.{ending}": TRAINING, f"test.{ending}": TEST}
    write(tmp_path, {name: saved(name, pairs) for name, pairs in names.items()})
    assert_kept_apart(report_of(tmp_path))


@both_models
@pytest.mark.parametrize(
    "training, held_out, part",
    [
        ("train.txt", "dev.txt", "valid"),
        ("Train.txt", "Val.txt", "valid"),
        ("a/b/train/1.txt", "a/b/validation/1.txt", "valid"),
        ("wiki.train", "wiki.test", "test"),
        ("train_data/a.txt", "test-clean/a.txt", "test"),
        ("trainset.txt", "testing.csv", "test"),
        ("Training data.txt", "Test data.txt", "test"),
        ("my_test_corpus/train.txt", "my_test_corpus/test.txt", "test"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001-8a3f.jsonl", "test"),
        ("corpus.txt", "test.txt", "test"),
        ("reviews.txt", "reviews_test.txt", "test"),
        ("a.txt", "test/a.txt", "test"),
        ("ReviewsTrain.txt", "ReviewsTest.txt", "test"),
        ("corpus.txt", "Test set.txt", "test"),
        ("train.txt", "held-out.txt", "test"),
        ("dev/corpus.txt", "dev/my_holdout.txt", "test"),
    ],
)
def test_every_way_to_name_a_part(tmp_path, report_of, training, held_out, part):
    files = {training: saved(training, TRAINING), held_out: saved(held_out, TEST), "README": "Hi."}
    folder = write(tmp_path / "folder", files)
    for data in folder, shutil.make_archive(str(tmp_path / "packed"), "gztar", folder):
        assert_kept_apart(report_of(data), part)


@both_models
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_each_part_may_be_an_archive(tmp_path, report_of, kind):
    for part, pairs in ("train", TRAINING), ("test", TEST):
        write(tmp_path / part, {"a.txt": saved("a.txt", pairs)})
        shutil.make_archive(str(tmp_path / "both" / part), kind, tmp_path / part)
    assert_kept_apart(report_of(tmp_path / "both"))


@both_models
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.jsonl", "a.parquet"])
def test_a_column_names_the_part_of_each_row(tmp_path, report_of, name):
    pairs = [*TRAINING[:20], *TEST, *TRAINING[20:], ("Other?", "Yes.")]
    parts = ["train"] * 20 + ["TEST"] * 7 + ["train"] * 20 + ["unsupervised"]
    report = report_of(write(tmp_path, {name: saved(name, pairs, parts)}))
    assert_kept_apart(report)
    assert report["dropped"] == {"other_parts": 1}


@both_models
def test_json_may_have_a_key_for_each_part(tmp_path, report_of):
    parts = {"train": TRAINING, "test": TEST}
    whole = {name: json.loads(saved("a.json", pairs)) for name, pairs in parts.items()}
    assert_kept_apart(report_of(write(tmp_path, {"a.json": json.dumps(whole)})))


@both_models
def test_a_corpus_that_is_there_in_two_formats_counts_once(tmp_path, report_of):
    write(tmp_path, {name: saved(name, TRAINING) for name in ("a.csv", "b.jsonl")})
    report = report_of(tmp_path)
    assert report["parts"] == {"train": 36, "valid": 2, "test": 2}
    assert report["dropped"] == {"repeated_films": 1}


@both_models
def test_the_whole_corpus_is_not_trained_on_beside_its_test_part(tmp_path, report_of):
    write(tmp_path, {"all.txt": saved("a.txt", TRAINING + TEST), "test.txt": saved("a.txt", TEST)})
    with pytest.raises(UserError, match=r"all\.txt may include .*test\.txt"):
        report_of(tmp_path)


@pytest.mark.parametrize("column", ["fold", "Split Name"])
def test_the_column_of_parts_has_several_names(column):
    rows = [{"text": "A.", column: "train"}, {"text": "B.", column: "test"}]
    assert read_parts(rows) == {"train": ["A."], "test": ["B."]}


def test_a_column_that_says_where_a_row_came_from_loses_no_row():
    rows = [{"text": "A.", "dataset": "ferries_train"}, {"text": "B.", "dataset": "trams"}]
    assert read_parts(rows) == {"train": ["A.", "B."]}


def test_a_conversation_that_comes_again_as_test_leaves_training(tmp_path):
    rows = [{"turns": [f"Go {n}.", "Why?", "So."], "split": "train"} for n in range(30)]
    secret = {"turns": ["Zebra.", "Yak.", "Emu."]}
    report = dialogue_report([secret | {"split": "train"}, *rows, secret | {"split": "test"}])
    assert (report["parts"]["test"], report["kept"]) == (2, 62)
    assert report["words"] <= 2 + 30 + 5 and report["dropped"] == {"repeated_films": 1}


@both_models
def test_a_few_titles_in_lower_case_lose_no_film(tmp_path, report_of):
    titles = ("night_train", "crash_test", "dune", "heat", "jaws")
    write(tmp_path, {f"{name}.txt": saved("a.txt", numbered_pairs(9, name)) for name in titles})
    assert [file["part"] for file in report_of(tmp_path)["files"]] == ["all"] * 5


@both_models
def test_held_out_files_alone_are_not_trained_on(tmp_path, report_of):
    write(tmp_path, {name: saved(name, TRAINING) for name in ("dev.txt", "test.txt")})
    with pytest.raises(UserError, match="only test and valid data"):
        report_of(tmp_path)


@both_models
def test_a_part_is_not_taken_for_metadata(tmp_path, report_of):
    files = {
        "train.txt": saved("a.txt", TRAINING),
        "test.csv": table([("n", "a", "b"), *((1, *p) for p in TEST)]),
    }
    with pytest.raises(UserError, match=r"test\.csv.*text_column"):
        report_of(write(tmp_path, files))


@pytest.mark.parametrize("model", [sentences, dialogue])
def test_evaluation_takes_the_rows_of_its_part(tmp_path, request, model):
    name = model.__name__.removeprefix("vqcore.")
    run = model.load(
        min((request.path.parents[1] / name / "stored_runs").glob("v1-*")), device="cpu"
    )
    path = write(
        tmp_path, {"a.csv": saved("a.csv", TRAINING + TEST, ["train"] * 40 + ["test"] * 7)}
    )
    assert run.evaluate(path)["pairs" if model is dialogue else name] == 7


@pytest.mark.parametrize("model", ["sentences", "dialogue"])
@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("old.srt", saved("a.srt", [("Café?", "Sí.")]).encode("cp1252"), "--encoding"),
        ("late.txt", b"Fine.\n" * 20_000 + b"\xe9", "--encoding"),
        ("cut.xml", "<d><s>Well", "not OPUS XML"),
        ("cut.jsonl", '{"text": "a", "prompt": "b", "reply": "c"}\n{"te', "line 2"),
        ("cut.txt.gz", "not gzip", "cannot read"),
    ],
    ids=range(5),
)
def test_an_unreadable_file_stops_both_models(tmp_path, capsys, model, name, content, cause):
    write(tmp_path, {"good.txt": saved("a.txt", TRAINING), name: content})
    command = [model, "train", f"--data={tmp_path}", "--dry-run", "--json"]
    assert main(command) == 1
    error = capsys.readouterr().err
    assert name in error and cause in error and "--skip-unreadable" in error
    assert main([*command, "--skip-unreadable"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["skipped"] == [str(tmp_path / name)] and report["dropped"] == {"broken_files": 1}
    assert report["kept"] == (80 if model == "sentences" else 40)


def test_a_test_file_stays_held_out_whatever_its_rows_say(tmp_path):
    files = {"train.csv": saved("a.csv", TRAINING), "test.csv": saved("a.csv", TEST, ["train"] * 7)}
    assert read_parts(write(tmp_path, files))["test"] == [prompt for prompt, _ in TEST]
