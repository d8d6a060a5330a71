"""Rank 0 alone faces the network, and has the other ranks repeat its calls of the learner."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from grail.model.device import Placement
from grail.protocol.errors import GrailError, OutageError
from grail.trainer.learning.learner import Learner
from grail.trainer.learning.team import Team
from grail.trainer.method import Method

SILENCE = timedelta(minutes=30)  # after which a rank counts as dead
_PING_SECONDS = 60
_LAST_SECONDS = 20  # for rank 0 to end by itself, once another has

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class RankError(GrailError):
    pass


class Ranks:
    def __init__(self, placement: Placement, team: Team | None = None) -> None:
        self.placement, self.team = placement, team or Team()
        self.learner: Learner | None = None
        self.failure: str | None = None
        self._lock = threading.RLock()

    def open(self, method: Method, folder: Path, reference: Path | None) -> None:
        with self._together("open", method, folder, reference):
            self.learner = None  # a device may not have room for two
            self.learner = Learner(self.team, self.placement, method, folder, reference)

    def call(
        self,
        function: Callable[Concatenate[Learner, _Arguments], _Result],
        *arguments: _Arguments.args,
        **named: _Arguments.kwargs,
    ) -> _Result:
        if self.learner is None or named:
            raise RankError("the learner must be open, and be given positional arguments")
        with self._together(function.__name__, *arguments):
            return function(self.learner, *arguments, **named)

    def follow(self) -> None:
        """The whole life of another rank. Rank 0 decides when to stop."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        while True:
            name, *arguments = self._exchange()
            if name == "close":
                return
            with suppress(OutageError):  # rank 0 has it too, and acts on it
                if name == "open":
                    self.open(*arguments)
                elif name != "ping":
                    self.call(getattr(Learner, name), *arguments)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Pings, so that either side notices within `SILENCE` if the other's host vanishes."""
        done = threading.Event()

        def ping() -> None:
            while not done.wait(_PING_SECONDS):
                try:
                    with self._together("ping"):
                        pass
                except RankError as error:
                    self.abort(str(error))

        threading.Thread(target=ping, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with suppress(RankError), self._together("close"):
                pass

    def abort(self, why: str) -> None:
        """From any thread. A collective that hangs would never see a signal."""
        self.failure = self.failure or why
        log.error("%s", self.failure)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_LAST_SECONDS)
        os._exit(1)

    @contextmanager
    def _together(self, *message: object) -> Iterator[None]:
        with self._lock:
            if self.failure:
                raise RankError(self.failure)
            try:
                if self.team.size > 1 and self.team.rank == 0:
                    self._exchange(message)
                yield
            except OutageError:
                raise
            except BaseException as error:
                if self.team.size == 1:
                    raise
                # The ranks are no longer in step, so nothing more can be done together.
                self.failure = self.failure or f"a rank failed: {error!r:.400}"
                if isinstance(error, RuntimeError):
                    raise RankError(self.failure) from error
                raise

    def _exchange(self, message: object = None) -> Any:
        box: list[Any] = [message]
        dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return box[0]
