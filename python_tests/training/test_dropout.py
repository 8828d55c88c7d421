import pytest
import torch

from vqcore.training.dropout import Dropout


@pytest.mark.parametrize("rate", [0.0, 0.01, 0.25, 0.9])
def test_elements_are_dropped_apart_at_the_rate_and_the_mean_stays(rate):
    torch.manual_seed(0)
    x = torch.ones(200_001, 5, requires_grad=True)
    y = Dropout(rate)(x)
    dropped = (y == 0).double()
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 5, abs=0.004)
    assert (dropped[:, 0] * dropped[:, 1]).mean().item() == pytest.approx(rate**2, abs=0.004)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert Dropout(rate).eval()(x) is x
