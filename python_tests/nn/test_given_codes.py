"""A start only replaces its own placeholders, and what was in memory decides nothing."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import transformers
from quantizer_helpers import EVERY_KIND, WITH_CODES, assert_same, gaussian, state_of, trained
from torch.optim import swa_utils

import vqcore
from vqcore.nn import Codebook, HierarchicalSoftmax, ResidualQuantizer, VectorQuantizer

each_kind = pytest.mark.parametrize("kind", WITH_CODES)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def codebooks(module):
    return [part for part in module.modules() if isinstance(part, Codebook)]


def codes_of(module):
    return [part.codebook.detach().clone() for part in codebooks(module)]


def assign(part, codes):
    is_parameter = isinstance(part.codebook, torch.nn.Parameter)
    part.codebook = torch.nn.Parameter(codes) if is_parameter else codes


WRITES = {
    "copy_": lambda part, codes: part.codebook.copy_(codes),
    "data.copy_": lambda part, codes: part.codebook.data.copy_(codes),
    "data": lambda part, codes: setattr(part.codebook, "data", codes),
    "numpy": lambda part, codes: part.codebook.detach().numpy().__setitem__(..., codes.numpy()),
    "one code": lambda part, codes: part.codebook[..., -1, :].copy_(codes[..., 0, :]),
    "tiny": lambda part, codes: part.codebook.copy_(codes * 1e-9),
    "assignment": assign,
    "edited state_dict": lambda p, codes: p.load_state_dict(state_of(p) | {"codebook": codes}),
}


@each_kind
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("rows_before", [0, 3])
def test_written_codes_outlast_training(kind, write, rows_before):
    quantizer = WITH_CODES[kind](decay=1)
    quantizer(gaussian(rows_before, 6))
    with torch.no_grad():
        for part in codebooks(quantizer):
            write(part, gaussian(*part.codebook.shape, seed=1))
    codes, resumed = codes_of(quantizer), WITH_CODES[kind](decay=1)
    resumed.load_state_dict(quantizer.state_dict())
    for module in quantizer, resumed:
        assert module.started
        module(gaussian(100, 6))
        assert_same(codes_of(module), codes)


@pytest.mark.parametrize("kind", ["ema", "kmeans"])
def test_a_write_to_a_row_that_waits_for_the_start_is_kept(kind):
    quantizer = VectorQuantizer(6, 8, update=kind, decay=1)
    quantizer(gaussian(3, 6))
    quantizer.codebook[1] = 5
    codes = quantizer.codebook.clone()
    quantizer(gaussian(100, 6, seed=1))
    assert_same(quantizer.codebook, codes)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("written", [False, True])
def test_a_state_without_fingerprints_starts_unless_it_is_written_to(pickled, written):
    old, new, codes = VectorQuantizer(6, 8, decay=1), VectorQuantizer(6, 8, decay=1), gaussian(8, 6)
    old.idle_steps.zero_()  # as vqcore 0.2.0 stored it
    new.load_state_dict(old.state_dict())
    quantizer = pickle.loads(pickle.dumps(old)) if pickled else new
    assert_same(quantizer.codebook, old.codebook)
    if written:
        quantizer.codebook.copy_(codes)
    assert quantizer.started == written
    quantizer(gaussian(100, 6, seed=1))
    assert quantizer.started and quantizer.codebook.equal(codes) == written


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_rows_of_any_size_leave_the_start_pending(scale):
    quantizer = VectorQuantizer(6, 8)
    with torch.autocast("cpu", torch.float16):
        quantizer(gaussian(3, 6) * scale)
    assert not quantizer.started


def test_an_optimizers_steps_on_waiting_rows_leave_the_start_pending():
    quantizer = VectorQuantizer(6, 40, update="gradient").bfloat16()
    optimizer = torch.optim.Adam(quantizer.parameters(), 0.1)
    for step in range(5):
        quantizer(gaussian(4, 6, seed=step)).loss.backward()
        optimizer.step()
    assert not quantizer.started


@each_kind
@pytest.mark.parametrize("share", [1, 0.5])
def test_floating_tensors_that_were_copied_or_averaged_keep_their_codes(kind, share):
    source, average, x = trained(kind), WITH_CODES[kind](), gaussian(200, 6, seed=1)
    for mean, tensor in zip(average.state_dict().values(), state_of(source).values(), strict=True):
        if tensor.is_floating_point():
            mean.lerp_(tensor, share)
    before = average.encode(x)
    assert_same(average(x).indices, before)
    assert average.encode(x).eq(before).float().mean() > 0.8


@each_kind
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_keeps_its_codes(kind, use_buffers):
    quantizer, x = WITH_CODES[kind](), gaussian(200, 6)
    mean = swa_utils.get_ema_multi_avg_fn(0.99)
    model = torch.nn.ModuleList([quantizer, torch.nn.Linear(1, 1)])  # it needs a parameter
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=mean, use_buffers=use_buffers)
    for step in range(8):
        averaged.update_parameters(model)
        quantizer(gaussian(200, 6, seed=step))
    before = averaged.module[0].encode(x)
    assert_same(averaged.module[0](x).indices, before)


def test_a_compiled_call_keeps_written_codes():
    quantizer, codes = VectorQuantizer(6, 8, decay=1), gaussian(8, 6)
    quantizer.codebook.copy_(codes)
    torch.compile(quantizer, fullgraph=True, backend="aot_eager")(gaussian(100, 6, seed=1))
    assert_same(quantizer.codebook, codes)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_casts_and_copies_leave_the_start_pending(kind, dtype):
    quantizer, other = WITH_CODES[kind]().to(dtype), WITH_CODES[kind]()
    other.load_state_dict(quantizer.state_dict())
    assert not any(part.started for part in codebooks(quantizer) + codebooks(other))


def test_weight_decay_leaves_the_start_pending():
    quantizer = VectorQuantizer(6, 40, update="gradient")
    optimizer = torch.optim.AdamW(quantizer.parameters(), 0.1, weight_decay=0.1)
    for step in range(39):
        quantizer(gaussian(1, 6, seed=step)).loss.backward()
        optimizer.step()
    assert not quantizer.started


def test_placeholders_that_a_partial_load_calls_started_still_restart():
    """As when `from_pretrained` skips the tensors of a codebook whose size has changed."""
    quantizer = VectorQuantizer(6, 8, restart_after=2)
    quantizer.load_state_dict({"rows_needed": torch.tensor(0)}, strict=False)
    for step in range(6):
        indices = quantizer(gaussian(100, 6, seed=step) + 50).indices
    assert len(indices.unique()) > 4


def test_a_new_modules_buffers_bring_the_start_back():
    quantizer, new = trained("vector"), VectorQuantizer(6, 8)
    for own, other in zip(quantizer.buffers(), new.buffers(), strict=True):
        own.copy_(other)
    for x in gaussian(3, 5, 6):
        assert_same((quantizer(x), state_of(quantizer)), (new(x), state_of(new)))


@pytest.mark.parametrize(
    "write",
    [
        *(WRITES[name] for name in ["copy_", "data.copy_", "data", "numpy", "one code"]),
        lambda chain, codes: chain.codebook.__setitem__(0, codes[0]),
        lambda chain, codes: chain.codebook.unbind()[1].zero_(),
        lambda chain, codes: torch.add(codes, 1, out=chain.codebook),
        lambda chain, codes: chain.codebook.set_(codes),
        lambda chain, codes: torch.nn.init.normal_(chain.codebook),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_chains_stacked_copy_raises(write, mode):
    chain = ResidualQuantizer(6, 8, 2)
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        write(chain, gaussian(2, 8, 6))


def test_a_chains_stacked_copy_is_otherwise_a_tensor():
    chain, codes = ResidualQuantizer(6, 8, 2, update="gradient"), gaussian(2, 8, 6)
    chain.codebook = codes
    chain.codebook.square().sum().backward()
    assert_same(chain.stages[1].codebook.grad, 2 * codes[1])

    stacked, x, file = chain.codebook.detach(), gaussian(9, 6, seed=1), io.BytesIO()
    assert_same(vqcore.residual_nearest(x, stacked).indices, chain.encode(x))
    torch.save(stacked, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for own in stacked.clone(), copy.deepcopy(stacked), pickle.loads(pickle.dumps(stacked)), saved:
        assert type(own) is torch.Tensor and own.neg_().equal(-codes)


@pytest.fixture
def bad_memory():
    """Memory that is never written reads as NaN or the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def every_layer():
    builders = [
        *EVERY_KIND.values(),
        partial(ResidualQuantizer, 6, 4, 2, refit_every=2),
        partial(HierarchicalSoftmax, 6, 11),
        partial(HierarchicalSoftmax, 6, 11, counts=range(11)),
    ]
    return torch.nn.ModuleList(build() for build in builders)


def assert_untrained(layers):
    for layer, new in zip(layers.train(), every_layer(), strict=True):
        assert all(tensor.lt(2**30).all() for tensor in state_of(layer).values())
        if isinstance(layer, HierarchicalSoftmax):
            for name in "word_class", "word_bias", "class_bias":
                assert_same(getattr(layer, name), getattr(new, name))
        else:
            assert not any(part.started for part in codebooks(layer))
            assert layer(gaussian(200, 6)).quantized.isfinite().all() and layer.started


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_to_empty_gives_untrained_layers(bad_memory, built_on):
    with torch.device(built_on):
        layers = every_layer()
    assert_untrained(layers.to_empty(device="cpu"))


def test_tensors_that_are_assigned_to_a_meta_module_stay(bad_memory):
    with torch.device("meta"):
        quantizer, softmax = VectorQuantizer(6, 8, decay=1), HierarchicalSoftmax(6, 8)
    softmax.word_weight = torch.nn.Parameter(gaussian(8, 6))
    quantizer.load_state_dict({"codebook": gaussian(8, 6)}, strict=False, assign=True)
    quantizer(gaussian(100, 6, seed=1))
    assert_same((quantizer.codebook, softmax.word_weight), (gaussian(8, 6),) * 2)


class Plain(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.encoder = torch.nn.Linear(6, 6)
        self.layers = None if type(self) is Plain else every_layer()
        self.post_init()


class WithLayers(Plain):
    pass


class Ignoring(Plain):
    def _init_weights(self, module):
        if module is self.encoder:
            super()._init_weights(module)


class Resetting(Plain):
    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, (Codebook, HierarchicalSoftmax)):
            module.reset_parameters()


@pytest.mark.parametrize("kind", [WithLayers, Ignoring, Resetting])
def test_from_pretrained_starts_new_layers_and_keeps_loaded_ones(kind, bad_memory, tmp_path):
    Plain(transformers.BertConfig()).save_pretrained(tmp_path / "plain")
    model = kind.from_pretrained(tmp_path / "plain")
    assert_untrained(model.layers)
    with torch.no_grad():
        model.layers[-1].word_bias.add_(1)
    model.save_pretrained(tmp_path / "trained")
    assert_same(state_of(kind.from_pretrained(tmp_path / "trained")), state_of(model))

    codes = {key: value for key, value in state_of(model).items() if key.endswith("codebook")}
    model.save_pretrained(tmp_path / "codes", state_dict=dict(codes))
    loaded = kind.from_pretrained(tmp_path / "codes")
    assert_same(codes_of(loaded), codes_of(model))
    assert all(part.started for part in codebooks(loaded))

    half = kind.from_pretrained(tmp_path / "trained", dtype=torch.bfloat16).layers[1]
    assert half.decode(torch.arange(8)).dtype == torch.bfloat16
