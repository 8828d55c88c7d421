"""The screen on short sketches, on the inputs where its bound would break first."""

import math

import pytest
import torch
from op_checks import METRICS, assert_exact, assert_same_bits

import vqcore
from vqcore import _C, reference
from vqcore.ops.codebooks import METRICS as METRIC_NUMBERS
from vqcore.ops.codebooks import pack

CPU = torch.device("cpu")
DIM = 40  # a sketch that a test asks for keeps 12 directions


@pytest.fixture
def sketching(isa):
    _C.always_screen(True)
    _C.always_sketch(True)
    yield
    _C.always_sketch(False)
    _C.always_screen(False)


def low_rank(count, dim=DIM, rank=12, noise=0.0):
    """In the first `rank` dimensions, but for the noise."""
    rows = noise * torch.randn(count, dim)
    rows[:, :rank] += torch.randn(count, rank)
    return rows


def assert_all_exact(x, codes, metric):
    for k, prepared in (None, False), (7, True):
        assert_exact(CPU, x, codes, k=k, metric=metric, prepared=prepared)
    table = reference._METRICS[metric](x, codes)
    radius = table.flatten().kthvalue(3 * len(x)).values.item()
    found = vqcore.within(x, codes, radius, metric=metric)
    assert_same_bits(found[:2], reference.within(x, codes, radius, metric=metric)[:2])


def with_a_common_mean():
    return 1000 + low_rank(50, noise=0.1), 1000 + low_rank(700, noise=0.1)


def differing_in_dropped_directions():
    """The last codes share a row's sketch, and are too few to be in the directions' sample."""
    x, codes = low_rank(50, noise=0.3), low_rank(3000, noise=0.01)
    codes[-200:] = x.repeat(4, 1)
    codes[-200:, 12:] += 0.1 * torch.randn(200, DIM - 12)
    return x, codes


def unlike_the_codes():
    return low_rank(50, noise=0.01).flip(1), low_rank(700, noise=0.05)


def of_all_norms():
    x, codes = low_rank(61, noise=0.1), low_rank(610, noise=0.1)
    sizes = torch.logspace(-30, 30, 61)[:, None]
    return x * sizes, codes * sizes.repeat(10, 1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "make", [with_a_common_mean, differing_in_dropped_directions, unlike_the_codes, of_all_norms]
)
def test_hard_inputs(sketching, make, metric):
    assert_all_exact(*make(), metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_any_scale(sketching, scale, metric):
    assert_all_exact(scale * low_rank(20, noise=0.1), scale * low_rank(600, noise=0.1), metric)


@pytest.mark.parametrize("metric", METRICS)
def test_appended_rows_unlike_the_first(sketching, metric):
    first, later = low_rank(3000, noise=0.01), 3 + low_rank(3000, noise=0.01).flip(1)
    x = torch.cat([first[:20], later[:20]]) + 0.1 * torch.randn(40, DIM)
    extended = vqcore.prepare(first, metric=metric).extend(later)
    expected = reference.nearest(x, torch.cat([first, later]), k=5, metric=metric)[0]
    assert vqcore.nearest(x, extended, k=5).indices.equal(expected)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_pair_exactly_at_the_radius(sketching, metric, noise):
    """A row and its code have parallel rests, so the sketch's bound has no room to spare."""
    codes = low_rank(300, noise=noise)
    x = 1.01 * codes[:25]
    for row, distance in enumerate(reference._METRICS[metric](x, codes[:25]).diagonal().tolist()):
        assert (
            row
            in vqcore.within(
                x[row, None],
                codes,
                max(distance, 0) if metric == "cosine" else distance,
                metric=metric,
            ).indices
        )
        if metric != "cosine":  # which counts any smaller radius as its rounding error
            under = math.nextafter(distance, -math.inf)
            assert row not in vqcore.within(x[row, None], codes, under, metric=metric).indices


def test_a_rest_lost_in_its_vectors_rounding(sketching):
    """Float32 cannot see these rests in a squared norm, and they alone make the products."""
    codes, x = low_rank(2000), torch.zeros(30, DIM)
    x[:, 20] = 1
    codes[:, 20] = 1e-4 * torch.rand(2000)
    assert_exact(CPU, x, codes, k=3, metric="inner_product")


def size_beyond_the_screen(codes, metric="euclidean"):
    number = METRIC_NUMBERS[metric]
    return pack(codes, number).numel() - pack(codes.expand(2, -1, -1), number).shape[1]


@pytest.mark.parametrize("metric", METRICS)
def test_the_engine_sketches_where_it_pays_and_changes_no_bit(isa, metric):
    turn = torch.linalg.qr(torch.randn(256, 256)).Q
    rows = low_rank(9000, 256, rank=20, noise=0.05) @ turn
    x, codes = rows[:100], rows[100:]
    assert size_beyond_the_screen(codes, metric) > 0
    assert size_beyond_the_screen(torch.randn_like(codes), metric) == 0
    prepared = vqcore.prepare(codes, metric=metric)
    unlike = torch.randn(100, 256)
    for k in None, 10, 50:
        for queries in x, x[:1], unlike:
            plain = vqcore.nearest(queries, codes, k=k, metric=metric)
            assert_same_bits(vqcore.nearest(queries, prepared, k=k), plain)
    assert_exact(CPU, x[:10], codes, k=10, metric=metric, prepared=True)


def test_lloyd_gives_the_same_bits_with_a_sketch(isa):
    x = low_rank(3000, noise=0.1)
    expected = vqcore.lloyd(x, x[:300], max_iters=8, tol=0)
    _C.always_sketch(True)
    try:
        assert_same_bits(vqcore.lloyd(x, x[:300], max_iters=8, tol=0), expected)
    finally:
        _C.always_sketch(False)
