"""Promises about threads, instruction sets, memory, signals and imports."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from op_checks import assert_same_bits, blobs

import vqcore
from vqcore import _C, reference


def every_result():
    torch.manual_seed(0)
    x = blobs(6000, 50, 37, spread=0.5).requires_grad_()
    batch = torch.randn(9, 300, 5)
    clustering = vqcore.kmeans(x, 70, weights=torch.rand(6000), seed=4)
    codebook = clustering.centroids.clone().requires_grad_()
    quantized = vqcore.quantize(x, codebook)
    grads = torch.autograd.grad(quantized.commitment_loss + quantized.codebook_loss, (x, codebook))
    batched = vqcore.kmeans(batch, 8, seed=4, batched=True)
    return [*clustering, *vqcore.nearest(x, codebook), *quantized, *grads, *batched]


@pytest.mark.parametrize("threads", [2, 5])
def test_thread_count_changes_no_bit(set_threads, threads):
    set_threads(1)
    alone = every_result()
    set_threads(threads)
    assert_same_bits(alone, every_result())


def test_instruction_set_changes_no_bit():
    before, results = _C.current_isa(), []
    try:
        for isa in _C.available_isas():
            _C.limit_isa(isa)
            assert vqcore.build_info()["isa"] == isa
            results.append(every_result())
    finally:
        _C.limit_isa(before)
    for result in results[1:]:
        assert_same_bits(results[0], result)


def python(program, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_import_is_light_and_obeys_the_isa_variable():
    program = """
        import sys, vqcore
        heavy = {"matplotlib", "rich", "typer", "safetensors", "sklearn", "torch._dynamo"}
        heavy |= {"transformers", "diffusers"}
        print(vqcore.build_info()["isa"], heavy & set(sys.modules))
    """
    assert python(program, VQCORE_ISA="portable").stdout == "portable set()\n"


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"amx, avx512_vnni, .*, neon_dot or portable, got sse9"):
        _C.limit_isa("sse9")


def test_ctrl_c_interrupts_a_call_that_would_take_hours():
    program = """
        import signal, torch, vqcore
        x = torch.randn(20000, 16)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rows, codes = x[:1].expand(10**7, 16), torch.randn(2**20, 16)
        signal.setitimer(signal.ITIMER_REAL, 2)
        try:
            vqcore.lloyd(rows, codes)
        except KeyboardInterrupt:
            print("interrupted", vqcore.kmeans(x, 1).counts.tolist())
    """
    assert python(program).stdout == "interrupted [20000]\n"


def test_a_forked_pool_finishes_after_a_call_in_its_parent():
    program = """
        import multiprocessing, torch, vqcore
        torch.set_num_threads(2)
        x = torch.randn(100_000, 16)
        def fit(metric):
            result = vqcore.kmeans(x, 20, seed=0, max_iters=3, metric=metric)
            return result.inertia.item(), torch.get_num_threads()
        expected = [fit("euclidean"), fit("cosine")]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(fit, ["euclidean", "cosine"]).get(60) == expected)
        print(fit("cosine") == expected[1])
    """
    assert python(program).stdout == "True\nTrue\n"


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in other units elsewhere")
def test_peak_memory_has_no_rows_by_codes_term():
    program = """
        import resource, torch, vqcore
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        x = torch.randn(10**6, 8)
        vqcore.kmeans(x[:1000], 8)
        before = peak()
        centroids = vqcore.kmeans(x, 4096, rounds=1, max_iters=1).centroids
        vqcore.nearest(x, centroids)
        vqcore.nearest(x[: 10**5], centroids, k=10, metric="cosine")
        print(peak() - before)
    """
    # One byte for each row and code would be 4 GB.
    assert int(python(program).stdout) < 120e6


@pytest.mark.slow
def test_more_than_two_billion_elements_and_scores():
    x = torch.zeros(2**25 + 3, 64, dtype=torch.bfloat16)
    codebook = torch.randn(130, 64).bfloat16()
    x[-3:] = torch.randn(3, 64)
    expected = reference.nearest(x[-4:], codebook)[0]
    assert torch.equal(vqcore.nearest(x, codebook).indices[-4:], expected)
    assert torch.equal(vqcore.quantize(x, codebook).quantized[-4:], codebook[expected])
    x[-1] = 1000
    assert vqcore.lloyd(x, codebook[:2], max_iters=2).centroids.max() == 1000
