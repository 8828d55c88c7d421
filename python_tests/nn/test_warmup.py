"""The quicker pace of the calls after a k-means start."""

import pytest
import torch
from quantizer_helpers import assert_same, gaussian, seeded, state_of

from vqcore.nn import ResidualQuantizer, VectorQuantizer, _training_ops, _warmup


@pytest.mark.parametrize("stages", [1, 2])
def test_young_codes_keep_up_with_rows_that_move_and_spread(stages):
    def error_and_live(**options):
        quantizer = ResidualQuantizer(4, 32, stages, **options)
        for step in range(40):
            x = (gaussian(256, 4, seed=step) + 5) * (1 + step) / 10
            quantized, indices, _ = quantizer(x)
        return (quantized - x).square().mean(), len(indices[:, 0].unique())

    (error, live), (slow_error, slow_live) = error_and_live(), error_and_live(warmup=False)
    assert live > 24 > 8 > slow_live and error < slow_error / 4


def test_the_pace_ends_at_the_default_settings():
    decay, patience = _warmup.pace(1, torch.tensor(10**6), 8)
    assert 0.99 <= decay < 0.991 and 100 <= patience < 110


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (200, {"decay": 0.5, "restart_after": 2}),
        (200, {"decay": 1, "restart_after": None}),
        (1, {}),
    ],
    ids=["quick settings", "fixed codes", "small batches"],
)
def test_it_is_never_slower_than_the_settings_nor_quicker_than_rows_come(rows, options):
    warm, plain = (seeded(4, 32, warmup=warmup, **options) for warmup in (True, False))
    for step in range(50):
        for quantizer in warm, plain:
            quantizer(gaussian(rows, 4, seed=step) + step)
    assert_same(warm.codebook, plain.codebook)


def test_a_call_reads_nothing_from_its_device():
    quantizer = seeded(4, 8)
    quantizer(gaussian(20, 4))
    state = [tensor.to("meta") for tensor in quantizer.buffers()]  # any read would raise
    x, indices = torch.empty(20, 4, device="meta"), torch.empty(20, dtype=int, device="meta")
    countdown = torch.tensor(_warmup.CALLS)
    _training_ops._before_search(state, countdown, x, None, False, False, True)
    _training_ops._after_search(state, countdown, x, x, indices, 0.99, True, 100, None, False)
    assert countdown == _warmup.CALLS - 1


def test_it_ends_and_counts_only_calls_that_keep_a_row(device, monkeypatch):
    monkeypatch.setattr(_warmup, "CALLS", 3)
    quantizer, x = seeded(4, 8, refit_every=2).to(device), gaussian(20, 4, device=device)
    left = []
    for keeps in True, False, True, True, True:
        quantizer(x, torch.full((20,), keeps, device=device))
        left.append(-int(quantizer.rows_needed))
    assert left[:3] == [2, 2, 1] and left[-1] == 0


@pytest.mark.parametrize("way", ["set_codes", "refit"])
def test_codes_that_were_given_learn_at_the_stated_pace(way):
    warm, plain, x = VectorQuantizer(4, 8), VectorQuantizer(4, 8, warmup=False), gaussian(50, 4)
    for quantizer in warm, plain:
        quantizer(x)
        quantizer.set_codes(x[:8]) if way == "set_codes" else quantizer.refit(x, seed=0)
        quantizer(x + 1)
    assert_same(state_of(warm), state_of(plain))
