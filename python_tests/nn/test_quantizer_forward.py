"""What one call of VectorQuantizer returns, and what it refuses."""

import math

import pytest
import torch
from quantizer_helpers import UPDATES, assert_same, column, gaussian, seeded, state_of, with_codes

from vqcore import reference
from vqcore.nn import VectorQuantizer


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("leading", [(), (0,), (7,), (2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_slice_gets_its_nearest_code_and_decodes_to_the_bit(device, slices, leading, dtype):
    quantizer = seeded(6, 9, slices=slices).to(device).eval()
    x = gaussian(*leading, 6, device=device).to(dtype)
    quantized, indices, _ = quantizer(x)

    books = quantizer.codebook.view(slices, 9, -1)
    parts = x.reshape(-1, 6).chunk(slices, -1)
    expected = [reference.nearest(part, book)[0] for part, book in zip(parts, books, strict=True)]
    assert indices.shape == (leading if slices == 1 else (*leading, slices))
    assert_same(indices.view(-1, slices), torch.stack(expected, -1))
    assert_same(quantizer.decode(indices).to(dtype), quantized)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("slices", [1, 2])
def test_loss_and_gradients_match_plain_torch(device, update, slices):
    options = {"update": update, "slices": slices, "commitment_weight": 0.3, "init": "random"}
    quantizer, frozen = (seeded(4, 5, **options).to(device) for _ in range(2))
    x, plain_x = (gaussian(3, 6, 4, device=device).requires_grad_() for _ in range(2))
    upstream = gaussian(3, 6, 4, seed=1, device=device)

    quantized, indices, loss = quantizer(x)
    ((quantized * upstream).sum() + loss).backward()

    codes = frozen.decode(indices)
    plain_loss = 0.3 * (plain_x - codes.detach()).square().mean()
    if update == "gradient":
        plain_loss = plain_loss + (plain_x.detach() - codes).square().mean()
    ((plain_x * upstream).sum() + plain_loss).backward()
    torch.testing.assert_close(loss, plain_loss)
    torch.testing.assert_close(x.grad, plain_x.grad)
    torch.testing.assert_close(quantizer.codebook.grad, frozen.codebook.grad)
    assert len(list(quantizer.parameters())) == (update == "gradient")


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("slices", [1, 2])
def test_a_masked_nan_row_is_as_good_as_absent(device, update, slices):
    options = {"update": update, "slices": slices, "restart_after": 1}
    masked, plain = (seeded(4, 8, **options).to(device) for _ in range(2))
    mask = torch.arange(6, device=device) != 2
    for step in range(4):  # collecting, the start, then restarts
        x = gaussian(6, 4, seed=step, device=device)
        kept = x[mask].requires_grad_()
        x[2] = math.nan
        output, expected = masked(x.requires_grad_(), mask), plain(kept)
        for result in output, expected:
            (result.quantized.square().sum() + result.loss).backward()

        assert output.indices[2].eq(-1).all() and not output.quantized[2].any()
        assert not x.grad[2].any()
        torch.testing.assert_close(output.loss, expected.loss)
        assert_same(x.grad[mask], kept.grad)
        assert_same(masked.codebook.grad, plain.codebook.grad)
        assert_same(state_of(masked), state_of(plain))


@pytest.mark.parametrize("init", ["kmeans", "random"])
@pytest.mark.parametrize("rows", [0, 5])
def test_a_call_that_keeps_no_row_changes_nothing(device, init, rows):
    quantizer = seeded(4, 8, init=init, restart_after=1).to(device)
    quantizer(gaussian(2, 4, device=device))  # leaves dead codes waiting for rows
    before = state_of(quantizer)
    mask = torch.zeros(rows, dtype=torch.bool, device=device)
    assert quantizer(gaussian(rows, 4, device=device), mask).loss == 0
    assert_same(state_of(quantizer), before)


def test_eval_changes_no_state_and_passes_the_gradient(device):
    quantizer = seeded(4, 8).to(device).eval()
    before = state_of(quantizer)
    x = gaussian(20, 4, device=device).requires_grad_()
    quantizer(x).quantized.sum().backward()
    assert_same(state_of(quantizer), before)
    assert_same(x.grad, torch.ones_like(x))


def test_decode_gives_zeros_for_minus_one_in_each_slice(device):
    quantizer = seeded(4, 3, slices=2).to(device)
    decoded = quantizer.decode(torch.tensor([[-1, -1], [2, -1]], dtype=torch.int8, device=device))
    assert not decoded[0].any() and not decoded[1, 2:].any()
    assert_same(decoded[1, :2], quantizer.codebook[0, 2])


@pytest.mark.parametrize("index", [3, -2])
def test_decode_refuses_an_index_out_of_range(device, index):
    with pytest.raises(IndexError, match=f"from -1 to 2, got {index}"):
        seeded(4, 3, slices=2).to(device).decode(torch.tensor([[index, 0]], device=device))


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_the_module_leaves_its_buffers_unrounded(device, update, dtype):
    quantizer = seeded(4, 8, update=update, restart_after=1).to(device)
    quantizer(gaussian(30, 4, device=device))
    before = {name: buffer.clone() for name, buffer in quantizer.named_buffers()}
    assert_same(dict(quantizer.to(dtype).named_buffers()), before)

    assert quantizer(gaussian(3, 4, device=device).to(dtype)).quantized.dtype == dtype
    assert {buffer.dtype for buffer in quantizer.buffers()} == {torch.float32, torch.int64}


def test_a_float64_module_trains_in_float64(device):
    quantizer = with_codes([0, 5], decay=0.5).to(device).double()
    quantizer(column(1, device=device).double())
    assert_same(quantizer.codebook, column(0.5, 5, device=device).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(device, dtype):
    inside, outside = (seeded(4, 8, restart_after=1).to(device) for _ in range(2))
    for step in range(3):
        x = gaussian(6, 4, seed=step, device=device).to(dtype)
        with torch.autocast(device.type, torch.bfloat16):
            output = inside(x)
        assert output.quantized.dtype == dtype
        assert_same(output, outside(x))
    assert_same(state_of(inside), state_of(outside))


@pytest.mark.parametrize(
    "option",
    [
        {"dim": 0},
        {"codebook_size": 0},
        {"slices": 3},
        {"update": "adam"},
        {"init": "zeros"},
        {"decay": 1.5},
        {"commitment_weight": -1},
        {"restart_after": 0},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        VectorQuantizer(**{"dim": 4, "codebook_size": 8} | option)


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.zeros(2, 8), None, r"x must be \(\.\.\., 4\), got \(2, 8\)"),
        (torch.zeros(2, 4).long(), None, "x must be a floating-point tensor, got torch.int64"),
        (torch.zeros(2, 4, device="meta"), None, "x is on meta"),
        (torch.zeros(2, 4), torch.ones(2), "mask must be a bool tensor, got torch.float32"),
        (torch.zeros(2, 3, 4), torch.ones(3, 2).bool(), r"mask must be \(2, 3\), got \(3, 2\)"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(x, mask, message):
    quantizer = seeded(4, 8)
    before = state_of(quantizer)
    for method in [quantizer.forward] + [quantizer.refit] * x.is_floating_point():
        with pytest.raises((TypeError, ValueError), match=message):
            method(x, mask=mask)
    assert_same(state_of(quantizer), before)
