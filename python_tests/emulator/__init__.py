"""Runs the CUDA sources on the CPU: `with emulate("sm_90"): vqcore.nearest(x, codebook)`."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock

SOURCE = Path(__file__).parent
ROOT = SOURCE.parents[1]
SANITIZE = os.environ.get("VQCORE_EMULATOR_SANITIZE") == "1"
COVERAGE = os.environ.get("VQCORE_EMULATOR_COVERAGE") == "1"
_KIND = "-asan" * SANITIZE + "-coverage" * COVERAGE
BUILD = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}{_KIND}"
# Named, as a build with -march=native is not redone when its folder moves to another CPU.
_VECTORS = {"AVX2": "-march=x86-64-v3", "AVX512": "-march=x86-64-v4"}


class Device(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("architecture", "processors", "shared")),
        ("runs_ptx", ctypes.c_bool),
    )


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "launches",
            "synchronisations",
            "host_copies",
            "tensor_core_products",
            "ldmatrix_bank_conflicts",
            "barriers",
            "warp_meetings",
        )
    )


# With few multiprocessors, small inputs take the paths that large ones take on a real card.
DEVICES = {
    "sm_75": Device(75, 3, 64 << 10),
    "sm_80": Device(80, 108, 163 << 10),
    "sm_86": Device(86, 2, 99 << 10),
    "sm_90": Device(90, 132, 227 << 10),
}


def build(target):
    """The path of one of CMakeLists.txt's libraries, brought up to date."""
    settings = {
        "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),  # the last build's may have been temporary
        "SANITIZE": SANITIZE,
        "COVERAGE": COVERAGE,
        "VECTORS": _VECTORS.get(torch.backends.cpu.get_cpu_capability(), ""),
        "TORCH_ROOT": Path(torch.__file__).parent,
        "PYTHON_INCLUDE": sysconfig.get_path("include"),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    with FileLock(f"{BUILD}.lock"):
        for command in (
            ["cmake", "-GNinja", "-S", SOURCE, "-B", BUILD, *options],
            ["cmake", "--build", BUILD, "--target", target],
        ):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"could not build {target}:\n{done.stdout}{done.stderr}")
    return BUILD / f"{target}.so"


def _ops():
    from vqcore.ops.extension import compiled_ops  # not at the top, as test_ptx.py needs no build

    return compiled_ops


@functools.cache
def _engine():
    ops = _ops()
    engine = ctypes.CDLL(build("emulator"))
    engine.emulator_select.argtypes = [ctypes.c_void_p, Device, ctypes.c_uint64, ctypes.c_bool]
    engine.emulator_counts.restype = Counts
    engine.emulator_call.restype = ctypes.c_char_p

    schemas = torch.library.Library("vqcore_emulator", "DEF")
    for name in ops:
        schema = getattr(torch.ops.vqcore, name).default._schema
        schemas.define(str(schema).removeprefix("vqcore::"))
        schemas.impl(name, torch.library.fallthrough_kernel, "Autograd")
    engine.schemas = schemas  # they last as long as this object
    return engine


@functools.cache
def load(target):
    _engine()
    return ctypes.CDLL(build(target))


def select(device, *, seed=0, backend=None, watches=False):
    """`device` is a Device, or its name in DEVICES. `watches` is for a library built for races."""
    device = DEVICES[device] if isinstance(device, str) else device
    _engine().emulator_select(backend, device, seed, watches)


@contextlib.contextmanager
def emulate(device, *, seed=0, path=None, kernels="kernels"):
    """Sends vqcore's ops on CPU tensors to the CUDA launchers.

    `seed` shuffles the threads. `path`, "plain", "tensor" or "wgmma", overrides the choice by size.
    With `kernels="watched"`, blocks take turns and a data race is an error; wgmma cannot run so.
    """
    find_backend = load(kernels).emulator_kernels
    find_backend.restype = ctypes.c_void_p
    select(device, seed=seed, backend=find_backend(), watches=kernels == "watched")
    with (
        mock.patch.dict(os.environ, {"VQCORE_CUDA_PATH": path} if path else {}),
        torch.library._scoped_library("vqcore", "IMPL") as library,
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in _ops():
                library.impl(name, getattr(torch.ops.vqcore_emulator, name), "CPU")
        yield


def cleared_path(launcher, device, asked):
    """The bindings ask this, as on a GPU they ask vqcore.check.first_use."""
    return asked


def counts():
    """What the launchers have asked of the runtime since the device was selected."""
    return _engine().emulator_counts()


def ignore_fence(file, line):
    """Takes out one __threadfence, until a device is next selected."""
    _engine().emulator_ignore_fence(f"{file}:{line}".encode())


def pointers(tensors):
    return (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))


def call(launcher, *tensors):
    """Runs a C function `void launcher(void* const* arrays, cudaStream_t)`, and its kernels."""
    if error := _engine().emulator_call(launcher, pointers(tensors)):
        raise RuntimeError(error.decode())


@contextlib.contextmanager
def capture():
    """Records launches without running them, as `torch.cuda.graph` does."""
    _engine().emulator_begin_capture()
    try:
        yield
    finally:
        _engine().emulator_end_capture()


def replay():
    call(_engine().emulator_replay)
