"""The places where the CUDA kernels run, for tests that compare them with the CPU's."""

import os
from unittest import mock

import emulator
import pytest
import torch

# An H100's shared memory on one multiprocessor: small inputs then fill several waves and slabs.
SMALL_HOPPER = emulator.Device(90, 1, 227 << 10)


def emulated(device, path, seed=0):
    def run(function, *arguments):
        with emulator.emulate(device, path=path, seed=seed):
            return function(*arguments)

    return run


def real(path):
    def run(function, *arguments):
        moved = [value.cuda() if torch.is_tensor(value) else value for value in arguments]
        with mock.patch.dict(os.environ, VQCORE_CUDA_PATH=path):
            return [result.cpu() for result in function(*moved)]

    return run


def _targets(path, devices):
    needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    mark = pytest.mark.wgmma if path == "wgmma" else pytest.mark.cuda
    return [
        pytest.param(real(path), id=f"cuda-{path}", marks=[mark, needs_gpu]),
        *(
            pytest.param(emulated(device, path), id=f"{name}-{path}", marks=pytest.mark.emulator)
            for name, device in devices.items()
        ),
    ]


_TENSOR = _targets("tensor", {"sm_86": "sm_86", "sm_90": "sm_90", "small_sm_90": SMALL_HOPPER})
_WGMMA = _targets("wgmma", {"small_sm_90": SMALL_HOPPER})
_TENSOR += _WGMMA
_PLAIN = _targets("plain", {"sm_75": "sm_75", "sm_90": "sm_90"})
_ONE_EACH = _targets("tensor", {"sm_90": "sm_90"}) + _targets("plain", {"sm_75": "sm_75"})

# Each gives a test `run(function, *arguments)`, which takes and returns CPU tensors.
on_tensor_cores = pytest.mark.parametrize("run", _TENSOR)
on_wgmma = pytest.mark.parametrize("run", _WGMMA + _targets("wgmma", {"sm_90": "sm_90"})[1:])
on_plain_path = pytest.mark.parametrize("run", _PLAIN)
on_each_path = pytest.mark.parametrize("run", _ONE_EACH)
on_both_paths = pytest.mark.parametrize("run", _TENSOR + _PLAIN)

metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0, equal_nan=True)
