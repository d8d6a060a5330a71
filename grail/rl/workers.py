"""Starting the ranks of one host, or joining those that `torchrun` started.

Run as a module, this is a rank that rank 0 started. It holds no wallet, and ends with its parent.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.protocol.errors import ConfigError, OutageError
from grail.rl.distributed import WorkerGroup, World
from grail.rl.learner import Learner
from grail.rl.scorer import Scorer
from grail.runtime import signals
from grail.runtime.process import Child, end_with_parent, python_module
from grail.runtime.threads import in_background

_SILENCE = timedelta(minutes=30)  # after which a rank counts as dead


def open_workers(device: DeviceConfig, size: int) -> AbstractContextManager[WorkerGroup]:
    """Be rank 0: of `torchrun`'s ranks if it started us, and else of `size` on this host."""
    device, on_host = device.activate(), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if on_host % device.gpus_per_model:
        raise ConfigError(
            f"GRAIL_GPUS_PER_MODEL={device.gpus_per_model} does not divide the {on_host} ranks of "
            "this host, over whose GPUs the verifier's weights are spread: change one of them"
        )
    return _joined(device, "env://") if _is_under_torchrun() else _launched(device, size)


def is_follower() -> bool:
    """Return whether `torchrun`, which runs one command as every rank, made us another than 0."""
    return _is_under_torchrun() and int(os.environ["RANK"]) > 0


def follow(device: DeviceConfig, address: str = "env://") -> None:
    """Be another rank than 0, and repeat its calls of learner and scorer until it stops."""
    with _joined(device.activate(), address) as workers:
        signals.ignore(*signals.STOP_SIGNALS)
        learner, scorer = None, Scorer(workers, LanguageModel(workers.device))
        for name, args, kwargs in workers.commands():
            with suppress(OutageError):  # rank 0 has it too, and acts on it
                if name == Learner.__name__:
                    learner = None  # a device may not have room for two
                    learner = Learner(workers, *args, **kwargs)
                elif name == Scorer.__name__:
                    scorer.score(*args, **kwargs)
                elif name == WorkerGroup.free_memory.__name__:
                    workers.free_memory()
                else:
                    getattr(learner, name)(*args, **kwargs)


def _is_under_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def _joined(device: DeviceConfig, address: str) -> Iterator[WorkerGroup]:
    """Join as the rank that `torchrun`'s variables say we are."""
    rank, local_rank, size = (int(os.environ[n]) for n in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    workers = WorkerGroup(_own_device(device, local_rank))
    with _process_group(workers, address, rank, size), nullcontext() if rank else workers.leading():
        yield workers


@contextmanager
def _launched(device: DeviceConfig, size: int) -> Iterator[WorkerGroup]:
    if size == 1:
        yield WorkerGroup(device)
        return
    first = device.torch_device.index or 0
    if device.device != "cpu" and first + size > torch.cuda.device_count():
        raise ConfigError(
            f"{size} ranks need a GPU each, from cuda:{first}: lower GRAIL_DIST_NPROC"
        )
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    workers, ending = WorkerGroup(_own_device(device, 0)), threading.Event()

    def watch(child: Child, rank: int) -> None:
        status = child.wait()
        if not ending.is_set():
            workers.abort(f"rank {rank} ended with status {status}, so the job cannot go on")

    with ExitStack() as stack:
        address = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/rendezvous"
        command = python_module(__name__, device.model_dump_json(), address)
        for rank in range(1, size):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
            child = Child(command, env=os.environ | place)
            stack.callback(child.stop)
            in_background(partial(watch, child, rank))
        stack.callback(ending.set)  # should joining fail
        stack.enter_context(_process_group(workers, address, 0, size))
        stack.enter_context(workers.leading())
        stack.callback(ending.set)
        yield workers


@contextmanager
def _process_group(workers: WorkerGroup, address: str, rank: int, size: int) -> Iterator[None]:
    device = workers.device.torch_device
    if is_cuda := device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if is_cuda else "gloo"
    dist.init_process_group(backend, address, _SILENCE, size, rank)
    try:
        workers.world = World(DeviceMesh.from_group(dist.GroupMember.WORLD, device.type))  # type: ignore[arg-type]
        yield
    finally:
        if not workers.failure:
            dist.destroy_process_group()


def _own_device(device: DeviceConfig, local_rank: int) -> DeviceConfig:
    if device.device == "cpu":
        return device
    return device.on(f"cuda:{(device.torch_device.index or 0) + local_rank}")


if __name__ == "__main__":
    end_with_parent()
    follow(DeviceConfig.model_validate_json(sys.argv[1]), sys.argv[2])
