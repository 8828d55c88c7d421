"""The image example, on scikit-learn's digits."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/image_vqvae.py"


def printed_rows(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]


@pytest.mark.parametrize("codes", [2, 256, 1024])
def test_the_default_layers_have_equal_bits(codes):
    layers = runpy.run_path(str(SCRIPT))["LAYERS"]
    assert {layers[name](codes).codebook_size for name in ("vector", "fsq", "lfq")} == {codes}


def test_each_layer_has_a_row_for_each_number_of_steps(monkeypatch, capsys):
    rows = printed_rows(
        ["--data", "digits", "--steps", "2", "20", "--seeds", "0", "1"], monkeypatch, capsys
    )
    assert [row[:2] for row in rows] == [
        [n, s] for n in ("vector", "fsq", "lfq") for s in ("2", "20")
    ]
    assert all(1 <= int(row[2]) <= 256 and len(row) == 6 for row in rows)
    assert float(rows[1][3]) < float(rows[0][3])


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["vector", "residual"])
def test_the_defaults_are_level_with_the_other_library(layer, monkeypatch, capsys):
    seeds = " ".join(map(str, range(10)))  # at 100 steps one seed's error is 7 times another's
    flags = f"--data digits --steps 100 400 --seeds {seeds} --layers {layer} library-{layer}"
    errors = [float(row[3]) for row in printed_rows(flags.split(), monkeypatch, capsys)]
    assert errors[0] <= errors[2] and errors[1] <= errors[3]
