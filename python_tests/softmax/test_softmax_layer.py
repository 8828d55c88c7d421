"""nn.HierarchicalSoftmax: its classes, log_prob, topk, sample and saved state."""

import math

import pytest
import torch
from op_checks import DTYPES
from softmax_helpers import TOLERANCES, assert_identical, assert_near, layer_of, true_log_probs

from vqcore.nn import HierarchicalSoftmax

UNEVEN = [1, 30, 0, 7, 70, 2, 0, 9, 3, 4, 1, 5]


@pytest.mark.parametrize("words", [1, 2, 3, 16, 17, 97, 1000])
def test_random_classes_are_even_and_about_the_root_in_number(words):
    sizes = HierarchicalSoftmax(2, words).word_class.bincount()
    assert len(sizes) == math.ceil(math.sqrt(words))
    assert sizes.max() - sizes.min() <= 1


def test_random_classes_follow_the_seed_alone():
    first, again, other = (HierarchicalSoftmax(2, 50, seed=seed).word_class for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)


@pytest.mark.parametrize(
    "counts",
    [1 / torch.arange(1, 501), [10**12] + [1] * 20, [7] * 30, [0] * 9 + [3], [1]],
    ids=["zipf", "one dominant", "equal", "unseen", "one word"],
)
def test_frequency_classes_are_bins_of_rank_and_none_is_empty(counts):
    layer = HierarchicalSoftmax(2, len(counts), counts=counts)
    ranked = layer.word_class[torch.as_tensor(counts).argsort(descending=True, stable=True)]
    assert ranked.unique_consecutive().tolist() == list(range(layer.num_classes))


def test_counts_start_the_layer_at_the_unigram_distribution():
    counts = torch.randint(1, 1000, (40,))
    log_probs = HierarchicalSoftmax(3, 40, counts=counts).log_prob(torch.zeros(3))
    torch.testing.assert_close(log_probs.exp(), counts / counts.sum())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_log_prob_matches_the_reference(dtype):
    layer, hidden = layer_of(9, UNEVEN, dtype), torch.randn(4, 9).to(dtype)
    log_probs = layer.log_prob(hidden.view(2, 2, 9))
    assert log_probs.dtype == torch.promote_types(dtype, torch.float32)
    assert_near(log_probs, true_log_probs(layer, hidden).view(2, 2, -1))


def test_log_prob_has_the_gradients_of_the_loss():
    layer = layer_of(5, UNEVEN, torch.float64)
    hidden = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    target, leaves = torch.randint(layer.num_words, (6,)), [hidden, *layer.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(torch.nn.functional.nll_loss(layer.log_prob(hidden), target), leaves),
        torch.autograd.grad(layer(hidden, target), leaves),
    )


def test_a_prime_vocabulary_has_no_mass_outside_its_words(device):
    layer, hidden = HierarchicalSoftmax(4, 13).to(device), torch.randn(1, 4, device=device)
    log_probs = layer.log_prob(hidden)
    assert log_probs.shape == (1, 13)
    assert log_probs.exp().sum().item() == pytest.approx(1)
    loss = layer(hidden, torch.tensor([12], device=device))
    torch.testing.assert_close(loss, -log_probs[0, 12])
    assert layer.sample(hidden.expand(600, 4)).unique().tolist() == list(range(13))


def assert_true_top(layer, hidden, k):
    """The words are distinct, have the values given, and no others are likelier."""
    log_probs, words = (part.cpu() for part in layer.topk(hidden, k))
    expected = true_log_probs(layer, hidden)
    slack = {"rtol": 0, "atol": TOLERANCES[log_probs.dtype] * expected.abs().max().item()}
    torch.testing.assert_close(log_probs.double(), expected.topk(k).values, **slack)
    torch.testing.assert_close(log_probs.double(), expected.gather(1, words), **slack)
    assert (log_probs.diff() <= 0).all()
    assert words.sort().values.diff().all()


@pytest.mark.parametrize("sharpness", [0.1, 4])
@pytest.mark.parametrize("k", [1, 2, 40, sum(UNEVEN)])
def test_topk_is_exact(device, k, sharpness):
    layer = layer_of(20, UNEVEN, sharpness=sharpness).to(device)
    assert_true_top(layer, torch.randn(9, 20, device=device), k)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_topk_is_exact_in_each_dtype(device, dtype):
    layer = layer_of(24, [9] * 7, dtype, sharpness=2).to(device)
    assert_true_top(layer, torch.randn(5, 24, device=device).to(dtype), 3)


def test_topk_finds_a_winner_in_the_least_likely_class(device):
    layer = layer_of(2, [20] * 40 + [1]).requires_grad_(False)
    layer.word_bias.zero_()
    layer.class_bias.copy_(torch.linspace(0, -2, 41))
    words = layer.to(device).topk(torch.zeros(2, device=device), 1).words
    assert layer.word_class[words].tolist() == [40]


def test_topk_gives_ties_to_the_lowest_word(device):
    layer = HierarchicalSoftmax(2, 64).to(device)
    assert layer.topk(torch.zeros(2, device=device), 5).words.tolist() == [0, 1, 2, 3, 4]


def test_topk_of_a_row_is_the_same_in_any_batch_and_thread_count(device, set_threads):
    layer = layer_of(8, [5, 9, 2, 7], sharpness=3).to(device)
    hidden = torch.randn(3, 50, 16, device=device)[..., ::2]
    set_threads(3)
    together = layer.topk(hidden, 3)
    set_threads(1)
    assert_identical(layer.topk(hidden[2, 40:], 3), [part[2, 40:] for part in together])


def test_topk_of_no_rows_and_of_a_nan_row(device):
    layer, hidden = layer_of(4, [3, 4, 2]).to(device), torch.randn(2, 4, device=device)
    assert layer.topk(hidden[:0], 2).words.shape == (0, 2)
    hidden[0] = math.nan
    log_probs, words = layer.topk(hidden, 2)
    assert log_probs.isnan().tolist() == [[True, True], [False, False]]
    assert words[0].tolist() == [0, 1]


def test_topk_of_thousands_of_rows_agrees_with_log_prob():
    layer, hidden = layer_of(4, [3, 4, 2], torch.float64), torch.randn(9000, 4).double()
    torch.testing.assert_close(tuple(layer.topk(hidden, 2)), tuple(layer.log_prob(hidden).topk(2)))


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_temperature_applies_to_a_words_whole_probability(temperature):
    layer, hidden, draws = layer_of(3, [1, 8, 0, 3]), torch.randn(1, 3), 40_000
    shares = layer.sample(hidden.expand(draws, 3), temperature).bincount(minlength=12) / draws
    expected = (true_log_probs(layer, hidden)[0] / temperature).softmax(0)
    assert ((shares - expected).abs() <= 4 * (expected / draws).sqrt() + 1 / draws).all()


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-6])
def test_a_cold_sample_is_the_likeliest_word(temperature):
    layer, hidden = layer_of(6, UNEVEN), torch.randn(2, 5, 6)
    assert layer.sample(hidden, temperature).equal(layer.log_prob(hidden).argmax(-1))


def test_a_generator_fixes_the_sample():
    layer, hidden = layer_of(6, UNEVEN), torch.randn(50, 6)
    first, again, other = (
        layer.sample(hidden, generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)
    )
    assert first.equal(again) and not first.equal(other)


def test_a_tied_embedding_gets_both_gradients():
    layer, embedding = HierarchicalSoftmax(4, 10), torch.nn.Embedding(10, 4)
    layer.word_weight = embedding.weight
    words = torch.randint(10, (7,))
    (tied,) = torch.autograd.grad(layer(embedding(words[:-1]), words[1:]), embedding.weight)
    dense = -layer.log_prob(embedding(words[:-1]))[torch.arange(6), words[1:]].mean()
    torch.testing.assert_close(tied, *torch.autograd.grad(dense, embedding.weight))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: HierarchicalSoftmax(0, 5), "in_features must be from 1 to 4194304, got 0"),
        (lambda _: HierarchicalSoftmax(2, 0), "num_words must be from 1 to 2147482624, got 0"),
        (lambda _: HierarchicalSoftmax(2, 5, num_classes=6), "num_classes .* 1 to 5, got 6"),
        (lambda _: HierarchicalSoftmax(2, 5, counts=[1, 2]), r"counts .* \(5,\), got \(2,\)"),
        (lambda _: HierarchicalSoftmax(2, 2, counts=[1, -1]), "counts must be finite"),
        (lambda layer: layer.log_prob(torch.zeros(4, 3)), r"hidden .* \(4, 3\)"),
        (lambda layer: layer.sample(torch.zeros(4, 3)), r"hidden .* \(4, 3\)"),
        (lambda layer: layer.sample(torch.zeros(2), -1), "temperature .* got -1"),
        (lambda layer: layer.topk(torch.zeros(2), 0), "k must be .* 5, got 0"),
        (lambda layer: layer.topk(torch.zeros(2), 6), "k must be .* 5, got 6"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(HierarchicalSoftmax(2, 5))


def test_a_large_gradient_gives_its_memory_to_the_next_once_it_is_freed():
    layer, hidden = HierarchicalSoftmax(128, 2**16), torch.randn(3, 128)

    def gradient(word):
        return torch.autograd.grad(layer(hidden, torch.full((3,), word)), layer.word_weight)[0]

    first = gradient(0)
    expected, address, view = first.clone(), first.data_ptr(), first[1:]
    del first
    other = gradient(1)
    assert other.data_ptr() != address and view.equal(expected[1:])
    address = other.data_ptr()
    other.fill_(math.nan)
    del other
    again = gradient(0)
    assert again.data_ptr() == address and again.equal(expected)
