"""Top-k, the other metrics and prepared codebooks on CUDA: the CPU's bits, across all the seams."""

import emulator
import pytest
import torch
from cuda_targets import (
    SMALL_HOPPER,
    assert_same_bits,
    emulated,
    metrics,
    on_each_path,
    on_tensor_cores,
)

import vqcore


def search(x, codebook, k, metric, prepared=False):
    if prepared:
        return vqcore.nearest(x, vqcore.prepare(codebook, metric=metric), k=k)
    return vqcore.nearest(x, codebook, k=k, metric=metric)


def assert_matches_the_cpu(run, x, codebook, k, metric="euclidean", prepared=False):
    expected = search(x, codebook, k, metric)
    assert_same_bits(run(search, x, codebook, k, metric, prepared), expected)
    return expected.indices


@on_each_path
@metrics
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("k", [1, 7])
def test_each_metric_has_the_cpus_bits(run, metric, dtype, k):
    x, codebook = torch.randn(2, 20, 70).to(dtype), torch.randn(2, 300, 70).to(dtype)
    x[0, 3], x[1, 4, 69], codebook[0, 0, 5], codebook[1, 9] = 0, torch.inf, torch.nan, 0
    assert_matches_the_cpu(run, x, codebook, k, metric)


@on_tensor_cores
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(("codes", "dim"), [(128, 300), (257, 97), (700, 40), (520, 609)])
def test_tiles_of_either_width_read_the_same_packing(run, codes, dim, prepared):
    x, codebook = torch.randn(9, dim), torch.randn(codes, dim)
    assert_matches_the_cpu(run, x, codebook, 3, "cosine", prepared)


@on_each_path
@pytest.mark.parametrize("codes", [41, 42, 43, 63, 64, 65, 255, 1000])
def test_every_code_can_be_among_the_k(run, codes):
    """Lists hold 42 codes for this k, and a codebook of no more is not screened."""
    codebook = torch.randn(codes, 8)
    indices = assert_matches_the_cpu(run, codebook[::3], codebook, 5)
    assert len(indices.unique()) > 0.7 * codes


@on_each_path
@pytest.mark.parametrize(("k", "codes"), [(31, 500), (33, 500), (172, 700), (173, 700), (400, 400)])
def test_buffers_in_shared_memory_and_past_it(run, k, codes):
    assert_matches_the_cpu(run, torch.randn(14, 8), torch.randn(codes, 8), k)


@on_each_path
@metrics
@pytest.mark.parametrize("spread", [1e-4, 1e-7, 0])
@pytest.mark.parametrize("crowd", [42, 43, 150])
def test_lists_up_to_and_past_their_capacity(run, metric, crowd, spread):
    """Float32 separates the widest crowd, and only the defining distance the others."""
    codebook, x = torch.randn(2, 400, 16), torch.randn(2, 6, 16)
    codebook[:, torch.randperm(400)[:crowd]] = 3 + spread * torch.randn(2, crowd, 16)
    x[0, ::2] += 3
    x[1, 5] = 3
    assert_matches_the_cpu(run, x, codebook, 5, metric)


@on_each_path
@metrics
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("size", [1e-40, 1e7, 1e20, 1e37])
def test_vectors_that_are_not_screened_can_win(run, metric, k, size):
    x, codebook = torch.randn(12, 10), torch.randn(150, 10)
    x[:3] = codebook[70:73]
    x[2:5] *= size
    codebook[70:73] *= size
    assert_matches_the_cpu(run, x, codebook, k, metric)


@on_each_path
@pytest.mark.parametrize("k", [1, 4])
def test_zero_codes_compete_with_codes_at_right_angles(run, k):
    x, codebook = torch.rand(30, 9), -torch.rand(120, 9)
    x[:, 8] = torch.linspace(-1e-3, 1e-3, 30)
    codebook[[5, 60, 61, 110]] = 0
    codebook[[2, 90]] = torch.eye(9)[8] * torch.tensor([[1], [3]])
    indices = assert_matches_the_cpu(run, x, codebook, k, "cosine")
    assert set(indices[:, 0].tolist()) >= {2, 5}


@on_each_path
@metrics
@pytest.mark.parametrize("k", [1, 3])
def test_one_prepared_codebook_serves_any_k_and_rows_of_any_size(run, metric, k):
    codebook = torch.randn(40, 12)[torch.randint(40, (2, 200))]
    x = torch.randn(2, 16, 12) * torch.logspace(-8, 8, 16)[:, None]
    assert_matches_the_cpu(run, x, codebook, k, metric, prepared=True)


@pytest.mark.emulator
@pytest.mark.parametrize(("made_on", "used_on"), [("sm_86", "sm_90"), ("sm_75", "sm_90")])
def test_a_codebook_prepared_on_another_card(made_on, used_on):
    x, codebook = torch.randn(9, 250), torch.randn(300, 250)
    with emulator.emulate(made_on):
        prepared = vqcore.prepare(codebook, metric="inner_product")
    with emulator.emulate(used_on, path="tensor"):
        found = vqcore.nearest(x, prepared, k=3)
    assert_same_bits(found, search(x, codebook, 3, "inner_product"))


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["tensor", "plain"])
@pytest.mark.parametrize(("batch", "rows"), [(1, 4200), (35, 3)])
def test_inputs_larger_than_a_slab(path, batch, rows):
    x, codebook = torch.randn(batch, rows, 8), torch.randn(batch, 40, 8)
    assert_matches_the_cpu(emulated(SMALL_HOPPER, path), x, codebook, 2, "inner_product", True)
