"""hierarchical_cross_entropy against the float64 reference."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import DTYPES, on
from softmax_helpers import (
    DIFFERENTIABLE,
    assert_identical,
    assert_matches_reference,
    loss_and_grads,
    problem,
    widened,
)

import vqcore
from vqcore import reference

# Rows, features, and the size of each class.
SHAPES = {
    "regular": (40, 32, [8] * 8),
    "one word": (3, 5, [1]),
    "one class": (9, 7, [23]),
    "a class for each word": (20, 16, [1] * 70),
    "one feature": (17, 1, [3, 4]),
    "one row": (1, 17, [5, 6, 6]),
    "long rows": (7, 333, [4, 9]),
    "uneven classes": (50, 24, [1, 2, 150, 7, 49]),
    "empty classes": (30, 9, [0, 5, 0, 0, 11, 0]),
    "many rows in a class": (300, 20, [30, 2]),
}


def test_the_reference_is_two_plain_cross_entropies():
    given = widened(problem(10, 4, [3, 3])) | {"word_class": torch.tensor([0, 0, 0, 1, 1, 1])}
    classes, places = given["target"] // 3, given["target"] % 3
    class_logits = F.linear(given["hidden"], given["class_weight"], given["class_bias"])
    word_logits = F.linear(given["hidden"], given["word_weight"], given["word_bias"]).view(10, 2, 3)
    expected = F.cross_entropy(class_logits, classes)
    expected += F.cross_entropy(word_logits[torch.arange(10), classes], places)
    torch.testing.assert_close(reference.hierarchical_cross_entropy(**given), expected)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_loss_and_all_gradients_match_the_reference(device, shape):
    assert_matches_reference(device, problem(*shape))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("dim", [19, 72])
def test_each_dtype_matches_the_reference(device, dtype, dim):
    results = assert_matches_reference(device, problem(90, dim, [70, 3, 12], dtype))
    assert results.pop("loss").dtype == torch.promote_types(dtype, torch.float32)
    assert {grad.dtype for grad in results.values()} == {dtype}


@pytest.mark.parametrize(
    "changed",
    [
        {"hidden": torch.bfloat16},
        {"hidden": torch.float16, "word_weight": torch.bfloat16},
        {"class_weight": torch.float64},
    ],
    ids=str,
)
def test_dtypes_can_be_mixed(device, changed):
    arguments = problem(20, 24, [9, 4, 12])
    arguments |= {name: arguments[name].to(dtype) for name, dtype in changed.items()}
    assert_matches_reference(device, arguments)


@settings(max_examples=12)
@given(
    rows=st.integers(1, 70),
    dim=st.integers(1, 80),
    sizes=st.lists(st.integers(0, 70), min_size=1, max_size=5).filter(any),
    reduction=st.sampled_from(["none", "sum"]),
)
def test_any_sizes_match_the_reference(device, rows, dim, sizes, reduction):
    torch.manual_seed(rows)
    arguments = problem(rows, dim, sizes)
    assert_matches_reference(device, arguments, reduction=reduction, ignore_index=0)


def test_more_logits_than_are_saved_are_computed_again(device):
    assert_matches_reference(device, problem(5, 4, [1] * 1100 + [1200]))


@pytest.mark.parametrize("dim", [256, 257])
def test_a_gradient_of_over_32_megabytes_is_that_of_the_classes_in_use(dim):
    small = problem(100, dim, [60, 9])
    unused = 1 << 15
    large = small | {
        "class_weight": F.pad(small["class_weight"], (0, 0, 0, 1)),
        "class_bias": F.pad(small["class_bias"], (0, 1), value=-math.inf),
        "word_weight": F.pad(small["word_weight"], (0, 0, 0, unused)),
        "word_bias": F.pad(small["word_bias"], (0, unused)),
        "word_class": F.pad(small["word_class"], (0, unused), value=2),
    }
    expected = assert_matches_reference("cpu", small)["word_weight"]
    assert loss_and_grads("cpu", large)["word_weight"].equal(F.pad(expected, (0, 0, 0, unused)))


def test_weighted_losses_give_weighted_gradients(device):
    arguments = problem(3, 8, [2, 3])
    results = assert_matches_reference(device, arguments, torch.arange(3), reduction="none")
    assert not results["hidden"][0].any()


def test_zero_weights_give_the_uniform_distribution(device):
    arguments = problem(1, 3, [2, 2])
    arguments |= {name: torch.zeros_like(arguments[name]) for name in DIFFERENTIABLE[1:]}
    with torch.no_grad():
        loss = on(device, vqcore.hierarchical_cross_entropy, **arguments)
    assert loss.item() == pytest.approx(math.log(4), rel=2e-7)


def test_an_ignored_row_has_no_part_whatever_it_holds(device):
    arguments = problem(2, 6, [2, 3]) | {"target": torch.tensor([1, -100])}
    arguments["hidden"][1] = math.nan
    both = loss_and_grads(device, arguments)
    first = arguments | {name: arguments[name][:1] for name in ("hidden", "target")}
    expected = assert_matches_reference(device, first)
    expected["hidden"] = F.pad(expected["hidden"], (0, 0, 0, 1))
    assert_identical(both, expected)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_no_kept_row_gives_what_torch_gives(device, rows, reduction):
    arguments = problem(rows, 6, [2, 3]) | {"target": torch.full((rows,), -100)}
    results = loss_and_grads(device, arguments, reduction=reduction)
    expected = F.cross_entropy(torch.zeros(rows, 5), arguments["target"], reduction=reduction)
    assert_identical(results.pop("loss"), expected)
    assert not any(grad.any() for grad in results.values())


@pytest.mark.parametrize(
    "absent", [["class_bias"], ["word_bias"], ["class_bias", "word_bias"]], ids=str
)
def test_the_biases_are_optional(device, absent):
    arguments = problem(10, 8, [4, 5])
    assert_matches_reference(device, {n: t for n, t in arguments.items() if n not in absent})


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_gradient_alone_is_the_same(device, name):
    arguments = {key: value.to(device) for key, value in problem(10, 8, [4, 5]).items()}
    expected = loss_and_grads(device, arguments)[name]
    arguments[name].requires_grad_()
    vqcore.hierarchical_cross_entropy(**arguments).backward()
    assert_identical(arguments[name].grad.cpu(), expected)


@pytest.mark.parametrize("rows", [(), (2, 3)], ids=str)
def test_rows_may_have_any_shape(device, rows):
    arguments = problem(math.prod(rows), 8, [4, 5])
    arguments["hidden"] = arguments["hidden"].view(*rows, 8)
    arguments["target"] = arguments["target"].view(rows)
    assert assert_matches_reference(device, arguments, reduction="none")["loss"].shape == rows


def _misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = {
    "every other row": lambda t: t.repeat_interleave(2, 0)[::2],
    "every other column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "short rows of long ones": lambda t: F.pad(t, (0, 3))[..., :-3],
    "transposed": lambda t: t.t().contiguous().t(),
    "misaligned": _misaligned,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_do_not_change_the_bits(device, layout, dtype):
    arguments = problem(12, 16, [4, 7], dtype)
    strided = {name: layout(value.to(device)) for name, value in arguments.items()}
    assert_identical(loss_and_grads(device, strided), loss_and_grads(device, arguments))


def test_one_row_expanded_is_its_copies(device):
    arguments = problem(12, 16, [4, 7])
    arguments["hidden"] = arguments["hidden"].to(device)[:1].expand(12, 16)
    copies = arguments | {"hidden": arguments["hidden"].contiguous()}
    assert_identical(loss_and_grads(device, arguments), loss_and_grads(device, copies))


def test_the_bits_are_the_same_on_every_run_and_thread_count(device, set_threads):
    arguments = problem(330, 20, [60, 3, 20, 1])
    runs = []
    for threads in (1, 3):
        set_threads(threads)
        runs.append(loss_and_grads(device, arguments))
    assert_identical(*runs)


def test_a_rows_loss_does_not_depend_on_its_batch_or_on_autograd(device):
    arguments = problem(70, 40, [20, 9])
    together = loss_and_grads(device, arguments, reduction="none")["loss"]
    arguments |= {name: arguments[name][-1:] for name in ("hidden", "target")}
    with torch.no_grad():
        alone = on(device, vqcore.hierarchical_cross_entropy, **arguments, reduction="none")
    assert_identical(alone, together[-1:])


def test_huge_logits_do_not_overflow(device):
    arguments = problem(20, 8, [4, 5, 6])
    arguments["hidden"] *= 1e6
    assert_matches_reference(device, arguments, reduction="none")


def test_a_bias_of_minus_infinity_rules_out_a_word_or_class(device):
    word_class = torch.tensor([0] * 80 + [1, 2, 2])
    arguments = problem(3, 8, [80, 1, 2]) | {"word_class": word_class}
    arguments["word_bias"][:78] = arguments["class_bias"][1] = -math.inf
    assert_matches_reference(device, arguments | {"target": torch.tensor([78, 79, 82])})


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_row_spoils_its_own_loss_and_no_other(device, value):
    arguments = problem(5, 8, [4, 5])
    arguments["hidden"][2, 3] = value
    results = loss_and_grads(device, arguments, reduction="none")
    assert results["loss"].isfinite().tolist() == [True, True, False, True, True]
    assert results["hidden"].isfinite().all(1).tolist() == [True, True, False, True, True]
    assert not results["class_weight"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("target", 5), ("target", -2), ("target", 1 << 40), ("word_class", 2), ("word_class", -1)],
)
def test_an_index_out_of_range_is_an_error(device, name, value):
    if device.type == "cuda":
        pytest.skip("a device assert ends the process's use of the GPU")
    arguments = problem(3, 4, [2, 3])
    arguments[name][1] = value
    with pytest.raises((ValueError, RuntimeError), match=f"{name} must be from 0 to"):
        vqcore.hierarchical_cross_entropy(**arguments)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_any_integer_dtype_gives_the_int64_result(device, dtype):
    arguments = problem(9, 4, [2, 3])
    if not dtype.startswith("u"):
        arguments["target"][4] = -100
    narrow = {name: arguments[name].to(getattr(torch, dtype)) for name in ("target", "word_class")}
    assert_identical(loss_and_grads(device, arguments | narrow), loss_and_grads(device, arguments))


@pytest.mark.parametrize(
    ("name", "value", "got"),
    [
        ("hidden", torch.zeros(3, 5), "(3, 5)"),
        ("hidden", torch.zeros(3, 4, dtype=torch.int64), "int64"),
        ("target", torch.zeros(4, dtype=torch.int64), "(4,)"),
        ("target", torch.zeros(3), "float32"),
        ("class_weight", torch.zeros(0, 4), "(0, 4)"),
        ("class_weight", torch.zeros(4), "(4,)"),
        ("word_weight", torch.zeros(4, 5), "(4, 5)"),
        ("word_weight", torch.zeros(5, 4, device="meta"), "meta"),
        ("word_class", torch.zeros(4, dtype=torch.int64), "(4,)"),
        ("word_class", torch.zeros(5, dtype=torch.bool), "bool"),
        ("word_weight", torch.zeros(5, 4, dtype=torch.float8_e5m2), "float8_e5m2"),
        ("class_bias", torch.zeros(3), "(3,)"),
        ("word_bias", torch.zeros(5, dtype=torch.int64), "int64"),
        ("reduction", "average", "'average'"),
    ],
)
def test_a_wrong_argument_is_named_with_what_it_got(name, value, got):
    with pytest.raises(ValueError, match=f"{name}.*got.*{re.escape(got)}"):
        vqcore.hierarchical_cross_entropy(**problem(3, 4, [2, 3]) | {name: value})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_so_many_rows_that_cuda_splits_a_weight_gradient(device, dtype):
    """At the class level, and within the class that has most of the targets."""
    arguments = problem(1500, 70, [3, 70, 0, 6], dtype)
    crowded = (arguments["word_class"] == 1).nonzero()[:, 0]
    arguments["target"][200:] = crowded[torch.randint(70, (1300,))]
    assert_matches_reference(device, arguments)
