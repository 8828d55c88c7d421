"""An oracle for wgmma's layouts that shares no misreading with the kernel and the emulator."""

import shutil
import subprocess
import sys

import pytest

import emulator


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs CUDA's headers")
def test_the_layouts_and_the_descriptor_are_cutes(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([*install, "nvidia-cutlass==4.2.0.0"], check=True)
    folders = tmp_path / "cutlass_library/source/include", emulator.ROOT / "csrc"
    flags = ["-std=c++17", "-w", *(f"-I{folder}" for folder in folders)]
    flags += ["-Xcompiler", f"-iquote{emulator.SOURCE / 'include'}"]
    subprocess.run(
        ["nvcc", *flags, emulator.SOURCE / "cute_oracle.cpp", "-o", tmp_path / "oracle"], check=True
    )
    printed = subprocess.run(
        [tmp_path / "oracle"], check=True, capture_output=True, text=True
    ).stdout
    assert printed.splitlines()[-1] == "packed 0, read 0, sums 0, descriptor 0"
