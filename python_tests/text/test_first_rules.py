"""Runs that began before vqcore read tables go on, and data that was read well is read alike.

That version made the folders in first_runs/ from the data beside them, and was killed after a step.
It took reviews.csv for plain lines, took the header of a.tsv for a pair, and passed over b.csv.
Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest
from data_files import numbered_pairs, table, write
from dialogue.toy_dialogue import write_pairs
from sentences.toy_corpus import write_corpus

from vqcore import dialogue, sentences
from vqcore.errors import UserError
from vqcore.reproduce import sentences as reproduction

TESTS = Path(__file__).parents[1]
MODELS = {"sentences": (sentences, "reviews.csv"), "dialogue": (dialogue, "chats")}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "text" / "first_runs", tmp_path / "copy"))
    for name in MODELS:
        monkeypatch.setattr(f"vqcore.{name}.plots.draw_plots", lambda *_: {})


def config_of(run):
    return json.loads((Path(run) / "config.json").read_text())


def train(name, out=None, **options):
    model, data = MODELS[name]
    return model.train(data, out or name, device="cpu", **config_of(name)["settings"], **options)


@pytest.mark.parametrize("name", MODELS)
def test_an_interrupted_run_goes_on_with_the_text_that_it_had(name, capsys):
    before = config_of(name)
    train(name)
    assert "after 0 epoch(s) and 1 step(s)" in capsys.readouterr().err
    assert config_of(name) == before
    train(name)
    assert "already trained" in capsys.readouterr().err
    assert train(name, "new", dry_run=True)["kept"] == {"sentences": 30, "dialogue": 36}[name]


def test_a_misread_table_is_pointed_out(caplog):
    train("sentences")
    assert "reviews.csv: read as plain lines, as when this run began" in caplog.text


@pytest.mark.parametrize(
    "name, changed, options",
    [
        ("sentences", "reviews.csv", {"text_column": "text"}),
        ("dialogue", "chats/a.tsv", {"prompt_column": 1, "reply_column": 2}),
    ],
)
def test_other_text_or_another_reading_is_still_another_run(name, changed, options):
    with pytest.raises(UserError, match="its text was different"):
        train(name, **options)
    Path(changed).write_text(Path(changed).read_text().replace("boat", "ship"))
    with pytest.raises(UserError, match="its text was different"):
        train(name)


def test_a_run_without_its_pairs_starts_anew_only_if_it_took_no_step():
    Path("dialogue/pairs.bin").unlink()
    with pytest.raises(UserError, match="now gives other ones"):
        train("dialogue")
    Path("dialogue/checkpoint.pt").unlink()
    for _ in "trains", "finds it finished":
        assert train("dialogue").evaluate(samples=1)["pairs"] == 2
    assert sum(config_of("dialogue")["data"]["pairs"].values()) == 36


def test_the_runs_that_a_reproduction_lacks_read_as_those_that_it_has(monkeypatch):
    shutil.copytree("sentences", "out/pretraining/earlier")
    monkeypatch.setattr(reproduction, "write_report", lambda *_: "")
    sizes = {"hidden_size": 4, "encoder_size": 2, "epochs": 1, "frozen_epochs": 0}
    monkeypatch.setattr("vqcore.sentences.trainer._shortage_of_vectors", lambda *_: None)
    reproduction.reproduce("reviews.csv", Path("out"), "quick", ["language-model"], "cpu", sizes)
    assert config_of("out/language-model")["data"] == config_of("sentences")["data"]


@pytest.mark.parametrize(
    "name, stored, make",
    [
        ("sentences", "v1-kmeans", lambda: write_corpus(Path("toy.txt"), 400)),
        ("dialogue", "v1-small", lambda: write_pairs(Path("toy.tsv"), 300)),
    ],
)
def test_a_new_run_has_the_hash_tokens_and_split_of_a_stored_one(monkeypatch, name, stored, make):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("vqcore.training.loop.Trainer.run", stop)
    old = config_of(TESTS / name / "stored_runs" / stored)
    with pytest.raises(KeyboardInterrupt):
        MODELS[name][0].train(make(), "new", progress=False, **old["settings"])
    new = config_of("new")
    assert new["checksums"] == old["checksums"] and new["data"].items() > old["data"].items()


def test_simple_pairs_that_lack_a_part_are_still_pooled(tmp_path):
    sizes = {"train.tsv": 90, "test.tsv": 10}
    files = {name: table(numbered_pairs(size, name), "\t") for name, size in sizes.items()}
    report = dialogue.train(write(tmp_path / "pairs", files), dry_run=True)
    assert report["parts"] == {"train": 90, "valid": 5, "test": 5}
