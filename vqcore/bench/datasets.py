"""The data sets of the benchmarks, in float32.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research); distilgpt2 is by Hugging Face.
"""

import gzip
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vqcore.errors import UserError

FASHION_MNIST_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # where Debian puts it
_IMAGES_FILE = "train-images-idx3-ubyte.gz"
_IDX_HEADER_BYTES = 16


def fashion_mnist(folder: Path = FASHION_MNIST_FOLDER) -> Tensor:
    """The training images, (60000, 784), in [0, 1]."""
    path = folder / _IMAGES_FILE
    if not path.is_file():
        raise UserError(
            f"{path} is missing: install Debian's dataset-fashion-mnist, "
            "or give the folder that holds that file with --fashion-mnist"
        )
    try:
        pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
        images = pixels[_IDX_HEADER_BYTES:].reshape(-1, 28 * 28)
    except (OSError, EOFError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    return torch.from_numpy(images.astype(np.float32)).div_(255)


def patches(
    folder: Path = FASHION_MNIST_FOLDER, height: int = 8, width: int = 8, images: int | None = None
) -> Tensor:
    """Nine from each image of Fashion-MNIST, or from each of its first `images`."""
    pixels = fashion_mnist(folder)[:images].view(-1, 28, 28)
    return (
        pixels.unfold(1, height, 8)[:, :3].unfold(2, width, 8)[:, :, :3].reshape(-1, height * width)
    )


def distilgpt2_embeddings() -> Tensor:
    """The token embeddings, (50257, 768). The first call downloads 353 MB."""
    from safetensors import safe_open

    try:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except (ImportError, OSError) as error:
        raise UserError(f"cannot fetch distilbert/distilgpt2: {error}") from error
    with safe_open(path, framework="pt") as weights:
        return weights.get_tensor("transformer.wte.weight").clone()


def voice(seconds: float, rate: int) -> Tensor:
    """Something like a voice: a gliding pitch with overtones, in syllables, over faint noise."""
    t = torch.arange(math.ceil(seconds * rate), dtype=torch.float64) / rate
    pitch = 160 + 50 * torch.sin(4.4 * t) + 30 * torch.sin(0.37 * t)
    phase = 2 * math.pi * pitch.cumsum(0) / rate
    tones = sum(torch.sin(n * phase) * torch.cos(0.9 * n * t) / n for n in range(1, 13))
    noise = torch.randn(len(t), generator=torch.Generator().manual_seed(0))
    return (0.15 * tones * torch.sin(9.7 * t).abs() + 0.003 * noise).float()


def npy_file(path: Path) -> Tensor:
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
    x = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
    if not x.isfinite().all():
        raise UserError(f"{path} holds a value that is not finite in float32")
    return x
