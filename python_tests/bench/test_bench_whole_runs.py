"""`vqcore bench kmeans`, with the fits in this process except where isolation is the subject."""

import json
import time

import numpy as np
import pytest
import torch

from vqcore import cli
from vqcore.bench.race import running
from vqcore.bench.race.courses import Course
from vqcore.bench.race.entrants import Entrant
from vqcore.bench.race.isolation import Outcome, fit_alone
from vqcore.bench.race.judging import Judge


def fit_here(entrant, rows, threads, limit):
    return Outcome(*entrant.fit(np.load(rows)), 1.0 if entrant.name == "vqcore" else 3.0, None)


def sleep(_):
    time.sleep(100)


def test_we_climb_until_the_peer_is_matched(tmp_path, monkeypatch, capsys):
    pytest.importorskip("faiss")
    monkeypatch.setattr(running, "fit_alone", fit_here)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(11_000, 4)).astype("f"))
    words = ["--data", str(tmp_path / "x.npy"), "--codes", "16", "--peers", "faiss", "--json"]
    assert cli.main(["bench", "kmeans", *words]) == 0
    (race,) = json.loads(capsys.readouterr().out)["races"]
    (peer,) = race["peers"]
    flat = [row["inertia"] for row in race["ours"] if "hierarchical" not in row["setting"]]
    assert race["n"] == 10_000 and peer["flat"] == 3.0 and peer["recall"] > 0.9
    assert flat[-1] <= peer["inertia"] < min(flat[:-1])


def test_the_judge_counts_every_row_and_holds_entrants_to_the_cap():
    x = torch.tensor([[0.0], [1.0], [2.0], [10.0]])
    assert Judge(Course("", 2, lambda: x)).figures([[1.0], [9.0]], None) == {"inertia": 3.0}
    capped = Judge(Course("", 2, lambda: x, max_cluster_size=2))
    assert capped.figures([[1.0], [9.0]], [0, 0, 1, 1]) == {"inertia": 51.0}
    with pytest.raises(ArithmeticError, match="more than 2 rows"):
        capped.figures([[1.0], [9.0]], [0, 0, 0, 1])


def test_a_peer_that_hangs_is_stopped(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 2), "f"))
    with pytest.raises(TimeoutError, match="stopped after 1 s"):
        fit_alone(Entrant("sleeper", "time", sleep), tmp_path / "x.npy", 1, 1)
