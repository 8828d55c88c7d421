"""The inputs that get timed, and the suites that several features share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vqcore.bench import datasets
from vqcore.ops import kmeans


def randn(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _gaussian_codes(x: Tensor, k: int) -> Tensor:
    return randn(*x.shape[:-2], k, x.shape[-1], seed=1)


def _centroids(x: Tensor, k: int) -> Tensor:
    return kmeans(x, k, seed=0, max_iters=20, batched=x.ndim == 3).centroids


@dataclass(frozen=True)
class Case:
    """Nothing is built or loaded until the case is run."""

    name: str
    k: int
    rows: Callable[..., Tensor]  # (N, d) or (B, N, d)
    codes: Callable[[Tensor, int], Tensor] = _centroids  # from the rows and k
    images: bool = False  # `rows` may be given the `folder` of Fashion-MNIST
    sentences: bool = False  # `rows` may be given the `file` of their text
    stages: int = 4  # for a residual search
    metric: str = "euclidean"  # for a whole k-means run, as is the cap
    max_cluster_size: int | None = None


def gaussian(*shape: int) -> Case:
    """The shape is (N, K, d) or (B, N, K, d)."""
    *leading, k, d = shape
    name = "x".join(map(str, shape))
    return Case(name, k, partial(randn, *leading, d, seed=0), _gaussian_codes)


GRID = [
    gaussian(1024, 256, 64),
    gaussian(65536, 256, 64),
    gaussian(65536, 1024, 32),
    gaussian(32768, 8192, 8),
    gaussian(32768, 1024, 256),
    gaussian(16384, 8192, 128),
    gaussian(8192, 4096, 768),
]
REAL = [
    Case("patches", 256, partial(datasets.patches, images=30_000), images=True),
    Case("fashion-mnist", 256, datasets.fashion_mnist, images=True),
    Case("distilgpt2", 1024, datasets.distilgpt2_embeddings),
]
LARGE = [
    gaussian(8192, 1024, 128),
    *(gaussian(1 << 20, k, d) for k in (1024, 4096, 16384) for d in (64, 128, 256, 512)),
]
