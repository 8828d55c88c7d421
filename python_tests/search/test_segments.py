"""A database in segments gives the bits of one search: extended, or read a block at a time."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from op_checks import METRICS, assert_same_bits

import vqcore
from vqcore import nearest, prepare, within
from vqcore.check.hostile import HOSTILE
from vqcore.ops import codebooks, database, merging, pairs

each_metric = pytest.mark.parametrize("metric", METRICS)


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(codebooks, "_LEAST_SEGMENT_ELEMENTS", 0)
    monkeypatch.setattr(database, "_SMALL_ELEMENTS", 0)
    monkeypatch.setattr(database, "_MOST_READ_ELEMENTS", 23 * 5)
    monkeypatch.setattr(pairs, "block_rows", lambda *_: 17)


def extended(parts, metric="euclidean"):
    prepared = prepare(parts[0], metric=metric)
    for part in parts[1:]:
        prepared = prepared.extend(part)
    return prepared


def assert_as_one_search(x, codebook, metric, ks):
    prepared = extended(codebook.split([40, 20, 2, len(codebook) - 62]), metric)
    assert len(prepared._segments) == 4
    for k in ks:
        assert_same_bits(nearest(x, prepared, k=k), nearest(x, codebook, k=k, metric=metric))
    return prepared


@each_metric
def test_an_extended_codebook_gives_the_same_bits(device, metric, small_segments):
    x, codebook = torch.randn(2, 5, 12).round(), torch.randn(75, 12).round()
    codebook[[3, 45, 70]], codebook[[7, 60, 61]], codebook[50] = x[0, 0], math.nan, 0
    x[0, 1], x[0, 2, 0], x[1] = 0, math.inf, torch.randn(5, 12)
    x, codebook = x.to(device), codebook.to(device)
    prepared = assert_as_one_search(x, codebook, metric, [None, 4, 75])
    radius = {"euclidean": 20, "cosine": 0.7, "inner_product": -2}[metric]
    assert_same_bits(within(x, prepared, radius), within(x, codebook, radius, metric=metric))


@each_metric
@pytest.mark.parametrize("case", HOSTILE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_hostile_inputs_do_too(metric, case, dtype, small_segments, monkeypatch):
    monkeypatch.setattr(merging, "_GATHERED_ELEMENTS", 2000)
    monkeypatch.setattr(merging, "_SORTED_AT_ONCE", 300)
    x, codebook = HOSTILE[case](torch.randn(50, 24), torch.randn(80, 24))
    assert_as_one_search(x.to(dtype), codebook, metric, [None, 7])


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_and_so_do_products_that_cancel(metric, small_segments):
    x, codebook = torch.randn(60, 40), torch.randn(80, 40)
    x[:, :2], codebook[:, 0] = 1e8, codebook[:, 0] * 1e8
    codebook[:, 1] = -codebook[:, 0]
    order = torch.randperm(40)
    assert_as_one_search(x[:, order], codebook[:, order], metric, [None, 7])


@each_metric
def test_segments_of_several_dtypes_lose_nothing(metric, small_segments):
    x, parts = torch.randn(9, 8), [torch.randn(40, 8).half(), torch.randn(9, 8).bfloat16()]
    for last, dtype in (torch.randn(3, 8), torch.float32), (np.random.rand(3, 8), torch.float64):
        whole = torch.cat([torch.as_tensor(part).to(dtype) for part in (*parts, last)])
        prepared = extended([*parts, last], metric)
        assert_same_bits([prepared.codebook], [whole])
        assert_same_bits(nearest(x, prepared, k=30), nearest(x, whole, k=30, metric=metric))
        assert_same_bits(within(x, prepared, 9), within(x, whole, 9, metric=metric))


def test_snapshots_branch_and_never_change(small_segments):
    codes = torch.randn(60, 4)
    new = codes[50:55].clone()
    old = extended(codes[:50].split(10))
    one, other = old.extend(new), old.extend(codes[55])
    new.zero_()
    assert old.codebook.equal(codes[:50]) and one.codebook.equal(codes[:55])
    assert nearest(codes[55], other).indices == 50 and old.extend(codes[:0]) is old
    assert repr(other).startswith("PreparedCodebook(shape=(51, 4), dtype=torch.float32")
    assert one.__reduce__()[0] is vqcore.PreparedCodebook
    assert pickle.loads(pickle.dumps(one)).codebook.equal(codes[:55])


def test_each_code_is_packed_a_few_times_and_the_old_ones_not_again(small_segments, monkeypatch):
    packed = []
    for name in "pack", "_prepare":
        real = getattr(codebooks, name)
        monkeypatch.setattr(
            codebooks, name, lambda codes, m, real=real: packed.append(len(codes)) or real(codes, m)
        )
    prepared, row = prepare(torch.randn(2000, 2)), torch.randn(1, 2)
    packed.clear()
    for _ in range(1024):
        prepared = prepared.extend(row)
        assert len(prepared._segments) <= 12
    assert sum(packed) < 1024 * 7
    prepared.extend(row)
    assert max(packed) == 1024
    packed.clear()
    prepared.extend(row)
    assert packed == [1]


def test_every_op_takes_an_extended_codebook():
    x, stages = torch.randn(2, 9, 4, requires_grad=True), torch.randn(2, 30, 4)
    with torch.inference_mode():
        one, batch = extended(stages[0].split(11)), extended(stages.split(11, 1))
    assert_same_bits(nearest(x, batch, k=2), nearest(x, stages, k=2))
    assert_same_bits(vqcore.residual_nearest(x, batch), vqcore.residual_nearest(x, stages))
    assert_same_bits(quantized := vqcore.quantize(x, one), vqcore.quantize(x, stages[0]))
    quantized.commitment_loss.backward()

    def search(x):
        return tuple(nearest(x, one, k=2))

    x = x.detach()
    traced = torch.jit.trace(search, x + 1)
    for form in torch.vmap(search), torch.compile(search, backend="eager", fullgraph=True), traced:
        assert_same_bits(form(x), nearest(x, stages[0], k=2))


def test_mistakes_are_named():
    prepared = extended(torch.randn(9, 4).split(5))
    for rows in torch.ones(2, 5), torch.ones(1, 2, 4), torch.tensor(1.0):
        with pytest.raises(ValueError, match=r"rows must have shape \(n, 4\)"):
            prepared.extend(rows)
    with pytest.raises(ValueError, match="rows must be on the codebook's device"):
        prepared.extend(torch.ones(2, 4, device="meta"))
    with pytest.raises(ValueError, match="k must be from 1 to 9"):
        nearest(torch.ones(4), prepared, k=10)
    with pytest.raises(ValueError, match=r"same last size, got shapes \(5,\) and \(9, 4\)"):
        nearest(torch.ones(5), prepared)
    assert nearest(torch.ones(0, 4), prepared, k=2).indices.shape == (0, 2)


def memory_map(array, folder):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "bytes": lambda values, folder: memory_map(values.astype(np.uint8), folder),
    "signed bytes": lambda values, _: torch.from_numpy(values).char(),
    "float16": lambda values, folder: memory_map(values.astype(np.float16), folder),
    "int16": lambda values, folder: memory_map(values.astype(np.int16), folder),
    "big-endian": lambda values, _: values.astype(">f4"),
    "by columns": lambda values, _: torch.from_numpy(values).T.contiguous().T,
    "chunks": lambda values, _: np.split(values, [0, 1, 30, 31]),
}


@each_metric
@pytest.mark.parametrize("form", FORMS)
def test_any_stored_form_answers_every_question(form, metric, tmp_path, small_segments):
    values = np.random.default_rng(0).integers(0, 4, (90, 5)).astype(np.float32)
    stored, plain = FORMS[form](values, tmp_path), torch.from_numpy(values)
    radius = {"euclidean": 2, "cosine": 0.03, "inner_product": -25}[metric]
    for ask in (
        lambda rows: nearest(plain[:7] + 0.3, rows, k=30, metric=metric),
        lambda rows: nearest(rows, prepare(rows, metric=metric).extend(rows), k=3),
        lambda rows: vqcore.quantize(plain, prepare(rows, metric=metric)),
        lambda rows: within(rows, rows, radius, metric=metric),
        lambda rows: vqcore.close_pairs(rows, radius, metric=metric),
        lambda rows: vqcore.knn_graph(rows, 5, metric=metric),
        lambda rows: [vqcore.deduplicate(rows, radius, metric=metric)],
    ):
        assert_same_bits(ask(stored), ask(plain))


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_no_form_is_widened_whole():
    program = """
import resource, numpy as np, vqcore
forms = [np.ones((500_000, 128), *how) for how in (["u1"], ["i2"], [">f2"], ["f2", "F"])]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for codes in forms:
    codes[400_000] = 7
    assert vqcore.within(codes[400_000], codes, 1).indices.tolist() == [400_000]
    assert vqcore.nearest(codes[400_000], codes).indices == 400_000
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 64_000  # of 250,000
