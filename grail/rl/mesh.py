"""The one device mesh: a rank's peers under each kind of parallelism."""

from collections.abc import Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from grail.rl.distributed import WorkerGroup, World
from grail.rl.mesh_shape import MeshShape

_Object = TypeVar("_Object")


class Mesh:
    """A rank's process groups. Making it is a collective."""

    def __init__(self, world: World, shape: MeshShape) -> None:
        self.world, self.shape = world, shape
        self.replica = world.rank // shape.replica_ranks
        # FSDP always has a group, and experts are dispatched beside one for tp, even of one rank.
        sizes = {"replica": shape.replicas, "pp": shape.pp, "fsdp": shape.fsdp, "tp": shape.tp}
        kept = ("fsdp", "tp") if shape.ep > 1 else ("fsdp",)
        dense = self._view({name: n for name, n in sizes.items() if n > 1 or name in kept})
        self.replicas, self.pp, self.fsdp, self.tp = (dense.get(name, World()) for name in sizes)
        if self.pp.mesh:  # stages talk in pairs, and NCCL's first use of a group needs all of it
            self.pp.all_reduce(torch.zeros(1, device=self.pp.mesh.device_type))
        self.cp = self.ep = self.expert_fsdp = World()
        if shape.cp > 1:
            rows = world.size // (shape.cp * shape.tp)
            self.cp = self._view({"row": rows, "cp": shape.cp, "tp": shape.tp})["cp"]
        if shape.ep > 1:
            stages, shards = shape.replicas * shape.pp, shape.stage_ranks // shape.ep
            experts = self._view({"stage": stages, "expert_fsdp": shards, "ep": shape.ep})
            self.ep, self.expert_fsdp = experts["ep"], experts["expert_fsdp"]

    @classmethod
    def of(cls, workers: WorkerGroup, shape: MeshShape) -> "Mesh":
        """Return a job's mesh of this shape. It is made once, since groups last as the job does."""
        known = _MESHES.setdefault(workers, {})
        if shape not in known:
            known[shape] = cls(workers.world, shape)
        return known[shape]

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    @property
    def reports(self) -> bool:
        """Whether this is the one rank that counts its share's tokens and loss."""
        return self.is_last_stage and self.cp.rank == self.tp.rank == 0

    def by_replica(self, value: float) -> list[list[float]]:
        """Return every rank's number, by replica."""
        values = self.world.all_gather(torch.tensor([value], dtype=torch.float64))
        return torch.cat(values).view(self.shape.replicas, -1).tolist()

    def scatter(self, shares: Sequence[_Object]) -> _Object:
        """Send each rank its own of rank 0's shares of a batch. Other ranks pass none."""
        ranks = range(self.world.size if shares else 0)
        return self.world.scatter([shares[self.shape.share_of(rank)] for rank in ranks])

    def _view(self, sizes: dict[str, int]) -> dict[str, World]:
        """Lay all ranks out as a grid, and return this rank's line along each dimension."""
        if self.world.mesh is None:
            return {}
        kind, names = self.world.mesh.device_type, tuple(sizes)
        grid: DeviceMesh = init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=names)
        return {name: World(grid[name]) for name in names}


_MESHES: WeakKeyDictionary[WorkerGroup, dict[MeshShape, Mesh]] = WeakKeyDictionary()
