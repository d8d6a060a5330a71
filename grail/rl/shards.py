"""Master weights that are spread over a mesh: who holds what, their gradients, and the whole."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from grail.rl.distributed import local
from grail.rl.mesh import Mesh
from grail.rl.split_model import SplitModel


def local_slices(master: Any) -> tuple[slice, ...]:
    """Return where this rank's part of a `DTensor` lies in the whole."""
    [chunk] = master.__create_chunk_list__()
    return tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def copies_in(model: SplitModel) -> frozenset[str]:
    """Name the parameters of which an earlier rank of the replica holds the same part."""
    mesh = model.mesh
    return frozenset(
        name
        for name, master in model.module.named_parameters()
        if (mesh.tp.rank and _is_whole_under_tp(master))
        or (name == model.tied and not mesh.is_first_stage)
    )


def finish_gradients(model: SplitModel, masters: Mapping[str, Any]) -> None:
    """Do the sums that no backward pass does, so that each rank has its part of one gradient."""
    mesh = model.mesh
    for name, master in masters.items():
        if master.grad is None:
            continue
        gradient = local(master.grad).mul_(master.device_mesh.size(0))  # FSDP took the mean
        if mesh.tp.size > 1 and _is_whole_under_tp(master):
            # Those that should be equal already take their mean, or rounding would part the copies.
            total = mesh.tp.all_reduce(gradient.to(model.device))
            gradient.copy_(total if name in model.partial else total / mesh.tp.size)
        if mesh.pp.size > 1 and name == model.tied:  # the first stage and the last each hold it
            other = mesh.pp.size - 1 - mesh.pp.rank
            gradient.add_(mesh.pp.swap(gradient.to(model.device), other).to(gradient.device))


def gather_on_host(
    masters: Mapping[str, Tensor], mesh: Mesh, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the first replica's whole tensors on rank 0. A device holds one of them at a time."""
    is_sender = mesh.world.rank % mesh.shape.stage_ranks == 0 and not mesh.replica
    listed = [(name, master.shape) for name, master in masters.items()] if is_sender else []
    tensors: dict[str, Tensor] = {}
    for sender, entries in enumerate(mesh.world.all_gather_objects(listed)):
        is_own_stage = sender == mesh.world.rank - mesh.world.rank % mesh.shape.stage_ranks
        for name, shape in entries:
            if is_own_stage:
                whole = masters[name].detach()
                if isinstance(whole, DTensor):
                    whole = whole.to(device, dtype).full_tensor()  # type: ignore[attr-defined]
                if mesh.world.rank == 0:
                    tensors[name] = whole.to("cpu", dtype)
                elif is_sender:
                    dist.send(whole.cpu().contiguous(), 0)
            elif mesh.world.rank == 0:
                dist.recv(tensors.setdefault(name, torch.empty(shape, dtype=dtype)), sender)
    return tensors


def _is_whole_under_tp(master: Any) -> bool:
    """A master's mesh has FSDP's dimension, and a second only if tp or ep has a rule for it."""
    return all(placement.is_replicate() for placement in master.placements[1:])
