import math

import pytest
import torch
from op_checks import DTYPES, assert_same_bits, on

import vqcore
from vqcore import reference
from vqcore.ops.sums import cluster_sums

SHAPES = [((70, 16), (9, 16)), ((3, 5, 7), (40, 7)), ((3, 50, 33), (3, 6, 33)), ((5,), (2, 5))]


def run(quantize, x, codebook, mask=None, uses=(1, 1, 1)):
    """The outputs, then the gradients of a loss on whichever outputs `uses` picks."""
    x, codebook = x.detach().requires_grad_(), codebook.detach().requires_grad_()
    outputs = quantize(x, codebook, mask=mask)
    upstream = torch.linspace(-1, 1, x.numel()).view(x.shape).to(x.device, x.dtype)
    terms = (outputs[0] * upstream).sum(), 30 * outputs[2], 70 * outputs[3]
    sum(term for term, used in zip(terms, uses, strict=True) if used).backward()
    grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in (x, codebook)]
    return [t.detach().cpu() for t in (*outputs, *grads)]


def assert_matches_reference(device, x, codebook, mask=None, uses=(1, 1, 1)):
    moved_mask = None if mask is None else mask.to(device)
    actual = run(vqcore.quantize, x.to(device), codebook.to(device), moved_mask, uses)
    expected = run(reference.quantize, x, codebook, mask, uses)
    assert_same_bits(actual[:2], [expected[0].to(x.dtype), expected[1]])
    for got, wanted in zip(actual[2:], expected[2:], strict=True):
        torch.testing.assert_close(got, wanted.to(got.dtype))
    return actual


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("x_shape", "codebook_shape"), SHAPES)
def test_values_and_gradients(device, x_shape, codebook_shape, dtype, masked):
    x, codebook = torch.randn(x_shape).to(dtype), torch.randn(codebook_shape).to(dtype)
    mask = torch.rand(x_shape[:-1]) < 0.7 if masked else None
    assert_matches_reference(device, x, codebook, mask)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_float32_codebook_with_another_dtype(device, dtype):
    codebook = torch.randn(9, 16) * torch.logspace(-9, 0, 16)
    quantized, _, loss, *_ = assert_matches_reference(
        device, torch.randn(70, 16).to(dtype), codebook
    )
    assert quantized.dtype == dtype
    assert loss.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_codes_round_to_low_precision_as_in_torch(device, dtype):
    every_value = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    every_value = every_value[every_value.isfinite()][::7]
    halfway = every_value * (1 + torch.finfo(dtype).eps / 2)
    code = torch.cat([every_value, halfway, every_value * 1.37]).nan_to_num()[None]
    quantized = on(device, vqcore.quantize, torch.zeros_like(code, dtype=dtype), code).quantized
    assert torch.equal(quantized.view(torch.int16), code.to(dtype).view(torch.int16))


@pytest.mark.parametrize("uses", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_each_output_sends_its_own_gradient(device, uses):
    *_, grad_x, grad_codebook = assert_matches_reference(
        device, torch.randn(30, 5), torch.randn(4, 5), uses=uses
    )
    assert bool(grad_codebook.any()) == bool(uses[2]) != bool(grad_x.any())


def test_gradient_of_a_sum_is_all_ones(device):
    x = torch.randn(4, 6, 5, device=device, requires_grad=True)
    vqcore.quantize(x, torch.randn(3, 5, device=device)).quantized.sum().backward()
    assert (x.grad == 1).all()


def test_slices_as_a_transposed_view(device):
    x = torch.randn(40, 2, 8).transpose(0, 1)
    mask = (torch.rand(40) < 0.5).expand(2, 40)
    assert_matches_reference(device, x, torch.randn(2, 5, 8), mask)


def test_a_row_on_its_code_has_no_loss(device):
    codebook = torch.randn(6, 4, device=device)
    _, _, loss, _, grad_x, grad_codebook = run(vqcore.quantize, codebook, codebook, uses=(0, 1, 1))
    assert loss == 0
    assert not grad_x.any()
    assert not grad_codebook.any()


def test_masked_rows_may_hold_anything(device):
    x, mask = torch.randn(10, 4), torch.arange(10) % 3 > 0
    x[0], x[3] = math.nan, math.inf
    quantized, indices, *_, grad_x, _ = assert_matches_reference(device, x, torch.randn(3, 4), mask)
    assert (indices[~mask] == -1).all()
    assert not quantized[~mask].any()
    assert not grad_x[~mask].any()


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_kept(device, rows):
    mask = torch.zeros(rows, dtype=torch.bool)
    results = assert_matches_reference(device, torch.randn(rows, 4), torch.randn(3, 4), mask)
    assert not any(t.any() for t in results[2:])


def test_a_kept_non_finite_row_shows(device):
    x = torch.randn(5, 4)
    x[2, 1] = math.inf
    quantized, indices, *losses, grad_x, grad_codebook = run(
        vqcore.quantize, x.to(device), torch.randn(3, 4, device=device)
    )
    assert indices[2] == -1
    assert all(loss.isnan() for loss in losses)
    for rows in (quantized, grad_x):
        assert rows.isnan().all(-1).tolist() == [False, False, True, False, False]
    assert grad_codebook.isfinite().all()


def test_codebook_gradient_far_from_the_origin(device):
    assert_matches_reference(device, torch.randn(3000, 2) + 1e5, torch.randn(2, 2) + 1e5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_cluster_sums(device, batch, dtype):
    x, indices = torch.randn(*batch, 300, 19).to(dtype), torch.randint(-1, 9, (*batch, 300))
    sums, counts = cluster_sums(x.to(device), indices.to(device), 8)
    members = (indices[..., None, :] == torch.arange(8)[:, None]).double()
    torch.testing.assert_close(sums.cpu(), (members @ x.double()).to(sums.dtype))
    assert torch.equal(counts.cpu().double(), members.sum(-1))
