"""Which checkpoint a window uses. Every node must give the same answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.data import data_objects
from grail.checkpoint.manifest import CheckpointManifest, Lineage, Link, Published
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment, SealKind
from grail.protocol.errors import ConfigError, GrailError, MalformedError
from grail.protocol.revision import Revision, revision_for


class NoCheckpointError(GrailError):
    """Nothing was announced in time for the window, and waiting will not change that."""


@dataclass(frozen=True)
class Checkpoint:
    """A published checkpoint whose files are in the local cache, checked."""

    link: Link
    manifest: CheckpointManifest
    signed_manifest: bytes
    folder: Path
    fetch_data: Callable[[], Path] | None = field(default=None, compare=False)

    def rows_folder(self) -> Path:
        """Return the folder of the policy's rows, fetching those that are published apart."""
        return self.fetch_data() if self.fetch_data else self.folder

    @property
    def digest(self) -> str:
        return self.link.digest

    @property
    def revision(self) -> Revision:
        """The rules of the windows that use this checkpoint."""
        return revision_for(self.manifest.preset, self.manifest.policy.revision)


class CheckpointFeed:
    """Finds and fetches the checkpoints of `trainer`, who by default is the subnet's owner."""

    def __init__(self, subnet: Subnet, cache: CheckpointCache, trainer: str | None = None) -> None:
        self._subnet = subnet
        self._cache = cache
        self._trainer = trainer

    def for_window(self, window: int) -> Checkpoint:
        """Fetch the checkpoint that a window uses."""
        return self.fetch(self.as_of(max(0, window + self._subnet.constants.checkpoint_offset)))

    def as_of(self, block: int) -> Lineage:
        """Return the lineage that the trainer had announced at a block, once that is final."""
        self._subnet.chain.wait_for(block)
        trainer = self._trainer or self._subnet.chain.metagraph(block).owner_hotkey
        return self.announced(trainer, self._subnet.commitment(trainer, block))

    def own(self) -> Lineage:
        """Return the lineage that this node's hotkey announced last, finalized or not."""
        return self.announced(self._subnet.hotkey.address, self._subnet.own_commitment())

    def announced(self, trainer: str, record: Commitment | None) -> Lineage:
        """Return the lineage that a trainer's record on chain announces."""
        if not (record and record.seal and record.seal.kind == SealKind.CHECKPOINT):
            raise NoCheckpointError(f"trainer {trainer} has announced no checkpoint")
        return Lineage(self._subnet.store.open(record.credentials), trainer, Link.of(record.seal))

    def fetch(self, lineage: Lineage, newest: Published | None = None) -> Checkpoint:
        """Fetch a lineage's newest checkpoint, checking its hash, signature and every file.

        `newest` is its manifest, for a caller that has read it already.
        """
        newest = newest or lineage.read(lineage.newest)
        manifest = newest.manifest
        self.require_preset(manifest)
        return self.held_in(self._cache.fetch(lineage, manifest), lineage, newest)

    def held_in(self, folder: Path, lineage: Lineage, published: Published) -> Checkpoint:
        """Return a checkpoint of a lineage, given a folder that is known to hold its files."""
        policy, signed = published.manifest.policy, published.signed_manifest
        fetch = partial(self._cache.data.fetch, lineage.bucket, policy)
        return Checkpoint(
            published.link,
            published.manifest,
            signed,
            folder,
            fetch if data_objects(policy) else None,
        )

    def require_preset(self, manifest: CheckpointManifest) -> None:
        """Raise `MalformedError` if a checkpoint is for another kind of network than ours."""
        if manifest.preset != self._subnet.constants.preset:
            raise MalformedError(f"the checkpoint is for a {manifest.preset} network")

    def prove(self, checkpoint: Checkpoint) -> bool:
        """Read a fetched checkpoint's files, and return whether they have stayed its manifest's.

        If not, the next fetch discards them, and gives another folder. Any thread may call it.
        """
        return self._cache.prove(checkpoint.folder, checkpoint.manifest)


def published_for(lineage: Lineage, window: int) -> Published:
    """Return the newest checkpoint that was published for this window or an earlier one."""
    expected: Link | None = lineage.newest
    for published in lineage.surviving():
        if published.link.window == window or (
            published.link.window < window and published.link == expected
        ):
            return published
        if published.link.window < window:
            break  # the one that was asked for may lie in the gap
        expected = published.manifest.parent
    if expected:
        raise ConfigError(
            f"the checkpoint of window {window} is no longer in the trainer's bucket: "
            "choose one from grail checkpoint list"
        )
    raise ConfigError(f"no checkpoint is as old as window {window}: see grail checkpoint list")
