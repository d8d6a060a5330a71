"""The local cache of checkpoints, and how one is assembled from an anchor and deltas."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock

from grail.checkpoint.delta import patch
from grail.checkpoint.manifest import (
    DELTA_FILE,
    CheckpointManifest,
    FileEntry,
    Lineage,
    Link,
    Published,
)
from grail.checkpoint.weights import Weights
from grail.network.store import Bucket
from grail.protocol.errors import GrailError, MalformedError, OutageError

_KEEP = 4
_PINNED = 2  # the checkpoint in use, and the one before it, which jobs may still name
_LOCK_TIMEOUT_SECONDS = 1800
_MAX_DELTAS = 32

log = logging.getLogger(__name__)


class CheckpointCache:
    """Checkpoints on disk, which several nodes may share.

    A folder appears under its manifest's hash only once it is checked, and never changes. A node
    holds a shared lock on the folders that it fetched last, so no other node evicts them.
    """

    def __init__(self, root: Path) -> None:
        self._root = root / "checkpoints"
        self._pinned: dict[Path, int] = {}  # descriptors, oldest first

    def fetch(self, lineage: Lineage, manifest: CheckpointManifest) -> Path:
        """Return the folder of the newest checkpoint of `lineage`, whose manifest this is."""
        folder = self._root / lineage.newest.digest
        try:
            if not self._pin(folder, manifest):
                self._root.mkdir(parents=True, exist_ok=True)
                with FileLock(self._root / "lock", timeout=_LOCK_TIMEOUT_SECONDS):
                    if not self._pin(folder, manifest):  # another node may have been quicker
                        self._build(lineage, folder, manifest.size)
                        self._pin(folder, None)
        except OSError as error:
            raise OutageError(f"the checkpoint cache in {self._root} failed: {error}") from error
        return folder

    def close(self) -> None:
        """Let other nodes evict the folders that this one holds."""
        while self._pinned:
            os.close(self._pinned.popitem()[1])

    def _pin(self, folder: Path, check: CheckpointManifest | None) -> bool:
        """Lock a folder against eviction. Return False if it is absent, or fails `check`."""
        descriptor = self._pinned.pop(folder, None)
        if descriptor is not None and not folder.is_dir():
            os.close(descriptor)
            descriptor = None
        if descriptor is None:
            try:
                descriptor = os.open(folder, os.O_RDONLY)
            except FileNotFoundError:
                return False
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if check and not _is_intact(folder, check):
                os.close(descriptor)
                return False
        self._pinned[folder] = descriptor
        if len(self._pinned) > _PINNED:
            os.close(self._pinned.pop(next(iter(self._pinned))))
        os.utime(folder)
        return True

    def _build(self, lineage: Lineage, folder: Path, size: int) -> None:
        def held(link: Link) -> Path | None:
            return path if (path := self._root / link.digest).is_dir() else None

        if folder.exists():
            log.warning("the cached checkpoint %s is damaged: fetching it again", folder)
            self._discard(folder)
        self._evict(size)
        try:
            _assemble(lineage, held, self._root / "scratch").rename(folder)
        finally:
            shutil.rmtree(self._root / "scratch", ignore_errors=True)

    def _evict(self, size: int) -> None:
        """Make room for one more, by dropping the least recently used that nobody holds."""
        folders = sorted(self._root.glob("?" * 64), key=lambda folder: folder.stat().st_mtime_ns)
        for place, folder in enumerate(folders):
            # Patching holds two copies at a time.
            if len(folders) - place < _KEEP and shutil.disk_usage(folder).free >= 2 * size:
                return
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._discard(folder)
            finally:
                os.close(descriptor)

    def _discard(self, folder: Path) -> None:
        scratch = self._root / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(folder.rename(scratch))  # moved first, so a kill leaves no half in place


def _is_intact(folder: Path, manifest: CheckpointManifest) -> bool:
    """Check a cached folder for accidental damage, for which the weights' fast hash will do."""
    try:
        small = (name for name in manifest.files if not name.endswith(".safetensors"))
        if any(FileEntry.of(folder / name) != manifest.files[name] for name in small):
            return False
        return Weights.open(folder).hash() == manifest.weights_hash
    except (GrailError, OSError):
        return False


@dataclass(frozen=True)
class _Plan:
    """One way to build a checkpoint: an earlier one to start from, and the deltas since."""

    start: Published
    held: Path | None  # the start's folder, or None to download it in full
    deltas: tuple[Published, ...]  # oldest first

    @property
    def cost(self) -> int:
        patches = sum(step.manifest.delta.size for step in self.deltas if step.manifest.delta)
        return patches + (0 if self.held else self.start.manifest.size)


def _assemble(lineage: Lineage, held: Callable[[Link], Path | None], scratch: Path) -> Path:
    """Build and check the newest checkpoint of `lineage`, in a folder under `scratch`."""
    failure: GrailError = OutageError("no anchor that the checkpoint rests on is published")
    for plan in _plans(lineage, held):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            return _carry_out(plan, lineage.bucket, scratch)
        except GrailError as error:
            log.warning(
                "cannot build on the checkpoint of window %d: %s", plan.start.link.window, error
            )
            failure = error
    raise failure


def _plans(lineage: Lineage, held: Callable[[Link], Path | None]) -> Iterator[_Plan]:
    """Yield the plans, cheapest first, reading older manifests only as they are needed."""
    waiting: list[_Plan] = []
    deltas: tuple[Published, ...] = ()
    try:
        for published in islice(lineage, _MAX_DELTAS + 1):
            if deltas and (folder := held(published.link)):
                waiting.append(_Plan(published, folder, deltas))
            if published.manifest.is_anchor:
                waiting.append(_Plan(published, None, deltas))
            if published.manifest.delta is None:
                break
            deltas = (published, *deltas)
            further = _Plan(published, Path(), deltas).cost  # the least that older starts can cost
            waiting.sort(key=lambda plan: plan.cost)
            while waiting and waiting[0].cost <= further:
                yield waiting.pop(0)
    except GrailError:  # an older manifest is unreadable, which the plans so far do not need
        if not waiting:
            raise
    yield from sorted(waiting, key=lambda plan: plan.cost)


def _carry_out(plan: _Plan, bucket: Bucket, scratch: Path) -> Path:
    for step in plan.deltas:  # first, since a missing one would waste the anchor's download
        if entry := step.manifest.delta:
            _download(
                bucket, step.link.prefix + DELTA_FILE, scratch / f"{step.link.digest}.bin", entry
            )
    folder = plan.held or scratch / "anchor"
    if not plan.held:
        folder.mkdir()
        for name, entry in plan.start.manifest.files.items():
            _download(bucket, plan.start.link.prefix + name, folder / name, entry)
    for step in plan.deltas:
        patched = scratch / step.link.digest
        patch(folder, patched.with_suffix(".bin"), patched, limit=step.manifest.size)
        if folder != plan.held:
            shutil.rmtree(folder)
        folder = patched

    manifest = (plan.deltas[-1] if plan.deltas else plan.start).manifest
    if plan.deltas and (not folder.is_dir() or FileEntry.of_folder(folder) != manifest.files):
        raise MalformedError("the patched files do not have their manifest's hashes")
    if Weights.open(folder).hash() != manifest.weights_hash:
        raise MalformedError("the weights do not have their manifest's hash")
    return folder


def _download(bucket: Bucket, key: str, target: Path, entry: FileEntry) -> None:
    bucket.download(key, target, entry.size)
    if FileEntry.of(target) != entry:
        raise MalformedError(f"the checkpoint's {target.name} does not have its manifest's hash")
