"""Trained layers of vector-quantize-pytorch, as ours."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vqcore.nn._residual_quantizer import ResidualQuantizer
from vqcore.nn._vector_quantizer import VectorQuantizer

# The arguments that have a counterpart here, with that library's defaults.
_CARRIED: dict[str, Any] = {
    "dim": None,
    "codebook_size": None,
    "codebook_dim": None,
    "num_quantizers": None,
    "heads": 1,
    "separate_codebook_per_head": False,
    "decay": 0.8,
    "commitment_weight": 1.0,
    "use_cosine_sim": False,
    "rotation_trick": None,
    "channel_last": True,
    "accept_image_fmap": False,
    "accept_3d_fmap": False,
    "ema_update": None,
    "learnable_codebook": False,
    "freeze_codebook": False,
    "threshold_ema_dead_code": 0,
    "dead_code_threshold_ratio": 0,
    "quantize_dropout": False,
    "sync_codebook": None,
}

# The state_dict has the outcome of these, or they tune a step that is done in another way here.
_SUPERSEDED = {
    "kmeans_init",
    "kmeans_iters",
    "sync_kmeans",
    "eps",
    "reset_cluster_size",
    "reset_cluster_size_ratio",
    "sample_codebook_temp",
}

# Any other argument is a feature that we lack, unless it is off: falsy, or as given here.
_OFF = {
    "codebook_diversity_temperature": 100,
    "directional_reparam_variance": 5e-3,
    "affine_param_batch_decay": 0.99,
    "affine_param_codebook_decay": 0.9,
    "quantize_dropout_multiple_of": 1,
    "return_zeros_for_masked_padding": True,
    "route_gradients_to_input": True,
}

_KNOWN_KEY = re.compile(
    r"project_(in|out)\.(weight|bias)|(layers\.\d+\.)?_codebook\.(initted|cluster_size|embed(_avg)?)"
)


def _our_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in arguments.items():
        is_on = value != _OFF[name] if name in _OFF else bool(value)
        if is_on and name not in _CARRIED and name not in _SUPERSEDED:
            raise ValueError(f"{name}={value!r} has no counterpart in vqcore")
    theirs = _CARRIED | dict(arguments)
    for name in "dim", "codebook_size":
        if not isinstance(theirs[name], int):
            raise ValueError(f"{name} must be one integer, got {theirs[name]!r}")
    if theirs["heads"] > 1 and not theirs["separate_codebook_per_head"]:
        raise ValueError("heads that share a codebook have no counterpart in vqcore")

    if theirs["freeze_codebook"]:
        update = "kmeans"
    elif theirs["learnable_codebook"]:
        update = "gradient"
    else:
        update = "kmeans" if theirs["ema_update"] is False else "ema"
    expires = theirs["threshold_ema_dead_code"] or theirs["dead_code_threshold_ratio"]
    rotates = theirs["rotation_trick"]
    options = {
        "dim": theirs["dim"],
        "codebook_size": theirs["codebook_size"],
        "codebook_dim": theirs["codebook_dim"] or theirs["dim"],
        "slices": theirs["heads"],
        "update": update,
        "decay": theirs["decay"],
        "warmup": False,
        "commitment_weight": theirs["commitment_weight"],
        "cosine": theirs["use_cosine_sim"],
        "rotation_trick": theirs["dim"] > 1 if rotates is None else rotates,
        "channels_first": theirs["accept_image_fmap"]
        or theirs["accept_3d_fmap"]
        or not theirs["channel_last"],
        "distributed": theirs["sync_codebook"] is not False,
    }
    if not expires:
        options["restart_after"] = None
    if theirs["num_quantizers"]:
        options["num_quantizers"] = theirs["num_quantizers"]
        options["quantizer_dropout"] = float(theirs["quantize_dropout"])
    return options


def _our_state(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for key in state_dict:
        if not _KNOWN_KEY.fullmatch(key):
            raise ValueError(f"the state_dict's {key} has no counterpart in vqcore")
    state = {key: value for key, value in state_dict.items() if key.startswith("project_")}
    for key, codes in state_dict.items():
        if key.endswith("embed"):
            theirs = key.removesuffix("embed")
            ours = theirs.removesuffix("_codebook.").replace("layers.", "stages.")
            started = state_dict[theirs + "initted"].bool()
            counts = state_dict[theirs + "cluster_size"].squeeze(0) * started
            state[ours + "codebook"] = codes.squeeze(0)
            state[ours + "recent_counts"] = counts
            state[ours + "ema_weights"] = counts.where(counts > 0, 1)
            state[ours + "idle_steps"] = torch.zeros_like(counts, dtype=torch.int64)
            state[ours + "rows_needed"] = ~started * codes.shape[1]
    return state


def from_vector_quantize_pytorch(
    state_dict: Mapping[str, Tensor], **arguments: Any
) -> VectorQuantizer | ResidualQuantizer:
    """A module with the codes of that library's `VectorQuantize` or `ResidualVQ`.

    `arguments` are those that the layer was built with, which its `state_dict` does not record.
    What cannot be carried over is a ValueError that names it.
    """
    options, state = _our_options(arguments), _our_state(state_dict)
    module = (ResidualQuantizer if "num_quantizers" in options else VectorQuantizer)(**options)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            f"the state_dict is not of a layer with these arguments. {error}"
        ) from None
    return module
