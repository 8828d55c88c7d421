"""Inputs on which tensor cores rank the codes wrongly, by nearly all that the bound allows."""

import emulator
import pytest
import torch
from cuda_targets import metrics, on_both_paths, on_each_path, on_tensor_cores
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


def assert_exact_top_k(run, x, codebook, k, metric, *, answers):
    def search(x, codebook, nearest=vqcore.nearest):
        return nearest(x, codebook, k=k, metric=metric)

    x, codebook = x.float(), codebook.float()
    expected = search(x, codebook, reference.nearest)[0]
    assert len(expected.sort().values.unique(dim=0)) >= answers
    assert torch.equal(run(search, x, codebook)[0], expected)


def of_unit_length(vectors, column):
    """An eighth of each, and the rest of its length in one of two more columns."""
    rest = (1 - (vectors / 8).square().sum(1, keepdim=True)).sqrt()
    return torch.cat([vectors / 8, rest * torch.eye(2)[column]], 1)


@on_each_path
@metrics
@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("rounded", ["rows", "codes"])
def test_rounding_that_points_at_the_loser_of_the_last_place(run, metric, k, rounded):
    """The first two cases again, on unit vectors, which every metric embeds and ranks alike."""
    dim = 60
    along = signs(dim)
    across = along * (torch.arange(dim) % 2 * 2 - 1)
    steps = (torch.arange(dim)[:, None] > torch.arange(dim)).double()
    leaning = across * (1 + 2 * HALF_ULP) + along * ALMOST_A_TIE
    if rounded == "rows":
        x, rival = leaning - along * HALF_ULP * steps, along
    else:
        x, rival = along * (1 + 2 * HALF_ULP) - across * HALF_ULP * steps, leaning
    x, rivals = of_unit_length(x, 0), of_unit_length(torch.stack([rival, -rival]), 1)

    # Enough losers to need a screen, so sparse that the centre stays at zero.
    axes = torch.eye(dim + 2) * x[0].sign()
    codebook = torch.cat([rivals, axes[dim : dim + k - 1], -axes[:36]])
    assert_exact_top_k(run, x, codebook[torch.randperm(len(codebook))], k, metric, answers=2)


@on_each_path
@metrics
@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("mean", [0, 100])
def test_rows_on_the_boundary_of_the_last_place(run, metric, k, mean):
    codebook = torch.randn(150, 48, dtype=torch.float64) + mean
    codebook *= codebook[0].norm() / codebook.norm(dim=1, keepdim=True)  # all metrics then agree
    first, second, best = codebook[torch.rand(80, 150).argsort()[:, :3].T]
    x = (first + second) / 2 + (k - 1) * 0.8 * (best - codebook.mean(0))
    gap = first - second
    x -= gap * (x * gap).sum(1, keepdim=True) / gap.square().sum(1, keepdim=True)
    x += signs(80)[:, None] * torch.logspace(-9, -3, 80)[:, None] * gap
    assert_exact_top_k(run, x, codebook, k, metric, answers=60)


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


def in_runs_of_neighbours(x, codebook):
    centres = torch.randn(len(codebook) // 128, x.shape[1])
    return x + centres[:1], codebook + 3 * centres.repeat_interleave(128, 0)


EASY_FOR_EVERY_METRIC = {
    **{case: EASY_FOR_THE_SCREEN[case] for case in ["gaussian", "mean 1000", "scale 1e-15"]},
    **{case: EASY_FOR_THE_SCREEN[case] for case in ["tiny codes", "a NaN code"]},
    "zero codes": lambda x, c: (x, c * (torch.arange(len(c)) % (len(c) // 14) > 0)[:, None]),
}


def work(path, x, codebook, metric, k, prepared=False):
    with emulator.emulate("sm_86", path=path):
        codes = vqcore.prepare(codebook, metric=metric) if prepared else codebook
        vqcore.nearest(x, codes, k=k, metric=metric)
        return emulator.counts()


@pytest.mark.emulator
@pytest.mark.parametrize("prepared", [False, True])
@metrics
@pytest.mark.parametrize("case", EASY_FOR_EVERY_METRIC)
def test_the_first_pass_decides_seven_rows_in_eight_by_any_metric(case, metric, prepared):
    x, codebook = EASY_FOR_EVERY_METRIC[case](torch.randn(1024, 32), torch.randn(128, 32))
    one_pass = 1024 * 128 * 32 // (16 * 8 * 16)
    products = work("tensor", x, codebook, metric, None, prepared).tensor_core_products
    assert one_pass <= products <= one_pass * 9 // 8


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["tensor", "plain"])
@metrics
@pytest.mark.parametrize("case", [*EASY_FOR_EVERY_METRIC, "runs of neighbours"])
def test_no_list_of_candidates_overflows(case, metric, path):
    """A further screen would add barriers, and each distance that is computed adds meetings."""
    make = EASY_FOR_EVERY_METRIC.get(case, in_runs_of_neighbours)
    x, codebook = make(torch.randn(64, 16), torch.randn(2048, 16))
    done, idle = (work(path, rows, codebook, metric, 10) for rows in (x, x * torch.nan))
    assert done.barriers == idle.barriers

    few_codes = work(path, torch.randn(64, 16), torch.randn(48, 16), metric, 10)  # not screened
    assert done.warp_meetings - idle.warp_meetings < few_codes.warp_meetings


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["tensor", "plain"])
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize("k", [1, 10])
def test_zero_rows_cost_no_exact_search(metric, k, path):
    """One would take eight times the meetings, or more."""
    x, codebook = torch.randn(64, 16), torch.randn(1024, 16)
    zero, usual = (work(path, rows, codebook, metric, k) for rows in (0 * x, x))
    assert zero.barriers <= usual.barriers
    assert zero.warp_meetings < 2 * usual.warp_meetings


@pytest.mark.emulator
def test_masked_rows_are_not_searched_again():
    padding, unit_codes = torch.zeros(128, 64), torch.eye(64)

    def products(kept):
        mask = torch.full((128,), kept)
        return tensor_core_products(lambda: vqcore.quantize(padding, unit_codes, mask=mask))

    assert 2 * products(kept=False) == products(kept=True)
