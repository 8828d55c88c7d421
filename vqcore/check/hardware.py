"""Which hardware a check or a benchmark runs on."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vqcore import _C


@contextmanager
def using_isa(isa: str) -> Iterator[None]:
    """A GPU's instruction set leaves the CPU's as it is."""
    before = _C.current_isa()
    if isa in _C.available_isas():
        _C.limit_isa(isa)
    try:
        yield
    finally:
        _C.limit_isa(before)


def describe(device: torch.device) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
    }
