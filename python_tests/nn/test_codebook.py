"""Codebook, and what the layers get from it: their own codes, the start, and loading."""

import math

import pytest
import torch
from quantizer_helpers import WITH_CODES, assert_same, column, gaussian, state_of, trained

import vqcore
from vqcore.nn import Codebook, ResidualQuantizer, VectorQuantizer

each_kind = pytest.mark.parametrize("kind", WITH_CODES)
pytestmark = pytest.mark.filterwarnings("error")


def test_a_codebook_is_quantize_and_then_the_layers_update():
    codebook, layer = Codebook(4, 8, init="random"), VectorQuantizer(4, 8)
    layer.set_codes(codebook.codebook)
    for x in gaussian(3, 5, 7, 4):
        expected = vqcore.quantize(x, codebook.codebook)
        assert_same(codebook(x), expected)
        layer(x)
        assert_same(state_of(codebook), state_of(layer))


@each_kind
@pytest.mark.parametrize("way", ["tensor", "array", "load_state_dict"])
def test_codes_that_were_set_outlast_the_first_training_call(kind, way):
    quantizer = WITH_CODES[kind](decay=1)
    codes = trained(kind).codebook.detach()
    if way == "load_state_dict":
        assert not quantizer.load_state_dict({"codebook": codes}, strict=False).unexpected_keys
    else:
        quantizer.set_codes(codes if way == "tensor" else codes.double().numpy())
    assert quantizer.started
    quantizer(gaussian(100, 6))
    assert_same(quantizer.codebook.nan_to_num(), codes.nan_to_num())


def test_set_codes_forgets_the_old_codes_statistics():
    used, new = trained("vector", restart_after=2), VectorQuantizer(6, 8, restart_after=2)
    used(gaussian(1, 6))
    for quantizer in used, new:
        quantizer.set_codes(gaussian(8, 6))
    assert_same((state_of(used), used.utilization()), (state_of(new), new.utilization()))


def test_bad_codes_change_no_stage():
    quantizer = ResidualQuantizer(1, (2, 3), 2)
    before = state_of(quantizer)
    for message, codes in {
        "must hold 2 codebooks, got 1": [column(1, 2)],
        r"must have shape \(3, 1\), got \(2, 1\)": [column(1, 2), column(1, 2)],
        r"must have shape \(2, 1\), got \(3, 1\)": torch.ones(2, 3, 1),
        "must be finite": [column(1, 2), column(1, 2, math.inf)],
    }.items():
        with pytest.raises(ValueError, match=message):
            quantizer.set_codes(codes)
    assert_same(state_of(quantizer), before)


@pytest.mark.parametrize("use", ["eval", "frozen", "encode", "decode"])
def test_using_stages_that_have_not_started_warns(use):
    def run(quantizer, x):
        if use == "decode":
            return quantizer.decode(torch.zeros(3, dtype=torch.int64))
        if use == "encode":
            return quantizer.encode(x)
        return (quantizer.eval() if use == "eval" else quantizer.freeze())(x)

    early, late = ResidualQuantizer(16, 256, 3), ResidualQuantizer(16, 256, 3)
    for step in range(20):
        for quantizer in [early, late] if step < 5 else [late]:
            quantizer(gaussian(64, 16, seed=step))
    assert early.stages[0].started and not early.started and late.started
    with pytest.warns(UserWarning, match="has not started"):
        run(early, gaussian(4, 16))
    run(late, gaussian(4, 16))

    late.load_state_dict(early.state_dict())
    with pytest.warns(UserWarning, match="has not started"):
        run(late, gaussian(4, 16))


@pytest.mark.parametrize("kind", ["vector", "residual"])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("before", "after"), [(None, 5), (5, None)])
def test_refit_every_can_change_between_runs(kind, assign, before, after):
    saved = state_of(trained(kind, refit_every=before))
    keys, resumed = list(saved), trained(kind, refit_every=after)
    resumed.to("meta" if assign else "cpu").load_state_dict(saved, assign=assign)
    assert list(saved) == keys
    for name, tensor in resumed.state_dict().items():
        assert_same(tensor, saved.get(name, torch.zeros_like(tensor)))
    resumed(gaussian(9, 6))


def test_micro_batches_at_the_manuals_settings_follow_whole_batches():
    def error(**options):
        whole, split = Codebook(1, 2, decay=0.9, restart_after=12), Codebook(1, 2, **options)
        for codebook in whole, split:
            codebook.set_codes(column(0, 100))
            codebook.ema_weights.fill_(400 if codebook is whole else 100)  # as a start leaves them
        gaps = []
        for step in range(14):
            x = gaussian(400, 1, seed=step) + 5
            whole(x)
            for part in x.chunk(4):
                split(part)
            restarted = [bool(codebook.codebook[1] < 50) for codebook in (whole, split)]
            gaps.append(abs(whole.codebook[0] - split.codebook[0]) + (restarted[0] != restarted[1]))
        return max(gaps[:12])

    assert error(decay=0.9 ** (1 / 4), restart_after=12 * 4) < 0.01
    assert error(decay=0.9, restart_after=12 * 4) > 1
    assert error(decay=0.9 ** (1 / 4), restart_after=12) > 1
