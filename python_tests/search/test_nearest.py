import math

import pytest
import torch
from op_checks import DTYPES, assert_exact, assert_same_bits, column, on

import vqcore
from vqcore.check.hostile import HOSTILE

REGULAR = [(96, 256, 64), (48, 1024, 8)]
IRREGULAR = [(49, 65, 3), (7, 513, 17), (101, 37, 33), (13, 70, 513), (5, 1100, 5)]
CORNER = [(1, 1, 1), (30, 1, 9), (50, 40, 1), (3, 9, 4096)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k", "d"), REGULAR + IRREGULAR + CORNER)
def test_equals_float64_brute_force(device, n, k, d, dtype):
    assert_exact(device, torch.randn(n, d).to(dtype), torch.randn(k, d).to(dtype))


@pytest.mark.parametrize("codebook_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("x_dtype", DTYPES, ids=str)
def test_any_two_dtypes_meet(device, x_dtype, codebook_dtype):
    assert_exact(device, torch.randn(20, 10).to(x_dtype), torch.randn(30, 10).to(codebook_dtype))


def test_leading_axes_and_batches(device):
    assert_exact(device, torch.randn(2, 3, 4, 6), torch.randn(9, 6))
    assert_exact(device, torch.randn(6), torch.randn(9, 6))
    assert_exact(device, torch.randn(3, 50, 6), torch.randn(3, 9, 6))
    assert_exact(device, torch.randn(70, 5, 6), torch.randn(70, 9, 6))


@pytest.mark.parametrize(
    ("x_shape", "codebook_shape"),
    [((0, 4), (3, 4)), ((2, 0, 4), (3, 4)), ((2, 0, 4), (2, 3, 4)), ((0, 5, 4), (0, 3, 4))],
)
def test_no_rows(device, x_shape, codebook_shape):
    found = on(device, vqcore.nearest, torch.empty(x_shape), torch.randn(codebook_shape))
    assert found.indices.shape == found.distances.shape == x_shape[:-1]


def test_close_codes_far_from_the_origin(device):
    found = on(device, vqcore.nearest, column(10001), column(10000, 10001))
    assert (found.indices.item(), found.distances.item()) == (1, 0)


def test_tiny_gap(device):
    assert on(device, vqcore.nearest, column(1e-5), column(0, 1e-5)).indices.item() == 1


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_code_finds_itself_alone_or_in_a_batch(device, precision):
    codebook = 1000 * torch.randn(64, 32)
    torch.set_float32_matmul_precision(precision)
    try:
        together = on(device, vqcore.nearest, codebook, codebook)
        alone = on(device, vqcore.nearest, codebook[17], codebook)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert together.indices.tolist() == list(range(64))
    assert not together.distances.any()
    assert (alone.indices.item(), alone.distances.item()) == (17, 0)


def test_distinct_bfloat16_codes_find_themselves(device):
    codebook = (0x3C00 + torch.arange(1024, dtype=torch.int16)).view(torch.bfloat16)[:, None]
    assert on(device, vqcore.nearest, codebook, codebook).indices.tolist() == list(range(1024))


LAYOUTS = {
    "sliced rows": lambda t: t.repeat_interleave(2, -2)[..., ::2, :],
    "sliced columns": lambda t: t.repeat_interleave(3, -1)[..., ::3],
    "narrowed": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "transposed": lambda t: t.mT.contiguous().mT,
    "batch inside": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded rows": lambda t: t[..., :1, :].expand(t.shape),
    "expanded first axis": lambda t: t[:1].expand(t.shape),
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("codebook_shape", [(20, 16), (3, 20, 16)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_matter(device, layout, codebook_shape, dtype):
    x = LAYOUTS[layout](torch.randn(3, 11, 16).to(device, dtype))
    codebook = LAYOUTS[layout](torch.randn(codebook_shape).to(device, dtype))
    assert_same_bits(vqcore.nearest(x, codebook), vqcore.nearest(x.clone(), codebook.clone()))
    assert_exact(device, x.cpu().contiguous(), codebook.cpu().contiguous())


def test_ties_go_to_the_lowest_index(device):
    corners = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * 7)
    x = torch.randint(-1, 2, (60, 7)).float()
    x[0] = 0
    assert assert_exact(device, x, corners)[0] == 0
    assert_exact(device, x, torch.cat([corners * 3, corners.flip(0), corners] * 2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_rows_and_codes(device, bad, dtype):
    x, codebook = torch.randn(20, 19).to(dtype), torch.randn(70, 19).to(dtype)
    x[3, 18] = x[7] = codebook[0, 0] = codebook[35] = codebook[69, 18] = bad
    indices = assert_exact(device, x, codebook)
    assert (indices == -1).nonzero().flatten().tolist() == [3, 7]
    assert (assert_exact(device, x, torch.full_like(codebook, bad)) == -1).all()


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_inputs(device, case):
    assert_exact(device, *HOSTILE[case](torch.randn(100, 24), torch.randn(600, 24)))


@pytest.mark.parametrize("case", [case for case in HOSTILE if case != "duplicate codes"])
def test_hostile_inputs_with_few_codes(device, case):
    assert_exact(device, *HOSTILE[case](torch.randn(100, 24), torch.randn(13, 24)))


@pytest.mark.parametrize("scale", [1e-320, 1e-170, 1e-158, 1e-100, 1e100, 3e153, 1e200, 4e307])
def test_float64_at_the_ends_of_its_range(device, scale):
    x, codebook = torch.randn(20, 5).double(), torch.randn(70, 5).double()
    assert_exact(device, x * scale, codebook * scale)


def test_float64_gaps_that_float32_cannot_see(device):
    codebook = torch.randn(4, 9).double().repeat(30, 1) + 1e-12 * torch.randn(120, 9).double()
    assert_exact(device, codebook + 1e-13 * torch.randn(120, 9).double(), codebook)


def test_very_long_rows(device):
    assert_exact(device, torch.ones(2, 33000), torch.randn(3, 33000).sign())


def test_results_do_not_carry_gradients(device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    assert not vqcore.nearest(x, x).distances.requires_grad


def test_inputs_are_left_alone(device):
    x, codebook = torch.randn(50, 8, device=device), torch.randn(20, 8, device=device)
    before = x.clone(), codebook.clone()
    vqcore.nearest(x, codebook)
    assert_same_bits((x, codebook), before)
