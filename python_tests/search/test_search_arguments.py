"""What `nearest`, `quantize` and `prepare` take, and how they refuse the rest."""

import re
import warnings

import numpy as np
import pytest
import torch
from op_checks import assert_same_bits

from vqcore import nearest, prepare, quantize

X, CODES = torch.randn(10, 4), torch.randn(3, 4)
HUGE = torch.zeros(1, 8).half().expand(2**59, 8)

MISTAKES = [
    (
        TypeError,
        "codebook must be a tensor or an array, got NoneType",
        lambda: nearest(X, None),
    ),
    (TypeError, "x must be a tensor or an array, got float", lambda: quantize(1.0, CODES)),
    (TypeError, "mask must be a tensor or an array", lambda: quantize(X, CODES, mask=True)),
    (TypeError, "codebook must be a tensor or an array, got str", lambda: prepare("codes")),
    (ValueError, "k must be from 1 to 3, got 4", lambda: nearest(X, CODES, k=4)),
    (ValueError, "k must be from 1 to 3, got 0", lambda: nearest(X, prepare(CODES), k=0)),
    (ValueError, f"k must be from 1 to 3, got {2**63}", lambda: nearest(X, CODES, k=2**63)),
    (TypeError, "k must be an integer from 1 to 3, got 2.0", lambda: nearest(X, CODES, k=2.0)),
    (ValueError, "codebook must have at least one row", lambda: nearest(X, CODES[:0], k=1)),
    (ValueError, "codebook must have shape (K, d)", lambda: nearest(X, CODES[0], k=1)),
    (ValueError, "codebook must have shape (K, d)", lambda: prepare(CODES[0])),
    (ValueError, "codebook must be float32, bfloat16", lambda: prepare(CODES.cfloat())),
    (ValueError, "codebook may have at most 2147482624 rows", lambda: prepare(HUGE)),
    (
        ValueError,
        "a result may have at most 1099511627776 elements",
        lambda: nearest(HUGE[: 2**30], HUGE[: 2**30], k=2**30),
    ),
    (
        ValueError,
        "metric must be one of 'euclidean', 'cosine', 'inner_product', got 'l2'",
        lambda: nearest(X, CODES, metric="l2"),
    ),
    (ValueError, "metric must be one of", lambda: quantize(X, CODES, metric=["cosine"])),
    (ValueError, "metric must be one of", lambda: prepare(CODES, metric="")),
    (
        ValueError,
        "metric is 'euclidean', but the codebook was prepared for 'cosine'",
        lambda: nearest(X, prepare(CODES, metric="cosine"), metric="euclidean"),
    ),
    (ValueError, "must have the same last size", lambda: nearest(X[:, :2], prepare(CODES))),
]


@pytest.mark.parametrize(("error", "message", "call"), MISTAKES)
def test_mistake_is_named(error, message, call):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_a_freed_codebook_is_not_prepared():
    codebook = CODES.clone()
    codebook.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="it was freed or resized"):
        prepare(codebook)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "plain": lambda array: array,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "read-only": read_only,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_give_what_tensors_give(layout):
    mask = X[:, 0] > 0
    x, codes, kept = (LAYOUTS[layout](tensor.numpy()) for tensor in (X, CODES, mask))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(nearest(x, codes), nearest(X, CODES))
        assert_same_bits(nearest(x, prepare(codes), k=np.int32(2)), nearest(X, CODES, k=2))
        assert_same_bits(quantize(x, codes, mask=kept), quantize(X, CODES, mask=mask))
