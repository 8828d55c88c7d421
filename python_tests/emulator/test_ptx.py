"""Each wrapper in ptx.h on a GPU, and its twin on the emulator, against one oracle."""

import ctypes
import functools
import math
import re
import shutil
import subprocess

import pytest
import torch

import emulator

PROBLEMS, LANES = 64, 32  # as in ptx_probes.cu
G, T = torch.arange(LANES)[:, None] // 4, torch.arange(LANES)[:, None] % 4
FORMATS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@functools.cache
def compile_probes(architecture):
    library = emulator.ROOT / "build" / f"ptx_probes_sm_{architecture}.so"
    library.parent.mkdir(exist_ok=True)
    flags = ["-std=c++17", f"-arch=sm_{architecture}", "-shared", "-Xcompiler=-fPIC"]
    source = [f"-I{emulator.ROOT / 'csrc'}", emulator.SOURCE / "ptx_probes.cu"]
    subprocess.run(["nvcc", *flags, *source, "-o", library], check=True)
    return ctypes.CDLL(library)


class Emulated:
    def __init__(self, architecture):
        self.architecture = architecture

    def run(self, probe, *tensors):
        emulator.select(f"sm_{self.architecture}")
        tensors = [tensor.contiguous().clone() for tensor in tensors]
        emulator.call(getattr(emulator.load("ptx_probes"), probe), *tensors)
        return tensors[-1]


class Hardware:
    def __init__(self):
        major, minor = torch.cuda.get_device_capability()
        self.architecture = 10 * major + minor
        if self.architecture < 80 or not shutil.which("nvcc"):
            pytest.skip("needs nvcc, and sm_80 or later")

    def run(self, probe, *tensors):
        tensors = [tensor.contiguous().cuda() for tensor in tensors]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        getattr(compile_probes(self.architecture), probe)(emulator.pointers(tensors), stream)
        return tensors[-1].cpu()


@pytest.fixture(
    params=[
        pytest.param(80, marks=pytest.mark.emulator, id="sm_80"),
        pytest.param(90, marks=pytest.mark.emulator, id="sm_90"),
        pytest.param(None, marks=pytest.mark.cuda, id="cuda"),
    ]
)
def chip(request):
    torch.manual_seed(0)
    return Emulated(request.param) if request.param else Hardware()


def multiply(chip, a, b, c, dtype=torch.float16):
    """a @ b + c, dealt to the lanes as the PTX manual lays out m16n8k16."""
    i = torch.arange(8)
    a_lanes = a[:, G + 8 * (i // 2 % 2), 2 * T + i % 2 + 8 * (i // 4)]
    i = torch.arange(4)
    b_lanes = b[:, 2 * T + i % 2 + 8 * (i // 2), G]
    rows, columns = G + 8 * (i // 2), 2 * T + i % 2
    d = torch.empty_like(c)
    probe = "mma" if dtype == torch.float16 else "mma_bf16"
    d[:, rows, columns] = chip.run(probe, a_lanes.to(dtype), b_lanes.to(dtype), c[:, rows, columns])
    return d


def truncated_product(a, b, c, group, fraction_bits):
    """Aligns each group's products and the running sum to their largest exponent, and truncates."""

    def exponent(values, lowest):
        return (values.frexp().exponent - 1).clamp(min=lowest).where(values != 0, -200)

    def truncate(values, unit):
        return (values / 2.0 ** unit.double()).trunc() * 2.0 ** unit.double()

    a, b, d = a.double()[:, :, None], b.double().mT[:, None], c.double()
    for left, right in zip(a.split(group, -1), b.split(group, -1), strict=True):
        top = (exponent(left, -14) + exponent(right, -14)).amax(-1).maximum(exponent(d, -126))
        terms = torch.cat([left * right, d[..., None]], -1)
        d = truncate(terms, top[..., None] - fraction_bits).sum(-1)
        d = truncate(d, exponent(d, -126) - 23)
    return d.float()


@FORMATS
def test_mma_layout(chip, dtype):
    a, b, c = (torch.randint(-9, 10, (PROBLEMS, 16, n)).float() for n in (16, 8, 8))
    assert torch.equal(multiply(chip, a, b, c, dtype), a @ b + c)


@pytest.mark.parametrize("scale", [2.0**-50, 1, 2.0**50])
def test_mma_from_bfloat16_is_as_precise_at_any_scale(chip, scale):
    a, b = ((torch.rand(PROBLEMS, 16, n) * scale).bfloat16() for n in (16, 8))
    c = torch.rand(PROBLEMS, 16, 8) * scale**2
    exact = a.double() @ b.double() + c
    assert ((multiply(chip, a, b, c, torch.bfloat16) - exact).abs() <= 2**-19 * exact).all()


@pytest.mark.parametrize("lowest", [0, -8, -24], ids=["alike", "spread", "subnormal"])
def test_mma_truncates_as_the_error_bound_assumes(chip, lowest):
    def spread(columns):
        shape = (PROBLEMS, 16, columns)
        return torch.randn(shape) * 2.0 ** torch.randint(lowest, lowest // 2 + 1, shape)

    a, b, c = spread(16).half(), spread(8).half(), spread(8) * spread(8)
    group, fraction_bits = (16, 25) if chip.architecture >= 90 else (8, 24)
    result = multiply(chip, a, b, c)
    assert torch.equal(result, truncated_product(a, b, c, group, fraction_bits))
    assert not torch.equal(result, (a.double() @ b.double() + c).float())


@pytest.mark.parametrize("large", ["sum", "product"])
def test_mma_loses_no_more_than_the_error_bound_allows(chip, large):
    """A chip that rounds in another way than the model above is still safe if it passes this."""
    # One term is 1, and the others are just under a power of two, around the last bit kept.
    sizes = 2.0 ** -(8 + torch.arange(PROBLEMS) % 6)[:, None, None]
    a, b = (sizes * (1 - torch.rand(PROBLEMS, 16, 16) / 64)).half(), torch.full((1, 16, 8), 2**-14)
    b, c = b.repeat(PROBLEMS, 1, 1).half(), torch.full((PROBLEMS, 16, 8), float(large == "sum"))
    if large == "product":
        a[:, :, 0] = b[:, 0] = 1
    exact = a.double() @ b.double() + c
    assert ((multiply(chip, a, b, c) - exact).abs() <= 2**-19 * exact).all()


@FORMATS
def test_mma_keeps_what_is_not_finite_to_its_row_and_column(chip, dtype):
    a, b, c = (torch.randint(-2, 3, (PROBLEMS, 16, n)).float() for n in (16, 8, 8))
    a[:, 3, 5], b[:, 9, 2], c[:, 12, 7] = math.inf, math.nan, -math.inf
    expected = (a[..., None] * b[:, None]).sum(2) + c
    result = multiply(chip, a, b, c, dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_ldmatrix(chip):
    rows = torch.randperm(PROBLEMS * LANES * 4, dtype=torch.int32).view(PROBLEMS, LANES, 4)
    chosen = torch.randint(LANES, (PROBLEMS, LANES), dtype=torch.int32)
    fragments = chip.run("ldmatrix", rows, chosen, torch.zeros_like(rows))
    problem = torch.arange(PROBLEMS)[:, None, None]
    assert torch.equal(fragments, rows[problem, chosen[:, 8 * torch.arange(4) + G], T])
    if isinstance(chip, Emulated):
        assert emulator.counts().ldmatrix_bank_conflicts > 0


def test_ldmatrix_trans(chip):
    rows = torch.randperm(PROBLEMS * LANES * 8, dtype=torch.int16).view(PROBLEMS, LANES, 8)
    chosen = torch.randint(LANES, (PROBLEMS, LANES), dtype=torch.int32)
    fragments = chip.run("ldmatrix_trans", rows, chosen, torch.zeros_like(rows))
    problem, i = torch.arange(PROBLEMS)[:, None, None], torch.arange(8)
    assert torch.equal(fragments, rows[problem, chosen[:, 8 * (i // 2) + 2 * T + i % 2], G])


def test_cp_async_commit_and_wait(chip):
    rows = torch.randn(PROBLEMS, LANES, 3, 4)
    assert torch.equal(chip.run("cp_async", rows, torch.zeros_like(rows)), rows.flip(1))


def test_pack_halves(chip):
    values = torch.randn(PROBLEMS * LANES * 2) * 2.0 ** torch.randint(-27, 18, (PROBLEMS * 64,))
    edges = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 65519, 65520, -0.0, -math.inf]
    values[: len(edges)] = torch.tensor(edges)
    halves = chip.run("pack_halves", values, torch.zeros_like(values).half())
    assert torch.equal(halves.view(torch.int16), values.half().view(torch.int16))


def test_half_to_float(chip):
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    for halves in every_half.split(PROBLEMS * LANES):
        values = chip.run("half_to_float", halves, torch.zeros(len(halves)))
        torch.testing.assert_close(values, halves.float(), rtol=0, atol=0, equal_nan=True)


def test_every_wrapper_has_a_probe():
    header = (emulator.ROOT / "csrc/cuda/runtime/ptx.h").read_text()
    probes = (emulator.SOURCE / "ptx_probes.cu").read_text()
    wrappers = set(re.findall(r"__device__ [\w ]+ (\w+)\(", header))
    assert wrappers == set(re.findall(r"ptx::(\w+)", probes))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_probes_compile_and_load():
    assert compile_probes(90).mma
