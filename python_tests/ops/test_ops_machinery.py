"""The ops under PyTorch's machinery give what they give in plain eager mode."""

import io
import math
from functools import partial

import pytest
import torch
from op_checks import assert_same_bits
from torch.func import grad, hessian, jvp, vmap

import vqcore
from vqcore import reference


def stacked(codes):
    return codes if codes.dim() == 3 else torch.stack([codes, codes / 2])


OPS = {
    "nearest": vqcore.nearest,
    "top_k": lambda x, codes: vqcore.nearest(x, codes, k=2, metric="inner_product"),
    "prepare": lambda x, codes: vqcore.nearest(x, vqcore.prepare(codes, metric="cosine"), k=2),
    "residual": lambda x, codes: vqcore.residual_nearest(x, stacked(codes), beam=2),
    "residual_prepared": lambda x, codes: vqcore.residual_nearest(
        x, vqcore.prepare(stacked(codes))
    ),
    "quantize": lambda x, codes: vqcore.quantize(x, codes, mask=x[..., 0] > -1),
    "quantize_by_cosine": lambda x, codes: vqcore.quantize(x, codes, metric="cosine"),
    "quantize_prepared": lambda x, codes: vqcore.quantize(x, vqcore.prepare(codes)),
    "lloyd": lambda x, codes: vqcore.lloyd(x, codes, weights=x[..., 0].abs()),
    "seed_centroids": lambda x, codes: [
        vqcore.seed_centroids(x, 3, seed=1, batched=codes.dim() == 3)
    ],
    "kmeans": lambda x, codes: vqcore.kmeans(
        x, 3, weights=x[..., 0].abs(), seed=1, batched=codes.dim() == 3
    ),
    "lloyd_options": lambda x, codes: vqcore.lloyd(x, codes, metric="cosine", max_cluster_size=7),
    "seed_options": lambda x, codes: [
        vqcore.seed_centroids(x, 3, seed=1, batched=codes.dim() == 3, metric="cosine")
    ],
    "kmeans_options": lambda x, codes: vqcore.kmeans(
        x, 3, seed=1, batched=codes.dim() == 3, metric="cosine", sample=8, hierarchical=True
    ),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def objective(quantize, x, codebook, mask=None):
    """Uses every output of `quantize`, and has second derivatives in all of them."""
    quantized, _, commitment_loss, codebook_loss = quantize(x, codebook, mask=mask)
    return (quantized.sin() * x.nan_to_num()).sum() + commitment_loss**2 + 3 * codebook_loss**2


ours, expected = partial(objective, vqcore.quantize), partial(objective, reference.quantize)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_opcheck_of_the_ops_behind_the_public_ones():
    x, codes, one = torch.randn(2, 10, 4), torch.randn(2, 3, 4), torch.ones(())
    mask, indices = x[..., 0] > 0, vqcore.nearest(x, codes).indices
    packed = torch.ops.vqcore._prepare(codes, 1)[1]
    for name, arguments in [
        ("_prepare", (codes.half(), 1)),
        ("_search", (x, codes, packed, 2, 1)),
        ("_residual_search", (x, [codes], packed, 1, 1, False)),
        ("_residual_search", (x.half(), [codes[0], codes[1, :2]], None, 0, 2, True)),
        ("_search", (x, codes[0].double(), None, None, 2)),
        ("quantize", (x.clone().requires_grad_(), codes, mask, packed, 1)),
        ("_quantize", (x.bfloat16(), codes, mask)),
        ("_quantize_backward", (x, codes, mask, indices, x + 1, one, one + 1)),
        ("_quantize_backward", (x, codes, None, indices, None, one, None)),
        ("_lloyd", (x, codes, torch.rand(2, 10).double(), 5, 0.0)),
        ("_lloyd", (x, codes[0], None, 5, 0.0)),
        ("_seed_centroids", (x, 3, None, 7, 2, 2.0, False)),
        ("_reduce_candidates", (x[0], torch.rand(10).double(), 3, 7)),
        ("_assign", (x[0], codes[0], None, None, indices[0].clone(), x[0, :, 0].double(), None)),
        ("_tally", (x[0], None, indices[0], indices[1], None, torch.zeros(3, 8).double())),
        ("_refill", (x[0], None, torch.rand(10).double(), mask[0, :4])),
        ("_fill_uniform", (torch.zeros(5).double(), 1, 2, 3)),
    ]:
        torch.library.opcheck(getattr(torch.ops.vqcore, name).default, arguments)


@each_op
def test_one_compiled_graph_serves_all_sizes(op):
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(11, 5), torch.randn(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        x, codes = torch.randn(20, 6), torch.randn(4, 6)
        assert_same_bits(compiled(x, codes), op(x, codes))


@pytest.mark.parametrize("op", [partial(vqcore.nearest, k=2), vqcore.quantize])
@pytest.mark.parametrize("problems", [(), (2,)], ids=["one", "batched"])
def test_a_codebook_prepared_outside_a_transform(op, problems):
    x = torch.randn(4, 2, 9, 5)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    for metric in "cosine", "inner_product":
        prepared = vqcore.prepare(torch.randn(*problems, 3, 5), metric=metric)
        looped = [
            torch.stack(parts) for parts in zip(*(op(each, prepared) for each in x), strict=True)
        ]
        torch.testing.assert_close(list(vmap(op, (0, None))(x, prepared)), looped)
        assert_same_bits(compiled(x[0], prepared), op(x[0], prepared))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_a_prepared_codebook(strict):
    prepared, x = vqcore.prepare(torch.randn(30, 5), metric="cosine"), torch.randn(20, 5)
    program = exported(lambda x, _: vqcore.nearest(x, prepared, k=2), strict)
    assert_same_bits(program(x, torch.randn(3, 5)), vqcore.nearest(x, prepared, k=2))


def test_compiled_gradients_are_the_eager_ones():
    inputs = torch.randn(11, 5, requires_grad=True), torch.randn(3, 5, requires_grad=True)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    gradients = [torch.autograd.grad(function(*inputs), inputs) for function in (compiled, ours)]
    torch.testing.assert_close(*gradients)


def test_a_compiled_call_draws_a_new_seed_each_time():
    x, seeding = torch.randn(50, 2), partial(vqcore.seed_centroids, k=9)
    compiled = torch.compile(seeding, fullgraph=True, backend="aot_eager")
    assert not compiled(x).equal(compiled(x))


def exported(op, strict):
    class Wrapper(torch.nn.Module):
        def forward(self, x, codes):
            return tuple(op(x, codes))

    example, shapes = (torch.randn(11, 5), torch.randn(3, 5)), ({0: torch.export.Dim("n")}, None)
    file = io.BytesIO()
    program = torch.export.export(Wrapper(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@each_op
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_survives_a_file(op, strict):
    x, codes = torch.randn(20, 5), torch.randn(3, 5)
    assert_same_bits(exported(op, strict)(x, codes), op(x, codes))


def test_an_exported_quantize_keeps_its_gradient():
    x = torch.randn(20, 5, requires_grad=True)
    exported(vqcore.quantize, strict=False)(x, torch.randn(3, 5))[0].sum().backward()
    assert x.grad.eq(1).all()


@each_op
@pytest.mark.parametrize("mode", [partial(torch.autocast, "cpu"), torch.inference_mode])
def test_autocast_and_inference_mode_change_nothing(op, mode):
    x, codes = torch.randn(20, 5), torch.randn(3, 5, requires_grad=True)
    with mode():
        inside = op(x, codes)
    assert_same_bits(inside, op(x, codes))


@each_op
def test_meta_tensors_give_the_shapes_and_dtypes(op):
    x, codes = torch.randn(2, 20, 5).half(), torch.randn(2, 3, 5)
    for meta, real in zip(op(x.to("meta"), codes.to("meta")), op(x, codes), strict=True):
        assert (meta.shape, meta.dtype) == (real.shape, real.dtype)


@each_op
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 2)], ids=str)
@pytest.mark.parametrize("problems", [(), (2,)], ids=["one", "batched"])
def test_vmap_equals_a_loop(op, axes, problems):
    examples = [(torch.randn(2, 9, 5), torch.randn(*problems, 3, 5)) for _ in range(4)]
    columns = [
        [column[0]] * 4 if axis is None else column
        for column, axis in zip(zip(*examples, strict=True), axes, strict=True)
    ]
    inputs = [c[0] if a is None else torch.stack(c, a) for c, a in zip(columns, axes, strict=True)]
    looped = [torch.stack(parts) for parts in zip(*map(op, *columns), strict=True)]
    torch.testing.assert_close(list(vmap(op, axes)(*inputs)), looped)


@pytest.mark.parametrize(
    "op", [op for name, op in OPS.items() if "residual" not in name and "options" not in name]
)
def test_nested_vmaps_call_each_kernel_once(op):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        vmap(vmap(op))(torch.randn(4, 6, 9, 5), torch.randn(4, 6, 3, 5))
    calls = [event.count for event in profile.key_averages() if event.key.startswith("vqcore::")]
    assert calls and max(calls) < 12  # a few dispatcher layers each, and not one per example


def test_examples_that_share_residual_codebooks_are_one_call():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        vmap(vqcore.residual_nearest, (0, None))(torch.randn(24, 9, 5), torch.randn(2, 3, 5))
    calls = [event.count for event in profile.key_averages() if event.key.startswith("vqcore::")]
    assert calls and max(calls) < 12


def test_vmap_may_seed_each_example_differently():
    seeding = partial(vqcore.seed_centroids, k=9)
    x = torch.randn(50, 2).expand(2, -1, -1)
    assert torch.equal(*vmap(seeding, randomness="same")(x))
    assert not torch.equal(*vmap(seeding, randomness="different")(x))


def test_a_bad_mask_or_weight_is_named_under_vmap():
    x, codes = torch.randn(2, 6, 4, 3), torch.randn(2, 3)
    with pytest.raises(ValueError, match=r"mask must be bool with shape \(6, 4\)"):
        vmap(lambda x: vqcore.quantize(x, codes, mask=x[0, :, 0] > 0))(x)
    with pytest.raises(ValueError, match=r"weights must have shape \(6, 4\), got \(4, 6\)"):
        vmap(lambda x: vqcore.lloyd(x, codes, weights=torch.ones(4, 6)))(x)


@pytest.fixture(params=[(), (2,)], ids=["one", "batched"])
def operands(request):
    """x, a codebook, and a mask that hides a NaN."""
    x, mask = torch.randn(2, 7, 3).double(), torch.ones(2, 7, dtype=torch.bool)
    x[1, 2], mask[1, 2] = math.nan, False
    return x, torch.randn(*request.param, 4, 3).double(), mask


@pytest.mark.parametrize("transform", [grad, hessian])
def test_torch_func_differentiates_quantize(operands, transform):
    torch.testing.assert_close(*(transform(f, (0, 1))(*operands) for f in (ours, expected)))


def test_forward_mode_passes_straight_through():
    x, tangent, codes = torch.randn(3, 7, 3)
    assert jvp(lambda x: vqcore.quantize(x, codes).quantized, (x,), (tangent,))[1].equal(tangent)


@pytest.mark.parametrize("compiled", [False, True])
def test_per_example_gradients(compiled):
    x, codes = torch.randn(5, 7, 3).double(), torch.randn(4, 3).double()
    function = vmap(grad(ours, 1), (0, None))
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    looped = torch.stack([grad(expected, 1)(example, codes) for example in x])
    torch.testing.assert_close(function(x, codes), looped)


def test_a_kept_non_finite_row_shows_under_vmap():
    x = torch.tensor([[[1.0]], [[math.inf]]])
    mapped = vmap(vqcore.quantize, (0, None))(x, torch.zeros(2, 1))
    assert mapped.indices.tolist() == [[0], [-1]]
    assert mapped.quantized[1].isnan() and mapped.commitment_loss.isnan().tolist() == [False, True]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gradient_penalty_matches_the_reference(operands, checkpointed):
    def penalty_gradients(function):
        x, codebook = (tensor.clone().requires_grad_() for tensor in operands[:2])
        value = function(x + codebook.mean(), codebook, operands[2])  # as a residual stage's x does
        first = torch.autograd.grad(value, (x, codebook), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), (x, codebook))

    checkpoint = partial(torch.utils.checkpoint.checkpoint, ours, use_reentrant=False)
    actual = penalty_gradients(checkpoint if checkpointed else ours)
    torch.testing.assert_close(actual, penalty_gradients(expected))


def test_a_vectorized_jacobian_of_quantize():
    inputs = torch.randn(7, 3).double(), torch.randn(4, 3).double()
    jacobian = partial(torch.autograd.functional.jacobian, inputs=inputs)
    torch.testing.assert_close(jacobian(ours, vectorize=True), jacobian(expected))
