"""A prepared codebook is a snapshot that changes no result."""

import copy
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_checks import DTYPES, METRICS, assert_exact, assert_same_bits

import vqcore
from vqcore import _C, nearest, prepare, quantize
from vqcore.check.hostile import HOSTILE

each_metric = pytest.mark.parametrize("metric", METRICS)


@each_metric
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("problems", [(), (2,)], ids=["one", "batched"])
def test_results_are_those_of_the_plain_codebook(device, metric, dtype, problems):
    codebook = torch.randn(*problems, 70, 20).to(device, dtype)
    codebook[..., 5, :], codebook[..., 9, :] = math.nan, codebook[..., 2, :]
    prepared = prepare(codebook, metric=metric)
    for rows, x_dtype, k in (1, dtype, None), (40, torch.float32, 4), (3, torch.float64, None):
        x = torch.randn(*problems, rows, 20).to(device, x_dtype)
        assert_same_bits(nearest(x, prepared, k=k), nearest(x, codebook, k=k, metric=metric))
    x = x.float()
    assert_same_bits(quantize(x, prepared), quantize(x, codebook, metric=metric))


@each_metric
@pytest.mark.parametrize("case", ["one dominant dimension", "tiny codes", "scattered scales"])
def test_hostile_inputs(device, metric, case):
    x, codebook = HOSTILE[case](torch.randn(50, 24), torch.randn(150, 24))
    assert_exact(device, x, codebook, metric=metric, prepared=True)


def test_the_packed_codes_are_what_is_searched(set_threads):
    set_threads(1)  # several would split the codes, and compare their winners by the plain ones
    codebook = torch.eye(600)
    codes, packed, metric = prepare(codebook)._operands
    misled = torch.ops.vqcore._search(codebook[:9], codes.flip(0), packed, None, metric)
    assert misled[0].tolist() == list(range(9))


def test_no_write_reaches_the_snapshot():
    x, codebook = torch.randn(5, 8), torch.randn(300, 8)
    prepared, original, expected = prepare(codebook), codebook.clone(), nearest(x, codebook)
    codebook.data.zero_()
    prepared.codebook.zero_()
    assert prepared.codebook.equal(original)
    assert_same_bits(nearest(x, prepared), expected)


@pytest.mark.parametrize("made_in", [torch.enable_grad, torch.inference_mode])
def test_gradients_reach_x_and_not_the_codebook(made_in):
    x, codebook = (torch.randn(9, 4, requires_grad=True) for _ in range(2))
    with made_in():
        prepared = prepare(codebook)
    expected = torch.autograd.grad(quantize(x, codebook).commitment_loss, x)[0]
    result = quantize(x, prepared)
    (result.commitment_loss + result.codebook_loss).backward()
    assert x.grad.equal(expected) and codebook.grad is None


def saved_and_loaded(prepared):
    file = io.BytesIO()
    torch.save(prepared, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "copied", [lambda p: pickle.loads(pickle.dumps(p)), copy.deepcopy, saved_and_loaded]
)
def test_a_copy_keeps_the_codes_and_the_metric(copied):
    x, codebook = torch.randn(5, 64), torch.randn(300, 64).half()
    prepared = copied(prepare(codebook, metric="cosine"))
    assert isinstance(prepared, vqcore.PreparedCodebook) and prepared.metric == "cosine"
    assert_same_bits([prepared.codebook], [codebook])
    assert_same_bits(nearest(x, prepared), nearest(x, codebook, metric="cosine"))


def test_a_pickle_holds_the_plain_codebook_and_no_private_name():
    codebook = torch.randn(300, 64)
    pickled = pickle.dumps(prepare(codebook))
    assert len(pickled) < codebook.nbytes + 1000 and b"vqcore.ops" not in pickled


def test_moving():
    prepared = prepare(torch.randn(9, 4).half(), metric="cosine")
    assert prepared.to("cpu") is prepared
    moved = prepared.to("meta")
    assert repr(moved) == (
        "PreparedCodebook(shape=(9, 4), dtype=torch.float16, device='meta', metric='cosine')"
    )
    assert nearest(torch.empty(5, 4, device="meta"), moved, k=2).indices.shape == (5, 2)


@pytest.mark.cuda
def test_moving_to_the_gpu_and_back():
    x, prepared = torch.randn(50, 16), prepare(torch.randn(90, 16), metric="cosine")
    moved = prepared.to("cuda")
    assert_same_bits([part.cpu() for part in nearest(x.cuda(), moved)], nearest(x, moved.to("cpu")))


def test_it_outlives_a_change_of_instruction_set():
    x, codebook = torch.randn(5, 40), torch.randn(300, 40)
    before, expected = _C.current_isa(), nearest(x, codebook, k=3)
    try:
        for packed_for in _C.available_isas():
            _C.limit_isa(packed_for)
            prepared = prepare(codebook)
            for searched_with in _C.available_isas():
                _C.limit_isa(searched_with)
                assert_same_bits(nearest(x, prepared, k=3), expected)
    finally:
        _C.limit_isa(before)


def test_threads_share_one():
    x, codebook = HOSTILE["one dominant dimension"](torch.randn(3200, 32), torch.randn(500, 32))
    prepared = prepare(codebook)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda rows: nearest(rows, prepared).indices, x.split(50)))
    assert torch.cat(parts).equal(nearest(x, codebook).indices)
