"""What setup.py chooses to build for CUDA, and what nvcc makes of it. No GPU is needed."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parents[2]
SETTINGS = ["VQCORE_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDACXX", "CUDAHOSTCXX"]

NVCC = """
case "$1" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
  --list-gpu-code) printf 'sm_%s\\n' 75 80 86 89 90 120 100 ;;
  *) echo "unsupported GNU version" >&2; exit {status} ;;
esac
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Gives setup.py's plan for a machine with a make-believe nvcc and nvidia-smi."""
    setup = SimpleNamespace(**runpy.run_path(ROOT / "setup.py"))

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(*, gpus="", release="13.0", compiles=True, torch_cuda="13.0", **settings):
        program("nvcc", NVCC.format(release=release, status=int(not compiles)))
        program("nvidia-smi", f"printf '%s\\n' {gpus}" if gpus else "echo 'driver 1.2'; exit 9")
        for name in SETTINGS:
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": str(tmp_path), **settings}.items():
            monkeypatch.setenv(name, value)
        cmake, record = setup.plan_cuda(setup.Torch("", "2.11.0", torch_cuda))
        return SimpleNamespace(cmake=cmake, **record)

    return run


@pytest.mark.parametrize(
    ("gpus", "listed", "expected"),
    [
        ("", "", "sm_75 sm_80 sm_90a sm_120 compute_90 compute_120"),
        ("9.0 8.6 9.0", "", "sm_86 sm_90a compute_86 compute_90"),
        ("6.1 8.9", "", "sm_89 compute_89"),
        ("13.1", "", "compute_120"),
        ("8.6", "9.0", "sm_90"),
        ("", "7.0;8.0 9.0a+PTX", "sm_80 sm_90a compute_90"),
        ("", "9.0 9.0a", "sm_90a"),
        ("", "10.3", "compute_100"),
        ("", "Turing;Ampere+PTX", "sm_75 sm_80 sm_86 compute_75 compute_86"),
    ],
)
def test_the_list_comes_first_then_the_gpus_present_then_the_defaults(plan, gpus, listed, expected):
    assert plan(gpus=gpus, TORCH_CUDA_ARCH_LIST=listed).architectures == expected.split()


def test_cmake_gets_the_compiler_and_the_architectures(plan, tmp_path):
    assert plan(TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX").cmake == {
        "VQCORE_CUDA": "1",
        "CMAKE_CUDA_COMPILER": str(tmp_path / "nvcc"),
        "CMAKE_CUDA_ARCHITECTURES": "80-real;90-real;90-virtual",
    }


def test_a_suffix_that_is_dropped_is_named(plan, capsys):
    assert plan(TORCH_CUDA_ARCH_LIST="10.0a").architectures == ["sm_100"]
    assert "building sm_100 for 10.0a" in capsys.readouterr().err


OBSTACLES = {
    "torch 2.11.0 has no CUDA": {"torch_cuda": None},
    "no working nvcc was found": {"CUDACXX": "absent"},
    "is CUDA 13.0, and torch 2.11.0 needs": {"torch_cuda": "12.8"},
    "is CUDA 11.8, and torch 2.11.0 needs": {"release": "11.8"},
    "set CUDAHOSTCXX": {"compiles": False},
    "need compute capability 7.5": {"gpus": "7.0"},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_leaves_a_cpu_build_unless_cuda_is_required(plan, reason):
    planned = plan(**OBSTACLES[reason])
    assert (planned.cmake, planned.architectures) == ({"VQCORE_CUDA": "0"}, [])
    assert reason in planned.why_not
    with pytest.raises(SystemExit, match=f"VQCORE_CUDA is 1, but .*{reason}"):
        plan(**OBSTACLES[reason], VQCORE_CUDA="1")


def test_cuda_can_be_forbidden(plan):
    assert plan(VQCORE_CUDA="0").cmake == {"VQCORE_CUDA": "0"}


@pytest.mark.parametrize(
    ("name", "value"), [("VQCORE_CUDA", "yes"), ("TORCH_CUDA_ARCH_LIST", "sm_90")]
)
def test_a_mistyped_setting_is_named(plan, name, value):
    with pytest.raises(SystemExit, match=f"{name} .* got '{value}'"):
        plan(**{name: value})


def python(folder, *arguments):
    """Runs in a copy of the sources, as on a machine with no GPU, with warnings as errors."""
    settings = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "TORCH_CUDA_ARCH_LIST": ""}
    settings |= {"VQCORE_CUDA": "1", "VQCORE_WERROR": "1"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (shutil.which("nvcc") and torch.version.cuda):
        pytest.skip("needs nvcc, and a torch with CUDA")
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("csrc", "vqcore"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "README.md").touch()
    (folder / "bin").mkdir()
    (folder / "bin/nvidia-smi").symlink_to(shutil.which("false"))
    done = python(folder, "setup.py", "build_ext", "--inplace")
    assert done.returncode == 0, done.stdout
    return folder


@pytest.mark.slow
def test_every_default_architecture_builds_without_spills_and_loads(built):
    program = (
        "import json, vqcore; maps = open('/proc/self/maps').read();"
        "print(json.dumps([vqcore.build_info()['cuda_architectures'], maps]))"
    )
    architectures, libraries = json.loads(python(built, "-c", program).stdout.splitlines()[-1])
    assert {"sm_75", "sm_80", "sm_90a", "compute_90"} <= set(architectures)
    assert str(built / "vqcore/_cuda.so") in libraries


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_ptxas_neither_serialises_wgmma_nor_ignores_its_registers():
    """It only remarks on either, so they would not fail the build."""
    flags = ["-std=c++17", "-O3", "--fmad=false", f"-I{ROOT / 'csrc'}", "-Xptxas=-v", "-cubin"]
    flags += ["-gencode=arch=compute_90a,code=sm_90a", "-o", os.devnull]
    source = ROOT / "csrc/cuda/search/tensor_path.cu"
    said = subprocess.run(
        ["nvcc", *flags, source], check=True, capture_output=True, text=True
    ).stderr
    assert said.count("Used 168 registers") == 9  # three tiles by three collectors
    assert "(C75" not in said


@pytest.mark.slow
def test_a_register_spill_fails_the_build(built):
    product = built / "csrc/cuda/search/products/mma.h"
    product.write_text(product.read_text().replace("= 4 / kCodeWarps;", "= 8 / kCodeWarps;"))
    done = python(built, "setup.py", "build_ext", "--inplace")
    assert done.returncode != 0
    assert "Registers are spilled to local memory" in done.stdout
