"""Both trainers under a real torchrun, with two processes on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from dialogue import toy_dialogue
from process_groups import LOOPBACK
from safetensors.torch import load_file
from sentences import toy_corpus

from vqcore.cli import main

# With nothing random in a step, two processes must take the steps that one takes.
SENTENCES = toy_corpus.TINY | {"dropout": 0, "word_dropout": 0, "precision": "float32"}
# Seeding turns a last bit into other centroids, so it runs once, before any rounding differs. An
# untrained encoder's vectors lie close: with few codes and small steps, none is near a tie.
ONE_CLUSTERING = {"pretrain_epochs": 0, "epochs": 1, "codebook_size": 4, "learning_rate": 0.01}
COMMANDS = {
    "kmeans": ["sentences", "--data=toy.txt", SENTENCES | ONE_CLUSTERING],
    "vq": ["sentences", "--data=toy.txt", SENTENCES | {"method": "vq"}],
    "dvq-ema": ["sentences", "--data=toy.txt", SENTENCES | {"method": "dvq-ema"}],
    "stochastic": ["sentences", "--data=toy.txt", SENTENCES | {"method": "stochastic"}],
    "mle": ["dialogue", "--data=toy.tsv", toy_dialogue.TINY | {"model": "mle", "batch_size": 13}],
    "lv": ["dialogue", "--data=toy.tsv", toy_dialogue.TINY | {"model": "lv"}],
    "missing-on-one-rank": ["sentences", "--data=only-0-of-RANK.txt", SENTENCES],
    "bad-pairs": ["dialogue", "--data=empty.tsv", toy_dialogue.TINY],
}

EACH_RANK = """
import atexit, glob, json, os, sys
import vqcore.dialogue.plots, vqcore.sentences.plots
from vqcore.cli import main

vqcore.dialogue.plots.draw_plots = vqcore.sentences.plots.draw_plots = lambda *_: {}


@atexit.register  # so it runs after vqcore's own
def list_threads():
    with open(f"threads-{rank}.txt", "w") as file:
        file.writelines(open(name).read() for name in glob.glob("/proc/self/task/*/comm"))


rank, commands = os.environ["RANK"], json.loads(sys.argv[1])
statuses = {key: main([w.replace("RANK", rank) for w in words]) for key, words in commands.items()}
with open(f"statuses-{rank}.json", "w") as file:
    json.dump(statuses, file)
"""


def command(name, out):
    model, data, settings = COMMANDS[name]
    return [model, "train", data, f"--out={out}", "--device=cpu", *toy_corpus.as_flags(settings)]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    for name in "toy.txt", "only-0-of-0.txt":
        toy_corpus.write_corpus(folder / name, 140)
    toy_dialogue.write_pairs(folder / "toy.tsv", 60)
    (folder / "empty.tsv").touch()
    (folder / "each_rank.py").write_text(EACH_RANK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    done = subprocess.run(
        [*torchrun, "each_rank.py", json.dumps({name: command(name, name) for name in COMMANDS})],
        cwd=folder,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return folder, done.stderr


def test_all_ranks_finish_or_fail_together(launched):
    folder, messages = launched
    failing = "missing-on-one-rank", "bad-pairs"
    for rank in 0, 1:
        statuses = json.loads((folder / f"statuses-{rank}.json").read_text())
        assert statuses == {name: int(name in failing) for name in COMMANDS}
    assert messages.count("rank 1: only-0-of-1.txt") == messages.count("rank 0: empty.tsv") == 2
    assert messages.count("finished;") == len(COMMANDS) - len(failing)
    assert not any((folder / name).exists() for name in failing)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_group_is_left_to_abort_the_exit(launched):
    for rank in 0, 1:
        threads = (launched[0] / f"threads-{rank}.txt").read_text()
        assert threads and "gloo" not in threads


@pytest.mark.parametrize("name", ["kmeans", "vq", "dvq-ema", "mle"])
def test_two_processes_learn_what_one_does(launched, monkeypatch, name):
    monkeypatch.chdir(launched[0])
    for model in "sentences", "dialogue":
        monkeypatch.setattr(f"vqcore.{model}.plots.draw_plots", lambda *_: {})
    assert main(command(name, f"{name}-alone")) == 0
    weights = [load_file(f"{run}/model.safetensors") for run in (name, f"{name}-alone")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)
