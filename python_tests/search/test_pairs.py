"""`within` and `close_pairs`."""

import math
import signal

import numpy as np
import pytest
import torch
from op_checks import DTYPES, METRICS, assert_same_bits, blobs, on

import vqcore
from vqcore import close_pairs, reference, within
from vqcore.check.hostile import HOSTILE

each_metric = pytest.mark.parametrize("metric", METRICS)


def assert_pairs(found, expected):
    assert_same_bits(found[:2], expected[:2])
    rounding = 0 if found.distances.dtype == torch.float64 else 1e-6
    torch.testing.assert_close(
        found.distances, expected[2].to(found.distances.dtype), rtol=rounding, atol=rounding * 1e-8
    )


def a_pairs_distance(x, codebook, metric):
    return reference.nearest(x, codebook, k=3, metric=metric)[1][:, 2].nanmedian().item()


@each_metric
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_within_has_the_pair_at_the_radius_and_none_beyond(device, metric, dtype):
    x, codebook = torch.randn(2, 15, 20).to(dtype), torch.randn(70, 20).to(dtype)
    x[0, 1, 2], x[0, 2], codebook[5, 0], codebook[6] = math.nan, 0, math.inf, 0
    radius, counts = a_pairs_distance(x[1], codebook, metric), []
    prepared = vqcore.prepare(codebook.to(device), metric=metric)
    for distance, codes in (radius, codebook), (math.nextafter(radius, -math.inf), prepared):
        found = on(device, within, x, codes, distance, metric=metric)
        assert_pairs(found, reference.within(x, codebook, distance, metric=metric))
        counts.append(len(found.rows))
    assert counts[0] > counts[1] > 0


@each_metric
@pytest.mark.parametrize("case", ["exact ties", "mean 1000", "tight groups", "scattered scales"])
def test_close_pairs_of_hostile_rows(device, metric, case):
    x = torch.cat(list(HOSTILE[case](torch.randn(20, 24), torch.randn(60, 24))))
    radius = a_pairs_distance(x, x, metric)
    found = on(device, close_pairs, x, radius, metric=metric)
    assert_same_bits(found[:2], reference.close_pairs(x, radius, metric=metric)[:2])
    assert len(found.rows) and (found.rows < found.indices).all()


def test_by_cosine_0_finds_every_copy_and_2_every_pair(device):
    x = torch.randn(40, 33)
    found = on(device, close_pairs, torch.cat([x, x]), 0, metric="cosine")
    assert found.rows.tolist() == list(range(40)) and found.indices.equal(found.rows + 40)
    assert len(on(device, within, x, -x, 2, metric="cosine").rows) == 40 * 40


@each_metric
def test_rows_that_are_not_finite_are_in_no_pair_at_any_distance(device, metric):
    x = torch.randn(5, 8)
    x[1, 0], x[3, 7] = math.nan, -math.inf
    found = on(device, close_pairs, x, math.inf, metric=metric)
    assert found.rows.tolist() == [0, 0, 2] and found.indices.tolist() == [2, 4, 4]


def test_too_many_pairs_are_refused(device):
    x = torch.ones(30, 4)
    assert len(on(device, close_pairs, x, 0, max_pairs=435).rows) == 435
    with pytest.raises(ValueError, match=r"max_pairs = 434 pairs.*deduplicate"):
        on(device, close_pairs, x, 0, max_pairs=434)
    with pytest.raises(ValueError, match=r"max_pairs = 899 pairs.*lower max_distance"):
        on(device, within, x, x, 0, max_pairs=899)


def test_the_limit_counts_the_pairs_of_all_blocks_and_segments():
    x = torch.ones(30, 4)
    prepared = vqcore.prepare(x[:20]).extend(x[20:])
    assert len(within([x[:15], x[15:]], prepared, 0, max_pairs=900).rows) == 900
    with pytest.raises(ValueError, match="max_pairs = 899"):
        within([x[:15], x[15:]], prepared, 0, max_pairs=899)


def test_no_rows_and_no_pairs():
    x = torch.randn(9, 4).double()
    for found in close_pairs(x[:0], 1), close_pairs(x[:1], 1), within(x[:0], x.float(), 1):
        assert [(len(part), part.dtype) for part in found] == [
            (0, torch.int64),
            (0, torch.int64),
            (0, torch.float64),
        ]
    assert within(x[3], x, 0).indices.tolist() == [3]


@pytest.mark.parametrize(
    "call",
    [lambda x, *rest, **more: within(x, x, *rest, **more), close_pairs, vqcore.deduplicate],
    ids=["within", "close_pairs", "deduplicate"],
)
def test_mistakes_are_named(call):
    x = blobs(20, 3, 4)
    for metric in METRICS:
        with pytest.raises(ValueError, match=r"max_distance must be .*, got nan"):
            call(x, math.nan, metric=metric)
    for metric in "euclidean", "cosine":
        with pytest.raises(ValueError, match="max_distance must be 0 or more"):
            call(x, -1e-300, metric=metric)
    call(x, np.float32(-1), metric="inner_product")
    with pytest.raises(TypeError, match="max_distance must be a number"):
        call(x, "0.1")
    with pytest.raises(ValueError, match="metric must be one of"):
        call(x, 1, metric="l1")
    for wrong in x[0], x[None], x[None].numpy():
        with pytest.raises(ValueError, match="must have two axes"):
            call(wrong, 1)
    with pytest.raises(ValueError, match="float32, bfloat16, float16 or float64, got complex64"):
        call(x.cfloat(), 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: within(x, x, 0),
        lambda x: close_pairs(x, 0),
        lambda x: vqcore.deduplicate(x, 0),
        lambda x: vqcore.knn_graph(x, 2),
    ],
    ids=["within", "close_pairs", "deduplicate", "knn_graph"],
)
def test_ctrl_c_stops_a_call_that_would_take_minutes(call):
    x, before = torch.randn(10**6, 12), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
            call(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_a_compiled_function_may_call_them():
    def count(x):
        return len(within(x + 1, x, 9.0).rows), len(close_pairs(x * 2, 9.0).rows)

    x = torch.randn(20, 4)
    assert torch.compile(count, backend="eager")(x) == count(x)
