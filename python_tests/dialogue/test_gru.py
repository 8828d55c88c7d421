import copy

import pytest
import torch

from vqcore.dialogue.gru import GRU


def results(layer, x, state):
    given = [each.clone().requires_grad_() for each in (x, state) if each is not None]
    outputs, last = layer(*given)
    loss = (outputs * torch.linspace(-1, 2, outputs.numel()).view_as(outputs)).sum() + last.sum()
    return outputs, last, *torch.autograd.grad(loss, [*given, *layer.parameters()])


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(("length", "batch"), [(1, 1), (7, 3)])
def test_the_states_and_all_gradients_are_torchs(length, batch, has_state):
    ours, theirs = GRU(5, 6).double(), torch.nn.GRU(5, 6).double()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(length, batch, 5).double()
    state = torch.randn(1, batch, 6).double() if has_state else None
    torch.testing.assert_close(results(ours, x, state), results(theirs, x, state))


def test_under_autocast_only_the_products_are_bfloat16():
    layer, x, state = GRU(5, 6), torch.randn(30, 3, 5), torch.randn(1, 3, 6)
    exact = results(copy.deepcopy(layer), x, state)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = results(layer, x, state)
    for found, expected in zip(lowered, exact, strict=True):
        assert found.dtype == torch.float32
        assert 0 < (found - expected).abs().max() < 0.02 * expected.abs().max()
