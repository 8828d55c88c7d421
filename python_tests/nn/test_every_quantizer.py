"""What all the quantizers do alike."""

import copy
import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from quantizer_helpers import EVERY_KIND, WITH_CODES, assert_same, gaussian, state_of, trained

from vqcore.nn import FiniteScalarQuantizer, LookupFreeQuantizer, ResidualQuantizer, VectorQuantizer
from vqcore.rows import as_rows

each_kind = pytest.mark.parametrize("kind", EVERY_KIND)
pytestmark = pytest.mark.filterwarnings("error")


@each_kind
def test_encode_gives_the_indices_of_eval_and_changes_nothing(kind):
    quantizer, x = trained(kind), gaussian(3, 20, 6, seed=1)
    x[1, 1, 0], mask = math.nan, gaussian(3, 20) > -1
    before = state_of(quantizer), quantizer.utilization(), torch.get_rng_state()
    indices = quantizer.encode(x, mask)
    assert_same((state_of(quantizer), quantizer.utilization(), torch.get_rng_state()), before)
    assert all(module.training for module in quantizer.modules())
    assert_same(indices, quantizer.eval()(x.requires_grad_(), mask).indices)
    assert indices[~mask].eq(-1).all() and indices[1, 1].eq(-1).any()


@each_kind
def test_a_frozen_quantizer_passes_gradients_and_does_not_learn(kind):
    quantizer, x = trained(kind), gaussian(40, 6, seed=1).requires_grad_()
    model = torch.nn.ModuleList([quantizer, torch.nn.Linear(6, 6)])
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad(set_to_none=False)
        quantized, _, loss, *_ = quantizer(x)
        (model[1](quantized).square().sum() + loss).backward()
        optimizer.step()

    step()
    before, x.grad = state_of(quantizer.freeze()), None
    model.eval().train()
    step()
    assert quantizer.frozen and copy.deepcopy(quantizer).frozen and x.grad.ne(0).any()
    assert_same(state_of(quantizer), before)

    quantizer.frozen = False
    step()
    assert any(not tensor.equal(before[name]) for name, tensor in state_of(quantizer).items())


@each_kind
@pytest.mark.parametrize("dtype", ["int8", "uint8", "<u2", ">u2", "uint32", ">i8", "uint64"])
def test_decode_takes_any_integers(kind, dtype):
    quantizer = trained(kind).eval()
    quantized, indices, *_ = quantizer(gaussian(5, 4, 6))
    array = indices.numpy().astype(dtype)
    assert_same(quantizer.decode(np.broadcast_to(array, array.shape)), quantized)  # read-only
    assert_same(quantizer.decode(torch.from_numpy(array.astype(array.dtype.name))), quantized)


@each_kind
def test_what_is_no_index_is_refused(kind):
    quantizer = trained(kind)
    indices = quantizer.encode(gaussian(5, 6))
    for method in quantizer.decode, quantizer.utilization:
        for wrong in indices.float().numpy(), indices.cfloat(), indices.bool(), indices.tolist():
            with pytest.raises(TypeError, match="indices must be integers"):
                method(wrong)
        for wrong in indices + 100, indices - 100, np.full(indices.shape, 2**64 - 1, np.uint64):
            with pytest.raises(IndexError, match="indices must be from -1 to"):
                method(wrong)


@each_kind
def test_utilization_shows_a_collapse_within_ten_calls(kind):
    options = {"warmup": False} if kind in WITH_CODES else {}  # which would restart them
    quantizer, x = trained(kind, **options), gaussian(50, 6) * 3
    quantizer(x)
    assert quantizer.utilization().live.gt(2).all()
    calls = [quantizer(x[:1].expand(50, 6)).indices for _ in range(10)]
    assert_same(quantizer.utilization(), quantizer.utilization(torch.stack(calls)))
    assert quantizer.utilization().live.flatten()[0] == 1


@pytest.mark.parametrize(
    "build",
    [partial(VectorQuantizer, 2, 8), partial(FiniteScalarQuantizer, [4, 2])],
    ids=["vector", "scalar"],
)
def test_utilization_of_given_indices(build):
    live, perplexity = build().utilization(torch.tensor([[7, 7, 0], [3, -1, -1]]))
    assert live == 3 and perplexity == pytest.approx(2**1.5)
    assert build().utilization() == build().utilization(torch.tensor([-1])) == (0, 0)


def test_utilization_counts_neither_restarts_nor_the_callers_writes():
    quantizer = VectorQuantizer(2, 8, init="random", restart_after=3)
    for _ in range(3):
        quantizer(torch.ones(20, 2)).indices.copy_(torch.arange(20) % 8)
    assert quantizer.idle_steps.eq(0).all() and quantizer.utilization() == (1, 1)


@each_kind
@pytest.mark.parametrize("training", [False, True])
def test_no_rows_give_no_loss(kind, training):
    quantizer = trained(kind).train(training)
    for x, mask in (gaussian(0, 6), None), (gaussian(3, 6) / 0, torch.zeros(3, dtype=torch.bool)):
        with torch.no_grad():
            quantized, indices, loss, *_ = quantizer(x, mask)
        assert loss == 0 and quantized.eq(0).all() and indices.eq(-1).all()
        assert quantized.shape == x.shape


BARE = {
    "bare-fsq": partial(FiniteScalarQuantizer, [4, 3, 2, 5, 5, 7]),
    "bare-lfq": partial(LookupFreeQuantizer, 64),
}


@pytest.mark.parametrize("kind", EVERY_KIND | BARE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_decode_gives_the_dtype_of_a_cast_module(kind, dtype):
    quantizer = BARE[kind]() if kind in BARE else trained(kind)
    torch.nn.Sequential(quantizer).eval().to(dtype).cpu()
    quantized, indices, *_ = quantizer(gaussian(50, 6).to(dtype))
    assert_same(copy.deepcopy(quantizer).decode(indices), quantized)
    assert_same(quantizer.encode(gaussian(50, 6).to(dtype)), indices)
    assert quantizer.decode(indices, dtype=torch.float32).dtype == torch.float32
    assert quantizer.float().decode(indices).dtype == torch.float32


def test_unfreezing_leaves_stopped_what_was_stopped_before():
    quantizer = ResidualQuantizer(6, 4, 3, codebook_dim=2, update="gradient")
    quantizer.project_in.requires_grad_(False)
    quantizer.stages[0].freeze()
    quantizer.stages[1].codebook.requires_grad_(False)

    def learning():
        return [p.requires_grad for p in quantizer.parameters()], [
            stage.frozen for stage in quantizer.stages
        ]

    before = learning()
    assert quantizer.freeze().freeze().frozen and learning() == ([False] * 7, [True] * 3)
    quantizer.freeze(False)
    assert learning() == before
    quantizer.stages[0].freeze(False)
    assert quantizer.stages[0].codebook.requires_grad
    assert not quantizer.freeze(False).project_in.weight.requires_grad


FORMS = {
    "uint8": lambda x: x.astype(np.uint8),
    "integer tensor": torch.from_numpy,
    "big-endian columns": lambda x: np.asfortranarray(x.astype(">f4")),
    "frame": pd.DataFrame,
    "lists": np.ndarray.tolist,
    "chunks": lambda x: [x[:7], x[7:]],
}


@each_kind
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_encode_and_refit_take_what_kmeans_takes(kind, form):
    x = np.random.default_rng(0).integers(200, size=(60, 6))
    rows, mask, quantizer = as_rows(form(x)), x[:, 0] > 20, trained(kind)
    assert_same(quantizer.encode(form(x), mask), quantizer.encode(rows, torch.from_numpy(mask)))
    if kind in WITH_CODES:
        twin = copy.deepcopy(quantizer)
        quantizer.refit(form(x), mask=mask, seed=0)
        twin.refit(rows[mask], seed=0)
        torch.testing.assert_close(state_of(quantizer), state_of(twin))


@each_kind
def test_a_masked_array_is_refused(kind):
    quantizer = trained(kind)
    calls = {"encode": gaussian(40, 6), "decode": quantizer.encode(gaussian(40, 6))}
    if kind in WITH_CODES:
        calls |= {"refit": gaussian(40, 6), "set_codes": quantizer.codebook.detach()}
    for name, tensor in calls.items():
        with pytest.raises(ValueError, match="has a mask"):
            getattr(quantizer, name)(np.ma.masked_greater(tensor.numpy(), 0))


def test_freeze_takes_only_a_bool():
    with pytest.raises(TypeError, match="mode must be True or False"):
        LookupFreeQuantizer(4).freeze("no")
