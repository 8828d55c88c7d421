#!/usr/bin/env python3
"""Trains one small image VQ-VAE with each of several quantizers, and compares their errors."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vqcore.bench.datasets import FASHION_MNIST_FOLDER, fashion_mnist
from vqcore.errors import UserError
from vqcore.nn import FiniteScalarQuantizer, LookupFreeQuantizer, ResidualQuantizer, VectorQuantizer

DIM = 32
STAGES = 2
GRID = 4
HELD_OUT = {"fashion-mnist": 5000, "digits": 297}


def library(codes: int, stages: int = 1) -> nn.Module:
    """vector-quantize-pytorch, with its k-means start and its expiry of dead codes."""
    from vector_quantize_pytorch import ResidualVQ, VectorQuantize

    options: dict[str, Any] = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1}
    if stages == 1:
        return VectorQuantize(dim=DIM, codebook_size=codes, **options)
    return ResidualVQ(dim=DIM, codebook_size=codes, num_quantizers=stages, **options)


def fsq(codes: int) -> nn.Module:
    """Levels of 8 and 4, whose product is `codes`."""
    bits = codes.bit_length() - 1
    digits = (bits + 2) // 3
    return FiniteScalarQuantizer([2 ** ((bits + i) // digits) for i in range(digits)], dim=DIM)


LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "vector": lambda codes: VectorQuantizer(DIM, codes),
    "fsq": fsq,
    "lfq": lambda codes: LookupFreeQuantizer(codes, dim=DIM),
    "residual": lambda codes: ResidualQuantizer(DIM, codes, STAGES),
    "library-vector": library,
    "library-residual": lambda codes: library(codes, STAGES),
}


class Autoencoder(nn.Module):
    """Each of an image's GRID x GRID patches becomes one position."""

    def __init__(self, layer: str, codes: int, side: int) -> None:
        super().__init__()
        self.patches, pixels = nn.PixelUnshuffle(side // GRID), (side // GRID) ** 2
        self.encoder = nn.Sequential(nn.Linear(pixels, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.decoder = nn.Sequential(nn.Linear(DIM, 64), nn.ReLU(), nn.Linear(64, pixels))
        self.quantizer = LAYERS[layer](
            codes
        )  # last, so that the other weights start alike for every layer

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean squared error, the codes, and the quantizer's loss."""
        patches = self.patches(images).flatten(2).mT  # (batch, positions, pixels)
        quantized, indices, loss = self.quantizer(self.encoder(patches))
        return nn.functional.mse_loss(self.decoder(quantized), patches), indices, loss.sum()


@torch.no_grad()
def evaluate(model: Autoencoder, images: Tensor) -> tuple[float, int]:
    """The error, and the codes in use. Of a chain, those of its first stage count."""
    errors, batches, _ = zip(*map(model.eval(), images.split(500)), strict=True)
    first_stage = torch.atleast_3d(torch.cat(batches))[..., 0]
    return torch.stack(errors).mean().item(), len(first_stage.unique())


def train(layer: str, seed: int, images: Tensor, arguments: argparse.Namespace) -> Tensor:
    """What `evaluate` gives after each of the numbers of steps."""
    training, held_out = images.tensor_split([-HELD_OUT[arguments.data]])
    torch.manual_seed(seed)
    model = Autoencoder(layer, arguments.codes, images.shape[-1])
    order = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), arguments.learning_rate, fused=True)
    results = []
    for step in range(1, max(arguments.steps) + 1):
        batch = training[torch.randint(len(training), (arguments.batch_size,), generator=order)]
        error, _, loss = model.train()(batch)
        optimizer.zero_grad()
        (error + loss).backward()
        optimizer.step()
        if step in arguments.steps:
            results.append(evaluate(model, held_out))
    return torch.tensor(results)


def digits() -> Tensor:
    """scikit-learn's 1,797 images of 8 x 8."""
    from sklearn.datasets import load_digits

    return torch.from_numpy(load_digits().images).float().unsqueeze(1) / 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=["vector", "fsq", "lfq"])
    parser.add_argument("--data", choices=HELD_OUT, default="fashion-mnist")
    parser.add_argument("--codes", type=int, choices=[2**n for n in range(1, 17)], default=256)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, nargs="+", default=[400], help="a result after each")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="a run for each")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST_FOLDER)
    arguments = parser.parse_args()
    try:
        if arguments.data == "digits":
            images = digits()
        else:
            images = fashion_mnist(arguments.fashion_mnist).view(-1, 1, 28, 28)
    except UserError as error:
        parser.error(str(error))

    print(f"{'layer':16} {'steps':>6} {'codes':>6} {'error':>8}  each seed's error")
    for layer in arguments.layers:
        runs = torch.stack([train(layer, seed, images, arguments) for seed in arguments.seeds], 2)
        for steps, (errors, used) in zip(sorted(set(arguments.steps)), runs, strict=True):
            each = " ".join(f"{error:.5f}" for error in errors)
            print(
                f"{layer:16} {steps:6} {used.mean():6.0f} {errors.mean():8.5f}  {each}", flush=True
            )


if __name__ == "__main__":
    main()
