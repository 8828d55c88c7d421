"""The moving-average step on CUDA: the CPU's result, the same bits on every run, and no waiting."""

import emulator
import pytest
import torch
from cuda_targets import assert_same_bits, emulated, on_plain_path

from vqcore.ops.sums import moving_averages


def step(x, indices, codebook, weights, recent_counts, idle_steps, moves_codes=True):
    state = [tensor.clone() for tensor in (codebook, weights, recent_counts, idle_steps)]
    longest = moving_averages(x, indices, state[0] if moves_codes else None, *state[1:], 0.9)
    return [*state, longest]


def problems(rows=700, dtype=torch.float32):
    """Codes 0 to 3 get more than a run of rows each and the rest none. Problem 1 keeps no row."""
    x, indices = torch.randn(3, rows, 37).to(dtype), torch.randint(-1, 4, (3, rows))
    indices[1] = torch.tensor([-1, 11]).repeat(rows // 2)
    weights = torch.rand(3, 11).index_fill(1, torch.tensor([9]), 0)
    return x, indices, torch.randn(3, 11, 37), weights, torch.rand(3, 11), torch.randint(9, (3, 11))


@on_plain_path
@pytest.mark.parametrize("moves_codes", [True, False])
@pytest.mark.parametrize(
    ("rows", "dtype"), [(700, torch.float32), (6, torch.bfloat16), (0, torch.float16)]
)
def test_a_step_equals_the_cpus(run, rows, dtype, moves_codes):
    arguments = *problems(rows, dtype), moves_codes
    actual, expected = run(step, *arguments), step(*arguments)
    assert_same_bits(actual[1:], expected[1:])
    torch.testing.assert_close(actual[0], expected[0], rtol=2**-23, atol=0)  # the sums' order
    assert torch.equal(actual[0][:, 4:], arguments[2][:, 4:])


@on_plain_path
@pytest.mark.parametrize(("problem", "code", "longest"), [(0, 10, 51), (1, 0, 50), (2, 0, 1)])
def test_the_longest_idle_time_is_that_after_the_step(run, problem, code, longest):
    *arguments, idle_steps = problems()
    idle_steps.zero_()[problem, code] = 50
    assert run(step, *arguments, idle_steps)[-1] == longest


@pytest.mark.emulator
def test_a_step_repeats_to_the_bit_and_never_waits():
    arguments = problems()
    expected = emulated("sm_75", "plain")(step, *arguments)
    with emulator.emulate("sm_90", seed=1):
        assert_same_bits(step(*arguments), expected)
        counts = emulator.counts()
    assert counts.launches > 0
    assert (counts.synchronisations, counts.host_copies) == (0, 0)
