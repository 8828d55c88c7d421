"""Run folders written by earlier versions must keep opening and giving the same results.

Never regenerate the folders in stored_runs/: a new format adds new ones beside them.
"""

import json
import shutil
from pathlib import Path

import pytest
from toy_corpus import write_corpus

from vqcore import sentences
from vqcore.sentences.networks import Generator
from vqcore.sentences.settings import Settings

STORED = Path(__file__).parent / "stored_runs"
RECORDED = json.loads((STORED / "recorded.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_run_gives_its_recorded_outputs(name):
    run, recorded = sentences.load(STORED / name, device="cpu"), RECORDED[name]
    assert [" ".join(map(str, row)) for row in run.encode(recorded["text"])] == recorded["codes"]
    assert run.reconstruct(recorded["text"]) == recorded["reconstructed"]
    figures = run.evaluate()
    assert {key: figures[key] for key in recorded["eval"]} == pytest.approx(recorded["eval"], 1e-4)


@pytest.mark.parametrize("name", RECORDED)
def test_its_train_command_still_recognises_it(name, tmp_path, capsys):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    settings = json.loads((folder / "config.json").read_text())["settings"]
    sentences.train(write_corpus(tmp_path / "toy.txt", 400), folder, **settings)
    assert "already trained" in capsys.readouterr().err


def test_larger_stored_vocabularies_keep_their_softmax_bands():
    bands = Generator(Settings(hidden_size=1), 5000).softmax.bands
    assert bands == [(0, 1000), (1000, 4000), (4000, 5000)]
