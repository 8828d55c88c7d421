"""The tighter bounds, on models small enough to enumerate every z."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from vqcore.errors import UserError
from vqcore.progress import Progress
from vqcore.sentences import bounds
from vqcore.sentences.model import SentenceVQVAE
from vqcore.sentences.posterior import draw, straight_through
from vqcore.sentences.presets import PRESETS
from vqcore.sentences.steering import Steering
from vqcore.text.batching import Sequences
from vqcore.text.vocabulary import EOS

QUIET = Progress(False)
CODES = 4
LINES = [[2, 3, 4, 5, 6, EOS], [5, EOS], [3, 3, 2, 6, EOS], [4, 2, EOS], [6, 6, 6, 6, 2, EOS]]
SENTENCES = Sequences.from_lists(LINES)


def tiny_model(method):
    torch.manual_seed(0)
    sizes = {"latent_size": 4, "encoder_size": 5, "hidden_size": 6, "kernel_size": 3}
    settings = replace(PRESETS["classic"], method=method, codebook_size=CODES, **sizes)
    model = SentenceVQVAE(settings, 7).eval()
    with torch.no_grad():
        for parameter in *model.generator.parameters(), *model.prior.parameters():
            parameter.normal_(std=0.7)  # so that the codes matter
    return model


@torch.no_grad()
def enumerated(model, line):
    """Every z that can give the line, and -log p(x | z) and -log p(z) of each, one at a time."""
    count = torch.tensor([math.ceil(len(line) / 2)])
    every = torch.tensor(list(product(range(CODES), repeat=count.item())))
    words = torch.tensor([line]), torch.tensor([len(line)])
    given = [model.generator(model.code_vectors(z[None]), count, *words) for z in every]
    prior = [model.prior(z[None], count) for z in every]
    return every, torch.cat(given).double(), torch.cat(prior).double()


def true_nats(model):
    terms = (enumerated(model, line) for line in LINES)
    return torch.stack([-(-given - prior).logsumexp(0) for _, given, prior in terms])


@torch.no_grad()
def log_posterior(model, line, every):
    vectors, _ = model.encoder(torch.tensor([line]), torch.tensor([len(line)]))
    distances = (vectors[0, :, None] - model.quantizer.codebook).square().sum(-1)
    log_q = (-model.posterior.log_sharpness.exp() * distances).log_softmax(-1)
    return log_q.gather(1, every.T).sum(0).double()


@pytest.mark.parametrize("method", ["kmeans", "dvq-ema", "stochastic"])
def test_the_summed_bound_falls_to_the_likelihood_and_never_past_it(method):
    model, rows = tiny_model(method), np.arange(len(LINES))
    codes, _ = model.encode(SENTENCES, QUIET)
    truth = true_nats(model)
    before = model.reconstruction_nats(SENTENCES, rows, codes, rows)
    before += model.prior(*codes.padded(rows, model.device))
    assert (before > truth + 0.05).all()
    for samples in 1, 2, 7, 8, 9, 20, 62, 63, 64, 500:
        nats = bounds.summed_nats(model, SENTENCES, codes, samples, QUIET)
        assert (nats >= truth - 1e-5).all() and (nats <= before + 1e-5).all()
        complete = torch.from_numpy(CODES**codes.lengths <= samples + 1)
        torch.testing.assert_close(nats[complete], truth[complete], rtol=0, atol=1e-5)
        before = nats
    assert complete.all()


def test_the_sum_takes_just_as_many_sequences_as_asked():
    model = tiny_model("kmeans")
    with torch.no_grad():  # all sequences are then equally likely
        model.quantizer.codebook.zero_()
        model.prior.output.weight.zero_()
        model.prior.output.bias.zero_()
    codes, _ = model.encode(SENTENCES, QUIET)
    every = torch.from_numpy(CODES**codes.lengths).double()
    for samples in 2, 11, 40:
        nats = bounds.summed_nats(model, SENTENCES, codes, samples, QUIET)
        expected = true_nats(model) + (every / every.clamp_max(samples + 1)).log()
        torch.testing.assert_close(nats, expected, rtol=0, atol=1e-5)


def test_the_cheapest_sequences_are_those_of_a_full_sort():
    costs = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for count in 1, 3, 17, 1000:
        for table, found in zip(costs, bounds.cheapest_sequences(costs, count), strict=True):
            every = sorted(product(range(5), repeat=4), key=lambda z: table[range(4), z].sum())
            assert list(map(tuple, found.tolist())) == every[:count]


def test_importance_weighting_reaches_the_likelihood():
    model = tiny_model("stochastic")
    nats = bounds.importance_weighted_nats(model, SENTENCES, 10_000, QUIET)
    torch.testing.assert_close(nats, true_nats(model), rtol=0, atol=0.1)


def test_the_elbo_terms_average_to_the_enumerated_ones():
    model, draws = tiny_model("stochastic"), 4000
    with torch.no_grad():
        model.posterior.log_sharpness.fill_(1.0)
        batch = SENTENCES.padded(np.arange(len(LINES)).repeat(draws), model.device)
        terms = torch.stack(model.elbo_terms(*batch, torch.Generator().manual_seed(0)))
    terms = terms.double().view(3, len(LINES), draws)
    for index, (line, truth) in enumerate(zip(LINES, true_nats(model), strict=True)):
        every, given, prior = enumerated(model, line)
        log_q = log_posterior(model, line, every)
        exact = torch.stack([given, log_q + prior, -log_q]) @ log_q.exp()
        error = 4 * terms[:, index].std(-1) / math.sqrt(draws) + 1e-5
        assert ((terms[:, index].mean(-1) - exact).abs() < error).all()
        assert exact[:2].sum() > truth


def test_the_kl_weight_scales_the_gradient_to_q_and_not_to_the_prior():
    model = tiny_model("stochastic")
    batch = SENTENCES.padded(np.arange(len(LINES)), model.device)

    def gradients(weight):
        _, rate, _ = model.elbo_terms(*batch, torch.Generator().manual_seed(0), weight)
        leaves = model.encoder.projection.weight, model.prior.output.weight
        return torch.autograd.grad(rate.sum(), leaves)

    (to_q, to_prior), (less_to_q, also_to_prior) = gradients(1.0), gradients(0.25)
    assert to_q.any() and to_prior.any()
    torch.testing.assert_close(less_to_q, to_q / 4)
    torch.testing.assert_close(also_to_prior, to_prior)


def test_the_straight_through_gradient_is_unbiased_for_a_quadratic():
    torch.manual_seed(0)
    logits = torch.randn(5, dtype=torch.float64, requires_grad=True)
    linear, square = torch.randn(5).double(), torch.randn(5, 5).double()

    def cost(choices):
        return choices @ linear + ((choices @ square) * choices).sum(-1)

    log_q = logits.log_softmax(0)
    choices = straight_through(log_q.expand(5, 5), torch.arange(5))
    assert torch.equal(choices, torch.eye(5).double())
    [estimate] = torch.autograd.grad(log_q.exp().detach() @ cost(choices), logits)
    [exact] = torch.autograd.grad(logits.softmax(0) @ cost(choices.detach()), logits)
    torch.testing.assert_close(estimate, exact)


def test_draws_follow_q():
    q = torch.tensor([0.0, 0.2, 0.0, 0.5, 0.3, 0.0])
    codes = draw(q.log().expand(20_000, 6), torch.Generator().manual_seed(0))
    shares = codes.bincount(minlength=6) / len(codes)
    assert shares.tolist() == pytest.approx(q.tolist(), rel=0.05)


@pytest.mark.parametrize("balance", [0.3, 0.9])
def test_the_controller_settles_a_rate_that_drifts_with_the_weight(balance):
    controller, excess = Steering().rate, 1.0
    for _ in range(4000):
        controller.observe(torch.tensor(excess))
        excess += 0.01 * (balance - controller.weight.item())
    assert (excess, controller.weight.item()) == pytest.approx((0, balance), abs=0.01)


def test_eval_adds_the_summed_bound_only_when_asked(trained):
    plain, summed = trained.evaluate(), trained.evaluate(samples=8)
    assert summed.keys() - plain.keys() == {"summed_bound_nats", "summed_bound_ppl"}
    assert summed["summed_bound_nats"] < plain["bound_nats"] - 0.1
    per_token = summed["summed_bound_nats"] * plain["sentences"] / plain["tokens"]
    assert summed["summed_bound_ppl"] == pytest.approx(math.exp(per_token))


@pytest.mark.parametrize("samples", [-1, 10_001])
def test_samples_out_of_range_are_refused(trained, samples):
    with pytest.raises(UserError, match=r"^samples must be from 0 to 10000"):
        trained.evaluate(samples=samples)
