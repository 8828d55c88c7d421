"""`vqcore dedup`."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from process_groups import on_ranks

from vqcore import reference
from vqcore.cli import main
from vqcore.cluster import folder
from vqcore.ops import duplicates

_random = np.random.default_rng(0)
X = _random.normal(size=(40, 6))[_random.integers(40, size=300)] + _random.normal(size=(300, 6)) / 8
X = torch.from_numpy(X).half()
NAMES = "part-1.npy", "part-2.npy", "part-10.npy"
ITSELF, AGAINST = " ".join(NAMES), "part-10.npy --against part-2.npy part-1.npy"


def expected(files):
    if files == ITSELF:
        return reference.deduplicate(X, 1 - 0.99, metric="cosine")
    indices, distances = reference.nearest(X[170:], X[:170], metric="cosine")
    return indices.where(distances <= 1 - 0.99, -1)


@pytest.fixture(autouse=True)
def _shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(duplicates, "_BLOCK_ROWS", 64)
    monkeypatch.setattr(folder, "_CHECKPOINT_SHARE", 1e9)
    for name, rows in zip(NAMES, X.split([70, 100, 130]), strict=True):
        np.save(name, rows.numpy())


def words(files=ITSELF, flags="", out="out"):
    return f"dedup {files} --similarity 0.99 --out {out} {flags}".split()


def assert_holds(out, files):
    same_as = np.load(f"{out}/same_as.npy")
    assert same_as.dtype == np.int64 and np.array_equal(same_as, expected(files))
    assert not Path(out, "checkpoint.pt").exists()


def test_it_writes_what_deduplicate_gives(capsys):
    assert main(words(flags="--json")) == 0
    assert_holds("out", ITSELF)
    figures = json.loads(capsys.readouterr().out)
    assert 100 < figures["duplicates"] == 300 - len(expected(ITSELF).unique()) < 250
    assert [file["first_row"] for file in figures["files"]] == [0, 70, 170]
    assert "format_version" in json.loads(Path("out/config.json").read_text())


@pytest.mark.parametrize(
    "files",
    [
        AGAINST,
        "part-10.npy --against=part-1.npy part-2.npy",
        "--against part-1.npy --against part-2.npy --device cpu part-10.npy",
    ],
)
def test_against_other_files_each_row_gets_its_nearest_or_none(files, capsys):
    assert main(words(files)) == 0
    assert_holds("out", AGAINST)
    matched = int((expected(AGAINST) >= 0).sum())
    printed = capsys.readouterr().out
    assert 30 < matched < 120 and f"duplicates  {matched}\n" in printed
    assert "against     first_row  rows\npart-1.npy  0          70" in printed


def test_files_without_rows():
    np.save("none.npy", X[:0].numpy())
    assert main(words("none.npy")) == 0 and np.load("out/same_as.npy").shape == (0,)
    assert main(words("part-1.npy --against none.npy", out="other")) == 0
    assert np.load("other/same_as.npy").tolist() == [-1] * 70


@pytest.mark.parametrize("files", [ITSELF, AGAINST])
def test_stopped_at_any_write_it_goes_on_to_the_same_file(files, monkeypatch, capsys):
    real_sync, resumed = os.fsync, 0
    for fatal in itertools.count():
        writes = itertools.count()

        def sync(descriptor):
            if next(writes) == fatal:  # noqa: B023
                os.ftruncate(descriptor, 50)
                raise KeyboardInterrupt
            real_sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            if main(words(files, out=f"out{fatal}")) == 0:
                break
        assert main(words(files, out=f"out{fatal}")) == 0
        assert_holds(f"out{fatal}", files)
        resumed += "going on from the checkpoint" in capsys.readouterr().err
    assert resumed >= 4


def test_after_kill_9_only_the_other_rows_are_searched(monkeypatch):
    program = """
import os, sys
from vqcore.cli import main
from vqcore.cluster import dedup, folder
from vqcore.ops import duplicates
duplicates._BLOCK_ROWS, folder._CHECKPOINT_SHARE = 64, 1e9
def decide(rows, span, *rest):
    return duplicates.decide(rows, span, *rest) if span.start < 192 else os.kill(os.getpid(), 9)
dedup.decide = decide
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", program, *words()]).returncode == -signal.SIGKILL
    starts = []
    monkeypatch.setattr(
        "vqcore.cluster.dedup.decide",
        lambda *given: starts.append(given[1].start) or duplicates.decide(*given),
    )
    assert main(words()) == 0 and starts == [192, 256]
    assert_holds("out", ITSELF)


def test_a_finished_run_is_reported_and_never_overwritten(capsys):
    main(words(AGAINST))
    first = capsys.readouterr().out
    assert main(words(AGAINST)) == 0
    again = capsys.readouterr()
    assert again.out == first and "already deduplicated" in again.err
    for other, message in (
        (words(AGAINST, "--similarity 0.5"), "--similarity 0.99, not 0.5"),
        (words("part-10.npy"), "a different run (with --against)"),
        (words("part-10.npy --against part-1.npy"), "part-2.npy is missing"),
        (words("part-2.npy part-1.npy --against part-10.npy"), "its rows were different"),
        (["cluster", *NAMES, "-k", "2", "--out", "out"], "holds a dedup run, not a cluster run"),
    ):
        assert main(other) == 1
        assert message in capsys.readouterr().err
    assert_holds("out", AGAINST)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--similarity 90", "--similarity is a cosine, from -1 to 1, got 90"),
        ("--similarity nan", "got nan"),
        ("--against ./part-1.npy", "part-1.npy is given twice"),
        ("--against narrow.npy", "narrow.npy has rows of size 5"),
        ("--against nan.npy", "row 3 of nan.npy is not finite"),
        ("nan.npy", "row 3 of nan.npy is not finite"),
        ("--out .", "is neither a run nor an empty folder"),
    ],
)
def test_a_mistake_is_one_line_before_anything_is_written(flags, message, capsys):
    np.save("narrow.npy", X[:, :5].numpy())
    np.save("nan.npy", X.index_fill(0, torch.tensor(3), torch.nan).numpy())
    assert main(words(flags=flags)) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not Path("out").exists()


def run_both(rank, place):
    os.chdir(place)
    duplicates._BLOCK_ROWS = 64
    return [main(words(ITSELF)), main(words(AGAINST, out="against"))]


def test_several_processes_give_the_same(tmp_path):
    assert on_ranks(2, tmp_path, run_both) == [[0, 0], [0, 0]]
    assert_holds("out", ITSELF)
    assert_holds("against", AGAINST)
