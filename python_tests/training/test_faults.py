"""Both trainers in a real process that runs out of memory, or of room for its files."""

import subprocess
import sys

import pytest
import torch
from dialogue import toy_dialogue
from sentences import toy_corpus

from vqcore.errors import OutOfMemory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

TINY = {"sentences": toy_corpus.TINY, "dialogue": toy_dialogue.TINY | {"model": "lm"}}

# Runs the command under a limit, and then once more without it and without its last flag.
LIMITED = """
import re, resource, sys
import vqcore.dialogue.plots, vqcore.sentences.plots
from vqcore.cli import main

vqcore.dialogue.plots.draw_plots = vqcore.sentences.plots.draw_plots = lambda *_: {}
kind, room, words = getattr(resource, sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
if kind == resource.RLIMIT_DATA:
    room += 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = resource.getrlimit(kind)
resource.setrlimit(kind, (room, before[1]))
print(main(words))
resource.setrlimit(kind, before)
print(main(words[:-1]))
"""


def failure(folder, model, limit, room, last_flag):
    """The one line of the first try. The second must finish in the same folder."""
    toy_corpus.write_corpus(folder / "sentences.txt", 140)
    toy_dialogue.write_pairs(folder / "dialogue.tsv", 60)
    data = next(folder.glob(f"{model}.*")).name
    words = [model, "train", f"--data={data}", "--out=run", "--device=cpu"]
    words += [*toy_corpus.as_flags(TINY[model]), last_flag]
    command = [sys.executable, "-c", LIMITED, limit, str(room), *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["1", "0"] and "Traceback" not in done.stderr, done.stderr
    assert (folder / "run/model.safetensors").exists()
    (line,) = (line for line in done.stderr.splitlines() if line.startswith("vqcore:"))
    return line


@pytest.mark.parametrize("model", TINY)
def test_a_model_too_large_for_memory_says_what_to_lower_and_frees_its_folder(tmp_path, model):
    line = failure(tmp_path, model, "RLIMIT_DATA", 600 << 20, "--hidden-size=8192")
    assert line.startswith("vqcore: out of memory: lower --hidden-size")


@pytest.mark.parametrize(
    ("model", "room", "name"),
    [("sentences", 8000, "run/checkpoint.pt"), ("dialogue", 1000, "a temporary file in ")],
)
def test_a_failed_write_names_its_file(tmp_path, model, room, name):
    line = failure(tmp_path, model, "RLIMIT_FSIZE", room, "--precision=auto")
    assert line.startswith(f"vqcore: {name}") and line.endswith(": File too large")


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, RuntimeError, MemoryError, ValueError])
def test_a_program_still_catches_the_lack_of_memory(kind):
    assert issubclass(OutOfMemory, kind)
