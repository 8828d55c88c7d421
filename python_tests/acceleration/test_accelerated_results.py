"""An accelerated model computes what the library's does, with exact codes."""

import copy

import numpy as np
import pytest
import torch
from acceleration.small_tokenizers import (
    DAC,
    ENCODEC,
    MIMI,
    VQ_MODEL,
    assert_exact,
    assert_same,
    diffusers,
    every_kind,
    over,
    residual_kinds,
    searches,
    transformers,
)

from vqcore import accelerate


def pair(kind):
    return accelerate(kind.build()), kind.build()


def tensors(output):
    return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}


@every_kind
def test_the_model_keeps_its_classes_weights_and_outputs(kind):
    model, plain = kind.build(), kind.build()
    classes, random_state = list(map(type, model.modules())), torch.get_rng_state()
    assert accelerate(model) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert searches(kind, model) and not searches(kind, plain)
    assert list(map(type, model.modules())) == classes
    assert_same(tensors(model(kind.signal())), tensors(plain(kind.signal())))
    assert_same(model.state_dict(), plain.state_dict())
    assert kind.codes(model, kind.latents()).is_contiguous()


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_codes_are_those_of_a_brute_force(kind, dtype):
    model = accelerate(kind.build()).to(dtype)
    assert_exact(kind, model, kind.latents(dtype))


@every_kind
def test_autocast_does_not_lower_the_search(kind):
    model = accelerate(kind.build())
    with torch.autocast("cpu", torch.bfloat16):
        assert_exact(kind, model)


@every_kind
def test_codes_are_exact_where_float32_is_not(kind):
    model, plain = pair(kind)
    for each in model, plain:
        for table in kind.tables(each):
            table.data.mul_(1e-4).add_(1)
        for name, tensor in each.state_dict().items():
            if name.endswith(("input_proj.weight", "in_proj.weight")):
                torch.nn.init.dirac_(tensor)
            elif name.endswith(("cluster_usage", "in_proj.bias")):
                tensor.fill_(1)
    latents = kind.latents() * 1e-4 + 1
    assert_exact(kind, model, latents)
    assert not torch.equal(kind.codes(plain, latents), kind.exact(plain, latents))


@residual_kinds
def test_a_half_residual_is_rounded_as_the_library_rounds_it(kind):
    """Among this many rows, a float32 residual would change some codes."""
    model = accelerate(kind.build()).bfloat16()
    latents = torch.randn(1, kind.latent_shape[1], 2000).bfloat16()
    assert_exact(kind, model, latents)


@every_kind
def test_a_row_of_nan_gets_the_librarys_code(kind):
    model, plain = pair(kind)
    latents = kind.latents()
    latents[0, :, 2] = torch.nan
    assert_same(kind.codes(model, latents), kind.codes(plain, latents))


@every_kind
def test_training_gives_the_librarys_gradients(kind):
    def gradients(model):
        torch.manual_seed(1)
        outputs = tensors(model.train()(kind.signal())).values()
        sum(output.square().sum() for output in outputs if output.requires_grad).backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    ours, theirs = map(gradients, pair(kind))
    assert theirs
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("count", [1, 2, 4, 5])
def test_mimi_takes_num_quantizers(count):
    ours, theirs = (m.encode(MIMI.signal(), num_quantizers=count).audio_codes for m in pair(MIMI))
    assert ours.shape[1] == count
    assert_same(ours, theirs)


def test_mimi_streams():
    def stream(model):
        caches, codes = {}, []
        for frame in MIMI.signal().split(1920, -1):
            output = model.encode(frame, use_streaming=True, **caches)
            caches = {name: output[name] for name in ("encoder_cache", "padding_cache")}
            codes.append(output.audio_codes)
        return torch.cat(codes, -1)

    assert_same(*map(stream, pair(MIMI)))


def test_encodec_takes_a_bandwidth():
    model, plain = pair(ENCODEC)
    for bandwidth, count in (0.5, 1), (3.0, len(plain.quantizer.layers)), (1.0, 2):
        ours = model.encode(ENCODEC.signal(), bandwidth=bandwidth).audio_codes
        assert ours.shape[2] == count
        assert_same(ours, plain.encode(ENCODEC.signal(), bandwidth=bandwidth).audio_codes)


def test_stages_may_differ_in_size():
    model = accelerate(ENCODEC.build())
    model.quantizer.layers[1].codebook.embed = torch.randn(5, 8)
    assert_exact(ENCODEC, model)


def test_dac_takes_n_quantizers_and_latents():
    ours, theirs = (
        (m.quantizer(DAC.latents(), 2), m.quantizer.from_latents(DAC.latents())) for m in pair(DAC)
    )
    assert_same(ours, theirs)


def test_dac_reads_offloaded_codes_through_their_module():
    model, plain = pair(DAC)
    lookup = model.quantizer.quantizers[0].codebook
    lookup.forward = copy.deepcopy(lookup).forward
    lookup.to("meta")
    assert_same(DAC.codes(model, DAC.latents()), DAC.codes(plain, DAC.latents()))


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("sane_index_shape", [True, False])
@pytest.mark.parametrize("remap", [None, "used.npy"])
def test_the_options_of_diffusers_quantizer(legacy, sane_index_shape, remap, tmp_path):
    np.save(tmp_path / "used.npy", np.arange(0, 16, 2))
    plain = diffusers.models.autoencoders.vae.VectorQuantizer(
        16, 3, 0.25, remap and tmp_path / remap, "extra", sane_index_shape, legacy
    )
    plain.embedding.weight.data.normal_()

    def run(layer):
        latents = VQ_MODEL.latents().requires_grad_()
        quantized, loss, (_, _, indices) = layer(latents)
        inputs = latents, layer.embedding.weight
        return quantized, loss, indices, torch.autograd.grad(quantized.sum() + loss, inputs)

    assert_same(run(accelerate(copy.deepcopy(plain))), run(plain))


@over(MIMI, VQ_MODEL)
def test_hooks_still_fire_once(kind):
    model, calls = kind.build(), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    model(kind.signal())
    expected = calls.copy()
    calls.clear()
    accelerate(model)(kind.signal())
    assert calls == expected


class Codes(torch.nn.Module):
    def __init__(self, kind, model):
        super().__init__()
        self.kind, self.model = kind, model

    def forward(self, latents):
        return self.kind.codes(self.model, latents)


@every_kind
def test_a_compiled_model_is_one_graph_and_follows_writes(kind):
    model, graphs = accelerate(kind.build()), []
    assert_exact(kind, model)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(Codes(kind, model), fullgraph=True, backend=backend)
    for _ in range(2):
        assert_same(compiled(kind.latents()), kind.exact(model, kind.latents()))
        kind.tables(model)[0].data.normal_()
    assert graphs and all("vqcore" in code for code in graphs)
    assert_exact(kind, model)


@every_kind
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnxruntime_runs_an_export_which_leaves_the_model_as_it_was(kind, dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, latents, path = accelerate(kind.build()), kind.latents(), str(tmp_path / "model.onnx")
    torch.onnx.export(Codes(kind, model).eval(), (latents,), path, input_names=["x"], dynamo=dynamo)
    (codes,) = onnxruntime.InferenceSession(path).run(None, {"x": latents.numpy()})
    assert_same(torch.from_numpy(codes), kind.exact(model, latents))
    kind.tables(model)[0].data.normal_()
    assert_exact(kind, model)


@pytest.mark.cuda
@every_kind
def test_the_model_moves_to_a_gpu_and_back(kind):
    model = accelerate(kind.build())
    for device in "cpu", "cuda", "cpu":
        assert_exact(kind, model.to(device), kind.latents().to(device))


@torch.inference_mode()
def test_mimi_with_its_real_weights():
    try:
        model = transformers.MimiModel.from_pretrained("kyutai/mimi")
    except OSError as error:
        pytest.skip(f"kyutai/mimi cannot be had: {error}")
    audio = torch.sin(torch.linspace(20, 60, 4 * 1920) ** 2)[None, None] / 4
    latents = []
    projection = model.quantizer.semantic_residual_vector_quantizer.input_proj
    projection.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0]))
    before = model.encode(audio).audio_codes
    after = accelerate(model).encode(audio).audio_codes
    assert_same(after.transpose(0, 1), MIMI.exact(model, latents[0]))
    assert_same(after[:, :8], before[:, :8])
