"""The data of the races."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vqcore.bench import datasets


@dataclass(frozen=True)
class Course:
    name: str
    k: int
    rows: Callable[[], Tensor]
    metric: str = "euclidean"
    max_cluster_size: int | None = None


def _patches(folder: Path, height: int, width: int, count: int | None = None) -> Tensor:
    """Nine from each image, shuffled."""
    images = datasets.fashion_mnist(folder).view(-1, 28, 28)
    patches = images.unfold(1, height, 8)[:, :3].unfold(2, width, 8)[:, :, :3]
    rows = patches.reshape(-1, height * width)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def _unit_patches(folder: Path) -> Tensor:
    rows = _patches(folder, 8, 8)
    return torch.nn.functional.normalize(rows[rows.any(1)])


def standard_courses(folder: Path) -> list[Course]:
    return [
        Course("patches-64", 8192, partial(_patches, folder, 8, 8)),
        Course("patches-144", 8192, partial(_patches, folder, 12, 12)),
        Course("spherical", 8192, partial(_unit_patches, folder), "cosine"),
        Course("capped", 256, partial(_patches, folder, 4, 8, 20_000), max_cluster_size=86),
    ]
