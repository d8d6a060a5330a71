"""Keeps in the trainer's bucket the rows that are published apart from its checkpoints."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path

from grail.checkpoint.data import absent_objects, data_objects
from grail.checkpoint.manifest import LOSSES, FileEntry
from grail.checkpoint.readback import ReadBack
from grail.envs.data.rows import Dataset, write_rows
from grail.network.store import Bucket, Store
from grail.protocol.errors import OutageError
from grail.protocol.policy import Policy

log = logging.getLogger(__name__)


class DataPublisher:
    """Uploads each data set once, and again if reading it back shows that it is lost."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self._store, self._scratch = store, scratch
        self._read_backs: dict[str, ReadBack] = {}  # by key
        self.datasets: Mapping[str, Dataset] = {}  # the run's, by digest

    def publish(self, policy: Policy) -> None:
        """Upload what the bucket lacks of a policy's rows."""
        for key, entry in absent_objects(self._store, policy).items():
            self._upload(key, entry)

    def heal(self, bucket: Bucket, policy: Policy) -> None:
        """Read on in a policy's rows as other nodes do, and replace any that are lost."""
        objects = data_objects(policy)
        self._read_backs = {key: self._read_backs.get(key, ReadBack()) for key in objects}
        for key, entry in objects.items():
            try:
                self._read_backs[key].check_objects(bucket, {key: entry})
            except LOSSES as error:
                log.warning("nodes cannot fetch our data, so it is uploaded again: %s", error)
                self._upload(key, entry)
                del self._read_backs[key]

    def _upload(self, key: str, entry: FileEntry) -> None:
        if not (dataset := self.datasets.get(entry.sha256)):
            raise OutageError(f"{key} is of an earlier policy, whose rows we no longer have")
        log.info("uploading the policy's data, of %.2f GB", entry.size / 1e9)
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".data-", dir=self._scratch) as folder:
                write_rows(dataset, file := Path(folder) / "rows")
                self._store.upload(key, file)
        except OSError as error:
            raise OutageError(f"cannot write the rows in {self._scratch}: {error}") from error
