"""The image example, on scikit-learn's digits and on made-up images."""

import gzip
import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "scripts/image_vqvae.py"


def printed_rows(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]


def test_the_four_kinds_have_equal_bits_and_are_the_default(monkeypatch, capsys):
    rows = printed_rows(["--data=digits", "--steps=4"], monkeypatch, capsys)
    assert [row[0] for row in rows] == ["vqcore", "residual", "fsq", "lfq"]
    assert all(0 < float(row[1]) < 1 and 1 <= int(row[3]) <= int(row[2]) <= 1024 for row in rows)
    layers = [runpy.run_path(str(SCRIPT))["LAYERS"][row[0]]() for row in rows]
    assert {q.codebook_size ** getattr(q, "num_quantizers", 1) for q in layers} == {1024}


@pytest.mark.slow
def test_the_settings_for_short_runs_match_the_other_library(monkeypatch, capsys):
    flags = [
        "--data=digits",
        "--steps=250",
        "--seed",
        *"01234",
        "--layers",
        "vqcore-short",
        "library",
    ]
    errors = [float(row[1]) for row in printed_rows(flags, monkeypatch, capsys)]
    assert sum(errors[:5]) <= sum(errors[5:])


@pytest.mark.slow
def test_both_layers_learn_to_draw_the_images(tmp_path, monkeypatch, capsys):
    blocks = torch.randint(256, (5200, 7, 7), generator=torch.Generator().manual_seed(0))
    images = blocks.repeat_interleave(4, 1).repeat_interleave(4, 2).to(torch.uint8)
    content = gzip.compress(bytes(16) + images.numpy().tobytes(), compresslevel=1)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(content)
    flags = ["--steps=400", f"--fashion-mnist={tmp_path}", "--layers", "vqcore", "library"]
    rows = printed_rows(flags, monkeypatch, capsys)
    assert [row[0] for row in rows] == ["vqcore", "library"]
    assert all(float(row[1]) < (images / 255).var() / 2 for row in rows), rows
