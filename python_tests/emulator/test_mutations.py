"""The emulator catches faults planted in copies of the real tensor-core kernels."""

import pytest
import torch

import emulator
import vqcore
from emulator.mutations import MUTATIONS, choose
from vqcore import reference

pytestmark = pytest.mark.emulator


def is_right(product, seed):
    """Garbage can also make bounds that prove nothing, so that the plain path does all the work."""
    x, codebook = torch.randn(2, 512, 96, generator=torch.Generator().manual_seed(0))
    # With so little shared memory, the ring goes round several times.
    device, path = (
        ("sm_86", "tensor") if product == "mma" else (emulator.Device(90, 1, 99 << 10), "wgmma")
    )
    with emulator.emulate(device, seed=seed, path=path, kernels="mutants"):
        try:
            indices = vqcore.nearest(x, codebook).indices
        except RuntimeError as error:
            assert "emulator:" in str(error)
            return False
        passes = emulator.counts().tensor_core_products / (512 * 512 * 96 // (16 * 8 * 16))
    return torch.equal(indices, reference.nearest(x, codebook)[0]) and passes < 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("product", "name"), [("mma", None), ("wgmma", None), *MUTATIONS])
def test_only_the_unchanged_kernel_passes(product, name, seed):
    choose(product, name)
    assert is_right(product, seed) == (name is None)
