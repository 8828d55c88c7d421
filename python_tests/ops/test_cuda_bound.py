"""Inputs on which tensor cores rank the codes wrongly, by nearly all that the bound allows."""

import emulator
import pytest
import torch
from cuda_targets import on_both_paths, on_tensor_cores
from hypothesis import given, settings
from hypothesis import strategies as st

import vqcore
from vqcore import reference

HALF_ULP = 2.0**-10  # of a float16 in [1, 2)
ALMOST_A_TIE = 0.499 * HALF_ULP

dims = st.sampled_from([32, 48, 96, 256])
scales = st.integers(-40, 40).map(lambda exponent: 2.0**exponent)
seeds = st.integers(0, 2**32)
few = settings(max_examples=12)


def signs(dim):
    return torch.randint(2, (dim,)).double() * 2 - 1


def among_far_codes(*codes):
    """Adds codes along the axes, which never win and keep the transform's centre at zero."""
    dim = len(codes[0])
    codebook = torch.cat([torch.stack(codes), 4 * dim * torch.eye(30, dim)])
    return codebook[torch.randperm(len(codebook))]


def assert_exact(run, x, codebook, *, winners):
    x, codebook = x.float(), codebook.float()
    expected = reference.nearest(x, codebook)[0]
    assert len(expected.unique()) >= winners
    assert torch.equal(run(vqcore.nearest, x, codebook)[0], expected)


@on_tensor_cores
@few
@given(dims, scales, seeds)
def test_rows_whose_rounding_points_at_the_loser(run, dim, scale, seed):
    torch.manual_seed(seed)
    code = signs(dim)
    across = code * (torch.arange(dim) % 2 * 2 - 1)

    # Rounded, row m is m steps nearer to -code. What rounding drops is dim / 2 steps towards code.
    steps = torch.arange(dim)[:, None] > torch.arange(dim)
    x = across * (1 + 2 * HALF_ULP) + code * (ALMOST_A_TIE - HALF_ULP * steps.double())
    assert_exact(run, x * scale, among_far_codes(code, -code) * scale, winners=2)


@on_tensor_cores
@few
@given(dims, scales, seeds)
def test_codes_whose_rounding_points_at_the_loser(run, dim, scale, seed):
    torch.manual_seed(seed)
    along = signs(dim)
    across = along * (torch.arange(dim) % 2 * 2 - 1)

    # Rounding moves one code away from the rows and the other towards them, by dim / 2 steps each.
    first = across * (1 + 2 * HALF_ULP) + along * ALMOST_A_TIE
    steps = torch.arange(2 * dim)[:, None] > 2 * torch.arange(dim)
    x = along * 1.5 - across * 1.5 * HALF_ULP * steps.double()
    assert_exact(run, x * scale, among_far_codes(first, -first) * scale, winners=2)


@on_both_paths
@few
@given(dims, scales, seeds)
def test_rows_so_small_that_their_products_are_truncated_away(run, dim, scale, seed):
    torch.manual_seed(seed)
    code = signs(dim)
    longer = code.clone()
    longer[0] *= 1 + HALF_ULP / 4

    # Each product is under the last bit of |code|^2 / 2, and together they decide.
    x = code * torch.linspace(0, HALF_ULP / 2 / dim, 64, dtype=torch.float64)[:, None]
    assert_exact(run, x * scale, among_far_codes(longer, -code) * scale, winners=2)


@on_both_paths
@few
@given(dims, scales, seeds)
def test_rows_on_the_boundary_between_two_codes(run, dim, scale, seed):
    torch.manual_seed(seed)
    codebook = torch.randn(150, dim, dtype=torch.float64)
    first, second = codebook[torch.randint(150, (2, 100))]
    lean = signs(100)[:, None] * torch.logspace(-9, -3, 100)[:, None]
    x = (first + second) / 2 + lean * (first - second)
    assert_exact(run, x * scale, codebook * scale, winners=30)


@on_both_paths
@pytest.mark.parametrize("size", [1e3, 1e6, 1e12, 1e20, 1e37])
def test_outliers_past_float16_and_past_the_screen_can_win(run, size):
    x, codebook = torch.randn(70, 20), torch.randn(200, 20)
    codebook[5:8] = size * (1 + 0.1 * torch.randn(3, 20))
    x[1:4] = codebook[5:8] * 0.99
    x[5:7] = codebook[5] * torch.tensor([[0.01], [-1]])
    assert run(vqcore.nearest, x, codebook)[0][1:4].tolist() == [5, 6, 7]
    assert_exact(run, x, codebook, winners=30)


def with_row(tensor, index, value):
    return tensor.index_fill(0, torch.tensor([index]), value)


EASY_FOR_THE_SCREEN = {
    "gaussian": lambda x, c: (x, c),
    "mean 1000": lambda x, c: (x + 1000, c + 1000),
    "float64 mean 1e12": lambda x, c: (x.double() + 1e12, c.double() + 1e12),
    "scale 1e-15": lambda x, c: (x * 1e-15, c * 1e-15),
    "scale 1e15": lambda x, c: (x * 1e15, c * 1e15),
    "tiny codes": lambda x, c: (x, c * 1e-4),
    "one code 1e6 away": lambda x, c: (x, with_row(c, 0, 1e6)),
    "one code 1e30 away": lambda x, c: (x, with_row(c, 0, 1e30)),
    "a NaN code": lambda x, c: (x, with_row(c, 0, torch.nan)),
    "duplicate codes": lambda x, c: (x, c[torch.randint(40, (len(c),))]),
    "all codes equal": lambda x, c: (x, c[:1].expand_as(c)),
}


def tensor_core_products(function, *arguments):
    with emulator.emulate("sm_90", path="tensor"):
        function(*arguments)
        return emulator.counts().tensor_core_products


@pytest.mark.emulator
@pytest.mark.parametrize("case", EASY_FOR_THE_SCREEN)
def test_the_first_pass_decides_seven_rows_in_eight(case):
    x, codebook = EASY_FOR_THE_SCREEN[case](torch.randn(1024, 32), torch.randn(128, 32))
    one_pass = 1024 * 128 * 32 // (16 * 8 * 16)
    assert one_pass <= tensor_core_products(vqcore.nearest, x, codebook) <= one_pass * 9 // 8


@pytest.mark.emulator
def test_masked_rows_are_not_searched_again():
    padding, unit_codes = torch.zeros(128, 64), torch.eye(64)

    def products(kept):
        mask = torch.full((128,), kept)
        return tensor_core_products(lambda: vqcore.quantize(padding, unit_codes, mask=mask))

    assert 2 * products(kept=False) == products(kept=True)
