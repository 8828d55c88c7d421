"""Which files of a folder are read, and as which part: the same for both models."""

import json
import shutil
import sys

import pytest
from data_files import (
    dialogue_report,
    json_lines,
    numbered_pairs,
    parquet,
    sentence_report,
    table,
    write,
)

from vqcore import dialogue, sentences
from vqcore.errors import UserError
from vqcore.text.choices import Choices
from vqcore.text.corpus.sentences import load_corpus

both_models = pytest.mark.parametrize("report_of", [sentence_report, dialogue_report])


def records(count, word):
    return [{"text": p, "prompt": p, "reply": r} for p, r in numbered_pairs(count, word)]


def lines(count, word):
    return "".join(f"{prompt}\n{reply}\n\n" for prompt, reply in numbered_pairs(count, word))


def hub_folder(root, **sizes):
    files = {"README.md": "# Ferries", "dataset_infos.json": "{}", ".gitattributes": ""}
    for shard in 0, 1:
        files[f"data/train-0000{shard}-of-00002.parquet"] = parquet(records(50, f"tram{shard}"))
    for name, size in sizes.items():
        files[f"data/{name}-00000-of-00001-8a3f.parquet"] = parquet(records(size, name))
    return write(root, files)


@both_models
@pytest.mark.parametrize(
    "given, sizes",
    [
        ({}, (90, 5, 5)),
        ({"test": 7}, (95, 5, 7)),
        ({"validation": 7}, (95, 7, 5)),
        ({"test": 7, "unsupervised": 9}, (95, 5, 7)),
        ({"validation": 3, "test": 7}, (100, 3, 7)),
    ],
)
def test_a_hub_folder_keeps_the_parts_that_it_has(tmp_path, report_of, given, sizes):
    report = report_of(hub_folder(tmp_path, **given))
    assert report["parts"] == dict(zip(("train", "valid", "test"), sizes, strict=True))
    assert report["kept"] == sum(sizes) and "tram" in str(report["examples"][0])


def test_the_missing_part_comes_out_of_train_and_loses_nothing(tmp_path):
    options = {"text": "raw", "max_length": 9, "max_sentences": 0, "seed": 0}
    parts = load_corpus(hub_folder(tmp_path, test=7), Choices(), **options).parts
    assert all("test" in line for line in parts["test"])
    assert len({line for line in parts["train"] + parts["valid"] if "tram" in line}) == 100


def test_one_long_conversation_gives_up_a_block_for_the_missing_part(tmp_path):
    def turns(count, word):
        return table([("speaker", "text"), *(("A", f"{word} {n}") for n in range(count + 1))])

    report = dialogue_report(
        write(tmp_path, {"train.csv": turns(40, "a"), "test.csv": turns(3, "b")})
    )
    assert report["parts"] == {"train": 37, "valid": 2, "test": 3}
    assert report["dropped"] == {"between_parts": 1} and report["examples"][0] == ["a 0", "a 1"]


@pytest.mark.parametrize("model", [sentences, dialogue])
def test_evaluating_on_a_part_that_is_missing_names_the_other(tmp_path, request, model):
    stored = request.path.parents[1] / model.__name__.removeprefix("vqcore.") / "stored_runs"
    run = model.load(min(stored.glob("v1-*")), device="cpu")
    with pytest.raises(UserError, match="has no test part: give split='valid'"):
        run.evaluate(hub_folder(tmp_path, validation=7))


@both_models
def test_parts_that_are_named_alike_count_among_many_files_and_titles_do_not(tmp_path, report_of):
    others = {f"{name}.txt": lines(9, name) for name in ("dune", "heat", "jaws", "up")}
    for folder, names, rule in (
        ("alike", ("my_train", "my_dev", "my_test"), "as given"),
        ("titles", ("The Train", "Val", "Test Pilot"), "90/5/5"),
    ):
        files = others | {f"{name}.txt": lines(9, name) for name in names}
        assert report_of(write(tmp_path / folder, files))["split"].startswith(rule)


@both_models
def test_formats_mix_and_metadata_is_left_out(tmp_path, report_of):
    corpus = {"a.txt": lines(20, "bus"), "b.json": json.dumps(records(20, "tram"))}
    strays = {
        "index.csv": "file,author\na.txt,Anna Bell\n",
        "labels.json": '["good", "bad"]',
        "meta.json": '{"name": "ferries", "year": 1999}',
        "z.txt": "1 0 1\n",
    }
    report = report_of(write(tmp_path, corpus | strays))
    assert [file["name"] for file in report["files"]] == [str(tmp_path / name) for name in corpus]
    assert report["skipped"] == [str(tmp_path / name) for name in strays]
    only_tables = {"b.jsonl": json_lines(records(30, "tram")), "meta.json": strays["meta.json"]}
    assert report_of(write(tmp_path / "tables", only_tables))["kept"] == 30


def test_a_download_is_not_read_again_beside_what_came_out_of_it(tmp_path):
    path = write(tmp_path / "folder", {"a.txt": lines(20, "bus")})
    shutil.move(shutil.make_archive(str(tmp_path / "a"), "zip", path.parent), path.parent)
    assert sentence_report(path.parent)["kept"] == 40
    path.unlink()
    assert sentence_report(path.parent)["kept"] == 40


@both_models
def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch, report_of):
    hub_folder(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        report_of(tmp_path)
