"""The quantizers in ONNX graphs and in traces."""

import io
import math

import onnxruntime
import pytest
import torch
from quantizer_helpers import EVERY_KIND, assert_same, gaussian, trained
from torch.testing import assert_close

import vqcore
from vqcore.nn import HierarchicalSoftmax, VectorQuantizer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class AllUses(torch.nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.quantizers = torch.nn.ModuleList(
            trained(kind).eval() if kind == "codebook" else self.for_images(kind) for kind in kinds
        )

    @staticmethod
    def for_images(kind):
        quantizer = EVERY_KIND[kind](channels_first=True)
        quantizer(gaussian(200, 6))
        return quantizer

    def forward(self, x):
        outputs = []
        for quantizer in self.quantizers:
            indices = quantizer.encode(x)
            outputs += [*quantizer(x, x[:, 0] > -1)[:3], indices, quantizer.decode(indices)]
        return tuple(outputs)


def onnx_function(model, x, path, dynamo=True):
    if dynamo:
        options = {"dynamic_shapes": ({0: "batch"},), "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    return lambda x: [torch.from_numpy(array) for array in session.run(None, {"x": x.numpy()})]


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnxruntime_runs_every_quantizer_at_any_batch_size(dynamo, tmp_path):
    model = AllUses(["codebook", "vector-cosine", "residual", "fsq", "lfq"])
    run = onnx_function(model, gaussian(3, 6, 6), str(tmp_path / "model.onnx"), dynamo)
    for batch in 1, 3, 17:
        x = gaussian(batch, 6, 6, seed=batch)
        assert_close(run(x), model(x))


def test_onnx_keeps_ties_offsets_and_what_is_not_finite(tmp_path):
    quantizer, x = VectorQuantizer(6, 32), gaussian(300, 6) + 1e4
    quantizer.set_codes((gaussian(16, 6, seed=1) + 1e4).repeat(2, 1))
    x[0, 0] = math.inf
    run = onnx_function(quantizer, x, str(tmp_path / "far.onnx"))
    assert_same(run(x)[1], quantizer(x).indices)

    quantizer.codebook.sub_(1e4)[3] = math.nan
    quantizer.codebook[4] = 1e7
    run = onnx_function(quantizer, x, str(tmp_path / "nan.onnx"))
    assert_same(run(x - 1e4)[1], quantizer(x - 1e4).indices)


def test_onnx_refuses_a_beam(tmp_path):
    with pytest.raises(Exception, match="beam=2 has no ONNX form"):
        onnx_function(trained("residual", beam=2), gaussian(3, 6), str(tmp_path / "model.onnx"))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", [*EVERY_KIND, "beam"])
def test_a_trace_survives_a_file(kind):
    model, file = AllUses(["residual" if kind == "beam" else kind]).eval(), io.BytesIO()
    if kind == "beam":
        model.quantizers[0].beam = 3
    torch.jit.save(torch.jit.trace(model, gaussian(3, 6, 6)), file)
    loaded, x = torch.jit.load(io.BytesIO(file.getvalue())), gaussian(17, 6, 6, seed=1)
    assert_close(loaded(x), model(x))


class Calls(torch.nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return tuple(self.call(self.layer, x))


def softmax_uses(layer, x):
    return layer(x, x.argmax(1)), layer.log_prob(x), *layer.topk(x, 2)


UNMASKED = {
    "residual": lambda: Calls(trained("residual"), lambda layer, x: layer(x)),
    "beam": lambda: Calls(trained("residual", beam=3), lambda layer, x: layer(x)),
    "op": lambda: Calls(trained("vector"), lambda layer, x: vqcore.quantize(x, layer.codebook)),
    "softmax": lambda: Calls(HierarchicalSoftmax(6, 11), softmax_uses),
    "sparse": lambda: Calls(HierarchicalSoftmax(6, 11, sparse=True), softmax_uses),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", UNMASKED)
def test_a_saved_trace_without_a_mask_keeps_its_results_and_gradient(kind):
    model, file = UNMASKED[kind]().eval(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, gaussian(3, 6)), file)
    loaded, x = torch.jit.load(io.BytesIO(file.getvalue())), gaussian(17, 6, seed=1)
    ours, theirs = loaded(x.requires_grad_()), model(x)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(out[0].sum() + out[2].sum(), x) for out in (ours, theirs)))


def test_a_trace_of_a_learning_quantizer_names_torch_export():
    with pytest.raises(RuntimeError, match=r"eval\(\) .* torch\.export"):
        torch.jit.trace(trained("vector"), gaussian(3, 6))
