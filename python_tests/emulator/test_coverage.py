"""The emulator's tests run every kernel, and every branch of every launcher."""

import collections
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import emulator

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("gcov"), reason="needs gcov")]

BUILD = emulator.BUILD.with_name(f"emulator-{sys.implementation.cache_tag}-coverage")


def measure():
    """How often each line of csrc/cuda ran, and each instance of each kernel."""
    lines, kernels = collections.Counter(), collections.Counter()
    for notes in BUILD.rglob("*.gcno"):
        if not re.search(r"/(kernels|all_but_tensor_path)\.dir/", str(notes)):
            continue
        command = ["gcov", "--json-format", "--stdout", notes]
        for file in json.loads(subprocess.run(command, capture_output=True).stdout)["files"]:
            if "/csrc/cuda/" not in file["file"]:
                continue
            for line in file["lines"]:
                lines[file["file"], line["line_number"]] += line["count"]
            for function in file["functions"]:
                name = function["demangled_name"]
                if re.match(r"(void )?[\w:() ]*_kernel[<(]", name) and "{lambda" not in name:
                    kernels[name] += function["execution_count"]
    return lines, kernels


def test_every_kernel_and_every_line_but_the_refusals_is_run():
    for counts in BUILD.rglob("*.gcda"):
        counts.unlink()
    tests = [sys.executable, "-m", "pytest", "-qx", "-n", "auto", "-m", "emulator and not slow"]
    settings = {"VQCORE_EMULATOR_COVERAGE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run(tests, cwd=emulator.ROOT, env=os.environ | settings, check=True)
    assert_all_ran(*measure())


def assert_all_ran(lines, kernels):
    assert len(lines) > 2000 and len(kernels) > 60
    assert [name for name, count in kernels.items() if not count] == []
    missed = []
    for (file, number), count in lines.items():
        text = (emulator.ROOT / file).read_text().splitlines()[number - 1].strip()
        # gcov may count nothing for the first or last line of an inlined function whose body ran.
        if not count and not re.search(r"^VQ_DEVICE .*\{$|^\}$|\b(throw|assert)\b", text):
            missed.append(f"{file}:{number}: {text}")
    assert missed == []
