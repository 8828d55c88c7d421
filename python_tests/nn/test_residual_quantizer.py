import pytest
import torch
from quantizer_helpers import assert_same, column, gaussian, state_of
from torch.utils.checkpoint import checkpoint

from vqcore.nn import ResidualQuantizer


def decimal(**options):
    """Stages for the tens, the units and the tenths."""
    quantizer = ResidualQuantizer(1, 3, 3, **options)
    codes = {f"stages.{i}.codebook": column(-1, 0, 1) * 10.0 ** (1 - i) for i in range(3)}
    quantizer.load_state_dict(codes, strict=False)
    return quantizer


def test_each_stage_quantizes_what_is_left():
    x = column(9.12).requires_grad_()
    quantizer = decimal(commitment_weight=1).eval()
    quantized, indices, loss = quantizer(x)
    assert indices.tolist() == [[2, 0, 2]]
    assert loss.item() == pytest.approx(0.88**2 + 0.12**2 + 0.02**2, rel=1e-5)
    assert torch.autograd.grad(quantized, x)[0].item() == 1
    assert torch.autograd.grad(loss, x)[0].item() == pytest.approx(2 * -0.74, rel=1e-5)
    prefixes = [quantizer.decode(indices[:, :n]).item() for n in (1, 2, 3)]
    assert prefixes == pytest.approx([10, 9, 9.1])


@pytest.mark.parametrize("stages", [0, 4])
def test_decode_refuses_a_wrong_number_of_stages(stages):
    with pytest.raises(ValueError, match="from 1 to 3 stages"):
        decimal().decode(torch.zeros(5, stages, dtype=torch.int64))


def test_dropout_keeps_a_prefix_of_the_stages_for_each_example():
    quantizer, x = decimal(quantizer_dropout=0.5, update="kmeans"), gaussian(3000, 2, 1) * 5
    quantized, indices, _ = quantizer(x)
    used = (indices >= 0).long()
    assert used.diff().le(0).all() and used[:, 0].equal(used[:, 1])
    shares = used[:, 0].sum(1).bincount() / 3000
    torch.testing.assert_close(shares, torch.tensor([0, 1, 1, 4]) / 6, rtol=0, atol=0.03)
    assert_same(quantizer.decode(indices), quantized)
    assert quantizer.eval()(x).indices.ge(0).all()


@pytest.mark.filterwarnings("error")
def test_small_first_batches_start_every_stage_on_real_residuals():
    quantizer = ResidualQuantizer(4, 16, 3)
    x = gaussian(5, 4)
    assert_same(quantizer(x).quantized, x)
    for step in range(1, 30):
        quantizer(gaussian(5, 4, seed=step))
    assert all(len(codes.unique(dim=0)) == 16 for codes in quantizer.codebook)


@pytest.mark.parametrize("slices", [1, 2])
def test_after_a_refit_each_stage_lowers_the_error(slices):
    quantizer, x = ResidualQuantizer(4, 8, 3, slices=slices), gaussian(500, 4)
    quantizer.refit(x, seed=0)
    assert quantizer.stages[0].training and quantizer.usage().gt(0).all()
    indices = quantizer.eval()(x).indices
    errors = [(quantizer.decode(indices[:, :n]) - x).square().mean() for n in (1, 2, 3)]
    assert errors[0] > 1.5 * errors[1] > 2.25 * errors[2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_and_updates_once(reentrant):
    def train(run):
        torch.manual_seed(0)
        quantizer = ResidualQuantizer(4, 4, 3, quantizer_dropout=1, decay=0.5)
        for step in range(3):
            x = gaussian(40, 4, seed=step).requires_grad_()
            run(lambda x: (quantizer(x).quantized * x).sin(), x).sum().backward()
        return state_of(quantizer), x.grad

    assert_same(train(lambda *a: checkpoint(*a, use_reentrant=reentrant)), train(lambda f, x: f(x)))


def test_thawing_a_chain_that_is_not_frozen_leaves_its_frozen_stage():
    chain = ResidualQuantizer(6, 8, 2)
    chain.stages[1].freeze()
    for mode in False, True, True, False, False:
        assert [stage.frozen for stage in chain.freeze(mode).stages] == [mode, True]
