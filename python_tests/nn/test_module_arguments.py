"""A module refuses a bad size when it is made, and an unreadable tensor when it is called."""

import numpy as np
import pytest
import torch
from quantizer_helpers import assert_same, gaussian, seeded

from vqcore.nn import HierarchicalSoftmax, ResidualQuantizer, VectorQuantizer

SIZES = {
    "dim": 8,
    "codebook_size": 4,
    "slices": 2,
    "codebook_dim": 3,
    "restart_after": 2,
    "refit_every": 2,
    "reservoir_size": 16,
}
INTEGERS = {
    VectorQuantizer: SIZES,
    ResidualQuantizer: SIZES | {"num_quantizers": 2},
    HierarchicalSoftmax: {"in_features": 4, "num_words": 9, "num_classes": 3, "seed": 1},
}


@pytest.mark.parametrize(
    ("value", "error"), [(2.5, TypeError), ("2", TypeError), (2**64, ValueError)]
)
@pytest.mark.parametrize("module", INTEGERS)
def test_a_bad_integer_is_named(module, value, error):
    for name in INTEGERS[module]:
        with pytest.raises(error, match=f"^{name} must be .*from -?[0-9]+ to [0-9]+, got"):
            module(**INTEGERS[module] | {name: value})


@pytest.mark.parametrize("name", ["decay", "commitment_weight", "quantizer_dropout"])
def test_a_factor_that_is_no_number_is_named(name):
    with pytest.raises(TypeError, match=f"{name} must be a number, got None"):
        ResidualQuantizer(4, 4, 2, **{name: None})


TOO_LARGE = {
    "num_quantizers must be from 1 to 4096": lambda: ResidualQuantizer(8, 8, 2**40),
    "codebook_size must be from 1 to 2147482624": lambda: VectorQuantizer(2**9, 2**31),
    "dim / slices must be from 1 to 4194304": lambda: VectorQuantizer(2**23, 2**17),
    "a codebook of .* at most": lambda: VectorQuantizer(2**18, 2**30, codebook_dim=2**21),
    "a projection .* at most": lambda: VectorQuantizer(2**40, 2, codebook_dim=2),
    "a reservoir .* at most": lambda: VectorQuantizer(2**9, 2**30, refit_every=1),
    "the codebooks of all .* at most": lambda: ResidualQuantizer(2**9, 2**30, 3),
    "a weight of num_words .* at most": lambda: HierarchicalSoftmax(2**22, 2**30),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_sizes_past_the_limits(message):
    with pytest.raises(ValueError, match=message):
        TOO_LARGE[message]()


def test_numpy_integers_are_sizes():
    plain = seeded(**SIZES)
    wrapped = seeded(**{name: np.int32(size) for name, size in SIZES.items()})
    for step in range(3):
        assert_same(wrapped(gaussian(20, 8, seed=step)), plain(gaussian(20, 8, seed=step)))


@pytest.mark.parametrize("name", ["x", "mask", "codebook"])
@pytest.mark.parametrize("method", ["forward", "refit"])
@pytest.mark.parametrize("residual", [False, True])
def test_a_quantizer_refuses_a_freed_tensor(residual, method, name):
    quantizer = ResidualQuantizer(4, 3, 2) if residual else VectorQuantizer(4, 3, cosine=True)
    x, mask = gaussian(9, 4), torch.ones(9, dtype=torch.bool)
    codebook = (quantizer.stages[1] if residual else quantizer).codebook
    {"x": x, "mask": mask, "codebook": codebook}[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name}'s storage has 0 bytes"):
        getattr(quantizer, method)(x, mask=mask)


@pytest.mark.parametrize("name", ["hidden", *HierarchicalSoftmax(1, 1).state_dict()])
def test_the_softmax_refuses_a_freed_tensor(name):
    layer, hidden = HierarchicalSoftmax(4, 9).half(), gaussian(3, 4)
    (hidden if name == "hidden" else getattr(layer, name)).untyped_storage().resize_(0)
    for method in layer.log_prob, layer.sample, lambda rows: layer.topk(rows, 2):
        with pytest.raises(ValueError, match=f"{name}'s storage has 0 bytes"):
            method(hidden)


def test_a_quantizer_refuses_too_many_rows_and_float8():
    with pytest.raises(ValueError, match="x may have at most"):
        VectorQuantizer(4, 3)(torch.zeros(()).expand(2**50, 4))
    with pytest.raises(TypeError, match=r"x must be float32, .* got torch\.float8_e5m2"):
        ResidualQuantizer(4, 3, 2)(torch.zeros(5, 4, dtype=torch.float8_e5m2))
