"""Sizes past the limits, and tensors without their memory, are refused before any work."""

import numpy as np
import pytest
import torch

from vqcore import hierarchical_cross_entropy, kmeans, lloyd, nearest, quantize, seed_centroids
from vqcore.nn import HierarchicalSoftmax
from vqcore.ops.arguments import MAX_CODES
from vqcore.ops.softmax import top_words
from vqcore.ops.sums import cluster_sums
from vqcore.rows.arrays import MAX_DIM, MAX_ELEMENTS

ROWS, ELEMENTS = f"may have at most {MAX_CODES} rows", f"may have at most {MAX_ELEMENTS} elements"


def test_sizes_past_the_limits(device):
    def view(*shape, dtype=torch.float32):
        """No stride is 1, so a kernel needs a copy, and for most of these there is no room."""
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    def indices(*shape):
        return view(*shape, dtype=torch.int32)

    def loss(hidden, classes, words):
        target, word_class = indices(*hidden.shape[:-1]), indices(len(words))
        return hierarchical_cross_entropy(hidden, target, classes, words, word_class)

    x, codes, most_codes = view(4, 512), view(3, 512), view(MAX_CODES, 512)
    most_rows, too_many_rows = view(2**31, 512), view(2**31 + 1, 512)
    for message, call in [
        (f"codebook {ROWS}", lambda: nearest(view(4, 8).half(), view(2**59, 8, dtype=torch.half))),
        (f"codebook {ROWS}", lambda: nearest(view(4, 1), view(2**62, 1))),
        (f"codebook {ROWS}", lambda: quantize(view(4, 1), view(MAX_CODES + 1, 1))),
        (f"codebook {ELEMENTS}", lambda: nearest(view(4, 1024), view(MAX_CODES, 1024))),
        (f"codebook {ELEMENTS}", lambda: nearest(view(2**40, 0, 2), view(2**40, 1, 2))),
        (f"x {ELEMENTS}", lambda: nearest(too_many_rows, most_codes)),
        (f"x {ELEMENTS}", lambda: nearest(view(2**31, 0, 2**20, 512), codes)),
        (
            "mask must have shape",
            lambda: quantize(x, most_codes, mask=view(2**62, dtype=torch.bool)),
        ),
        (f"a result {ELEMENTS}", lambda: cluster_sums(x, indices(4).long(), 2**62)),
        (f"x {ELEMENTS}", lambda: kmeans(too_many_rows, 2)),
        (f"x {ELEMENTS}", lambda: seed_centroids([too_many_rows], 2)),
        (f"x {ELEMENTS}", lambda: lloyd(too_many_rows, most_codes)),
        (f"x {ELEMENTS}", lambda: lloyd([too_many_rows], most_codes)),
        (f"d may be at most {MAX_DIM}", lambda: kmeans(view(2**17, MAX_DIM + 1), 2)),
        (f"d may be at most {MAX_DIM}", lambda: kmeans([view(2**17, MAX_DIM + 1)], 2)),
        (f"centroids {ROWS}", lambda: lloyd(most_rows, view(MAX_CODES + 1, 512))),
        (f"centroids {ROWS}", lambda: lloyd([most_rows], view(MAX_CODES + 1, 512))),
        (f"weights {ELEMENTS}", lambda: kmeans(most_rows, 2, weights=view(2**62))),
        (f"weights {ELEMENTS}", lambda: kmeans([most_rows], 2, weights=view(2**62))),
        (f"hidden {ELEMENTS}", lambda: loss(too_many_rows, codes, codes)),
        (f"word_weight {ROWS}", lambda: loss(most_rows, most_codes, view(MAX_CODES + 1, 512))),
        (f"class_weight {ROWS}", lambda: loss(most_rows, view(2**50, 512), codes)),
        (f"a result {ELEMENTS}", lambda: loss(most_rows, view(2000, 512), view(2000, 512))),
        (
            f"a result {ELEMENTS}",
            lambda: top_words(most_rows, 513, codes, view(600, 512), indices(600), None, None),
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_limits_themselves_are_allowed():
    empty = torch.zeros(()).expand(MAX_ELEMENTS // MAX_DIM, 0, MAX_DIM)
    assert nearest(empty, torch.zeros(1, MAX_DIM)).indices.shape == empty.shape[:-1]
    with pytest.raises(ValueError, match="same last size"):  # which is checked after the count
        nearest(torch.zeros(1, 2), torch.zeros(()).expand(MAX_CODES, 1))


def test_a_broadcast_array_past_the_limit_is_not_copied():
    huge = np.broadcast_to(np.zeros(4, ">f4"), (2**50, 4))
    with pytest.raises(ValueError, match=f"x {ELEMENTS}"):
        kmeans(huge, 2)
    with pytest.raises(ValueError, match=f"hidden {ELEMENTS}"):
        HierarchicalSoftmax(4, 5).topk(huge, 1)


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def cut_after_an_offset(tensor):
    """Its storage would be large enough, were it not for the offset."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(2 * tensor.nbytes - 1)
    return view


def cut_between_strides(tensor):
    """Its storage would be large enough, were it contiguous."""
    view = torch.stack([tensor, tensor], -1)[..., 0]
    view.untyped_storage().resize_(2 * tensor.nbytes - tensor.itemsize - 1)
    return view


def op_calls(device):
    """Each op, with its tensors under the names that its errors use."""
    x, codes = torch.randn(6, 4, device=device), torch.randn(3, 4, device=device)
    mask, weights, indices = x[:, 0] > 0, x[:, 0].abs(), torch.arange(6, device=device) % 3
    layer = {
        "hidden": x,
        "target": indices,
        "class_weight": codes,
        "word_weight": x,
        "word_class": indices.int(),
        "class_bias": codes[:, 0].half(),
        "word_bias": weights,
    }
    return [
        (nearest, {"x": x, "codebook": codes}),
        (quantize, {"x": x, "codebook": codes, "mask": mask}),
        (lambda **given: cluster_sums(**given, k=3), {"x": x, "indices": indices}),
        (lloyd, {"x": x, "centroids": codes, "weights": weights}),
        (lambda x, **rest: lloyd([x], **rest), {"x": x, "centroids": codes, "weights": weights}),
        (lambda **given: kmeans(**given, k=2), {"x": x, "weights": weights}),
        (hierarchical_cross_entropy, layer),
    ]


@pytest.mark.parametrize("damage", [freed, cut_after_an_offset, cut_between_strides])
def test_a_tensor_without_its_memory(device, damage):
    for op, tensors in op_calls(device):
        for name, tensor in tensors.items():
            with pytest.raises(ValueError, match=f"{name}'s storage has .* too few"):
                op(**tensors | {name: damage(tensor)})


def test_memory_freed_before_the_backward(device):
    def fresh(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    x, codes, words = fresh(6, 4), fresh(3, 4), fresh(6, 4)
    indices = torch.arange(6, device=device) % 3
    quantized = quantize(x, codes)
    losses = hierarchical_cross_entropy(x, indices, codes, words, indices, reduction="none")
    for name, output in ("grad_quantized", quantized.quantized), ("grad_loss", losses):
        with pytest.raises(ValueError, match=f"{name}'s storage"):
            torch.autograd.grad(output, x, freed(output.detach()), retain_graph=True)
    codes.untyped_storage().resize_(0)
    for name, output in ("codebook", quantized.commitment_loss), ("class_weight", losses.sum()):
        with pytest.raises(ValueError, match=f"{name}'s storage"):
            output.backward()


def test_a_view_may_end_on_the_last_byte_of_its_storage():
    x = torch.randn(6, 9)[1:, 2::2]
    assert lloyd(x, x, max_iters=0).labels.tolist() == [0, 1, 2, 3, 4]
