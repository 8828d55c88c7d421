"""Inputs built so that a screen's rounding errors all push the same way.

Random rounding errors cancel, and use a small part of the bound. Here each row's and code's
residual is as large as it can be, and parallel to the other operand, so that the true winner looks
as bad as possible and its rivals as good.
"""

import torch
from hypothesis import given
from hypothesis import strategies as st
from op_checks import DTYPES, assert_exact

seeds = st.integers(0, 2**32)
dims = st.sampled_from([2, 3, 8, 16, 31, 64, 130])


def signs(*shape):
    return torch.randn(*shape, dtype=torch.float64).sign()


def symmetric(codes):
    """Adds each code's opposite, so that the frame's centre is the origin."""
    return torch.cat([codes, -codes])


@given(seed=seeds, dim=dims, levels=st.sampled_from([64, 127]), lean=st.floats(0.4, 0.499))
def test_code_residuals_along_the_row(device, seed, dim, levels, lean):
    torch.manual_seed(seed)
    direction = signs(dim)
    # Pairs of codes a hair either side of a rounding boundary, in every element.
    middle = torch.randint(levels // 2, levels - 1, (dim,)) + 0.5
    sides = signs(16, 1) * (0.5 - lean) + 1e-3 * torch.randn(16, dim)
    codes = (middle + sides) * direction
    codes[:, 0] = levels * direction[0]
    x = direction * levels * torch.linspace(0.5, 1.5, 12, dtype=torch.float64)[:, None]
    assert_exact(device, x.float(), symmetric(codes).float())


@given(seed=seeds, dim=dims, levels=st.sampled_from([64, 127]), lean=st.floats(0.4, 0.499))
def test_row_residuals_along_the_codes(device, seed, dim, levels, lean):
    torch.manual_seed(seed)
    # The codes round without loss. The rows round to whole numbers that favour one of the two,
    # and the part that is lost favours the other.
    code = signs(1, dim)
    x = lean * code.repeat(40, 1) * signs(40, 1)
    x -= x.sign() * (torch.rand(40, dim) < torch.rand(40, 1) * lean)
    x[:, 0], code[:, 0] = levels, 0
    assert_exact(device, x.float(), symmetric(code * levels).float())


@given(seed=seeds, dim=st.sampled_from([4, 16, 62, 64, 65, 200]), share=st.floats(0.05, 1))
def test_products_that_all_push_a_short_sum_the_same_way(device, seed, dim, share):
    """Rows equal or opposite to codes, whose elements are all alike, fill 16 bits to the brim."""
    torch.manual_seed(seed)
    codes = signs(20, dim) * (torch.rand(20, dim) < share) * (1 + 0.01 * torch.rand(20, dim))
    codes[:5] = codes[:5].abs()
    codebook = symmetric(codes).float()
    for metric in "euclidean", "inner_product":
        assert_exact(device, codebook * 0.999, codebook, metric=metric)


@given(
    seed=seeds,
    dim=dims,
    dtype=st.sampled_from(DTYPES),
    gap=st.integers(-17, -1),
    offset=st.sampled_from([0, 1, 1000]),
)
def test_rows_next_to_a_bisector(device, seed, dim, dtype, gap, offset):
    torch.manual_seed(seed)
    codebook = (torch.randn(70, dim, dtype=torch.float64) + offset).to(dtype)
    first = torch.randint(70, (24,))
    second = torch.cdist(codebook[first].double(), codebook.double()).argsort()[:, 1]
    a, b = codebook[first].double(), codebook[second].double()
    x = (a + b) / 2 + (a - b) * 10.0**gap * torch.randn(24, 1)
    assert_exact(device, x.to(dtype), codebook)


@given(seed=seeds, dim=dims, dtype=st.sampled_from(DTYPES[:2]))
def test_ties_that_only_the_order_of_summing_breaks(device, seed, dim, dtype):
    torch.manual_seed(seed)
    code = torch.randn(dim, dtype=dtype) * 10 ** torch.randn(dim, dtype=dtype)
    shuffles = code[torch.rand(40, dim).argsort()]
    assert_exact(device, torch.randn(6, 1, dtype=dtype).expand(6, dim), shuffles)


@given(
    seed=seeds,
    dim=dims,
    k=st.integers(1, 600),
    exponents=st.tuples(*[st.integers(-20, 20)] * 3),
    tails=st.floats(0, 3),
)
def test_any_scales(device, seed, dim, k, exponents, tails):
    torch.manual_seed(seed)
    x_scale, code_scale, offset = (10.0**exponent for exponent in exponents)
    stretch = (tails * torch.randn(dim)).exp()
    x = torch.randn(13, dim) * stretch * x_scale
    codebook = torch.randn(k, dim) * stretch * (tails * torch.randn(k, 1)).exp() * code_scale
    assert_exact(device, x + offset, codebook + offset)


@given(data=st.data(), dim=st.integers(1, 4), width=st.sampled_from([16, 32, 64]))
def test_any_floats_at_all(device, data, dim, width):
    rows = st.lists(st.tuples(*[st.floats(width=width)] * dim), min_size=1, max_size=6)
    dtype = getattr(torch, f"float{width}")
    x, codebook = (torch.tensor(data.draw(rows), dtype=dtype) for _ in range(2))
    assert_exact(device, x, codebook)
