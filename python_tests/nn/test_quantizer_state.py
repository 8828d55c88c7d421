"""Saving and loading VectorQuantizer."""

import pickle

import pytest
import safetensors.torch
import torch
from quantizer_helpers import UPDATES, assert_same, column, gaussian, seeded, state_of, with_codes

from vqcore.nn import VectorQuantizer


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("steps_before", [0, 1, 3], ids=["new", "collecting", "started"])
def test_a_resumed_run_equals_the_uninterrupted_one(device, update, steps_before):
    options = {"update": update, "slices": 2, "restart_after": 2}
    batches = [gaussian(5, 4, seed=step, device=device) for step in range(6)]
    original = seeded(4, 8, **options).to(device)
    for x in batches[:steps_before]:
        original(x)

    resumed = VectorQuantizer(4, 8, **options).to(device)
    resumed(gaussian(20, 4, device=device))  # whatever it did before the load is forgotten
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(original.state_dict())))
    for x in batches[steps_before:]:
        assert_same(resumed(x), original(x))
        assert_same(state_of(resumed), state_of(original))


@pytest.mark.parametrize("update", UPDATES)
def test_a_trained_state_loads_into_any_update_and_is_not_started_again(update):
    quantizer = VectorQuantizer(1, 2, update=update)
    quantizer.load_state_dict(with_codes([0, 5]).state_dict())
    assert_same(quantizer(column(100, 200, 300)).quantized, column(5, 5, 5))


def test_a_codebook_loaded_by_itself_is_kept():
    quantizer = VectorQuantizer(1, 2)
    quantizer.load_state_dict({"codebook": column(0, 5)}, strict=False)
    assert_same(quantizer(column(100, 200, 300)).quantized, column(5, 5, 5))


def test_a_pickled_module_carries_on():
    original = seeded(4, 8)
    original(gaussian(5, 4))
    twin = pickle.loads(pickle.dumps(original))
    assert_same(twin(gaussian(9, 4, seed=1)), original(gaussian(9, 4, seed=1)))


def test_a_module_built_on_the_meta_device_resets_to_a_new_one():
    with torch.device("meta"):
        quantizer = VectorQuantizer(4, 8)
    torch.manual_seed(0)
    quantizer.to_empty(device="cpu").reset_parameters()
    assert_same(state_of(quantizer), state_of(seeded(4, 8)))
