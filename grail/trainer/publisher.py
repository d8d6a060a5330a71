"""Publishes snapshots on a thread of its own, while training goes on."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from grail.checkpoint.data import prune_data
from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.manifest import (
    LOSSES,
    MANIFEST_FILE,
    CheckpointManifest,
    Lineage,
    Link,
    Published,
)
from grail.checkpoint.publish import (
    DamagedSnapshotError,
    Parent,
    Snapshot,
    SupersededError,
    announced_link,
    link_of,
    prune_checkpoints,
    publish_checkpoint,
)
from grail.checkpoint.readback import ReadBack
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.policy import Policy
from grail.runtime.checksums import checksums
from grail.runtime.files import read_limited
from grail.runtime.threads import in_background
from grail.telemetry.events import Events
from grail.trainer.config import RunConfig
from grail.trainer.data import DataPublisher

log = logging.getLogger(__name__)


class Publisher:
    """Uploads and announces snapshots. If that is slower than steps, only the newest waits.

    It reads back what it has announced. After a loss it asks for the weights again, by forgetting
    `step`, and publishes them as an anchor.
    """

    def __init__(
        self, subnet: Subnet, feed: CheckpointFeed, folder: Path, config: RunConfig, events: Events
    ) -> None:
        self._subnet, self._feed, self._config, self._events = subnet, feed, config, events
        self._folder = folder
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._waiting: Snapshot | None = None
        self._parent: Parent | Link | None = None
        self._fault: BaseException | None = None
        self._read_back = ReadBack()
        self._needs_anchor = False
        self.data = DataPublisher(subnet.store, folder)
        self.failure: GrailError | None = None  # of the last attempt
        self.step: int | None = None  # whose weights are waiting, or were announced and not lost

    def restart_from(self, parent: Parent | Link | None, must_replace: bool) -> None:
        """Forget all snapshots, and go on from what our hotkey has announced. Call it when idle."""
        self._parent, self._waiting, self.step = parent, None, None
        held = parent.folder if isinstance(parent, Parent) else None
        for path in self._folder.glob("*"):
            if path != held:
                shutil.rmtree(path, ignore_errors=True)  # which leaves the manifest
        if isinstance(parent, Parent):
            self.step = None if must_replace else parent.manifest.step
            if held and held.parent != self._folder:
                self._parent = replace(parent, folder=self._copy(held))
            self._keep_manifest()

    def is_superseded(self) -> bool:
        """Return whether someone else has announced a checkpoint with our hotkey."""
        return self._idle.is_set() and announced_link(self._subnet) != link_of(self._parent)

    def offer(
        self, write: Callable[[Path], None], policy: Policy, step: int, trained_through: int | None
    ) -> None:
        """Have `write` fill a new folder, and queue that for upload once it is whole."""
        with self._new_folder() as folder:
            write(folder)
            snapshot = Snapshot(folder, policy, step, trained_through, checksums(folder))
        with self._lock:
            dropped, self._waiting, self.step = self._waiting, snapshot, step
        if dropped:
            shutil.rmtree(dropped.folder, ignore_errors=True)
        self.resume()

    def resume(self) -> None:
        """Start on the waiting snapshot, which may be one that failed before, and read back."""
        with self._lock:
            if self._idle.is_set():
                self._idle.clear()
                in_background(self._work)  # an upload that our exit cuts announces nothing

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the uploads to end, and return whether they have."""
        idle = self._idle.wait(seconds)
        if self._fault:
            raise self._fault
        return idle

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        """Yield an empty folder, which is removed if the block fails."""
        self._folder.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _copy(self, cached: Path) -> Path | None:
        """Return a copy that no cache can evict, if there is room for one."""
        try:
            with self._new_folder() as folder:
                return shutil.copytree(cached, folder, dirs_exist_ok=True)
        except OSError as error:
            log.warning("the next checkpoint is published in full: %.300s", error)
            return None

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
            unsent = snapshot if snapshot and not self._attempt(snapshot) else None
            if not unsent:
                self._check_announced()
            with self._lock:
                if self._waiting is None:
                    self._waiting = unsent
                    self._idle.set()
                    return
            if unsent:
                shutil.rmtree(unsent.folder, ignore_errors=True)

    def _check_announced(self) -> None:
        if self._parent is None:
            return
        try:
            lineage = self._feed.own()
            if lineage.newest == link_of(self._parent):
                if isinstance(self._parent, Parent):
                    self.data.heal(lineage.bucket, self._parent.manifest.policy)
                self._read_back.check(lineage)
        except LOSSES as error:
            log.warning("nodes cannot fetch our checkpoint, so an anchor is published: %s", error)
            self._needs_anchor = True
            self._ask_again()
        except GrailError as error:
            log.warning("our checkpoint is not read back this time: %s", error)

    def _ask_again(self) -> None:
        with self._lock:
            if self._waiting is None:
                self.step = None

    def _keep_manifest(self) -> None:
        """With it, a restart can use our own copy even if the bucket has lost everything."""
        if isinstance(self._parent, Parent) and self._parent.folder:
            try:
                (self._folder / MANIFEST_FILE).write_bytes(self._parent.signed_manifest)
            except OSError as error:
                log.warning("no copy of the newest manifest is kept: %s", error)

    def _publish(self, snapshot: Snapshot) -> Parent:
        self.data.publish(snapshot.policy)
        try:
            whole = snapshot.with_canary()
            return publish_checkpoint(self._subnet, whole, self._parent, self._needs_anchor)
        except DamagedSnapshotError:
            raise
        except Exception:  # files that are damaged or gone fail in many ways
            snapshot.require_whole()
            raise

    def _attempt(self, snapshot: Snapshot) -> bool:
        """Publish a snapshot. Return False if it is worth another attempt."""
        started, previous = time.monotonic(), self._parent
        try:
            self._parent = self._publish(snapshot)
        except DamagedSnapshotError as error:
            log.warning("%s: the weights are written again", error)
            shutil.rmtree(snapshot.folder, ignore_errors=True)
            self._ask_again()
            return True
        except (GrailError, OSError) as error:
            self.failure = error if isinstance(error, GrailError) else OutageError(str(error))
            if not isinstance(error, SupersededError):
                log.error("publishing failed, and is tried again after the next window: %s", error)
            return False

        self.failure, self._needs_anchor, manifest = None, False, self._parent.manifest
        self._keep_manifest()
        self._events.emit(
            "published",
            window=manifest.window,
            step=manifest.step,
            bytes=manifest.download_size,
            seconds=time.monotonic() - started,
        )
        if isinstance(previous, Parent) and previous.folder:
            shutil.rmtree(previous.folder, ignore_errors=True)
        keep = self._config.trainer_keep_checkpoints, self._config.trainer_keep_manifests
        try:
            prune_checkpoints(self._subnet.store, lineage := self._feed.own(), *keep)
            prune_data(self._subnet.store, lineage, snapshot.policy)
        except (GrailError, OSError) as error:
            log.warning("old checkpoints are not pruned this time: %s", error)
        return True


def own_manifest(folder: Path, lineage: Lineage) -> Published | None:
    """Return a publisher's copy of the announced manifest, if its folder has one."""
    link = lineage.newest
    with suppress(OSError, *LOSSES):
        data = read_limited(folder / MANIFEST_FILE, CheckpointManifest.MAX_BYTES)
        manifest = CheckpointManifest.open(data, lineage.trainer, link.window, link.digest)
        return Published(link, manifest, data)
    return None


def own_copy(folder: Path, manifest: CheckpointManifest) -> Path | None:
    """Return a publisher's copy of a checkpoint, if its folder has a whole one."""
    return next(filter(manifest.describes, folder.glob("*")), None)
