"""The CUDA search gives the CPU's indices and distances, to the bit, across all of its seams."""

import emulator
import pytest
import torch
from cuda_targets import SMALL_HOPPER, assert_same_bits, emulated, on_both_paths, on_tensor_cores

import vqcore
from vqcore.ops.assignment import ambiguous
from vqcore.ops.codebooks import EUCLIDEAN


def assert_matches_the_cpu(run, x, codebook):
    assert_same_bits(run(vqcore.nearest, x, codebook), vqcore.nearest(x, codebook))


@on_both_paths
@pytest.mark.parametrize(
    ("rows", "codes", "dim"),
    [
        (63, 65, 31),
        (64, 64, 32),
        (65, 63, 33),
        (127, 129, 63),
        (128, 128, 64),
        (129, 127, 65),
        (130, 257, 8),
        # Where an H100 or an sm_86 card changes its tile, or stops keeping the rows resident.
        (9, 257, 96),
        (9, 257, 97),
        (9, 257, 225),
        (9, 257, 288),
        (9, 257, 289),
        (9, 257, 608),
        (9, 257, 609),
        (9, 128, 300),
    ],
)
def test_tile_edges(run, rows, codes, dim):
    x, codebook = torch.randn(rows, dim), torch.randn(codes, dim)
    x[-1] = codebook[-1] + 0.01
    assert_matches_the_cpu(run, x, codebook)


@on_both_paths
def test_every_position_in_a_tile_can_win(run):
    codebook = torch.randn(300, 16)
    order = torch.randperm(300)
    assert torch.equal(run(vqcore.nearest, codebook[order] + 0.01, codebook)[0], order)


@on_both_paths
def test_a_rival_too_close_for_float16_is_seen_at_every_position(run):
    # The codes at positions i and i ^ step differ by less than float16 resolves. The steps put them
    # in one thread, in one team, in two warps and in two tiles.
    steps = [1, 2, 8, 56, 64, 128]
    numbers, codebook = torch.arange(256), torch.randn(len(steps), 256, 16)
    for codes, step in zip(codebook, steps, strict=True):
        codes.copy_(codes[numbers.minimum(numbers ^ step)] + 1e-5 * torch.randn(256, 16))
    scattered = codebook[:, numbers * 159 % 256]  # as CodeOrder does for tensor cores
    for codes in (codebook, scattered):
        assert (run(vqcore.nearest, codes, codes)[0] == numbers).all()


@on_both_paths
@pytest.mark.parametrize("codes", [700, 2300])
def test_ties_across_splits_go_to_the_lowest_index(run, codes):
    codebook = 10 + torch.rand(codes, 8)
    tied = torch.randperm(codes)[:16]
    codebook[tied] = torch.cat([torch.eye(8), -torch.eye(8)])
    x = torch.cat([torch.zeros(1, 8), codebook[::97] + 0.001])
    assert run(vqcore.nearest, x, codebook)[0][0] == tied.min()
    assert_matches_the_cpu(run, x, codebook)


@pytest.mark.emulator
def test_few_rows_split_the_plain_search():
    def launches(rows):
        with emulator.emulate("sm_75"):
            vqcore.nearest(torch.randn(rows, 4), torch.randn(256, 4))
            return emulator.counts().launches

    assert launches(10) == launches(1000) + 1  # the one that merges the splits


@on_both_paths
@pytest.mark.parametrize("candidates", [2, 31, 32, 33, 34, 200])
def test_candidate_lists_up_to_and_past_their_capacity(run, candidates):
    codebook = torch.randn(2, 500, 24)
    crowd = torch.randperm(500)[:candidates]
    codebook[:, crowd] = 3 + 1e-4 * torch.randn(2, candidates, 24)
    x = torch.randn(2, 150, 24)
    x[0, ::2] = 3 + 1e-4 * torch.randn(75, 24)
    x[1, 7] = 3
    assert_matches_the_cpu(run, x, codebook)


@on_both_paths
def test_lattices_tie_often(run):
    x, codebook = torch.randint(4, (2, 200, 9)).float()
    assert_matches_the_cpu(run, x, codebook)


@on_both_paths
@pytest.mark.parametrize("scale", [1e-42, 1e-20, 1e18, 1e37])
def test_distances_outside_the_range_of_float32(run, scale):
    assert_matches_the_cpu(run, torch.randn(20, 12) * scale, torch.randn(70, 12) * scale)


@on_both_paths
@pytest.mark.parametrize("dim", [20, 23])
@pytest.mark.parametrize(
    ("dtype", "code_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.float16),
    ],
)
def test_rows_of_mixed_alignment_and_type(run, dtype, code_dtype, dim):
    def nearest_of_slices(x, codebook):
        return vqcore.nearest(x[:, 1:], codebook[:, :-1])

    x, codebook = torch.randn(40, dim + 1).to(dtype), torch.randn(70, dim + 1).to(code_dtype)
    assert_same_bits(run(nearest_of_slices, x, codebook), nearest_of_slices(x, codebook))


@pytest.mark.emulator
@pytest.mark.parametrize(("batch", "rows"), [(2, 4200), (35, 20)])
def test_inputs_larger_than_a_slab(batch, rows):
    x, codebook = torch.randn(batch, rows, 32), torch.randn(batch, 12, 32)
    x += torch.arange(batch)[:, None, None] * 100
    codebook += torch.arange(batch)[:, None, None] * 100
    mask = torch.rand(batch, rows) < 0.8

    def search():
        labels = vqcore.lloyd(x, codebook, max_iters=1).labels
        return labels, vqcore.quantize(x, codebook, mask=mask).indices

    assert_same_bits(emulated(SMALL_HOPPER, "tensor")(search), search())


@pytest.mark.emulator
def test_size_chooses_the_path():
    def uses_tensor_cores(rows, codes, dim):
        with emulator.emulate("sm_86", path=""):
            vqcore.nearest(torch.randn(rows, dim), torch.randn(codes, dim))
            return emulator.counts().tensor_core_products > 0

    assert uses_tensor_cores(256, 256, 64)
    assert not uses_tensor_cores(16, 256, 64)


@pytest.mark.emulator
def test_an_unknown_path_is_refused():
    with pytest.raises(
        ValueError, match="VQCORE_CUDA_PATH must be plain, tensor or wgmma, got fast"
    ):
        emulated("sm_90", "fast")(vqcore.nearest, torch.randn(3, 2), torch.randn(3, 2))


@on_tensor_cores
def test_the_profiler_sees_which_rows_were_ambiguous(run):
    codes = torch.eye(8)
    x = torch.stack([codes[3], (codes[0] + codes[1]) / 2])
    (flags,) = run(lambda x, codes: [ambiguous(x, codes, EUCLIDEAN)], x, codes)
    assert flags.tolist() == [False, True]
