"""Run folders written by earlier versions must keep opening and giving the same results.

Never regenerate the folders in stored_runs/: a new format adds new ones beside them.
"""

import json
import shutil
from pathlib import Path

import pytest
from toy_dialogue import write_pairs

from vqcore import dialogue

STORED = Path(__file__).parent / "stored_runs"
RECORDED = json.loads((STORED / "recorded.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_run_gives_its_recorded_outputs(name):
    run, recorded = dialogue.load(STORED / name, device="cpu"), RECORDED[name]
    for decoder, replies in recorded["replies"].items():
        assert run(recorded["prompts"], decoder=decoder, seed=0) == replies
    figures = run.evaluate(samples=1)
    assert {key: figures[key] for key in recorded["eval"]} == pytest.approx(recorded["eval"], 1e-4)


@pytest.mark.parametrize("name", RECORDED)
def test_its_train_command_still_recognises_it(name, tmp_path, capsys):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    settings = json.loads((folder / "config.json").read_text())["settings"]
    dialogue.train(write_pairs(tmp_path / "toy.tsv", 300), folder, **settings)
    assert "already trained" in capsys.readouterr().err


def test_a_run_begun_with_the_first_small_preset_goes_on_under_that_name(tmp_path, capsys):
    data, sizes = write_pairs(tmp_path / "toy.tsv", 60), {"epochs": 1, "min_batches": 1}
    dialogue.train(data, tmp_path / "run", preset="classic", progress=False, **sizes)
    config = json.loads((tmp_path / "run/config.json").read_text())
    del config["settings"]["attention"], config["settings"]["judge"]
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    run = dialogue.train(data, tmp_path / "run", **sizes)
    assert "already trained" in capsys.readouterr().err
    assert run.evaluate(samples=1, prompts=2, radii=[1])["judge_accuracy"] is None
