"""A run's own config.json says what it is."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from dialogue import toy_dialogue
from sentences import toy_corpus

from vqcore import dialogue, sentences
from vqcore.cli import main
from vqcore.errors import UserError
from vqcore.training.loop import Trainer

OPTIONS = {
    sentences: toy_corpus.TINY | {"epochs": 1, "batch_size": 64},
    dialogue: toy_dialogue.TINY | {"model": "lm"},
}


@pytest.fixture(params=OPTIONS, ids=["sentences", "dialogue"])
def model(request, tmp_path, monkeypatch):
    """In a folder with its text, which is not UTF-8, and a run of `quick` that was interrupted."""
    model, check = request.param, Trainer._check_loss
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(f"{model.__name__}.plots.draw_plots", lambda *_: {})
    Path("toy.txt").write_text("\n".join(toy_corpus.toy_lines(140)), encoding="cp1252")

    def interrupt(trainer, *arguments):
        if Path("run/checkpoint.pt").exists():
            raise KeyboardInterrupt
        check(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_check_loss", interrupt)
        train(model, "run", checkpoint_seconds=0, **own_options(model))
    return model


def own_options(model):
    return OPTIONS[model] | {"preset": "quick", "encoding": "cp1252"}


def train(model, out, /, **options):
    return model.train("toy.txt", out, **{"device": "cpu", "precision": "float32", **options})


def command(model, /, **options):
    flags = {"data": "toy.txt", "out": "run", "device": "cpu", "precision": "float32", **options}
    return main([model.run.KIND.name, "train", *toy_corpus.as_flags(flags)])


@pytest.mark.parametrize("repeats_options", [False, True])
@pytest.mark.parametrize("by_command", [False, True])
def test_a_changed_preset_touches_no_stored_run(
    model, monkeypatch, capsys, repeats_options, by_command
):
    train(model, "whole", **own_options(model))
    presets = model.run.KIND.presets
    for name in "quick", "small":
        monkeypatch.setitem(presets, name, replace(presets[name], weight_decay=0.5, seed=7))
    options = own_options(model) if repeats_options else {}
    for expected in "resuming", "already trained":
        if by_command:
            assert command(model, **options) == 0
        else:
            train(model, "run", **options)
        assert expected in capsys.readouterr().err
    for name in "config.json", "model.safetensors":
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()
    train(model, "new", **own_options(model))
    assert json.loads(Path("new/config.json").read_text())["settings"]["seed"] == 7


def test_what_is_given_must_agree(model, capsys):
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    for options, cause in (
        ({"seed": 1}, "(--seed 0, not 1): choose another --out"),
        ({"preset": "paper"}, "leave out --preset to go on with it"),
        ({"preset": "small"}, "leave out --preset to go on with it"),
        ({"encoding": "cp437"}, "its text was different"),
    ):
        assert command(model, **options) == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]
    with pytest.raises(TypeError, match="hiden_size"):
        train(model, "run", hiden_size=3)
    assert before == {file: file.read_bytes() for file in Path("run").iterdir()}


def test_the_same_text_saved_in_another_way_resumes(model, capsys):
    text = Path("toy.txt").read_text(encoding="cp1252")
    Path("toy.txt").write_text(text, encoding="utf-8", newline="\r\n")
    train(model, "run", encoding="utf-8")
    assert "resuming" in capsys.readouterr().err
    assert command(model) == 0


def test_no_default_stands_in_for_a_stored_setting(model):
    config = json.loads(Path("run/config.json").read_text())
    del config["settings"]["seed"]
    Path("run/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"config\.json is damaged \(it lacks 'seed'\)"):
        train(model, "run")
