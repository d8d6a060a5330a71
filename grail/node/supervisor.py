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
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Literal, Self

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


@dataclass(frozen=True)
class Health:
    """A node's status, with the reason if it is unhealthy."""

    status: Literal["ok", "idle", "stalled", "stopped"]
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.status}\n{self.reason}" if self.reason else self.status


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

    A node that beats and is idle is unhealthy too, but runs on: a restart would not help it.

    The last resort is faulthandler's timer. It needs neither the interpreter's lock nor any
    thread's consent, and it prints where each thread stood.
    """

    def __init__(
        self,
        heartbeat: Heartbeat,
        folder: Path,
        stall_seconds: float,
        why_idle: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._heartbeat, self._stall_seconds, self._why_idle = heartbeat, stall_seconds, why_idle
        self._path = folder / HEALTH_FILE
        self._grace = min(_GRACE_SECONDS, stall_seconds)
        self._fault: GrailError | None = None
        self._is_stopping, self._status = False, "ok"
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
        health = self.health()
        self._write_health(health if health.status == "stalled" else Health("stopped"))
        if self._fault:
            raise self._fault

    def abort(self, fault: GrailError) -> None:
        """Unwind the main thread as SIGTERM does, from any thread, and raise `fault` at the end."""
        if not self._is_stopping:
            self._fault = fault
            self._begin_stopping()
            signals.interrupt_main_thread()

    def health(self) -> Health:
        """Return how the node is doing now."""
        if (silence := self._heartbeat.silence) > self._stall_seconds / 2:
            return Health("stalled", f"the main loop has shown no progress for {silence:.0f} s")
        return Health("idle", why) if (why := self._why_idle()) else Health("ok")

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
            health, silence = self.health(), self._heartbeat.silence
            self._write_health(health)
        if health.reason and health.status != self._status:
            log.error("unhealthy: %s", health.reason)
        if silence > self._stall_seconds:
            faulthandler.dump_traceback(_STDERR)
            self.abort(
                GrailError(
                    f"the main loop stalled for {silence:.0f} s, where the stacks above show: "
                    "restart the node, and raise GRAIL_STALL_SECONDS if a step takes that long"
                )
            )
        self._status = health.status

    def _write_health(self, health: Health) -> None:
        now, reason = round(time.time()), {"reason": health.reason} if health.reason else {}
        record = {"format": 1, "status": health.status, "time": now, "pid": os.getpid(), **reason}
        temporary = self._path.with_suffix(".new")
        with suppress(OSError):  # on a full disk the file goes stale, which reads as unhealthy
            temporary.write_text(json.dumps(record) + "\n")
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
