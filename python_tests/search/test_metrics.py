"""Cosine and inner product, on the inputs where their bounds would break first."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import DTYPES, METRICS, assert_exact, assert_same_bits, on

import vqcore
from vqcore import _C, reference
from vqcore.check.hostile import HOSTILE
from vqcore.ops.assignment import ambiguous
from vqcore.ops.codebooks import metric_number

new_metrics = pytest.mark.parametrize("metric", METRICS[1:])
seeds = st.integers(0, 2**32)
dims = st.sampled_from([2, 3, 8, 16, 31, 64, 130])
ks = st.sampled_from([None, 3])
few = settings(max_examples=15)


def test_the_tests_know_every_metric():
    assert list(_C.metrics) == METRICS


@pytest.mark.parametrize(
    ("metric", "indices", "distances"),
    [
        ("euclidean", [1, 3, 2, 0], [16, 25, 100, 400]),
        ("cosine", [0, 1, 3, 2], [0, 0.4, 1, 2]),
        ("inner_product", [0, 1, 3, 2], [-125, -9, 0, 25]),
    ],
)
def test_distances_worked_by_hand(device, metric, indices, distances):
    x, codebook = torch.tensor([3.0, 4]), torch.tensor([[15.0, 20], [3, 0], [-3, -4], [0, 0]])
    for found in (
        on(device, vqcore.nearest, x, codebook, k=4, metric=metric),
        reference.nearest(x, codebook, k=4, metric=metric),
    ):
        assert found[0].tolist() == indices
        assert found[1].tolist() == pytest.approx(distances)


def test_the_reference_cosine_is_the_plain_formula_to_the_bit():
    x, codebook = (torch.randn(n, 7).double() * 10 ** (9 * torch.randn(n, 1)) for n in (1, 50))

    def dot(a, b):
        total = 0.0
        for left, right in zip(a.tolist(), b.tolist(), strict=True):
            total += left * right
        return total

    plain = [
        1 - dot(x[0], c) / (math.sqrt(dot(x[0], x[0])) * math.sqrt(dot(c, c))) for c in codebook
    ]
    assert reference.nearest(x[0], codebook, k=50, metric="cosine")[1].tolist() == sorted(plain)


@new_metrics
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k", "d"), [(49, 65, 3), (7, 513, 17), (50, 40, 1), (3, 70, 515)])
def test_equals_float64_brute_force(device, metric, n, k, d, dtype):
    assert_exact(device, torch.randn(n, d).to(dtype), torch.randn(k, d).to(dtype), metric=metric)


@new_metrics
def test_batches_and_mixed_dtypes(device, metric):
    assert_exact(device, torch.randn(3, 50, 6).half(), torch.randn(3, 9, 6), metric=metric)
    assert_exact(device, torch.randn(2, 3, 6).double(), torch.randn(9, 6).bfloat16(), metric=metric)


@new_metrics
@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_inputs(device, metric, case):
    x, codebook = HOSTILE[case](torch.randn(50, 24), torch.randn(150, 24))
    assert_exact(device, x, codebook, metric=metric)
    assert_exact(device, x[:3], codebook, metric=metric, k=5)


@new_metrics
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("k", [None, 4])
def test_zero_vectors(device, metric, dtype, k):
    x, codebook = torch.rand(60, 9, dtype=dtype), -torch.rand(80, 9, dtype=dtype)
    codebook[0] = math.nan
    codebook[3] = codebook[1]
    codebook[50] = codebook[70] = x[::2] = 0
    for rows in x, x[:2]:
        indices = assert_exact(device, rows, codebook, metric=metric, k=k).view(len(rows), -1)
        assert indices[0].tolist() == [1, 2, 3, 4][: k or 1]
        assert indices[1, 0] == 50


@new_metrics
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_non_finite_rows_and_codes(device, metric, bad):
    x, codebook = torch.randn(40, 19), torch.randn(70, 19)
    x[3, 18] = x[7] = codebook[0, 0] = codebook[35] = codebook[69, 18] = bad
    for rows in x, x[:8]:
        indices = assert_exact(device, rows, codebook, metric=metric)
        assert (indices == -1).nonzero().flatten().tolist() == [3, 7]
    assert (assert_exact(device, x, torch.full_like(codebook, bad), metric=metric) == -1).all()


@new_metrics
@pytest.mark.parametrize("x_scale", [1e-320, 1e-158, 1, 1e125, 4e307])
def test_float64_at_the_ends_of_its_range(device, metric, x_scale):
    x, codebook = torch.randn(9, 5).double(), torch.randn(70, 5).double()
    for scale in 1e-320, 1e-170, 1e-100, 1e100, 3e153, 4e307:
        assert_exact(device, x * x_scale, codebook * scale, metric=metric, k=2)


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_a_cosine_does_not_depend_on_length(device, scale):
    x, codebook = torch.randn(9, 5).double(), torch.randn(70, 5).double()
    scaled = on(device, vqcore.nearest, x * scale, codebook / scale, metric="cosine")
    assert_same_bits(scaled, reference.nearest(x, codebook, metric="cosine"))


@new_metrics
@few
@given(seed=seeds, dim=dims, k=ks, dtype=st.sampled_from(DTYPES[:2]))
def test_ties_that_only_rounding_breaks(device, metric, seed, dim, k, dtype):
    torch.manual_seed(seed)
    code = torch.randn(dim, dtype=dtype) * 10 ** torch.randn(dim, dtype=dtype)
    shuffles, multiples = code[torch.rand(40, dim).argsort()], code * torch.rand(40, 1)
    assert_exact(device, torch.randn(6, 1).expand(6, dim), shuffles, metric=metric, k=k)
    assert_exact(device, torch.randn(6, dim), multiples, metric=metric, k=k)


@new_metrics
@few
@given(seed=seeds, dim=dims, k=ks, gap=st.integers(-9, -1), offset=st.sampled_from([0, 1, 1e5]))
def test_rows_next_to_a_boundary(device, metric, seed, dim, k, gap, offset):
    torch.manual_seed(seed)
    codebook = (torch.randn(70, dim) + offset).double()
    x = torch.randn(24, dim).double() + offset
    compared = codebook / codebook.norm(dim=1, keepdim=True) if metric == "cosine" else codebook
    last, rival = compared[
        reference.nearest(x, codebook, k=4, metric=metric)[0].T[(k or 1) - 1 :][:2]
    ]
    normal = torch.nn.functional.normalize(last - rival, eps=1e-300)
    x -= normal * ((x * normal).sum(1, keepdim=True) + 10.0**gap * torch.randn(24, 1))
    assert_exact(device, x.float(), codebook.float(), metric=metric, k=k)


@new_metrics
@few
@given(seed=seeds, dim=dims, bits=st.sampled_from([8, 16]), lean=st.floats(0.4, 0.499), k=ks)
def test_code_residuals_along_the_row(device, metric, seed, dim, bits, lean, k):
    torch.manual_seed(seed)
    levels = 127 if bits == 8 else int(32767 / dim**0.5)
    direction = torch.randn(dim).sign()
    middle = torch.randint(levels // 2, levels - 1, (dim,)) + 0.5
    codes = middle + torch.randn(16, 1).sign() * (0.5 - lean) + 1e-3 * torch.randn(16, dim)
    codes[:, 0] = levels
    x = direction + torch.linspace(0, 0.01, 12)[:, None] * torch.randn(12, dim)
    assert_exact(device, x, torch.cat([codes, -codes]) * direction, metric=metric, k=k)


@pytest.mark.parametrize("spread", [1e-7, 1e-6, 1e-5])
def test_directions_about_as_close_as_normalizing_rounds(device, spread):
    vectors = torch.randn(8) * (1 + spread * torch.randn(300, 8)) * (0.5 + torch.rand(300, 1))
    assert_exact(device, vectors[:100], vectors[100:], metric="cosine")
    assert_exact(device, vectors[:40], vectors[100:], metric="cosine", k=3)


def test_a_mean_so_large_that_the_defining_product_rounds(device):
    codebook = 2.0**52 + torch.randint(8, (200, 8)).double()
    assert_exact(device, torch.randn(60, 8).double(), codebook, metric="inner_product")
    assert_exact(device, torch.randn(40, 8).double(), codebook, metric="inner_product", k=3)


@new_metrics
@few
@given(
    seed=seeds,
    dim=dims,
    k=ks,
    exponents=st.tuples(*[st.integers(-20, 20)] * 3),
    tails=st.floats(0, 3),
)
def test_any_scales(device, metric, seed, dim, k, exponents, tails):
    torch.manual_seed(seed)
    x_scale, code_scale, offset = (10.0**exponent for exponent in exponents)
    stretch = (tails * torch.randn(dim)).exp()
    x = torch.randn(13, dim) * stretch * x_scale
    codebook = torch.randn(140, dim) * stretch * (tails * torch.randn(140, 1)).exp() * code_scale
    assert_exact(device, x + offset, codebook + offset, metric=metric, k=k)


@new_metrics
@given(data=st.data(), dim=st.integers(1, 4), width=st.sampled_from([16, 32, 64]))
def test_any_floats_at_all(device, metric, data, dim, width):
    rows = st.lists(st.tuples(*[st.floats(width=width)] * dim), min_size=1, max_size=6)
    dtype = getattr(torch, f"float{width}")
    x, codebook = (torch.tensor(data.draw(rows), dtype=dtype) for _ in range(2))
    k = data.draw(st.integers(1, len(codebook)))
    assert_exact(device, x, codebook, metric=metric, k=k)


@new_metrics
@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_screen_alone_decides_most_rows(metric, mean, scale):
    x, codebook = ((torch.randn(n, 32) + mean) * scale for n in (1000, 256))
    assert ambiguous(x, codebook, metric_number(metric)).double().mean() < 0.4


@new_metrics
def test_in_quantize_the_metric_only_chooses_the_code(device, metric):
    x, codebook, mask = torch.randn(70, 9), torch.randn(30, 9), torch.rand(70) < 0.8
    results = []
    for quantize, place in (vqcore.quantize, device), (reference.quantize, "cpu"):
        inputs = [t.clone().to(place).requires_grad_() for t in (x, codebook)]
        quantized, indices, *losses = quantize(*inputs, mask=mask.to(place), metric=metric)
        grads = torch.autograd.grad(quantized.square().sum() + losses[0] + 3 * losses[1], inputs)
        results.append([indices.cpu(), *(t.cpu().float() for t in (quantized, *losses, *grads))])
    torch.testing.assert_close(*results)
    assert not results[0][0].equal(vqcore.quantize(x, codebook, mask=mask).indices.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [None, 2])
def test_cosine_distances_stay_in_their_range(device, dtype, k):
    rows = torch.randn(40, 48, dtype=dtype)
    table = reference._cosine(rows, rows)
    assert table.min() < 0, "the formula itself must leave the range here"
    found = on(device, vqcore.nearest, rows, rows, k=k, metric="cosine")
    assert found.distances.min() == 0
    assert_exact(device, rows, rows, k=k, metric="cosine")
    opposite = on(device, vqcore.nearest, rows[:, None], -rows[:, None], metric="cosine")
    assert opposite.distances.max() == 2
