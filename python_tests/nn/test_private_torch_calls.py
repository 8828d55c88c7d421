"""What vqcore/nn/_recompute.py assumes of torch. After an upgrade, a failure names the call."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from vqcore.nn._recompute import is_recomputing


def seen_by(probe, reentrant):
    """What `probe` gives in a checkpoint's first and second run."""
    seen = []

    def run(x):
        seen.append(probe())
        return x.sin()

    checkpoint(run, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    return seen


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_second_run_is_in_a_backward_pass(reentrant):
    assert seen_by(is_recomputing, reentrant) == [False, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_backward_pass_has_its_own_number(reentrant):
    first, second = (seen_by(torch._C._current_graph_task_id, reentrant)[1] for _ in range(2))
    assert 0 <= first < second


@pytest.mark.parametrize("reentrant", [False, True])
def test_forward_ad_is_off_only_in_a_reentrant_checkpoint(reentrant):
    assert seen_by(torch._C._is_fwd_grad_enabled, reentrant)[0] != reentrant
    with torch.no_grad():
        assert torch._C._is_fwd_grad_enabled()


def test_a_checkpoints_hook_is_its_own_and_lives_as_long_as_its_graph():
    top_hooks, hooks = torch._C._autograd._top_saved_tensors_default_hooks, []

    def run(x):
        hooks.append(weakref.ref(top_hooks(False)[0]))
        return x.sin()

    output = checkpoint(run, torch.ones((), requires_grad=True), use_reentrant=False)
    assert not top_hooks(False) and hooks[0]().__module__ == "torch.utils.checkpoint"
    del output
    gc.collect()
    assert hooks[0]() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_node_that_asks_for_the_rerun_has_a_known_place(reentrant):
    def probe():
        node = torch._C._current_autograd_node()
        return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()

    at_first_run, of_node = seen_by(probe, reentrant)
    assert of_node == at_first_run - reentrant
