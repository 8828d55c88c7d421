"""What the residual search asks of the host, on each of its routes."""

import emulator
import pytest
import torch

import vqcore
from vqcore.ops.codebooks import EUCLIDEAN

pytestmark = pytest.mark.emulator


def launches(device, rows, depth, codes, dim, *, path=None, metric=None):
    """Of a search that is captured, and so need not run."""
    x, codebooks = torch.zeros(rows, dim), torch.zeros(1, codes, dim).expand(depth, codes, dim)
    with emulator.emulate(device, path=path):
        if metric:
            codebooks = vqcore.prepare(codebooks, metric=metric)
        before = emulator.counts().launches
        with emulator.capture():
            vqcore.residual_nearest(x, codebooks)
        return emulator.counts().launches - before


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("shape", [(32, 1024, 128), (8, 2048, 256)], ids=["EnCodec", "Mimi"])
def test_a_streaming_call_is_one_launch(shape, rows):
    assert launches("sm_90", rows, *shape) == 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_so_is_one_with_prepared_codebooks(metric):
    assert launches("sm_90", 1, 3, 40, 8, metric=metric) == 1


@pytest.mark.parametrize(("depth", "expected"), [(64, 1), (65, 2), (4096, 64)])
def test_a_launch_takes_64_stages(depth, expected):
    assert launches("sm_90", 1, depth, 4, 4) == expected


@pytest.mark.parametrize(("most", "codes", "dim"), [(264, 4, 4), (33, 2048, 256)])
def test_more_rows_or_more_work_go_stage_by_stage(most, codes, dim):
    assert launches("sm_90", most, 3, codes, dim) == 1
    assert launches("sm_90", most + 1, 3, codes, dim) >= 2 * 3


def test_prepared_stages_are_not_packed_again():
    """Each saves finding the transform, and packing."""
    shape = "sm_90", 5, 3, 40, 8
    unprepared = launches(*shape, path="tensor")
    assert launches(*shape, path="tensor", metric="euclidean") == unprepared - 2 * 3


def test_rows_that_outgrow_the_scratch_memory_are_cut_into_slabs():
    whole = launches("sm_86", 63, 2, 3, 8192)
    assert launches("sm_86", 64, 2, 3, 8192) == 2 * whole


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize(("rows", "path"), [(2, "plain"), (9, "plain"), (9, "tensor")])
def test_it_never_waits_and_a_graph_replays_on_new_inputs(rows, path, beam):
    def search(values):
        # The op itself returns every output. A replay would write to one that had been freed.
        x, codebooks = values[:rows], values[rows:].split(70)
        return torch.ops.vqcore._residual_search(x, codebooks, None, EUCLIDEAN, beam, True)

    problems = torch.randn(2, rows + 3 * 70, 8)
    expected = [search(values) for values in problems]
    static = torch.zeros_like(problems[0])
    with emulator.emulate("sm_86", path=path):
        with emulator.capture():
            results = search(static)
        for values, answer in zip(problems, expected, strict=True):
            static.copy_(values)
            emulator.replay()
            torch.testing.assert_close(results, answer, rtol=0, atol=0)
        counts = emulator.counts()
    assert (counts.synchronisations, counts.host_copies) == (0, 0)
    assert (counts.tensor_core_products > 0) == (path == "tensor")
