"""A two-level softmax: p(word) = p(its class) * p(word | its class)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vqcore.ops.arguments import MAX_INT64, integer_argument
from vqcore.ops.batching import register_loop
from vqcore.ops.extension import define_op, library, working_dtype
from vqcore.ops.tracing import records_ops
from vqcore.ops.validation import check_devices
from vqcore.rows import Array, as_tensor

# In the order of Reduction, in csrc/common/softmax_params.h.
_REDUCTIONS = ("none", "mean", "sum")

# The most logits that a row keeps for the backward, at each level. The rest are computed again.
_MAX_SAVED_LOGITS = 1024

_LAYER = (
    "Tensor hidden, Tensor class_weight, Tensor word_weight, Tensor word_class, "
    "Tensor? class_bias, Tensor? word_bias"
)


def _fake_layer(hidden: Tensor, *layer: Any) -> Tensor:
    """A value for each row, in the working dtype."""
    names = ("class_weight", "word_weight", "word_class", "class_bias", "word_bias", "target")
    check_devices(hidden, "hidden", **dict(zip(names, layer, strict=False)))
    return hidden.new_empty(hidden.shape[:-1], dtype=working_dtype(hidden, *layer[:2]))


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    *tensors, _, reduction, class_logits, word_logits = args
    rows = _fake_layer(*tensors)
    saved = (rows.new_empty(*rows.shape, 2 + logits) for logits in (class_logits, word_logits))
    return rows if _REDUCTIONS[reduction] == "none" else rows.new_empty(()), *saved


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    matrices, wanted = args[:3], args[12:15]
    grads = (m.new_empty(m.shape if w else (0,)) for m, w in zip(matrices, wanted, strict=True))
    real = working_dtype(*matrices)
    return *grads, *(weight.new_empty(weight.shape[:1], dtype=real) for weight in matrices[1:])


def _fake_top_words(*args: Any) -> tuple[Tensor, Tensor]:
    *tensors, k = args
    rows = _fake_layer(*tensors)
    return rows.new_empty(*rows.shape, k), rows.new_empty(*rows.shape, k, dtype=torch.int64)


_forward = define_op(
    f"_cross_entropy({_LAYER}, Tensor target, int ignore_index, int reduction, int class_logits, "
    "int word_logits) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
)
_backward = define_op(
    f"_cross_entropy_backward({_LAYER}, Tensor target, Tensor class_saved, Tensor word_saved, "
    "Tensor grad_loss, int ignore_index, int reduction, bool for_hidden, bool for_class_weight, "
    "bool for_word_weight, Tensor? word_places=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_backward,
)
_top_words = define_op(f"_top_words({_LAYER}, int k) -> (Tensor, Tensor)", _fake_top_words)

for _name in "_cross_entropy", "_cross_entropy_backward", "_top_words":
    register_loop(_name)


class _CrossEntropy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return _forward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.ignore_index, ctx.reduction, _, _ = inputs
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        if grad_loss is None:
            return (None,) * len(wanted)
        *matrices, class_bias, word_bias = _backward(
            *ctx.saved_tensors, grad_loss, ctx.ignore_index, ctx.reduction, *wanted[:3]
        )
        # The biases' are in the working dtype, and autograd converts them to their own.
        grads = (*matrices, None, class_bias, word_bias)
        return tuple(grads[i] if is_wanted else None for i, is_wanted in enumerate(wanted))


class _SparseCrossEntropy(_CrossEntropy):
    """The words' two gradients hold only the words of the targets' classes."""

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        wanted, saved = ctx.needs_input_grad, ctx.saved_tensors
        if grad_loss is None:
            return (None,) * len(wanted)
        word_class, target = saved[3].long(), saved[6].long()
        is_target = word_class.new_zeros(len(saved[1]), dtype=torch.bool)
        is_target.index_fill_(0, word_class[target[target != ctx.ignore_index]], True)
        is_used = is_target.index_select(0, word_class)
        words, used_so_far = is_used.nonzero().T, is_used.cumsum(0)
        after_the_used = torch.arange(len(is_used), device=target.device) + words.numel()
        places = torch.where(is_used, used_so_far - 1, after_the_used - used_so_far)
        hidden, class_weight, word_weight, class_bias, word_bias = _backward(
            *saved, grad_loss, ctx.ignore_index, ctx.reduction, *wanted[:3], places
        )

        def sparse(grad: Tensor) -> Tensor:
            return torch.sparse_coo_tensor(
                words, grad[: words.numel()], grad.shape, is_coalesced=True, check_invariants=False
            )

        grads: Any = hidden, class_weight, word_weight, None, class_bias, word_bias
        return tuple(
            None if not is_wanted else sparse(grads[i]) if i in (2, 5) else grads[i]
            for i, is_wanted in enumerate(wanted)
        )


def _logits_to_save(class_weight: Tensor, word_weight: Tensor) -> tuple[int, int]:
    """Those of all classes, and of the words of a class that is no larger than the average."""
    if class_weight.dim() != 2 or word_weight.dim() != 2 or class_weight.shape[0] == 0:
        return 0, 0  # the kernel says what is wrong
    classes, words = class_weight.shape[0], word_weight.shape[0]
    return min(classes, _MAX_SAVED_LOGITS), min((words + classes - 1) // classes, _MAX_SAVED_LOGITS)


def _cross_entropy(
    hidden: Tensor,
    target: Tensor,
    *matrices_and_classes: Tensor,
    class_bias: Tensor | None = None,
    word_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    sparse: bool = False,
) -> Tensor:
    layer = hidden, *matrices_and_classes, class_bias, word_bias
    saved = _logits_to_save(*matrices_and_classes[:2]) if torch.is_grad_enabled() else (0, 0)
    arguments = *layer, target, ignore_index, _REDUCTIONS.index(reduction), *saved
    if not sparse:
        return _CrossEntropy.apply(*arguments)[0]
    apply = _SparseCrossEntropy.apply
    if torch.compiler.is_compiling():  # no graph can hold a sparse gradient
        apply = torch.compiler.disable(apply)
    return apply(*arguments)[0]


def hierarchical_cross_entropy(
    hidden: Array,
    target: Array,
    class_weight: Array,
    word_weight: Array,
    word_class: Array,
    *,
    class_bias: Array | None = None,
    word_bias: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    sparse: bool = False,
) -> Tensor:
    """-log p(target's class) - log p(target | its class), in float32 (float64 if any matrix is).

    `hidden` is (..., H), `target` (...), `class_weight` (G, H) and `word_weight` (V, H), in word
    order. `word_class` (V,) gives each word's class; a class with no words has no probability.
    It and `target` may have any integer dtype. `reduction` and `ignore_index` are those of
    `torch.nn.functional.cross_entropy`. With `sparse`, as in `torch.nn.Embedding`, the gradients
    of `word_weight` and `word_bias` are sparse tensors: the words of the targets' classes.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    op: Any = _cross_entropy
    if sparse and torch.is_grad_enabled() and not torch.jit.is_tracing():
        op = partial(_cross_entropy, sparse=True)
    elif records_ops():
        op = torch.ops.vqcore.hierarchical_cross_entropy
    return op(
        as_tensor(hidden, "hidden"),
        as_tensor(target, "target"),
        as_tensor(class_weight, "class_weight"),
        as_tensor(word_weight, "word_weight"),
        as_tensor(word_class, "word_class"),
        class_bias=None if class_bias is None else as_tensor(class_bias, "class_bias"),
        word_bias=None if word_bias is None else as_tensor(word_bias, "word_bias"),
        reduction=reduction,
        ignore_index=integer_argument(ignore_index, "ignore_index", -MAX_INT64 - 1, MAX_INT64),
    )


def top_words(hidden: Tensor, k: int, *layer: Any) -> tuple[Tensor, Tensor]:
    """Log-probabilities and words, from the two weights, `word_class` and the two biases."""
    return _top_words(hidden, *layer, k)


# A traced graph holds this op, so that an exported program keeps its gradient.
library.define(
    "hierarchical_cross_entropy(Tensor hidden, Tensor target, Tensor class_weight, "
    "Tensor word_weight, Tensor word_class, *, Tensor? class_bias=None, Tensor? word_bias=None, "
    'str reduction="mean", int ignore_index=-100) -> Tensor'
)
library.impl("hierarchical_cross_entropy", _cross_entropy, "CompositeImplicitAutograd")
