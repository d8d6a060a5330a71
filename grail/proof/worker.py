"""A child process that holds a model on one device, and runs a miner's or a validator's passes.

It never holds the wallet, and ends with its parent.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from signal import Signals
from threading import Lock
from typing import TypeVar

import torch

from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.protocol.errors import GrailError
from grail.runtime import signals
from grail.runtime.process import Child, end_with_parent, python_module

_JOB_TIMEOUT_SECONDS = 900  # with room for loading a large model
_ATTEMPTS = 3

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class WorkerError(GrailError):
    """One job killed or hung its worker again and again."""


class ProofWorker:
    """A child process that keeps its model, and is replaced if it dies."""

    def __init__(self, device: DeviceConfig) -> None:
        self._device = DeviceConfig.of(device)
        self._lock = Lock()
        self._closed = False
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def run(self, job: Callable[[LanguageModel], _Result]) -> _Result:
        """Call a job with the worker's model, which is empty in a new process.

        The job and its result are pickled, and must hold no tensor.
        """
        for _ in range(_ATTEMPTS):
            try:
                return self._exchange(job)
            except (EOFError, OSError):
                self._replace()
        raise WorkerError(
            f"the proof worker on {self._device.device} failed {_ATTEMPTS} times on one job: "
            "see its error above, and check the device's memory"
        )

    def close(self) -> None:
        """Stop for good, even in mid-job."""
        with self._lock:
            self._closed = True
            self._process.stop()

    def _exchange(self, job: Callable[[LanguageModel], _Result]) -> _Result:
        self._pipe.send(job)
        if not self._pipe.poll(_JOB_TIMEOUT_SECONDS):
            raise TimeoutError
        reply: _Result | GrailError = self._pipe.recv()
        if isinstance(reply, GrailError):
            raise reply
        return reply

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = python_module(__name__, str(theirs.fileno()))
            self._process = Child(command, pass_fds=[theirs.fileno()])
        with suppress(OSError):  # the first job finds out
            self._pipe.send(self._device)

    def _replace(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerError("the proof workers were stopped")
            log.warning("the proof worker on %s died: replacing it", self._device.device)
            self._process.stop()
            self._pipe.close()
            self._start()


def serve(parent: Connection) -> None:
    """Take a device, and then answer jobs for ever. An unforeseen error ends the process."""
    device: DeviceConfig = parent.recv()
    model = LanguageModel(device.activate())
    if model.device.type == "cuda" and model.device.index:
        torch.cuda.set_device(model.device)  # or pinned memory would open a context on GPU 0
    while True:
        job = parent.recv()
        try:
            parent.send(job(model))
        except GrailError as error:
            parent.send(error)


if __name__ == "__main__":
    signals.ignore(Signals.SIGINT)  # the parent decides when to stop
    end_with_parent()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
