"""Starting the ranks of one host, or joining those that `torchrun` started."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from grail.model.device import Placement
from grail.protocol.errors import ConfigError
from grail.trainer.learning.ranks import SILENCE, Ranks
from grail.trainer.learning.team import Team


@contextmanager
def joined(placement: Placement, address: str = "env://") -> Iterator[Ranks]:
    """As the rank that `torchrun`'s variables say we are."""
    team = Team(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    ranks = Ranks(_on_own_device(placement, int(os.environ["LOCAL_RANK"])), team)
    with _process_group(ranks, address), nullcontext() if team.rank else ranks.leading():
        yield ranks


@contextmanager
def launched(placement: Placement, size: int) -> Iterator[Ranks]:
    """As rank 0 of `size` ranks on this host."""
    if size == 1:
        yield Ranks(placement)
        return
    first = placement.device.index or 0
    if placement.device.type == "cuda" and first + size > torch.cuda.device_count():
        raise ConfigError(
            f"{size} ranks need a GPU each, from cuda:{first}: lower GRAIL_DIST_NPROC"
        )
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    with ExitStack() as stack:
        address = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/rendezvous"
        ranks, ending = Ranks(_on_own_device(placement, 0), Team(0, size)), threading.Event()
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", "grail.trainer.learning.follower", address]
            command += [str(placement.device), str(placement.dtype), str(placement.threads or 0)]
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
            process = subprocess.Popen(command, env=os.environ | place, stdin=subprocess.PIPE)
            stack.enter_context(process)  # its input closes when we end, and it ends with that
            threading.Thread(
                target=_watch, args=(ranks, process, rank, ending), daemon=True
            ).start()
        stack.callback(ending.set)
        stack.enter_context(_process_group(ranks, address))
        stack.enter_context(ranks.leading())
        stack.callback(ending.set)
        yield ranks


@contextmanager
def _process_group(ranks: Ranks, address: str) -> Iterator[None]:
    is_cuda, team = ranks.placement.device.type == "cuda", ranks.team
    if is_cuda:
        torch.cuda.set_device(ranks.placement.device)
    backend = "cpu:gloo,cuda:nccl" if is_cuda else "gloo"
    dist.init_process_group(backend, address, SILENCE, team.size, team.rank)
    try:
        yield
    finally:
        if not ranks.failure:
            dist.destroy_process_group()


def _on_own_device(placement: Placement, local_rank: int) -> Placement:
    if placement.device.type == "cpu":
        return placement
    return replace(
        placement, device=torch.device("cuda", (placement.device.index or 0) + local_rank)
    )


def _watch(
    ranks: Ranks, process: subprocess.Popen[bytes], rank: int, ending: threading.Event
) -> None:
    status = process.wait()
    if not ending.is_set():
        ranks.abort(f"rank {rank} ended with status {status}, so the job cannot go on")
