"""Publishes snapshots on a thread of its own, while training goes on."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.publish import (
    Parent,
    Snapshot,
    SupersededError,
    announced_link,
    prune_checkpoints,
    publish_checkpoint,
)
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.policy import Policy
from grail.runtime.threads import in_background
from grail.telemetry.events import Events

log = logging.getLogger(__name__)


class Publisher:
    """Uploads and announces snapshots. If that is slower than steps, only the newest waits."""

    def __init__(
        self, subnet: Subnet, feed: CheckpointFeed, folder: Path, keep: int, events: Events
    ) -> None:
        self._subnet, self._feed, self._keep, self._events = subnet, feed, keep, events
        self._folder = folder
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._waiting: Snapshot | None = None
        self._parent: Parent | None = None
        self._fault: BaseException | None = None
        self.failure: GrailError | None = None  # of the last attempt

    def restart_from(self, parent: Parent | None) -> None:
        """Forget all snapshots. `parent` is what our hotkey has announced. Call it when idle."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        if parent and parent.folder:  # a copy of our own, which no cache can evict
            parent = replace(parent, folder=shutil.copytree(parent.folder, self._folder / "parent"))
        self._parent, self._waiting = parent, None

    def is_superseded(self) -> bool:
        """Return whether someone else has announced a checkpoint with our hotkey."""
        return self._idle.is_set() and announced_link(self._subnet) != (
            self._parent and self._parent.link
        )

    def offer(
        self, write: Callable[[Path], None], policy: Policy, step: int, trained_through: int | None
    ) -> None:
        """Have `write` fill a new folder, and queue that for upload once it is whole."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            write(folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
        with self._lock:
            dropped, self._waiting = self._waiting, Snapshot(folder, policy, step, trained_through)
        if dropped:
            shutil.rmtree(dropped.folder)
        self.resume()

    def resume(self) -> None:
        """Start on the waiting snapshot, which may be one that failed before."""
        with self._lock:
            if self._waiting and self._idle.is_set():
                self._idle.clear()
                in_background(self._work)  # an upload that our exit cuts announces nothing

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the uploads to end, and return whether they have."""
        idle = self._idle.wait(seconds)
        if self._fault:
            raise self._fault
        return idle

    def _work(self) -> None:
        try:
            self._publish_waiting()
        except BaseException as error:  # noqa: BLE001 (`wait` raises it in the trainer's thread)
            self._fault = error
            self._idle.set()

    def _publish_waiting(self) -> None:
        while True:
            with self._lock:
                snapshot, self._waiting = self._waiting, None
                if snapshot is None:
                    self._idle.set()
                    return
            if not self._attempt(snapshot):
                with self._lock:
                    if self._waiting is None:
                        self._waiting = snapshot
                        self._idle.set()
                        return
                shutil.rmtree(snapshot.folder)

    def _attempt(self, snapshot: Snapshot) -> bool:
        started, previous = time.monotonic(), self._parent
        try:
            self._parent = publish_checkpoint(self._subnet, snapshot, previous)
        except (GrailError, OSError) as error:
            self.failure = error if isinstance(error, GrailError) else OutageError(str(error))
            if not isinstance(error, SupersededError):
                log.error("publishing failed, and is tried again after the next window: %s", error)
            return False

        self.failure, manifest = None, self._parent.manifest
        self._events.emit(
            "published",
            window=manifest.window,
            step=manifest.step,
            bytes=manifest.download_size,
            seconds=time.monotonic() - started,
        )
        if previous and previous.folder:
            shutil.rmtree(previous.folder, ignore_errors=True)
        try:
            prune_checkpoints(self._subnet.store, self._feed.own(), self._keep)
        except (GrailError, OSError) as error:
            log.warning("old checkpoints are not pruned this time: %s", error)
        return True
