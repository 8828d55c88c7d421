"""Against the real vector-quantize-pytorch."""

import re
from pathlib import Path

import pytest
import torch
from quantizer_helpers import assert_same, gaussian
from vector_quantize_pytorch import ResidualVQ, VectorQuantize

from vqcore.nn import VectorQuantizer, from_vector_quantize_pytorch

SIZES = {"dim": 8, "codebook_size": 16}


def layer(**arguments):
    return (ResidualVQ if "num_quantizers" in arguments else VectorQuantize)(**SIZES, **arguments)


def carried(theirs, **arguments):
    return from_vector_quantize_pytorch(theirs.state_dict(), **SIZES, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"kmeans_init": True, "threshold_ema_dead_code": 2, "stochastic_sample_codes": False},
        {"use_cosine_sim": True, "codebook_dim": 4},
        {"heads": 2, "separate_codebook_per_head": True, "codebook_dim": 4},
        {"heads": 2, "separate_codebook_per_head": True, "use_cosine_sim": True},
        {"learnable_codebook": True, "ema_update": False},
        {"channel_last": False},
        {"accept_image_fmap": True},
        {"num_quantizers": 3, "quantize_dropout": True},
        {"num_quantizers": 3, "codebook_dim": 4, "kmeans_init": True},
        {"num_quantizers": 2, "use_cosine_sim": True},
    ],
    ids=lambda arguments: "+".join(arguments) or "defaults",
)
def test_a_trained_layer_keeps_its_codes_and_output(arguments):
    shape = (4, 8, 5, 6) if "accept_image_fmap" in arguments else (12, 8, 8)
    theirs = layer(**arguments)
    for step in range(5):
        theirs(gaussian(*shape, seed=step))
    ours, x = carried(theirs, **arguments).eval(), gaussian(*shape, seed=9)
    expected, actual = theirs.eval()(x), ours(x)
    assert_same(actual.indices, expected[1])
    torch.testing.assert_close(actual.quantized, expected[0])


@pytest.mark.parametrize("arguments", [{}, {"rotation_trick": False, "decay": 0.5}], ids=str)
def test_training_carries_on_alike(arguments):
    theirs = layer(kmeans_init=True, **arguments)
    theirs(gaussian(1, 400, 8))
    results = []
    for module in carried(theirs, **arguments), theirs:
        x = gaussian(1, 400, 8, seed=1).requires_grad_()
        quantized, _, loss = module(x)
        (quantized.sin().sum() + loss).backward()
        results.append((loss.reshape(()), x.grad, module.codebook))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_manuals_line_builds_the_converters_model():
    page = (Path(__file__).parents[2] / "docs/migration.md").read_text(encoding="utf-8")
    defaults = eval(re.search(r"^their_defaults = (dict\(.*?\))$", page, re.M | re.S)[1])
    arguments = {"heads": 2, "separate_codebook_per_head": True}
    assert "`slices=n, codebook_dim=dim`" in page
    by_hand = VectorQuantizer(**SIZES, **defaults, slices=2, codebook_dim=SIZES["dim"])
    converted = carried(layer(**arguments), **arguments)
    assert by_hand.started == converted.started
    by_hand.load_state_dict(converted.state_dict())
    for name in defaults.keys() - {"init"} | {"update", "cosine", "refit_every"}:
        assert getattr(by_hand, name) == getattr(converted, name), name
    for name in "decay", "commitment_weight", "restart_after", "rotation_trick":
        assert name in defaults


def test_a_layer_that_has_not_started_starts_here():
    ours = carried(layer(kmeans_init=True))
    assert len(ours(gaussian(100, 8)).indices.unique()) == 16


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"heads": 2}, "heads"),
        ({"affine_param": True}, "affine_param"),
        ({"orthogonal_reg_weight": 1.0}, "orthogonal_reg_weight"),
        ({"return_zeros_for_masked_padding": False}, "return_zeros_for_masked_padding"),
        ({"num_quantizers": 2, "shared_codebook": True}, "shared_codebook"),
        ({"num_quantizers": 2, "implicit_neural_codebook": True}, "implicit_neural_codebook"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(arguments, name):
    with pytest.raises(ValueError, match=name):
        carried(layer(**arguments), **arguments)


def test_arguments_that_were_left_out_show_in_the_state_dict():
    with pytest.raises(ValueError, match=r"_codebook\.codebook_mean"):
        carried(layer(affine_param=True))
    with pytest.raises(ValueError, match="not of a layer with these arguments"):
        carried(layer(codebook_dim=4))
