"""All the stages of a residual search in one call."""

import itertools
import math
import re

import pytest
import torch
from op_checks import DTYPES, assert_same_bits, on

import vqcore
from vqcore import reference, residual_nearest
from vqcore.check.hostile import HOSTILE
from vqcore.ops.residual import residual_quantize


def stages(depth, codes, dim):
    return torch.randn(depth, codes, dim) * 0.7 ** torch.arange(depth)[:, None, None]


def chain(x, codebooks, **question):
    """The indices, the stages' distances and the sum of the codes, from `nearest`."""
    real = torch.float64 if torch.float64 in (x.dtype, codebooks[0].dtype) else torch.float32
    residual, total, found = x.to(real), 0, []
    for codebook in codebooks:
        found.append(vqcore.nearest(residual, codebook, **question))
        codes = codebook[found[-1].indices].to(real)
        codes[found[-1].indices < 0] = math.nan
        residual, total = residual - codes, total + codes
    return *(torch.stack(parts, -1) for parts in zip(*found, strict=True)), total


def assert_exact(device, x, codebooks, beam=1):
    found = on(device, residual_nearest, x, codebooks, beam=beam)
    indices, distances = reference.residual_nearest(x, codebooks, beam=beam)
    assert found.indices.equal(indices)
    torch.testing.assert_close(
        found.distances, distances.to(found.distances.dtype), rtol=2e-6, atol=2e-45, equal_nan=True
    )
    return found


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [(), (2, 3), (70,)], ids=str)
def test_equals_a_chain_of_nearest_calls_plain_or_prepared(device, rows, dtype):
    x, codebooks = torch.randn(*rows, 19).to(dtype), stages(3, 70, 19).to(dtype)
    indices, distances, _ = chain(x, codebooks)
    assert_same_bits(assert_exact(device, x, codebooks), (indices, distances[..., -1]))
    prepared = vqcore.prepare(codebooks.to(device))
    assert_same_bits(on(device, residual_nearest, x, prepared), (indices, distances[..., -1]))


def test_a_float64_input_makes_every_residual_float64(device):
    x, codebooks = torch.randn(9, 5), stages(3, 20, 5)
    assert assert_exact(device, x, codebooks.double()).distances.dtype == torch.float64
    found = on(device, residual_nearest, x.double(), vqcore.prepare(codebooks.to(device)))
    assert_same_bits(found, reference.residual_nearest(x.double(), codebooks))


def test_a_prepared_metric_chooses_the_codes(device):
    x, codebooks = torch.randn(40, 9), stages(3, 50, 9)
    indices, _, total = chain(x, codebooks, metric="cosine")
    found = on(device, residual_nearest, x, vqcore.prepare(codebooks.to(device), metric="cosine"))
    assert found.indices.equal(indices)
    torch.testing.assert_close(found.distances, (x - total).square().sum(-1))


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("case", ["duplicate codes", "mean 1000", "tight groups", "subnormal"])
def test_hostile_inputs(device, case, beam):
    x, codes = HOSTILE[case](torch.randn(30, 24), torch.randn(120, 24))
    assert_exact(device, x, codes.view(3, 40, 24), beam)


@pytest.mark.parametrize("beam", [1, 3])
def test_what_is_not_finite(device, beam):
    x, codebooks = torch.randn(6, 4), stages(3, 8, 4)
    x[2, 1], codebooks[0, 2:], codebooks[1, 3] = math.inf, math.nan, -math.inf
    assert assert_exact(device, x, codebooks, beam).indices[2].tolist() == [-1] * 3
    codebooks[1] = math.nan
    found = assert_exact(device, x, codebooks, beam)
    assert (found.indices[:, 1:] == -1).all() and found.distances.isnan().all()


@pytest.mark.parametrize("beam", [1, 2])
def test_no_rows(device, beam):
    found = on(device, residual_nearest, torch.empty(2, 0, 4), stages(3, 8, 4), beam=beam)
    assert (found.indices.shape, found.distances.shape) == ((2, 0, 3), (2, 0))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("rows", "codes", "beam"), [(40, 40, 2), (3, 90, 5), (5, 3, 7), (2, 1, 4)])
def test_a_beam_equals_the_reference_and_never_ends_worse(device, rows, codes, beam, dtype):
    x, codebooks = torch.randn(rows, 6).to(dtype), stages(4, codes, 6).to(dtype)
    found = assert_exact(device, x, codebooks, beam)
    assert (found.distances <= on(device, residual_nearest, x, codebooks).distances).all()


def test_sums_that_tie_go_to_the_better_parent(device):
    x, codebooks = torch.randint(-3, 4, (30, 3)).float(), torch.randint(-1, 2, (4, 9, 3)).float()
    assert_exact(device, x, codebooks, beam=4)


def test_a_beam_that_loses_the_greedy_path_keeps_its_result(device):
    # From 0, the greedy chain leaves 1, 4 and 0. Two other sums leave less than 4 after two stages.
    codebooks = torch.tensor([[-1.0, 2], [-3, -3.5], [4, 40]])[..., None]
    found = on(device, residual_nearest, torch.zeros(1), codebooks, beam=2)
    assert (found.indices.tolist(), found.distances.item()) == ([0, 0, 0], 0)


def test_a_beam_wide_enough_finds_the_best_of_all_sums(device):
    x, codebooks = torch.randn(12, 3).double(), stages(3, 4, 3).double()
    sums = torch.stack([sum(codes) for codes in itertools.product(*codebooks)])
    found = on(device, residual_nearest, x, codebooks, beam=16)
    torch.testing.assert_close(found.distances, torch.cdist(x, sums).amin(1).square())
    assert (found.distances < on(device, residual_nearest, x, codebooks).distances).any()


@pytest.mark.parametrize("rows", [2, 60])
def test_stages_of_different_sizes_are_decoded(device, rows):
    x, codebooks = torch.randn(rows, 11), [torch.randn(size, 11) for size in (70, 1, 9)]
    x[1, 0] = math.nan
    moved = [codebook.to(device) for codebook in codebooks]
    assert_same_bits(
        [t.cpu() for t in residual_quantize(x.to(device), moved, 1)], chain(x, codebooks)
    )

    indices, distances, total = (t.cpu()[::2] for t in residual_quantize(x.to(device), moved, 4))
    assert indices.equal(reference.residual_nearest(x[::2], codebooks, beam=4)[0])
    assert total.equal(sum(c[i] for c, i in zip(codebooks, indices.T, strict=True)))
    torch.testing.assert_close(distances[:, -1], (x[::2] - total).square().sum(-1))


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("rows", [3, 30, 700])
def test_thread_count_changes_no_bit(set_threads, rows, beam):
    x, prepared = torch.randn(rows, 300), vqcore.prepare(stages(2, 1000, 300))
    results = []
    for threads in 1, 3:
        set_threads(threads)
        results.append(residual_nearest(x, prepared, beam=beam))
    assert_same_bits(*results)
    assert_same_bits(results[0], residual_nearest(x.numpy(), prepared.codebook.numpy(), beam=beam))


X, CODES = torch.randn(5, 4), torch.randn(2, 3, 4)
MISTAKES = {
    "codebooks must have shape (Q, K, d), got (3, 4)": lambda: residual_nearest(X, CODES[0]),
    "codebooks must have from 1 to 4096 stages, got 0": lambda: residual_nearest(X, CODES[:0]),
    "stages, got 1000000000": lambda: residual_nearest(X, CODES[:1].expand(10**9, 3, 4)),
    "the same last size, got shapes (5, 2) and (2, 3, 4)": lambda: residual_nearest(
        X[:, :2], CODES
    ),
    "beam must be from 1 to 1024, got 0": lambda: residual_nearest(X, CODES, beam=0),
    "beam must be from 1 to 1024, got 1025": lambda: residual_nearest(X, CODES, beam=1025),
    "a beam is Euclidean, but the codebooks were prepared for 'cosine'": (
        lambda: residual_nearest(X, vqcore.prepare(CODES, metric="cosine"), beam=2)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MISTAKES[message]()
