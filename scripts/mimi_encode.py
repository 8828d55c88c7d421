#!/usr/bin/env python3
"""Encodes audio with Mimi before and after vqcore.accelerate, and compares codes and times."""

import argparse
import copy
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vqcore
from vqcore.bench.datasets import voice
from vqcore.errors import UserError

PIECE_SECONDS = 10  # the encoder's activations grow with the length that it is given


class Run(NamedTuple):
    codes: Tensor  # (stages, frames)
    quantizer_seconds: float
    encoder_seconds: float  # with the quantizer's


def read_audio(path: Path) -> tuple[Tensor, int]:
    """The mean of the file's channels, and its sampling rate."""
    import soundfile

    try:
        with path.open("rb") as file:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise UserError(f"cannot read {path} as audio: {error.error_string}") from None
    audio = torch.from_numpy(samples).mean(1)
    if len(audio) == 0:
        raise UserError(f"{path} holds no samples")
    if not audio.isfinite().all():
        raise UserError(f"{path} holds samples that are not finite")
    return audio, rate


def resample(audio: Tensor, rate: int, new_rate: int) -> Tensor:
    from scipy.signal import resample_poly

    return torch.from_numpy(resample_poly(audio.numpy(), new_rate, rate)).float()


def load_mimi(name: str) -> Any:
    from transformers import MimiModel

    try:
        return MimiModel.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the model {name}: {error}") from None


@torch.inference_mode()
def encode(model: Any, pieces: tuple[Tensor, ...]) -> Run:
    quantize, quantizer_seconds = model.quantizer.encode, 0.0

    def timed_quantize(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal quantizer_seconds
        start = time.perf_counter()
        codes = quantize(*args, **kwargs)
        quantizer_seconds += time.perf_counter() - start
        return codes

    model.quantizer.encode = timed_quantize
    start = time.perf_counter()
    codes = [model.encode(piece[None, None]).audio_codes[0] for piece in pieces]
    encoder_seconds = time.perf_counter() - start
    del model.quantizer.encode
    return Run(torch.cat(codes, 1), quantizer_seconds, encoder_seconds)


def compare(model: Any, audio: Tensor, repeats: int) -> None:
    rate = model.config.sampling_rate
    pieces = audio.split(PIECE_SECONDS * rate)
    models = model, vqcore.accelerate(copy.deepcopy(model))
    for each in models:  # a first call is slower
        encode(each, (audio[:rate],))
    # In turns, so that a busy machine slows both alike.
    before, after = zip(*([encode(m, pieces) for m in models] for _ in range(repeats)), strict=True)

    same = before[0].codes == after[0].codes
    stages, frames = same.shape
    print(f"{len(audio) / rate:.2f} s of audio: {frames} frames of {stages} codes")
    print(f"codes that agree: {int(same.sum())} of {same.numel()} ({same.double().mean():.3%})")
    print(f"frames that agree in every code: {int(same.all(0).sum())} of {frames}")
    print(f"\n{f'threads: {torch.get_num_threads()}':14} {'before':>12} {'after':>12} {'ratio':>8}")
    for name, field in ("quantizer", "quantizer_seconds"), ("whole encoder", "encoder_seconds"):
        old, new = (min(getattr(run, field) for run in runs) for runs in (before, after))
        print(f"{name:14} {1e3 * old:9.1f} ms {1e3 * new:9.1f} ms {old / new:7.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("wav", nargs="?", type=Path, help="without one, a test signal is made")
    source.add_argument("--seconds", type=float, default=10, help="of the test signal")
    parser.add_argument("--model", default="kyutai/mimi", help="a name on the hub, or a folder")
    parser.add_argument("--repeats", type=int, default=3, help="the shortest time is reported")
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < math.inf or arguments.repeats < 1:
        parser.error("--seconds and --repeats must be positive")
    try:
        recording = read_audio(arguments.wav) if arguments.wav else None
        model = load_mimi(arguments.model)
        rate = model.config.sampling_rate
        audio = resample(*recording, rate) if recording else voice(arguments.seconds, rate)
    except UserError as error:
        parser.error(str(error))
    except ModuleNotFoundError as error:
        parser.error(f"{error.name} is missing. In vqcore's folder, run: pip install '.[bench]'")
    compare(model, audio, arguments.repeats)


if __name__ == "__main__":
    main()
