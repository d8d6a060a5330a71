"""The queue before the proof workers. Low group numbers go first, since credit ends at a gap."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Condition, Thread
from typing import Protocol

from grail.miner.proof import Proof, ProofJob
from grail.miner.worker import Worker
from grail.model.device import Placement

_Item = tuple[int, ProofJob | Path, Future[list[Proof]]]


class Prover(Protocol):
    @property
    def pid(self) -> int: ...

    def run(self, job: ProofJob | Path) -> list[Proof]: ...

    def close(self) -> None: ...


class Provers:
    def __init__(
        self, placements: Sequence[Placement], start: Callable[[Placement], Prover] = Worker
    ) -> None:
        self._changed = Condition()
        self._closed = False
        self._jobs: list[_Item] = []
        self._workers = [start(placement) for placement in placements]
        self._loads: list[list[_Item]] = [[] for _ in placements]
        for own in zip(self._workers, self._loads, strict=True):
            Thread(target=self._serve, args=own, name="prover", daemon=True).start()

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def load(self, folder: Path) -> list[Future[list[Proof]]]:
        """Have every worker load a checkpoint now, while the engine makes its first groups."""
        return [self._put(queue, 0, folder) for queue in self._loads]

    def submit(self, job: ProofJob, rank: int = 0) -> Future[list[Proof]]:
        return self._put(self._jobs, rank, job)

    def discard_waiting(self) -> None:
        with self._changed:
            while self._jobs:
                self._jobs.pop()[2].cancel()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self.discard_waiting()
        for worker in self._workers:
            worker.close()

    def _put(self, queue: list[_Item], rank: int, job: ProofJob | Path) -> Future[list[Proof]]:
        future: Future[list[Proof]] = Future()
        with self._changed:
            queue.append((rank, job, future))
            queue.sort(key=lambda item: item[0])
            self._changed.notify_all()
        return future

    def _serve(self, worker: Prover, loads: list[_Item]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or loads or self._jobs)
                if self._closed:
                    return
                _, job, future = (loads or self._jobs).pop(0)
            try:
                future.set_result(worker.run(job))
            except BaseException as error:  # noqa: BLE001 (the future raises it)
                future.set_exception(error)
