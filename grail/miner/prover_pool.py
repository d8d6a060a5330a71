"""The proof workers, the queue before them, and the batcher that feeds it."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from threading import Condition
from typing import Protocol

from grail.miner.prover import ProofJob, ProofResult, run_job
from grail.model.device import DeviceConfig
from grail.proof.worker import ProofWorker
from grail.protocol.episode import Call
from grail.runtime.loop import settle
from grail.runtime.threads import in_background

_LEAST_TOKENS = 1024  # in a batch: enough to fill a GPU, and little to be left for the drain
_PROMPTS_WORTH = 8  # each batch computes the prompt again, so it must be this much longer

_Queued = tuple[int, ProofJob | Path, Future[list[ProofResult]]]


class Prover(Protocol):
    """What the pool asks of a worker."""

    @property
    def pid(self) -> int: ...

    def run(self, job: ProofJob | Path) -> list[ProofResult]:
        """Prove a job's calls. A path is a checkpoint to load."""

    def close(self) -> None:
        """Stop for good, even in mid-job."""


class _WorkerProver:
    """A prover in a child process."""

    def __init__(self, device: DeviceConfig) -> None:
        self._worker = ProofWorker(device)

    @property
    def pid(self) -> int:
        return self._worker.pid

    def run(self, job: ProofJob | Path) -> list[ProofResult]:
        return self._worker.run(partial(run_job, job=job))

    def close(self) -> None:
        self._worker.close()


class ProverPool:
    """One worker for each device. Low group numbers go first, since credit ends at a gap."""

    def __init__(
        self,
        devices: Sequence[DeviceConfig],
        start: Callable[[DeviceConfig], Prover] = _WorkerProver,
    ) -> None:
        self._changed = Condition()
        self._start = start
        self._jobs: list[_Queued] = []
        self._devices: Sequence[DeviceConfig] = ()
        self._workers: list[Prover] = []
        self._loads: list[list[_Queued]] = []
        self.use(devices)

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def load(self, folder: Path) -> list[Future[list[ProofResult]]]:
        """Have every worker load a checkpoint now, while the engine makes its first groups."""
        return [self._put(queue, 0, folder) for queue in self._loads]

    def submit(self, job: ProofJob, group: int = 0) -> Future[list[ProofResult]]:
        """Queue a job by its group's number. Cancelling the future withdraws it."""
        return self._put(self._jobs, group, job)

    def use(self, devices: Sequence[DeviceConfig]) -> None:
        """Have a worker on each of these devices from now on, and no other."""
        if list(devices) == list(self._devices):
            return
        self.close()
        self._devices, self._loads = devices, [[] for _ in devices]
        self._workers = workers = [self._start(device) for device in devices]
        for worker, loads in zip(workers, self._loads, strict=True):
            in_background(partial(self._serve, workers, worker, loads))

    def close(self) -> None:
        """Cancel the jobs that wait, and stop the workers."""
        with self._changed:
            workers, queues = self._workers, [self._jobs, *self._loads]
            self._devices, self._workers, self._jobs, self._loads = (), [], [], []
            self._changed.notify_all()
        for _, _, future in chain(*queues):
            future.cancel()
        for worker in workers:
            worker.close()

    def _put(
        self, queue: list[_Queued], group: int, job: ProofJob | Path
    ) -> Future[list[ProofResult]]:
        future: Future[list[ProofResult]] = Future()
        with self._changed:
            queue.append((group, job, future))
            queue.sort(key=lambda item: item[0])
            self._changed.notify_all()
        return future

    def _serve(self, team: list[Prover], worker: Prover, loads: list[_Queued]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: team is not self._workers or loads or self._jobs)
                if team is not self._workers:
                    return
                _, job, future = (loads or self._jobs).pop(0)
            settle(partial(worker.run, job), future)


class ProofBatcher:
    """Proves a group's calls in batches, as they finish.

    A group ends with its longest completion, long after most of its tokens exist. Waiting for that
    would leave the provers idle early in a window, and swamp them at its end.
    """

    def __init__(self, pool: ProverPool, job: ProofJob, group: int) -> None:
        """`job` has all but the calls."""
        self._pool, self._job, self._group = pool, job, group
        self._waiting: dict[int, Call] = {}
        self._sent: list[tuple[list[int], Future[list[ProofResult]]]] = []

    def add(self, slot: int, call: Call) -> None:
        """Take a slot's call, and send a batch if there are enough tokens for one."""
        self._waiting[slot] = call
        tokens = sum(len(each.completion) for each in self._waiting.values())
        if tokens >= max(_LEAST_TOKENS, _PROMPTS_WORTH * len(call.prompt)):
            self.flush()

    def flush(self) -> None:
        """Send the calls that wait, however few."""
        if waiting := self._waiting:
            job, self._waiting = replace(self._job, calls=list(waiting.values())), {}
            self._sent.append((list(waiting), self._pool.submit(job, self._group)))

    async def results(self) -> list[ProofResult]:
        """Wait for the batches that were sent, and return their results by slot."""
        by_slot: dict[int, ProofResult] = {}
        for slots, future in self._sent:
            by_slot.update(zip(slots, await asyncio.wrap_future(future), strict=True))
        return [by_slot[slot] for slot in sorted(by_slot)]

    def close(self) -> None:
        """Withdraw the batches that no worker has begun."""
        for _, future in self._sent:
            future.cancel()
