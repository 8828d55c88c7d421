"""How the ops sit among torch's other GPU work: streams, graphs, devices and synchronisation."""

import pytest
import torch

import vqcore
from vqcore.ops.residual import residual_quantize
from vqcore.ops.sums import moving_averages

pytestmark = pytest.mark.cuda

# (N, K, d): few rows against many codes, and enough work for tensor cores on a large card.
SHAPES = [(37, 3000, 24), (20_000, 300, 72)]


def step(x, codebook):
    x, codebook = x.detach().requires_grad_(), codebook.detach().requires_grad_()
    result = vqcore.quantize(x, codebook, mask=x[:, 0] > -1)
    loss = result.quantized.sum() + result.commitment_loss + result.codebook_loss
    return [part.detach() for part in result] + list(torch.autograd.grad(loss, (x, codebook)))


def top_k(x, codebook):
    return vqcore.nearest(x, codebook, k=10, metric="cosine")


def prepared(x, codebook):
    codes = vqcore.prepare(codebook, metric="inner_product")
    return [*vqcore.nearest(x, codes), *vqcore.nearest(x, codes, k=100)]


def residual(x, codebook):
    stages = codebook.unflatten(0, (3, -1))
    greedy = vqcore.residual_nearest(x, vqcore.prepare(stages))
    return [*greedy, *residual_quantize(x, stages.unbind(), 3)]


def averages(x, codebook):
    ones = torch.ones_like(codebook[:, 0])
    state = [codebook.clone(), ones.clone(), ones.clone(), ones.long()]
    return [moving_averages(x, vqcore.nearest(x, codebook).indices, *state, 0.9), *state]


def lloyd(x, codebook):
    return vqcore.lloyd(x, codebook[:20], max_iters=3)


def seed(x, codebook):
    return [vqcore.seed_centroids(x, 20, seed=1)]


ASYNCHRONOUS = [vqcore.nearest, step, top_k, prepared, residual, averages]

shapes = pytest.mark.parametrize("shape", SHAPES, ids=["few_rows", "many_rows"])
all_ops = pytest.mark.parametrize("op", [*ASYNCHRONOUS, lloyd, seed])
asynchronous_ops = pytest.mark.parametrize("op", ASYNCHRONOUS)


def problem(shape, seed=0):
    n, k, d = shape
    return torch.randn(n + k, d, generator=torch.Generator().manual_seed(seed)).split([n, k])


def assert_as_on_the_cpu(results, op, inputs):
    torch.testing.assert_close([result.cpu() for result in results], list(op(*inputs)))


@shapes
@all_ops
def test_on_a_side_stream_an_op_waits_for_that_stream(op, shape):
    inputs = problem(shape)
    sources = [tensor.cuda() for tensor in inputs]
    late = [torch.zeros_like(tensor) for tensor in sources]
    op(*sources)  # the first call loads the kernels, which would hide a race
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for tensor, source in zip(late, sources, strict=True):
            tensor.copy_(source)
        assert_as_on_the_cpu(op(*late), op, inputs)


@shapes
@asynchronous_ops
def test_a_captured_graph_replays_on_new_inputs(op, shape):
    static = [tensor.cuda() for tensor in problem(shape)]
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        op(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # any synchronisation in here is an error
        results = op(*static)
    for seed in (1, 2):
        inputs = problem(shape, seed)
        for tensor, values in zip(static, inputs, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_as_on_the_cpu(results, op, inputs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@shapes
@all_ops
def test_an_op_runs_on_its_tensors_device_and_leaves_the_current_one(op, shape):
    inputs = problem(shape)
    for device in ("cuda:0", "cuda:1"):
        results = op(*(tensor.to(device) for tensor in inputs))
        assert torch.cuda.current_device() == 0
        assert {str(result.device) for result in results} == {device}
        assert_as_on_the_cpu(results, op, inputs)


def test_operands_on_different_devices_are_refused():
    x, codebook = problem(SHAPES[0])
    for operands in ((x.cuda(), codebook), (x, codebook.cuda())):
        with pytest.raises(ValueError, match="codebook must be on x's device"):
            vqcore.nearest(*operands)
