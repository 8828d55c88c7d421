"""The search by radius on CUDA, against a float64 brute force."""

import math

import emulator
import pytest
import torch
from cuda_targets import (
    SMALL_HOPPER,
    assert_same_bits,
    emulated,
    metrics,
    on_both_paths,
    on_each_path,
    on_wgmma,
)
from op_checks import DTYPES

import vqcore
from vqcore.check.hostile import HOSTILE, hard_searches
from vqcore.ops.codebooks import search_operands
from vqcore.ops.pairs import _within
from vqcore.reference import _METRICS

ALL = 2**62


def within(x, codebook, radius, metric="euclidean", first_row=ALL, max_pairs=ALL, prepared=False):
    searched = vqcore.prepare(codebook, metric=metric) if prepared else codebook
    codes, packed, number = search_operands(searched, metric)
    *pairs, are_too_many = _within(x, codes, packed, radius, number, first_row, max_pairs)
    return *pairs, torch.tensor(are_too_many)


def defining_distances(x, codebook, metric="euclidean"):
    """NaN where there can be no pair."""
    rows, codes = x.isfinite().all(1), codebook.isfinite().all(1)
    table = _METRICS[metric](x.where(rows[:, None], 0), codebook.where(codes[:, None], 0))
    return table.where(rows[:, None] & codes, math.nan)


def assert_exact(run, x, codebook, radius, metric="euclidean", first_row=ALL, prepared=False):
    """Allows just as many pairs as there are, and returns that number."""
    is_met = torch.arange(len(codebook)) < first_row + torch.arange(len(x))[:, None]
    expected = ((defining_distances(x, codebook, metric) <= radius) & is_met).nonzero()
    rows, indices, distances, are_too_many = run(
        within, x, codebook, radius, metric, first_row, len(expected), prepared
    )
    assert not are_too_many
    order = (rows * len(codebook) + indices).argsort()
    assert torch.stack([rows, indices], 1)[order].equal(expected)
    if len(expected):
        alone = vqcore.nearest(x[rows, None], codebook[indices, None], metric=metric)
        assert_same_bits([distances], [alone.distances[:, 0]])
    return len(expected)


def assert_exact_at_a_pair(run, x, codebook, metric, share=0.05, **options):
    """With a pair exactly at the radius, and with it one ulp outside."""
    table = defining_distances(x, codebook, metric)
    radius = table.nanquantile(share, interpolation="lower").item()
    at, under = (
        assert_exact(run, x, codebook, each, metric, **options)
        for each in (radius, math.nextafter(radius, -math.inf))
    )
    assert at > under or radius == -math.inf


def with_zeros_and_nan(rows, codes, dim, dtype=torch.float32):
    x, codebook = torch.randn(rows, dim).to(dtype), torch.randn(codes, dim).to(dtype)
    x[0], x[1, -1], x[2, 0] = 0, math.inf, math.nan
    codebook[0, 0], codebook[1], codebook[2, -1], codebook[3:6] = math.nan, 0, -math.inf, x[3]
    return x, codebook


@on_each_path
@metrics
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_metric_and_dtype(run, metric, dtype, prepared):
    x, codebook = with_zeros_and_nan(12, 150, 70, dtype)
    assert_exact_at_a_pair(run, x, codebook, metric, prepared=prepared)


@on_wgmma
@metrics
def test_on_wgmma(run, metric):
    assert_exact_at_a_pair(run, *with_zeros_and_nan(140, 300, 24), metric, share=0.005)


@on_each_path
@metrics
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_radii_at_the_ends_and_at_the_distance_of_a_zero(run, metric, dtype):
    x, codebook = with_zeros_and_nan(6, 40, 9, dtype)
    for radius in -math.inf, -1e300, -5e-324, 0.0, 1 - 2**-53, 1.0, 1e300, math.inf:
        assert_exact(run, x, codebook, radius, metric)


@on_each_path
@metrics
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_inputs(run, metric, name):
    x, codebook = HOSTILE[name](torch.randn(6, 24), torch.randn(48, 24))
    assert_exact_at_a_pair(run, x, codebook, metric, share=0.1)


@pytest.mark.slow
@on_each_path
@metrics
@pytest.mark.parametrize("prepared", [False, True])
def test_hard_searches(run, metric, prepared):
    for _, x, codebook in hard_searches():
        if x.dim() == 2:
            assert_exact_at_a_pair(run, x[:20], codebook[:200], metric, 0.02, prepared=prepared)


@on_each_path
@metrics
@pytest.mark.parametrize("scales", [(1e-200, 1e-200), (1e-100, 1e100), (1e100, 1e250)], ids=str)
def test_float64_that_overflows_or_underflows(run, metric, scales):
    x, codebook = torch.randn(4, 3).double() * scales[0], torch.randn(24, 3).double() * scales[1]
    assert_exact_at_a_pair(run, x, codebook, metric, share=0.1)


@on_each_path
@metrics
@pytest.mark.parametrize("dim", [1, 3, 40])
def test_no_pair_at_the_radius_is_screened_out(run, metric, dim):
    """The lists hold every code, so that no overflow can hide a threshold that is too low."""
    x, codebook = torch.randn(1, dim) + 3, torch.randn(12, dim) + 3
    for radius in defining_distances(x, codebook, metric)[0].tolist():
        assert_exact(run, x, codebook, radius, metric)


@on_each_path
@pytest.mark.parametrize("copies", [31, 32, 33, 100])
def test_equal_codes_all_count_in_a_list_and_past_its_end(run, copies):
    x, codebook = torch.randn(3, 8), torch.randn(200, 8)
    codebook[torch.randperm(200)[:copies]] = x[1]
    assert assert_exact(run, x, codebook, 0.0, prepared=True) == copies


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["plain", "tensor"])
def test_lists_grow_when_many_overflow(path):
    """Measuring every code for every row takes a meeting of a team for each, at the least."""
    codebook = torch.randn(2048, 8)
    codebook[:40] = codebook[0]
    meetings = []
    for rows in 8, 9:
        assert assert_exact(emulated("sm_86", path), codebook[:rows], codebook, 0.0) == rows * 40
        meetings.append(emulator.counts().warp_meetings)
    assert meetings[1] < meetings[0] / 2


@on_both_paths
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(("first_row", "rows"), [(0, 1), (0, 300), (70, 20), (295, 10)])
def test_a_row_meets_only_the_codes_before_it(run, first_row, rows, prepared):
    codebook = torch.randn(305, 8)
    codebook[::8][:35] = codebook[0]
    x = codebook[first_row : first_row + rows]
    assert_exact(run, x, codebook, 0.1, "cosine", first_row, prepared)


@pytest.mark.emulator
def test_later_codes_are_not_multiplied():
    x, products = torch.randn(1024, 8), []
    for first_row in 0, ALL:
        assert_exact(emulated(SMALL_HOPPER, "tensor"), x, x, 1.0, first_row=first_row)
        products.append(emulator.counts().tensor_core_products)
    assert products[0] < 0.65 * products[1]


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["plain", "tensor", "wgmma"])
def test_the_pairs_of_several_slabs_count_together(path):
    run, x, codebook = emulated(SMALL_HOPPER, path), torch.randn(4200, 4), torch.randn(20, 4)
    count = assert_exact(run, x, codebook, 0.5)
    assert emulator.counts().synchronisations == 2
    *pairs, are_too_many = run(within, x, codebook, 0.5, "euclidean", ALL, count - 1)
    assert are_too_many and all(len(each) == 0 for each in pairs)


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["plain", "tensor"])
def test_it_stops_soon_after_too_many_pairs(path):
    """Measuring a pair takes a meeting of a team, and the screen takes some with no pairs too."""
    x, meetings = torch.ones(6000, 8), []
    for shift in 0, 1:
        found = emulated(SMALL_HOPPER, path)(within, x, x[:500] + shift, 0.0, "euclidean", ALL, 100)
        assert found[3] == (shift == 0)
        meetings.append(emulator.counts().warp_meetings)
    assert meetings[0] - meetings[1] < 6000 * 500 / 100


@on_each_path
def test_no_rows(run):
    assert assert_exact(run, torch.empty(0, 8), torch.randn(40, 8), math.inf) == 0


@pytest.mark.emulator
@pytest.mark.parametrize("device", ["sm_75", "sm_90"])
def test_a_packed_form_is_an_odd_multiple_of_256_bytes(device):
    """That tells it from the CPU's."""
    with emulator.emulate(device):
        for codes in range(1, 60, 7):
            assert vqcore.prepare(torch.randn(codes, codes))._operands[1].shape[-1] % 512 == 256
