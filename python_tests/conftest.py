import sys
import zlib

import emulator
import pytest
import torch
from hypothesis import HealthCheck, settings

from vqcore import _C

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("emulator") and sys.platform != "linux":
            item.add_marker(pytest.mark.skip(reason="the emulator needs Linux"))


# Left to choose by size, a search would seldom pack the codes of inputs this small.
BACKENDS = [
    *(isa + path for isa in _C.available_isas() for path in ("", ":screen")),
    *(pytest.param(name, marks=pytest.mark.emulator) for name in ("sm_75:plain", "sm_90:tensor")),
    pytest.param("sm_86:tensor", marks=[pytest.mark.emulator, pytest.mark.slow]),
    *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda:plain", "cuda:tensor")),
]


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Runs a test on every backend, and gives the device that its tensors belong on."""
    backend, _, path = request.param.partition(":")
    if backend == "cuda":
        monkeypatch.setenv("VQCORE_CUDA_PATH", path)
        yield torch.device("cuda")
    elif backend in emulator.DEVICES:
        with emulator.emulate(backend, path=path, seed=zlib.crc32(request.node.name.encode())):
            yield torch.device("cpu")
    else:
        before = _C.current_isa()
        _C.limit_isa(backend)
        _C.always_screen(path == "screen")
        yield torch.device("cpu")
        _C.always_screen(False)
        _C.limit_isa(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
