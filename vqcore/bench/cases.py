"""The inputs that get timed, in named suites. Shapes are written (N, K, d) or (B, N, K, d)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqcore.bench import datasets
from vqcore.errors import UserError
from vqcore.ops import kmeans


def _randn(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _gaussian_codes(x: Tensor, k: int) -> Tensor:
    return _randn(*x.shape[:-2], k, x.shape[-1], seed=1)


def _centroids(x: Tensor, k: int) -> Tensor:
    return kmeans(x, k, seed=0, max_iters=20, batched=x.ndim == 3).centroids


@dataclass(frozen=True)
class Case:
    """Nothing is built or loaded until the case is run."""

    name: str
    k: int
    rows: Callable[[], Tensor]  # (N, d) or (B, N, d)
    codes: Callable[[Tensor, int], Tensor] = _centroids  # from the rows and k
    stages: int = 4  # for a residual search


def gaussian(*shape: int) -> Case:
    *leading, k, d = shape
    name = "x".join(map(str, shape))
    return Case(name, k, partial(_randn, *leading, d, seed=0), _gaussian_codes)


def residual(stages: int, k: int, d: int, n: int) -> Case:
    return replace(gaussian(n, k, d), name=f"{stages}-of-{n}x{k}x{d}", stages=stages)


def from_file(path: Path, k: int) -> Case:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as a .npy file: {error}") from error
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "fiub":
        raise UserError(
            f"{path} must hold real numbers of shape (N, d) or (B, N, d), "
            f"got {array.dtype} {array.shape}"
        )
    if array.shape[-2] < k:
        raise UserError(f"{path} has {array.shape[-2]} rows, fewer than the {k} codes")
    x = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
    if not x.isfinite().all():
        raise UserError(f"{path} holds a value that is not finite in float32")
    return Case(path.name, k, lambda: x)


def _hostile() -> list[Case]:
    """Inputs on which a low-precision screen separates few codes."""
    plain = gaussian(32768, 1024, 64)

    def changed(name: str, change: Callable[[Tensor], Tensor], rows_too: bool = False) -> Case:
        rows = (lambda: change(plain.rows())) if rows_too else plain.rows
        return Case(name, plain.k, rows, lambda x, k: change(plain.codes(x, k)))

    return [
        changed("duplicate-codes", lambda codes: codes[: len(codes) // 4].repeat(4, 1)),
        changed("equal-codes", lambda codes: codes[:1].repeat(len(codes), 1)),
        changed("far-code", lambda codes: torch.cat([codes[:1] + 1e6, codes[1:]])),
        changed("dominant-dimension", lambda t: torch.cat([t[:, :1] * 1000, t[:, 1:]], 1), True),
        changed("mean-1000", lambda t: t + 1000, True),
    ]


def _low() -> list[Case]:
    """Few dimensions, as in diffusion autoencoders and colour palettes."""
    shapes = [(16384, 32768, 4), (65536, 16384, 3), (16384, 16384, 8), (65536, 256, 3)]
    plain = gaussian(*shapes[0])

    def clumped(vectors: Tensor) -> Tensor:
        return _randn(64, 4, seed=2).repeat(len(vectors) // 64, 1) + vectors / 50

    return [
        *(gaussian(*shape) for shape in shapes),
        Case(
            "clumps",
            plain.k,
            lambda: clumped(plain.rows()),
            lambda x, k: clumped(plain.codes(x, k)),
        ),
        Case("copies", plain.k, plain.rows, lambda x, k: plain.codes(x, k // 16).repeat(16, 1)),
    ]


def voice(seconds: float, rate: int) -> Tensor:
    """Something like a voice: a gliding pitch with overtones, in syllables, over faint noise."""
    t = torch.arange(math.ceil(seconds * rate), dtype=torch.float64) / rate
    pitch = 160 + 50 * torch.sin(4.4 * t) + 30 * torch.sin(0.37 * t)
    phase = 2 * math.pi * pitch.cumsum(0) / rate
    tones = sum(torch.sin(n * phase) * torch.cos(0.9 * n * t) / n for n in range(1, 13))
    noise = torch.randn(len(t), generator=torch.Generator().manual_seed(0))
    return (0.15 * tones * torch.sin(9.7 * t).abs() + 0.003 * noise).float()


@cache
def mimi_quantizer_and_latents() -> tuple[Any, Tensor]:
    """Kyutai's, and what its encoder makes of 10 s of `voice`. The first call downloads 385 MB."""
    try:
        from transformers import MimiModel

        model: Any = MimiModel.from_pretrained("kyutai/mimi")
    except (ImportError, OSError) as error:
        raise UserError(f"cannot load kyutai/mimi: {error}") from error
    latents = []
    projection = model.quantizer.semantic_residual_vector_quantizer.input_proj
    with projection.register_forward_pre_hook(lambda _, x: latents.append(x[0])), torch.no_grad():
        model.encode(voice(10, model.config.sampling_rate)[None, None], num_quantizers=1)
    return model.quantizer, latents[0][0].T


def _mimi(name: str, frames: int) -> Case:
    def rows() -> Tensor:
        latents = mimi_quantizer_and_latents()[1]
        return latents[torch.arange(-frames, 0) % len(latents)]

    return Case(name, 2048, rows, stages=32)


def standard_suites(fashion_mnist: Path = datasets.FASHION_MNIST_FOLDER) -> dict[str, list[Case]]:
    grid = [
        (1024, 256, 64),
        (65536, 256, 64),
        (65536, 1024, 32),
        (32768, 8192, 8),
        (32768, 1024, 256),
        (16384, 8192, 128),
        (8192, 4096, 768),
    ]
    streamed = [(2048, 256), (1024, 128), (8192, 256)]
    codecs = [(32, 1024, 128), (8, 2048, 256)]  # the stages of EnCodec and of Mimi
    large = [(1 << 20, k, d) for k in (1024, 4096, 16384) for d in (64, 128, 256, 512)]
    return {
        "grid": [gaussian(*shape) for shape in grid],
        "real": [
            Case("patches", 256, partial(datasets.fashion_mnist_patches, fashion_mnist)),
            Case("fashion-mnist", 256, partial(datasets.fashion_mnist, fashion_mnist)),
            Case("distilgpt2", 1024, datasets.distilgpt2_embeddings),
        ],
        "hostile": _hostile(),
        "low": _low(),
        "few": [gaussian(n, *shape) for shape in streamed for n in (1, 8, 75)],
        "index": [gaussian(4096, 262144, 256)],
        "residual": [residual(*stages, n) for stages in codecs for n in (1, 8, 75, 750, 7500)],
        "beam": [residual(8, 256, 128, 10000)],
        "mimi": [_mimi("one-frame", 1), _mimi("10-seconds", 125), _mimi("10-minutes", 7500)],
        "batched": [gaussian(64, 4096, 256, 8), gaussian(512, 1024, 16, 64)],
        "words": [gaussian(rows, 30000, 576) for rows in (640, 4096)],
        "large": [gaussian(*shape) for shape in [(8192, 1024, 128), *large]],
    }
