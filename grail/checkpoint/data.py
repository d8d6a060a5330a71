"""Training rows that are too large for a checkpoint: one object for each data set, by its hash."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from grail.checkpoint.manifest import (
    LOSSES,
    MANIFEST_FILE,
    CheckpointManifest,
    FileEntry,
    Lineage,
    stored_windows,
)
from grail.model.files import data_file
from grail.network.store import Bucket, Store
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.policy import Policy

PREFIX = "data/"

_LOCK_TIMEOUT_SECONDS = 1800

log = logging.getLogger(__name__)


def data_objects(policy: Policy) -> dict[str, FileEntry]:
    """Return the objects that hold a policy's rows, by key. Most policies have none."""
    return {
        PREFIX + data_file(spec.data_digest): FileEntry(
            size=spec.data_bytes, sha256=spec.data_digest
        )
        for spec in policy.envs
        if spec.data_digest and spec.data_bytes
    }


def absent_objects(bucket: Bucket, policy: Policy) -> dict[str, FileEntry]:
    """Return those of a policy's objects that a bucket lacks, or has at another size."""
    objects = data_objects(policy)
    sizes = bucket.sizes(PREFIX) if objects else {}
    return {key: entry for key, entry in objects.items() if sizes.get(key) != entry.size}


@dataclass(frozen=True)
class DataCache:
    """The rows of the policy that needed any last, in a folder that several nodes may share."""

    folder: Path

    def fetch(self, bucket: Bucket, policy: Policy) -> Path:
        """Return the folder, once each of the policy's files in it has its hash."""
        files = {
            self.folder / k.removeprefix(PREFIX): (k, e) for k, e in data_objects(policy).items()
        }
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock", timeout=_LOCK_TIMEOUT_SECONDS):
                for path in set(self.folder.glob(data_file("*"))) - files.keys():
                    path.unlink()  # a node that has it open can still read it
                for path, (key, entry) in files.items():
                    if path.exists() and FileEntry.of(path) != entry:
                        log.warning("the cached data %s is damaged: it is fetched again", path)
                        path.unlink()
                    if not path.exists():
                        self._download(bucket, key, entry, path)
        except OSError as error:
            raise OutageError(f"the data cache in {self.folder} failed: {error}") from error
        return self.folder

    def _download(self, bucket: Bucket, key: str, entry: FileEntry, target: Path) -> None:
        log.info("fetching the policy's data, of %.2f GB", entry.size / 1e9)
        scratch = self.folder / "scratch"
        try:
            bucket.download(key, scratch, entry.size)
            if FileEntry.of(scratch) != entry:
                raise MalformedError(f"{key} does not have the policy's digest")
            scratch.rename(target)
        finally:
            scratch.unlink(missing_ok=True)


def prune_data(store: Store, lineage: Lineage, policy: Policy) -> None:
    """Delete the rows that neither `policy` nor any checkpoint that still has its files needs."""
    if not (spare := set(store.keys(PREFIX)) - data_objects(policy).keys()):
        return
    windows = stored_windows(store)
    folders = {k.rpartition("/")[0]: w for k, w in windows.items() if not k.endswith(MANIFEST_FILE)}
    for folder, window in folders.items():
        with suppress(*LOSSES):  # without its manifest, nobody can use a checkpoint
            signed = store.read(f"{folder}/{MANIFEST_FILE}", CheckpointManifest.MAX_BYTES)
            manifest = CheckpointManifest.open(signed, lineage.trainer, window)
            spare -= data_objects(manifest.policy).keys()
        if not spare:
            return
    for key in spare:
        if key.startswith(PREFIX + "data-"):  # the bucket may hold other things of its owner's
            store.delete(key)
