"""Writing to a parameter that FSDP2 has sharded. No collective runs."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(value: object) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")  # slow to import, and FSDP2 has done so
    return tensors is not None and isinstance(value, tensors.DTensor)


def local_parts(tensor: Any, *wholes: Tensor) -> list[Tensor]:
    """This rank's part of `tensor`, which may be all of it, and the same part of each whole."""
    if not is_sharded(tensor):
        return [tensor, *(whole.to(tensor.device) for whole in wholes)]
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = tensor.device_mesh, tensor.placements
    parts = (distribute_tensor(whole, mesh, placements, src_data_rank=None) for whole in wholes)
    return [tensor.to_local(), *(part.to_local().to(tensor.device) for part in parts)]


def copy_whole(tensor: Tensor, whole: Tensor) -> None:
    local, part = local_parts(tensor, whole)
    local.copy_(part)


@torch.no_grad()
def write_moved_codes(shard: Tensor, before: Tensor, after: Tensor) -> None:
    """A method sees a gathered copy, which is thrown away and may be of lower precision."""
    moved = (after != before).any(-1, keepdim=True).expand_as(after).contiguous()
    local, codes, moved = local_parts(shard, after.detach(), moved)
    local.copy_(codes.where(moved, local))
