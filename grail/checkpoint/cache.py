"""The local cache of checkpoints, and how one is assembled from an anchor and deltas."""

import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from grail.checkpoint.data import DataCache
from grail.checkpoint.delta import patch
from grail.checkpoint.manifest import (
    DELTA_FILE,
    LOSSES,
    CheckpointManifest,
    FileEntry,
    Lineage,
    Link,
    Published,
)
from grail.checkpoint.weights import Weights
from grail.network.store import Bucket
from grail.protocol.errors import GrailError, MalformedError, MissingObjectError, OutageError
from grail.runtime.checksums import checksums, damaged_files

_KEEP = 4
_PINNED = 2  # the checkpoint in use, and the one before it, which jobs may still name
_LOCK_TIMEOUT_SECONDS = 1800
_MAX_DELTAS = 32
_NAME_DIGITS = 56  # of the manifest's hash. The other 8 of a folder's name are random

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pin:
    """A lock on a checked folder, and what its files were like then."""

    descriptor: int
    stamps: set[tuple[str, int, int, int]]
    checksums: dict[str, str]


class CheckpointCache:
    """Checkpoints on disk, which several nodes may share.

    A folder appears only once it is checked, and never changes. No name is used twice, so engines
    and models, which know weights by their path, read a repaired checkpoint afresh. A node holds a
    shared lock on the folders that it fetched last, so no other node evicts them.
    """

    def __init__(self, root: Path) -> None:
        self._root = root / "checkpoints"
        self.data = DataCache(root / "data")
        self._pinned: dict[Path, _Pin] = {}  # oldest first
        self._damaged: set[Path] = set()

    def fetch(self, lineage: Lineage, manifest: CheckpointManifest) -> Path:
        """Return the folder of the newest checkpoint of `lineage`, whose manifest this is."""
        try:
            if folder := self._find(lineage.newest, manifest):
                return folder
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / "lock", timeout=_LOCK_TIMEOUT_SECONDS):
                # Another node may have been quicker.
                return self._find(lineage.newest, manifest) or self._build(lineage, manifest.size)
        except OSError as error:
            raise OutageError(f"the checkpoint cache in {self._root} failed: {error}") from error

    def prove(self, folder: Path, manifest: CheckpointManifest) -> bool:
        """Return whether a fetched folder is still whole. If not, `fetch` replaces it."""
        if pin := self._pinned.get(folder):
            is_whole = not damaged_files(folder, pin.checksums) and _stamps(folder) == pin.stamps
        else:
            is_whole = manifest.describes(folder)
        if not is_whole:
            self._distrust(folder)
        return folder not in self._damaged

    def close(self) -> None:
        """Let other nodes evict the folders that this one holds."""
        while self._pinned:
            os.close(self._pinned.popitem()[1].descriptor)

    def _copies(self, link: Link) -> list[Path]:
        return sorted(self._root.glob(link.digest[:_NAME_DIGITS] + "*"))

    def _find(self, link: Link, manifest: CheckpointManifest) -> Path | None:
        """Return a whole copy, pinned. One that we hold is not read again, unless by `prove`."""
        for folder in self._copies(link):
            if folder not in self._damaged:
                if self._pin(folder, manifest):
                    return folder
                self._distrust(folder)
        return None

    def _distrust(self, folder: Path) -> None:
        log.warning("the cached checkpoint %s is damaged or gone: it is fetched again", folder)
        self._damaged.add(folder)

    def _pin(self, folder: Path, check: CheckpointManifest | None) -> bool:
        """Lock a folder against eviction. Return False if it has changed, or fails `check`."""
        if pin := self._pinned.pop(folder, None):
            if _stamps(folder) != pin.stamps:
                os.close(pin.descriptor)
                return False
        else:
            with ExitStack() as undo:
                descriptor = os.open(folder, os.O_RDONLY)
                undo.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                stamps = _stamps(folder)  # first, so that any later write shows
                if check and not check.describes(folder):
                    return False
                pin = _Pin(descriptor, stamps, checksums(folder))
                undo.pop_all()
        self._pinned[folder] = pin
        if len(self._pinned) > _PINNED:
            os.close(self._pinned.pop(next(iter(self._pinned))).descriptor)
        os.utime(folder)
        return True

    def _build(self, lineage: Lineage, size: int) -> Path:
        def held(link: Link) -> Path | None:
            return next((path for path in self._copies(link) if path not in self._damaged), None)

        for damaged in self._copies(lineage.newest):
            self._discard(damaged)
        self._evict(size)
        folder = self._root / (lineage.newest.digest[:_NAME_DIGITS] + secrets.token_hex(4))
        try:
            _assemble(lineage, held, self._root / "scratch").rename(folder)
        finally:
            shutil.rmtree(self._root / "scratch", ignore_errors=True)
        self._pin(folder, None)
        return folder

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


def _stamps(folder: Path) -> set[tuple[str, int, int, int]]:
    """Return what changes when a file is written, replaced or deleted."""
    try:
        stats = ((path.name, path.stat()) for path in folder.iterdir())
        return {(name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats}
    except OSError:
        return set()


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
    failures: list[GrailError] = []
    for plan in _plans(lineage, held):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            return _carry_out(plan, lineage.bucket, scratch)
        except GrailError as error:
            log.warning(
                "cannot build on the checkpoint of window %d: %s", plan.start.link.window, error
            )
            failures.append(error)
    failures.reverse()
    failures.append(MissingObjectError("no anchor that the checkpoint rests on is published"))
    # An outage first: while one plan may yet work, the checkpoint is not lost.
    outages = (e for e in failures if isinstance(e, OutageError) and not isinstance(e, LOSSES))
    raise next(outages, failures[0])


def _plans(lineage: Lineage, held: Callable[[Link], Path | None]) -> Iterator[_Plan]:
    """Yield the plans, cheapest first, reading older manifests only as they are needed."""
    waiting: list[_Plan] = []
    deltas: tuple[Published, ...] = ()
    link = lineage.newest
    try:
        while len(deltas) <= _MAX_DELTAS:
            published = lineage.read(link)
            if deltas and (folder := held(published.link)):
                waiting.append(_Plan(published, folder, deltas))
            if published.manifest.is_anchor:
                waiting.append(_Plan(published, None, deltas))
            if published.manifest.delta is None or published.manifest.parent is None:
                break
            deltas, link = (published, *deltas), published.manifest.parent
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
    if plan.deltas and not manifest.describes(folder):
        raise MalformedError("the patched files do not have their manifest's hashes")
    if Weights.open(folder).hash() != manifest.weights_hash:
        raise MalformedError("the weights do not have their manifest's hash")
    return folder


def _download(bucket: Bucket, key: str, target: Path, entry: FileEntry) -> None:
    bucket.download(key, target, entry.size)
    if FileEntry.of(target) != entry:
        raise MalformedError(f"the checkpoint's {target.name} does not have its manifest's hash")
