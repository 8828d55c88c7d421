"""The k nearest codes, and searches of few rows."""

import math

import pytest
import torch
from op_checks import DTYPES, METRICS, assert_exact, assert_same_bits, on

import vqcore
from vqcore import _C
from vqcore.check.hostile import HOSTILE

each_metric = pytest.mark.parametrize("metric", METRICS)


@each_metric
@pytest.mark.parametrize(
    ("n", "codes", "d", "k"),
    [(49, 65, 3, 2), (5, 1100, 17, 10), (3, 1300, 8, 100), (2, 700, 5, 700), (4, 1, 9, 1)],
)
def test_equals_float64_brute_force(device, metric, n, codes, d, k):
    assert_exact(device, torch.randn(n, d), torch.randn(codes, d), k=k, metric=metric)


@each_metric
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_other_dtypes(device, metric, dtype):
    x, codebook = torch.randn(7, 20).to(dtype), torch.randn(200, 20).to(dtype)
    assert_exact(device, x, codebook, k=9, metric=metric)


def test_shapes(device):
    for x_shape, codebook_shape in [
        ((6,), (9, 6)),
        ((2, 3, 4, 6), (9, 6)),
        ((3, 50, 6), (3, 9, 6)),
        ((0, 6), (9, 6)),
        ((2, 0, 6), (2, 9, 6)),
    ]:
        indices = assert_exact(device, torch.randn(x_shape), torch.randn(codebook_shape), k=4)
        assert indices.shape == (*x_shape[:-1], 4)


@each_metric
def test_a_smaller_k_gives_the_first_results_to_the_bit(device, metric):
    x, codebook = torch.randn(20, 33), torch.randn(150, 33)
    most = on(device, vqcore.nearest, x, codebook, k=12, metric=metric)
    for k, first in (None, 0), (1, slice(1)), (5, slice(5)):
        found = on(device, vqcore.nearest, x, codebook, k=k, metric=metric)
        assert_same_bits(found, [part[:, first] for part in most])


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_inputs(device, case):
    x, codebook = HOSTILE[case](torch.randn(34, 24), torch.randn(150, 24))
    assert_exact(device, x, codebook, k=7)
    assert_exact(device, x[:2], codebook, k=7)


@each_metric
@pytest.mark.parametrize("k", [2, 9, 60])
def test_copies_of_codes_that_tie_interleave_by_index(device, metric, k):
    distinct = torch.randint(-1, 2, (25, 4)).float()
    x, codebook = torch.randint(-1, 2, (34, 4)).float(), distinct[torch.randint(25, (130,))]
    assert_exact(device, x, codebook, k=k, metric=metric)
    assert_exact(device, x[:3], codebook, k=k, metric=metric)


@each_metric
def test_too_few_finite_codes_leave_the_rest_empty(device, metric):
    x, codebook = torch.randn(34, 5), torch.full((70, 5), math.nan)
    codebook[[4, 66]] = torch.randn(2, 5)
    codebook[30], codebook[31], x[1] = codebook[4], math.inf, math.inf
    for rows in x, x[:2]:
        indices = assert_exact(device, rows, codebook, k=5, metric=metric)
        assert indices[0].sort().values.tolist() == [-1, -1, 4, 30, 66]
        assert (indices[1] == -1).all()


@each_metric
def test_more_candidates_than_a_list_holds(device, metric):
    crowd = torch.randn(6) * (1 + 1e-6 * torch.randn(2000, 6))
    codebook = torch.cat([crowd, torch.randn(2500, 6) / 10])[torch.randperm(4500)]
    assert_exact(device, crowd[:1] + torch.randn(2, 6) / 10, codebook, k=3, metric=metric)


def test_codes_that_come_ever_nearer(device):
    codebook = torch.linspace(50, 1, 2500)[:, None] * torch.randn(9)
    assert_exact(device, torch.randn(2, 9) / 100, codebook, k=20)


def test_distances_never_decrease_where_float32_orders_them_wrongly(device):
    codebook = torch.randn(200)[torch.rand(100, 200).argsort()]
    assert_exact(device, torch.randn(3, 1).expand(3, 200), codebook, k=100)


@each_metric
@pytest.mark.parametrize("rows", range(1, 9))
def test_every_height_of_the_last_tile(device, metric, rows):
    assert_exact(device, torch.randn(rows, 21), torch.randn(83, 21), metric=metric)


@pytest.fixture(params=_C.available_isas())
def isa(request):
    before = _C.current_isa()
    _C.limit_isa(request.param)
    yield
    _C.limit_isa(before)


@each_metric
@pytest.mark.parametrize("case", ["one far code", "codes a rounding apart"])
def test_rows_refined_together_against_codes_that_outgrow_the_cache(isa, metric, case):
    x, codebook = HOSTILE[case](torch.randn(50, 100), torch.randn(1500, 100))
    x[1], x[2] = 0, math.nan
    assert_exact("cpu", x, codebook, k=30, metric=metric)


@each_metric
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("case", ["duplicate codes", "mean 1000", "one far code"])
def test_threads_that_share_the_codes_agree_with_one(isa, set_threads, metric, prepared, case):
    x, codebook = HOSTILE[case](torch.randn(50, 48), torch.randn(6000, 48))
    x[1], x[2], codebook[:3000:7] = 0, math.nan, math.inf
    searched = vqcore.prepare(codebook, metric=metric) if prepared else codebook
    for rows, k in (4, None), (50, None), (4, 6), (3, 2500):
        set_threads(1)
        alone = vqcore.nearest(x[:rows], searched, k=k, metric=metric)
        set_threads(3)
        assert_same_bits(vqcore.nearest(x[:rows], searched, k=k, metric=metric), alone)
    assert_exact("cpu", x[:4], codebook, k=6, metric=metric, prepared=prepared)


@each_metric
def test_every_backend_gives_the_same_bits(device, metric, portable_results):
    x, codebook, expected = portable_results[metric]
    assert_same_bits(on(device, vqcore.nearest, x, codebook, k=6, metric=metric), expected)


@pytest.fixture(scope="module")
def portable_results():
    """Wider in scope than `device`, so made before any backend is chosen."""
    x, codebook = torch.randn(140, 77, generator=torch.Generator().manual_seed(0)).split([40, 100])
    codebook[:9] = 3 * x[:9]  # their cosine distances are all rounding
    before = _C.current_isa()
    _C.limit_isa("portable")
    results = {m: (x, codebook, vqcore.nearest(x, codebook, k=6, metric=m)) for m in METRICS}
    _C.limit_isa(before)
    return results
