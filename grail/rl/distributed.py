"""The ranks of a job: their collectives, and how rank 0 has the others repeat its calls."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from grail.model.device import DeviceConfig, FreeMemory
from grail.protocol.errors import GrailError, OutageError
from grail.runtime.signals import interrupt_main_thread
from grail.runtime.threads import every

_PING_SECONDS = 60
_LAST_SECONDS = 20  # for rank 0 to end by itself, once another has

_Object = TypeVar("_Object")

log = logging.getLogger(__name__)


class RankError(GrailError):
    """A rank has failed, so the job cannot go on."""


@dataclass(frozen=True)
class World:
    """A rank's place among all ranks, or some. Alone, it needs no mesh and no process group."""

    mesh: DeviceMesh | None = None

    @property
    def rank(self) -> int:
        return 0 if self.mesh is None else self.mesh.get_local_rank()

    @property
    def size(self) -> int:
        return 1 if self.mesh is None else self.mesh.size()

    @property
    def group(self) -> Any:
        return None if self.mesh is None else self.mesh.get_group()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def totals(self, *values: float) -> list[float]:
        """Sum each number over the ranks."""
        return self.all_reduce(torch.tensor(values, dtype=torch.float64)).tolist()

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's tensor. They must all have one shape."""
        if self.size == 1:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, self.group)
        return parts

    def all_gather_objects(self, own: _Object) -> list[_Object]:
        """Return every rank's object."""
        parts = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, own, self.group)
        return parts

    def scatter(self, parts: Sequence[_Object]) -> _Object:
        """Return this rank's own of the first rank's parts. Other ranks' are not read."""
        if self.size == 1:
            return parts[0]
        box: list[Any] = [None]
        dist.scatter_object_list(box, list(parts) or None, group=self.group, group_src=0)
        own: _Object = box[0]
        return own

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send `tensor[n]` to rank n, and return what each has sent here. It has a gradient."""
        received: Tensor = wait_tensor(
            all_to_all_single_autograd(tensor.contiguous(), None, None, self.group)
        )
        return received

    def swap(self, tensor: Tensor, rank: int) -> Tensor:
        """Trade a tensor for the like one of another rank."""
        theirs = torch.empty_like(tensor)
        peer: dict[str, Any] = {"group": self.group, "group_peer": rank}
        transfers = [dist.P2POp(dist.isend, tensor, **peer), dist.P2POp(dist.irecv, theirs, **peer)]
        for transfer in dist.batch_isend_irecv(transfers):
            transfer.wait()
        return theirs


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


class WorkerGroup:
    """Keeps the ranks in step. Rank 0 alone decides what to do, and broadcasts each command."""

    def __init__(self, device: DeviceConfig) -> None:
        self.device = device  # this rank's
        self.world = World()  # until it has joined the others
        self.failure: str | None = None
        self.is_busy = False  # with a command, for which another thread's would have to wait
        self._lock = threading.RLock()

    @contextmanager
    def together(self, *command: object) -> Iterator[None]:
        """Have the other ranks run `command` while this one runs the block."""
        with self._lock:
            if self.failure:
                raise RankError(self.failure)
            was_busy, self.is_busy = self.is_busy, self.is_busy or bool(command)
            try:
                if self.world.size > 1 and self.world.rank == 0:
                    _broadcast(command)
                yield
            except OutageError:
                raise
            except BaseException as error:
                if self.world.size == 1:
                    raise
                # The ranks are no longer in step, so nothing more can be done together.
                self.failure = self.failure or f"a rank failed: {error!r:.400}"
                if isinstance(error, RuntimeError):
                    raise RankError(self.failure) from error
                raise
            finally:
                self.is_busy = was_busy

    def free_memory(self) -> tuple[FreeMemory, int]:
        """Return the least that any rank has free, and the number of their hosts."""
        with self.together(WorkerGroup.free_memory.__name__, (), {}):
            own = (socket.gethostname(), FreeMemory.of(self.device))
            hosts, free = zip(*self.world.all_gather_objects(own), strict=True)
        fullest = min(free, key=lambda each: each.on_device)
        return replace(fullest, on_host=min(each.on_host for each in free)), len(set(hosts))

    def commands(self) -> Iterator[tuple[Any, ...]]:
        """On another rank, yield rank 0's commands until it stops leading."""
        while (command := _broadcast()) != ("close",):
            if command:  # a ping is empty
                yield command
        _wait_for_all_to_close()

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On rank 0, ping the others, so that either side notices if the other's host vanishes."""
        try:
            with every(_PING_SECONDS, self._ping):
                yield
        finally:
            with suppress(RankError), self.together("close"):
                was_joined = self.world.size > 1
                self.world = World()  # a thread that still verifies is alone from now on
                if was_joined:
                    _wait_for_all_to_close()

    def abort(self, why: str) -> None:
        """End this process, from any thread. A collective that hangs would never see a signal."""
        self.failure = self.failure or why
        log.error("%s", self.failure)
        interrupt_main_thread()
        time.sleep(_LAST_SECONDS)
        os._exit(1)

    def _ping(self) -> None:
        try:
            with self.together():
                pass
        except RankError as error:
            self.abort(str(error))


def _wait_for_all_to_close() -> None:
    """A rank that leaves resets its sockets, so the last message may be lost. This one can be."""
    with suppress(RuntimeError):
        dist.all_reduce(torch.zeros(1))


def _broadcast(command: object = None) -> Any:
    box: list[Any] = [command]
    dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
    return box[0]
