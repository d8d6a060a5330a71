"""The trainer's check that a node with an empty cache can fetch what it has announced."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from grail.checkpoint.manifest import DELTA_FILE, FileEntry, Lineage
from grail.network.store import Bucket
from grail.protocol.errors import MalformedError, MissingObjectError

_BLOCK_BYTES = 32 << 20
_LEAST_BYTES = 256 << 20  # in one check
_MODEL_SHARE = 0.25  # in one check, if that is more


@dataclass
class _Reading:
    """An object, and how far it has been read."""

    entry: FileEntry
    offset: int = 0
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)


class ReadBack:
    """Reads the newest anchor and the deltas since from the bucket, over and over.

    Each check reads every manifest and size, and a bounded part of the content: new objects
    first, and then the others in turn.
    """

    def __init__(self) -> None:
        self._queue: dict[str, _Reading] = {}

    def check(self, lineage: Lineage) -> None:
        """Raise one of `LOSSES` if an object that the newest checkpoint needs is lost."""
        self.check_objects(lineage.bucket, *_needed(lineage))

    def check_objects(
        self, bucket: Bucket, objects: Mapping[str, FileEntry], model_size: int = 0
    ) -> None:
        """Do the same for these objects, by key."""
        for key, entry in objects.items():
            last = max(0, entry.size - 1)
            if len(bucket.read_range(key, last, 2)) != entry.size - last:
                raise MalformedError(f"{key} does not have its manifest's size")
        new = {key: _Reading(entry) for key, entry in objects.items() if key not in self._queue}
        self._queue = new | {key: at for key, at in self._queue.items() if key in objects}
        budget = max(_LEAST_BYTES, int(_MODEL_SHARE * model_size))
        for key in list(self._queue):
            budget -= self._read_on(bucket, key, budget)
            if budget <= 0:
                return

    def _read_on(self, bucket: Bucket, key: str, budget: int) -> int:
        """Read up to `budget` more bytes of an object, and return how many that were."""
        reading = self._queue[key]
        start, end = reading.offset, min(reading.entry.size, reading.offset + budget)
        while reading.offset < end:
            length = min(_BLOCK_BYTES, end - reading.offset)
            reading.digest.update(bucket.read_range(key, reading.offset, length))
            reading.offset += length
        if end == reading.entry.size:
            del self._queue[key]
            if reading.digest.hexdigest() != reading.entry.sha256:
                raise MalformedError(f"{key} does not have its manifest's hash")
            self._queue[key] = _Reading(reading.entry)
        return end - start


def _needed(lineage: Lineage) -> tuple[dict[str, FileEntry], int]:
    """Return the deltas since the newest anchor and its files, by key, and the anchor's size."""
    objects, link = {}, lineage.newest
    while not (manifest := lineage.read(link).manifest).is_anchor:
        if not (manifest.delta and manifest.parent):
            raise MissingObjectError("no anchor that the checkpoint rests on is published")
        objects[link.prefix + DELTA_FILE], link = manifest.delta, manifest.parent
    files = {link.prefix + name: entry for name, entry in manifest.files.items()}
    return objects | files, manifest.size
