"""The modules under PyTorch's machinery give what they give in plain eager mode."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from vqcore.nn import (
    Codebook,
    FiniteScalarQuantizer,
    HierarchicalSoftmax,
    LookupFreeQuantizer,
    ResidualQuantizer,
    VectorQuantizer,
)

QUANTIZERS = {
    "ema": partial(VectorQuantizer, 6, 8, restart_after=1, refit_every=3),
    "gradient": partial(
        VectorQuantizer, 6, 8, update="gradient", slices=2, cosine=True, restart_after=1
    ),
    "residual": partial(ResidualQuantizer, 6, 4, 2, codebook_dim=3, rotation_trick=True),
    "beam": partial(ResidualQuantizer, 6, (4, 3), 2, beam=2, update="gradient"),
    "codebook": partial(Codebook, 6, 8, slices=2),
    "fsq": partial(FiniteScalarQuantizer, [4, 3], dim=6),
    "lfq": partial(LookupFreeQuantizer, 8, dim=6, commitment_weight=1, inverse_temperature=1),
}
MODULES = QUANTIZERS | {"softmax": partial(HierarchicalSoftmax, 6, 11, counts=range(11))}
each_quantizer = pytest.mark.parametrize("build", QUANTIZERS.values(), ids=QUANTIZERS)
each_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)
each_mode = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])

pytestmark = pytest.mark.filterwarnings("ignore:this quantizer has not started")


class Model(torch.nn.Module):
    """A scalar whose gradient depends on the codes."""

    def __init__(self, build):
        super().__init__()
        self.layer = build()

    def forward(self, x):
        if isinstance(self.layer, HierarchicalSoftmax):
            return self.layer(x, (x[..., 0] * 9).long() % 11)
        quantized, _, loss, *_ = self.layer(x, x[..., 0] > -1)
        return (quantized * x).sin().sum() + loss


def twins(build, training=True):
    model = Model(build).train(training)
    return model, copy.deepcopy(model)


def step(call, model, x):
    x = x.clone().requires_grad_()
    value = call(x)
    return value, torch.autograd.grad(value, [x, *model.parameters()]), model.state_dict()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_opcheck_of_the_ops_behind_the_modules():
    quantizer, x = QUANTIZERS["ema"](), torch.randn(20, 6)
    state, started = list(quantizer.state_dict().values()), torch.tensor(0)
    ops, opcheck = torch.ops.vqcore, torch.library.opcheck
    opcheck(ops._before_search, (state[:5], started, x, None, False, False, True))
    quantized, indices, _ = quantizer(x)
    opcheck(ops._after_search, (state, started, x, quantized, indices, 0.9, True, 1, 2, False))
    opcheck(ops._moving_averages, (x, indices, *state[:4], 0.9))
    opcheck(ops._checked_indices, (indices, 8))
    opcheck(ops._record_indices, (quantizer._recent._serial, indices))
    opcheck(ops._ambiguous, (x, state[0], 0))


@each_module
@each_mode
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_from_the_first_call_on(build, training, backend):
    model, twin = twins(build, training)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for number, rows in enumerate([5, 20, 13, 30, 17]):  # collecting, the start, restarts, a refit
        x = torch.randn(rows, 6)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual = step(compiled, model, x)
        assert_close(actual, step(twin, twin, x), rtol=1e-4, atol=1e-4)
    if not isinstance(model.layer, HierarchicalSoftmax):
        assert_close(model.layer.utilization(), twin.layer.utilization())


def test_dropout_channels_first_and_decode_compile():
    quantizer = ResidualQuantizer(6, 4, 2, quantizer_dropout=1, channels_first=True).eval()
    compile = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(9, 6, 5)
    assert compile(quantizer.train())(x).indices.eq(-1).any()
    quantized, indices, _ = quantizer.eval()(x)
    assert_close(compile(quantizer.decode)(indices), quantized)


@pytest.mark.parametrize("name", ["codebook", "residual", "fsq"])
@torch.no_grad()
def test_inference_compiles_and_maps(name):
    quantizer, x = QUANTIZERS[name](), torch.randn(3, 20, 6)
    quantizer(x)
    quantizer.eval()

    def infer(x):
        return quantizer(x)[0], quantizer.decode(quantizer.encode(x))

    compiled = torch.compile(infer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(x), infer(x))
    assert_close(vmap(infer)(x), infer(x))


def test_topk_and_log_prob_compile_and_map():
    layer, x = MODULES["softmax"](), torch.randn(3, 4, 6)

    def both(x):
        return layer.topk(x, 2), layer.log_prob(x)

    assert_close(torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")(x), both(x))
    assert_close(vmap(both)(x), both(x))


def test_a_checkpoint_around_a_compiled_quantizer_is_refused():
    compiled = torch.compile(Model(QUANTIZERS["ema"]), backend="aot_eager")
    value = checkpoint(compiled, torch.randn(20, 6, requires_grad=True), use_reentrant=False)
    with pytest.raises(RuntimeError, match="update a compiled quantizer twice"):
        value.backward()


@each_module
@each_mode
def test_an_exported_module_survives_a_file(build, training):
    (model, twin), file = twins(build, training), io.BytesIO()
    shapes = ({0: torch.export.Dim("rows")},)
    torch.export.save(torch.export.export(model, (torch.randn(9, 6),), dynamic_shapes=shapes), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for rows in 5, 20, 13:
        x = torch.randn(rows, 6)
        assert_close(step(loaded, loaded, x)[:2], step(twin, twin, x)[:2])


@each_module
@each_mode
def test_torch_func_grad_equals_autograd(build, training):
    model, twin = twins(build, training)
    for x in torch.randn(3, 20, 6):
        by_input, by_name = grad(lambda x, p: functional_call(model, p, x), (0, 1))(
            x, dict(model.named_parameters())
        )
        assert_close(((by_input, *by_name.values()), model.state_dict()), step(twin, twin, x)[1:])


@each_module
def test_per_example_gradients_equal_a_loop(build):
    model, x = Model(build), torch.randn(4, 20, 6)
    model(x)
    model.eval()
    assert_close(vmap(grad(model))(x), torch.stack([step(model, model, e)[1][0] for e in x]))


@each_quantizer
def test_under_vmap_a_quantizer_learns_from_all_the_examples_at_once(build):
    model, twin = twins(build)
    for x in torch.randn(4, 3, 7, 6):
        assert_close(vmap(model.layer)(x)[:2], twin.layer(x)[:2])
    assert_close(model.state_dict(), twin.state_dict())


@each_module
def test_under_vmap_each_member_of_an_ensemble_learns_by_itself(build):
    members = [Model(build) for _ in range(3)]
    parameters, buffers = stack_module_state(members)
    call = vmap(partial(functional_call, copy.deepcopy(members[0])), (0, None))
    for x in torch.randn(3, 20, 6):
        assert_close(call(parameters | buffers, x), torch.stack([m(x) for m in members]))
    assert_close((parameters, buffers), stack_module_state(members))


@each_module
@each_mode
def test_inference_mode_leaves_a_module_fit_to_train(build, training):
    (model, twin), (first, second) = twins(build, training), torch.randn(2, 20, 6)
    with torch.inference_mode():
        model.load_state_dict(twin.state_dict())
        value = model(first)
    assert_close(value, twin(first))
    assert_close(step(model.train(), model, second), step(twin.train(), twin, second))


@each_module
def test_a_module_on_the_meta_device_runs_and_then_materialises(build):
    with torch.device("meta"):
        model = Model(build)
        assert model(torch.empty(9, 6)).is_meta
    models = model.to_empty(device="cpu"), Model(build)
    for each in models:
        torch.manual_seed(0)
        for module in each.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    x = torch.randn(20, 6)
    assert_close(*(step(each, each, x) for each in models))


@each_module
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_carries_on_by_itself(build, clone):
    model = Model(build)
    model(torch.randn(3, 6))
    twin = clone(model)
    for x in torch.randn(3, 20, 6):
        assert_close(step(model, model, x), step(twin, twin, x))


@each_quantizer
def test_a_gradient_penalty_reaches_the_input(build):
    model, x = Model(build), torch.randn(20, 6, requires_grad=True)
    (first,) = torch.autograd.grad(model(x), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    assert second.isfinite().all() and second[x[:, 0] > -1].ne(0).any(1).all()
