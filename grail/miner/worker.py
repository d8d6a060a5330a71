"""One proof worker: a subprocess that keeps its model, and is replaced if it dies."""

import logging
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from threading import Lock

from grail.miner.proof import Proof, ProofJob
from grail.model.device import Placement
from grail.protocol.errors import GrailError

_JOB_TIMEOUT_SECONDS = 900  # with room for loading a large model
_ATTEMPTS = 3

log = logging.getLogger(__name__)


class WorkerError(GrailError):
    """One job killed or hung its worker again and again."""


class Worker:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._lock = Lock()
        self._closed = False
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def run(self, job: ProofJob | Path) -> list[Proof]:
        """A path is a checkpoint to load."""
        for _ in range(_ATTEMPTS):
            try:
                return self._ask(job)
            except (EOFError, OSError):
                self._replace()
        raise WorkerError(
            f"the proof worker on {self._placement.device} failed {_ATTEMPTS} times on one job: "
            "see its error above, and check the device's memory"
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()

    def _ask(self, job: ProofJob | Path) -> list[Proof]:
        self._pipe.send(job)
        if not self._pipe.poll(_JOB_TIMEOUT_SECONDS):
            raise TimeoutError
        reply: list[Proof] | GrailError = self._pipe.recv()
        if isinstance(reply, GrailError):
            raise reply
        return reply

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "grail.miner.proof_worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # closes when we end, however that happens
            )
        with suppress(OSError):  # the first job finds out
            self._pipe.send(self._placement)

    def _replace(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerError("the proof workers were stopped")
            log.warning("the proof worker on %s died: replacing it", self._placement.device)
            self._kill()
            self._pipe.close()
            self._start()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
