"""What the launchers ask of the host, which only the emulator can count."""

import pytest
import torch

import emulator
import vqcore

pytestmark = pytest.mark.emulator

PATHS = pytest.mark.parametrize("path", ["tensor", "plain"])


def problem(seed=0):
    return torch.randn(2, 300, 24, generator=torch.Generator().manual_seed(seed))


@PATHS
def test_nearest_and_quantize_never_wait_for_the_device(path):
    x, codebook = (tensor.clone().requires_grad_() for tensor in problem())
    with emulator.emulate("sm_90", path=path):
        vqcore.nearest(x, codebook)
        quantized, _, commitment_loss, codebook_loss = vqcore.quantize(
            x, codebook, mask=x[:, 0] > 0
        )
        (quantized.sum() + commitment_loss + codebook_loss).backward()
        counts = emulator.counts()
    assert counts.launches > 0
    assert (counts.synchronisations, counts.host_copies) == (0, 0)
    assert (counts.tensor_core_products > 0) == (path == "tensor")


def top_k(x, codebook):
    return vqcore.nearest(x[:20], codebook, k=5, metric="cosine")


def prepare_and_quantize(x, codebook):
    return vqcore.quantize(x, vqcore.prepare(codebook, metric="inner_product"))


@PATHS
@pytest.mark.parametrize("op", [top_k, prepare_and_quantize])
def test_the_other_searches_never_wait_for_the_device(op, path):
    with emulator.emulate("sm_90", path=path):
        op(*problem())
        counts = emulator.counts()
    assert counts.launches > 0
    assert (counts.synchronisations, counts.host_copies) == (0, 0)
    assert (counts.tensor_core_products > 0) == (path == "tensor")


@pytest.mark.parametrize(("metric", "saved"), [("euclidean", 2), ("cosine", 3)])
def test_a_prepared_codebook_is_not_packed_again(metric, saved):
    """It saves finding the transform, summarising the codes if the metric does, and packing."""
    x, codebook = problem()
    with emulator.emulate("sm_90", path="tensor"):
        prepared = vqcore.prepare(codebook, metric=metric)

    def launches(codes):
        with emulator.emulate("sm_90", path="tensor"):
            vqcore.nearest(x[:5], codes, metric=metric)
            return emulator.counts().launches

    assert launches(prepared) == launches(codebook) - saved


@PATHS
@pytest.mark.parametrize("op", [vqcore.nearest, vqcore.quantize, top_k])
def test_captured_launches_replay_on_new_inputs(op, path):
    static = torch.zeros_like(problem())
    expected = {seed: op(*problem(seed)) for seed in (1, 2)}
    with emulator.emulate("sm_90", path=path):
        with emulator.capture():
            results = op(*static)
        for seed in expected:
            static.copy_(problem(seed))
            emulator.replay()
            torch.testing.assert_close(results, expected[seed])


@PATHS
@pytest.mark.parametrize("k", [1, 5])
def test_a_captured_search_of_a_prepared_codebook_replays_on_new_rows(k, path):
    x, codebook = problem()
    expected = vqcore.nearest(x[:20], codebook, k=k, metric="inner_product")
    static = torch.zeros_like(x[:20])
    with emulator.emulate("sm_90", path=path):
        prepared = vqcore.prepare(codebook, metric="inner_product")
        with emulator.capture():
            results = vqcore.nearest(static, prepared, k=k)
        static.copy_(x[:20])
        emulator.replay()
    torch.testing.assert_close(results, expected)


def test_lloyd_waits_only_every_few_iterations():
    x = torch.linspace(0, 1, 500)[:, None]
    with emulator.emulate("sm_86"):
        iterations = int(vqcore.lloyd(x, x[:12], max_iters=40, tol=0).iterations)
        assert iterations == 40
        assert 0 < emulator.counts().synchronisations <= iterations // 4


@pytest.mark.parametrize("dim", [24, 400, 700], ids=["narrow", "wide", "streamed"])
def test_the_screen_reads_its_fragments_without_bank_conflicts(dim):
    with emulator.emulate("sm_90", path="tensor"):
        vqcore.nearest(torch.randn(5, dim), torch.randn(200, dim))
        counts = emulator.counts()
    assert counts.tensor_core_products > 0
    assert counts.ldmatrix_bank_conflicts == 0


def test_sm_75_never_gets_the_tensor_path():
    with emulator.emulate("sm_75", path="tensor"):
        vqcore.nearest(*problem())
        assert emulator.counts().launches > 0
        assert emulator.counts().tensor_core_products == 0


def test_the_cpu_kernels_come_back():
    with emulator.emulate("sm_90"):
        pass
    vqcore.nearest(*problem())
    assert emulator.counts().launches == 0
