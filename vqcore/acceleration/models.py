"""Finds the known quantizers in a model, and patches all of them or none."""

from typing import TypeVar

from torch import nn

from vqcore.acceleration.compatibility import check_library, check_module, is_instance
from vqcore.acceleration.dac import DacPatch
from vqcore.acceleration.encodec import EncodecPatch
from vqcore.acceleration.mimi import MimiPatch
from vqcore.acceleration.patch import Patch
from vqcore.acceleration.vq_model import VQModelPatch

KINDS: tuple[type[Patch], ...] = (MimiPatch, EncodecPatch, DacPatch, VQModelPatch)

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes the quantizers inside `model` search with vqcore, in place, and returns `model`.

    It knows those of transformers' MimiModel, EncodecModel and DacModel and of diffusers'
    VQModel, at any depth. Each then picks the code that a float64 brute force would. Classes and
    `state_dict` stay as they were. A model with no known quantizer, or with one that has been
    altered, is a ValueError and is left untouched.

    Each call reads the codes afresh, so a write to them takes effect at once.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}. "
            "For a pipeline, pass the model that it holds"
        )
    found = [
        (path, module, kind)
        for path, module in model.named_modules(prefix=type(model).__name__)
        for kind in KINDS
        if is_instance(module, kind.source, kind.class_name)
    ]
    if not found:
        raise ValueError(
            f"{type(model).__name__} holds no quantizer that vqcore knows. "
            f"It knows those of {', '.join(kind.model_name for kind in KINDS)}"
        )
    for kind in dict.fromkeys(kind for _, _, kind in found):
        check_library(kind)
    for path, module, kind in found:
        check_module(kind, module, path)

    for _, module, kind in found:
        (Patch.of(module) or kind(module).install()).refresh()
    return model
