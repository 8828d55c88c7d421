"""ResidualQuantizer in eval mode: one kernel call, fewer stages, the beam, unequal stages."""

import copy
import itertools
import math

import pytest
import torch
from quantizer_helpers import assert_same, gaussian, state_of, trained
from torch.testing import assert_close

import vqcore
from vqcore.nn import ResidualQuantizer, VectorQuantizer


def stage_by_stage(quantizer):
    """A hook on a stage rules out the fused search."""
    twin, calls = copy.deepcopy(quantizer), []
    twin.stages[-1].register_forward_hook(lambda *_: calls.append(1))
    return twin, calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [{}, {"codebook_dim": 4, "update": "gradient"}], ids=str)
@torch.no_grad()
def test_one_call_gives_what_the_stages_give(options, masked, dtype, monkeypatch):
    quantizer, x = trained("residual", **options).eval(), gaussian(4, 30, 6).to(dtype)
    mask = x[..., 0] > -1 if masked else None
    quantizer.stages[1].commitment_weight += masked
    twin, calls = stage_by_stage(quantizer)
    expected = twin(x, mask)
    monkeypatch.setattr(VectorQuantizer, "forward", None)
    actual = quantizer(x, mask)
    assert calls == [1]
    assert_same(actual[:2], expected[:2])
    assert_close(actual.loss, expected.loss, rtol=3e-7, atol=0)


def test_one_call_follows_a_write_through_data_and_a_non_finite_row():
    quantizer, x = trained("residual").eval(), gaussian(30, 6)
    quantizer(x)
    quantizer.stages[1].codebook.data.mul_(-3)
    x[3, 2] = math.inf
    assert_close(quantizer(x), stage_by_stage(quantizer)[0](x), equal_nan=True, rtol=0, atol=0)


def test_a_stage_in_training_mode_still_learns():
    quantizer = trained("residual").eval()
    before = quantizer.stages[1].train().codebook.clone()
    quantizer(gaussian(30, 6))
    assert not quantizer.stages[1].codebook.equal(before)


@pytest.mark.parametrize("training", [False, True])
def test_fewer_stages_are_a_shorter_quantizer(training):
    quantizer, x = trained("residual").train(training), gaussian(30, 6)
    short, last = ResidualQuantizer(6, (8, 5), 2).train(training), state_of(quantizer.stages[2])
    short.load_state_dict(quantizer.state_dict(), strict=False)
    assert_same(quantizer.encode(x, num_quantizers=2), short.encode(x))
    output = quantizer(x, num_quantizers=2)
    assert_same(output, short(x))
    assert_same(quantizer.decode(output.indices), short.decode(output.indices))
    assert_same(state_of(quantizer.stages[2]), last)


@pytest.mark.parametrize("slices", [1, 2])
def test_a_beam_that_holds_every_path_finds_the_best_one(slices):
    quantizer, x = trained("residual", slices=slices, beam=40).eval(), gaussian(50, 6)
    paths = torch.tensor(list(itertools.product(range(8), range(5), range(4))))
    sums = quantizer.decode(paths if slices == 1 else paths.unsqueeze(-1).expand(-1, -1, slices))
    best = (x.unsqueeze(1) - sums).view(50, 160, slices, -1).square().sum(-1).amin(1).sum(-1)
    quantized, indices, _ = quantizer(x)
    assert_close((x - quantized).square().sum(-1), best)
    assert_same(quantizer.decode(indices), quantized)
    assert_same(quantizer.train().encode(x), indices)
    assert (x - quantizer.eval()(x, beam=1).quantized).square().sum() > 1.01 * best.sum()


@pytest.mark.parametrize("options", [{"update": "gradient"}, {"rotation_trick": True}], ids=str)
def test_the_beam_has_the_stages_loss_and_gradients(options):
    quantizer, x = trained("residual", **options).eval(), gaussian(60, 6).requires_grad_()
    mask = (quantizer.encode(x) == quantizer.encode(x, beam=4)).all(-1)
    results = []
    for beam in 1, 4:
        quantized, _, loss = quantizer(x, mask, beam=beam)
        inputs = [x, *quantizer.parameters()]
        results.append((loss, torch.autograd.grad(quantized.sin().sum() + 50 * loss, inputs)))
    assert 0 < mask.sum() < 60
    assert_close(*results)
    with torch.no_grad():
        assert_close(quantizer(x, mask, beam=4).loss, loss)


def test_stages_of_different_sizes():
    quantizer, x = ResidualQuantizer(16, (256, 64, 16), 3), gaussian(2000, 16)
    quantizer(x)
    assert quantizer.codebook_size == (256, 64, 16)
    assert quantizer.utilization().live.tolist() == [256, 64, 16]
    assert quantizer.usage().gt(0).sum(1).tolist() == [256, 64, 16]
    assert_same(vqcore.residual_nearest(x, quantizer.codebook).indices, quantizer.encode(x))
    with pytest.raises(IndexError, match="from -1 to 15"):
        quantizer.decode(torch.tensor([16, 16, 16]))


WRONG = {
    "one for each of 3 stages, got 2": lambda: ResidualQuantizer(4, (8, 4), 3),
    "codebook_size must be from 1": lambda: ResidualQuantizer(4, (8, 0), 2),
    "beam must be from 1": lambda: ResidualQuantizer(4, 8, 2, beam=0),
    "beam=2 .* cosine=True": lambda: ResidualQuantizer(4, 8, 2, beam=2, cosine=True),
    "beam=2 needs eval mode": lambda: trained("residual")(gaussian(1, 6), beam=2),
    "num_quantizers .* 1 to 3": lambda: trained("residual")(gaussian(1, 6), num_quantizers=4),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_settings_are_named(message):
    with pytest.raises(ValueError, match=message):
        WRONG[message]()
