"""The op suite again, with the kernels under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys

import pytest
from op_checks import KERNEL_TESTS

import emulator

pytestmark = [pytest.mark.emulator, pytest.mark.slow]


def run_sanitized(*arguments):
    # Python is not built with the sanitizer, so its runtime has to be loaded first, and it needs
    # the C++ library by then in order to follow exceptions.
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {
        "VQCORE_EMULATOR_SANITIZE": "1",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "PYTHONPATH": str(emulator.SOURCE.parent),
    }
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=emulator.ROOT, env=os.environ | settings, capture_output=True, text=True
    )


def test_a_read_past_a_tensor_is_reported():
    done = run_sanitized(
        "-c",
        "import emulator, torch; emulator.select('sm_90');"
        "emulator.call(emulator.load('faults').read_a_word_each, torch.zeros(63))",
    )
    assert "AddressSanitizer: heap-buffer-overflow" in done.stderr


def test_the_op_suite_is_clean():
    done = run_sanitized("-m", "pytest", "-xqs", "-m", "emulator and not slow", *KERNEL_TESTS)
    assert done.returncode == 0, done.stdout + done.stderr
