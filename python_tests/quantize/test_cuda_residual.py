"""The seams of the CUDA residual search. Every route must give the CPU's bits."""

import math

import pytest
import torch
from cuda_targets import (
    SMALL_HOPPER,
    assert_same_bits,
    emulated,
    metrics,
    on_each_path,
    on_plain_path,
)

import vqcore
from vqcore.check.hostile import HOSTILE
from vqcore.ops.residual import residual_quantize


def stages(depth, codes, dim):
    return torch.randn(depth, codes, dim) * 0.8 ** torch.arange(depth)[:, None, None]


def assert_as_on_the_cpu(run, x, codebooks, beam=1):
    def search(x, *codebooks):
        return residual_quantize(x, codebooks, beam)

    assert_same_bits(run(search, x, *codebooks), search(x, *codebooks))


# Few rows on the plain path take the relay, where a block's 64 teams share each part of a stage.
@on_plain_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", HOSTILE)
def test_close_calls_between_teams_and_parts(run, case, dtype):
    x, codes = HOSTILE[case](torch.randn(2, 24), torch.randn(280, 24))
    assert_as_on_the_cpu(run, x.to(dtype), codes.view(2, 140, 24).to(dtype))


@on_plain_path
def test_a_stage_with_more_codes_than_all_its_parts_have_teams(run):
    codebooks = stages(2, 64 * 64 + 70, 4)
    assert_as_on_the_cpu(run, codebooks[0, [-1, 64 * 63]], codebooks)


@on_each_path
@metrics
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_prepared_metric_with_zeros_and_what_is_not_finite(run, metric, dtype):
    x, codebooks = torch.randn(3, 9).to(dtype), stages(3, 150, 9) * torch.rand(3, 150, 1)
    x[1], x[2, 4] = 0, math.inf
    codebooks[0, :66], codebooks[1, 5], codebooks[2, 70, 0] = math.nan, 0, -math.inf

    def search(x, codebooks):
        prepared = vqcore.prepare(codebooks, metric=metric)
        return vqcore.residual_nearest(x, prepared)

    assert_same_bits(run(search, x, codebooks), search(x, codebooks))


@on_each_path
@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("widest", [torch.float32, torch.float64], ids=str)
def test_each_stage_has_its_own_size_stride_and_dtype(run, widest, beam):
    x, codes = torch.randn(3, 301).half(), torch.randn(70, 305)

    def search(x, codes):
        codebooks = [codes[:9, :300].bfloat16(), codes[:1, :300].half(), codes[:, 1:301]]
        return residual_quantize(x[:, 1:], [*codebooks, codes[9:14, 5:].to(widest)], beam)

    assert_same_bits(run(search, x, codes), search(x, codes))


@on_plain_path
@pytest.mark.parametrize("depth", [1, 64, 65, 130])
def test_stages_in_several_batches(run, depth):
    assert_as_on_the_cpu(run, torch.randn(1, 5), torch.randn(depth, 66, 5))


@on_each_path
def test_a_beam_with_more_parents_than_a_warp_has_lanes(run):
    x, codebooks = torch.randint(-4, 5, (3, 3)).float(), torch.randint(-2, 3, (4, 7, 3)).float()
    assert_as_on_the_cpu(run, x, codebooks, beam=40)


@on_each_path
def test_a_beam_orders_sums_that_float32_cannot_tell_apart(run):
    x, codebooks = torch.randn(8, 6), stages(3, 40, 6)
    x[:, 0], codebooks[..., 0] = 1e4, 0
    assert_as_on_the_cpu(run, x, codebooks, beam=3)


@pytest.mark.emulator
@pytest.mark.parametrize(("rows", "beam"), [(35, 1), (11, 3)])
def test_rows_in_several_slabs(rows, beam):
    """The device's 2 MiB hold the residuals of 31 rows, or of 7 with this beam."""
    x, codebooks = torch.randn(rows, 8192), stages(2, 3, 8192)
    assert_as_on_the_cpu(emulated(SMALL_HOPPER, "plain"), x, codebooks, beam)
