"""The script that encodes a WAV file before and after, on a small model."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from acceleration.small_tokenizers import MIMI

soundfile = pytest.importorskip("soundfile")

SCRIPT = Path(__file__).parents[2] / "scripts/mimi_encode.py"


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    MIMI.build().save_pretrained(tmp_path / "model")

    def run(*arguments):
        command = SCRIPT, "--model", tmp_path / "model", "--repeats=1", *arguments
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_reports_agreement_and_both_times_over_several_pieces(run):
    report = run("--seconds=10.4")
    assert "codes that agree: 650 of 650" in report
    for row in "quantizer", "whole encoder":
        assert re.search(rf"^{row} +[\d.]+ ms +[\d.]+ ms +[\d.]+x$", report, re.MULTILINE)


def test_it_encodes_a_file(run, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100), 44100)
    assert "0.50 s of audio: 7 frames of 5 codes" in run(tmp_path / "a.wav")


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("rate", [8000, 24000, 44100])
def test_any_file_becomes_the_same_mono_signal(subtype, rate, tmp_path):
    stereo = np.stack([2 * tone(rate), 0 * tone(rate)], 1)
    soundfile.write(tmp_path / "a.wav", stereo, rate, subtype)
    script = runpy.run_path(str(SCRIPT))
    audio = script["resample"](*script["read_audio"](tmp_path / "a.wav"), 24000)
    np.testing.assert_allclose(audio[50:-50], tone(24000)[50:-50], atol=0.01)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("words"), "as audio"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "no samples"),
        (lambda path: soundfile.write(path, np.full(9, np.nan), 8000, "FLOAT"), "not finite"),
    ],
)
def test_a_bad_file_gets_one_clear_line(write, message, run, tmp_path, capsys):
    write(tmp_path / "a.wav")
    with pytest.raises(SystemExit):
        run(tmp_path / "a.wav")
    assert message in capsys.readouterr().err.splitlines()[-1]
