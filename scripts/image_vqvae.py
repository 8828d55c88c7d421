#!/usr/bin/env python3
"""Trains one small image VQ-VAE with each of several quantizers, all at 10 bits a position."""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vqcore.bench.datasets import FASHION_MNIST_FOLDER, fashion_mnist
from vqcore.errors import UserError
from vqcore.nn import FiniteScalarQuantizer, LookupFreeQuantizer, ResidualQuantizer, VectorQuantizer

DIM, CODES, BATCH = 32, 1024, 128
HELD_OUT = {"fashion-mnist": 5000, "digits": 297}


def ours(**options: Any) -> nn.Module:
    return VectorQuantizer(DIM, CODES, channels_first=True, **options)


def theirs(**options: float) -> nn.Module:
    from vector_quantize_pytorch import VectorQuantize

    best = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1}
    return VectorQuantize(DIM, CODES, accept_image_fmap=True, **best, **options)


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "vqcore": ours,
    "residual": partial(ResidualQuantizer, DIM, 32, 2, channels_first=True),
    "fsq": partial(FiniteScalarQuantizer, [8, 8, 4, 4], dim=DIM, channels_first=True),
    "lfq": partial(LookupFreeQuantizer, CODES, dim=DIM, channels_first=True),
    "vqcore-short": lambda: ours(decay=0.8, restart_after=5, commitment_weight=1.0),
    "vqcore-refit": lambda: ours(refit_every=100),
    "library": theirs,
    "library-plain": lambda: theirs(rotation_trick=False),
    "library-as-ours": lambda: theirs(rotation_trick=False, decay=0.99, commitment_weight=0.25),
}
KINDS = ["vqcore", "residual", "fsq", "lfq"]


class Autoencoder(nn.Module):
    """Each 4 x 4 pixels become one position."""

    def __init__(self, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
            nn.Conv2d(32, DIM, 1),
        )
        self.decoder = nn.Sequential(
            *(nn.Conv2d(DIM, 32, 3, 1, 1), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU()),
            *(nn.Conv2d(16, 4, 3, 1, 1), nn.PixelShuffle(2)),
        )
        self.quantizer = layer()  # last, so that the other weights start alike for every layer

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean squared error, the codes, and the quantizer's loss."""
        quantized, indices, loss = self.quantizer(self.encoder(images))
        return nn.functional.mse_loss(self.decoder(quantized), images), indices, loss


def train(model: Autoencoder, images: Tensor, steps: int, seed: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    order = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        error, _, loss = model(images[torch.randint(len(images), (BATCH,), generator=order)])
        optimizer.zero_grad()
        (error + loss).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(model: Autoencoder, images: Tensor) -> tuple[float, int, float]:
    """The error, the codes used and their perplexity. A chain's code is all its indices."""
    model.eval()
    errors, batches, _ = zip(*map(model, images.split(500)), strict=True)
    indices = torch.cat(batches).flatten(0, 2)
    shares = indices.unique(dim=0, return_counts=True)[1] / len(indices)
    perplexity = torch.special.entr(shares).sum().exp().item()
    return torch.stack(errors).mean().item(), len(shares), perplexity


def digits() -> Tensor:
    """scikit-learn's 1,797 images of 8 x 8."""
    from sklearn.datasets import load_digits

    return torch.from_numpy(load_digits().images).float().unsqueeze(1) / 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=KINDS)
    parser.add_argument("--data", choices=HELD_OUT, default="fashion-mnist")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="a run for each")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST_FOLDER)
    arguments = parser.parse_args()
    try:
        if arguments.data == "digits":
            images = digits()
        else:
            images = fashion_mnist(arguments.fashion_mnist).view(-1, 1, 28, 28)
    except UserError as error:
        parser.error(str(error))

    training, held_out = images.tensor_split([-HELD_OUT[arguments.data]])

    print(f"{'layer':16} {'error':>8} {'codes':>6} {'perplexity':>10} {'seconds':>8} {'seed':>5}")
    for name, seed in itertools.product(arguments.layers, arguments.seed):
        torch.manual_seed(seed)
        model, start = Autoencoder(LAYERS[name]), time.perf_counter()
        train(model, training, arguments.steps, seed)
        seconds = time.perf_counter() - start
        per_pixel, used, perplexity = evaluate(model, held_out)
        row = f"{name:16} {per_pixel:8.5f} {used:6} {perplexity:10.0f} {seconds:8.1f} {seed:5}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
