"""What runs beside a role: the watch on its progress, its lease, and the pruning of its bucket.

A node either works or ends, so that whatever started it can start it again.
"""

import faulthandler
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from signal import Signals
from typing import Self

from grail.network.lease import RENEWAL_BLOCKS, Lease
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, GrailError, OutageError
from grail.runtime import signals
from grail.runtime.threads import every, in_background

HEALTH_FILE = "health.json"
_CHECK_SECONDS = 5
_GRACE_SECONDS = 80  # a miner gives its last seal 60
_RELEASE_SECONDS = 5
_STDERR = 2

log = logging.getLogger(__name__)


class Heartbeat:
    """When the node last made progress."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def beat(self) -> None:
        """Note progress."""
        self._last = time.monotonic()

    def beat_if_main(self) -> None:
        """Note progress of the main thread alone, so that one that polls cannot hide a hang."""
        if threading.current_thread() is threading.main_thread():
            self.beat()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._last


class Supervisor:
    """Marks a node unhealthy after half of `stall_seconds` without a beat, and ends it after all.

    The last resort is faulthandler's timer. It needs neither the interpreter's lock nor any
    thread's consent, and it prints where each thread stood.
    """

    def __init__(self, heartbeat: Heartbeat, folder: Path, stall_seconds: float) -> None:
        self._heartbeat, self._stall_seconds = heartbeat, stall_seconds
        self._path = folder / HEALTH_FILE
        self._grace = min(_GRACE_SECONDS, stall_seconds)
        self._fault: GrailError | None = None
        self._is_stopping = self._was_stalled = False
        self._lock = threading.RLock()  # the signal's handler may interrupt its holder
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._heartbeat.beat()
        self._check()
        self._stack.enter_context(signals.handling(self._terminate, Signals.SIGTERM))
        self._stack.enter_context(every(min(_CHECK_SECONDS, self._stall_seconds / 10), self._check))
        return self

    def __exit__(self, *_: object) -> None:
        self._begin_stopping()
        self._stack.close()
        self._write_health("stalled" if self.is_stalled() else "stopped")
        if self._fault:
            raise self._fault

    def abort(self, fault: GrailError) -> None:
        """Unwind the main thread as SIGTERM does, from any thread, and raise `fault` at the end."""
        if not self._is_stopping:
            self._fault = fault
            self._begin_stopping()
            signals.interrupt_main_thread()

    def is_stalled(self) -> bool:
        """Return whether the node has been silent for long enough to be unhealthy."""
        return self._heartbeat.silence > self._stall_seconds / 2

    def _terminate(self, number: Signals) -> None:
        self._begin_stopping()
        signals.exit_for(number)

    def _begin_stopping(self) -> None:
        """Arm the timer for good, so that it also covers threads that block the exit."""
        with self._lock:
            if not self._is_stopping:
                self._is_stopping = True
                faulthandler.dump_traceback_later(self._grace, exit=True, file=_STDERR)

    def _check(self) -> None:
        with self._lock:
            if self._is_stopping:
                return
            last_resort = self._stall_seconds + self._grace
            faulthandler.dump_traceback_later(last_resort, exit=True, file=_STDERR)
            stalled, silence = self.is_stalled(), self._heartbeat.silence
            self._write_health("stalled" if stalled else "ok")
        if stalled and not self._was_stalled:
            log.error("unhealthy: the main loop has shown no progress for %.0f s", silence)
        if silence > self._stall_seconds:
            faulthandler.dump_traceback(_STDERR)
            self.abort(
                GrailError(
                    f"the main loop stalled for {silence:.0f} s, where the stacks above show: "
                    "restart the node, and raise GRAIL_STALL_SECONDS if a step takes that long"
                )
            )
        self._was_stalled = stalled

    def _write_health(self, status: str) -> None:
        health = {"format": 1, "status": status, "time": round(time.time()), "pid": os.getpid()}
        temporary = self._path.with_suffix(".new")
        with suppress(OSError):  # on a full disk the file goes stale, which reads as unhealthy
            temporary.write_text(json.dumps(health) + "\n")
            temporary.replace(self._path)


@contextmanager
def holding(lease: Lease, on_lost: Callable[[GrailError], None]) -> Iterator[None]:
    """Acquire a lease, renew it in the background, and release it when the block ends."""

    def renew() -> None:
        try:
            lease.renew()
        except ConfigError as error:
            on_lost(error)

    def release() -> None:
        renewals.result()  # one that is under way would write the lease again
        lease.release()

    lease.acquire()
    try:
        with _every(RENEWAL_BLOCKS, lease.subnet, renew, "the lease is not renewed") as renewals:
            yield
    finally:
        with suppress(TimeoutError):
            in_background(release).result(_RELEASE_SECONDS)


def pruning(subnet: Subnet, prune: Callable[[Subnet, int], None]) -> AbstractContextManager[object]:
    """Call `prune` in the background once in each window, until the block ends."""
    pruned = None

    def prune_once() -> None:
        nonlocal pruned
        if (window := subnet.current_window()) != pruned:
            prune(subnet, window)
            pruned = window

    return _every(1, subnet, prune_once, "old objects are not pruned")


def _every(
    blocks: int, subnet: Subnet, chore: Callable[[], None], failed: str
) -> AbstractContextManager[Future[None]]:
    def attempt() -> None:
        try:
            chore()
        except OutageError as error:
            log.warning("%s this time: %s", failed, error)

    return every(blocks * subnet.chain.block_seconds, attempt)
