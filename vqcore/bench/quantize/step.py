"""A training step of a quantizer layer: forward, backward and the moving-average update."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vqcore.bench.cases import GRID, gaussian
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work
from vqcore.bench.search.nearest import wrong_rows
from vqcore.bench.search.peers import tuned_torch
from vqcore.nn import VectorQuantizer

_DECAY = 0.99
_COMMITMENT_WEIGHT = 0.25


def _step(layer: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> Callable[[], Tensor]:
    x = x.detach().requires_grad_()
    upstream = torch.ones_like(x)

    def run() -> Tensor:
        quantized, indices, loss = layer(x)
        torch.autograd.grad((quantized, loss), x, (upstream, None))
        return indices

    return run


def _ours(problem: Problem) -> Call:
    layer = VectorQuantizer(
        problem.x.shape[-1], problem.k, decay=_DECAY, commitment_weight=_COMMITMENT_WEIGHT
    )
    layer.load_state_dict({"codebook": problem.codebook}, strict=False)
    return Call(_step(layer.to(problem.x.device), problem.x))


def _library(problem: Problem) -> Call:
    from vector_quantize_pytorch import VectorQuantize

    layer = VectorQuantize(
        problem.x.shape[-1],
        problem.k,
        decay=_DECAY,
        commitment_weight=_COMMITMENT_WEIGHT,
        rotation_trick=False,
    ).to(problem.x.device)
    for name, buffer in layer.named_buffers():
        if name.endswith((".embed", ".embed_avg")):
            buffer.copy_(problem.codebook)
    return Call(_step(layer, problem.x[None]))


def _lean_torch(problem: Problem) -> Call:
    search, setting = tuned_torch(problem.x, problem.codebook)
    codebook = problem.codebook.to(torch.float32, copy=True)
    sums, counts = codebook.clone(), codebook.new_ones(problem.k)
    ones = codebook.new_ones(len(problem.x))

    def layer(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            codes = codebook.to(x.dtype)
            indices = search(x, codes)
            chosen = codes.index_select(0, indices)
            counts.mul_(_DECAY).index_add_(0, indices, ones, alpha=1 - _DECAY)
            sums.lerp_(torch.zeros_like(sums).index_add_(0, indices, x.float()), 1 - _DECAY)
            torch.div(sums, counts.clamp_min(1e-5).unsqueeze(1), out=codebook)
            offset = chosen - x
        return x + offset, indices, _COMMITMENT_WEIGHT * torch.nn.functional.mse_loss(x, chosen)

    return Call(_step(layer, problem.x), setting)


def _work(problem: Problem) -> Work:
    """Beyond the search: the output, x again for the update, and x and two gradients."""
    search = problem.search_work()
    return search._replace(bytes=search.bytes + 5 * problem.x.nbytes)


OPERATIONS = {
    "quantizer": Operation(
        _ours,
        [
            Contender("torch", _lean_torch),
            Contender("vector-quantize-pytorch", _library, "vector_quantize_pytorch"),
        ],
        {"quick": [gaussian(1024, 256, 64), gaussian(16384, 1024, 32)], "grid": GRID},
        wrong_rows,
        work=_work,
        ambiguous_share=lambda problem, _: problem.ambiguous_share(problem.codebook),
    )
}
