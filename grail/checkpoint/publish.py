"""Publishing: delta and files, then the signed manifest, then its hash on chain."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from grail.checkpoint.delta import diff, patch
from grail.checkpoint.manifest import (
    DELTA_FILE,
    MANIFEST_FILE,
    CheckpointManifest,
    FileEntry,
    Lineage,
    Link,
    stored_windows,
)
from grail.checkpoint.weights import Weights
from grail.model.files import CANARY_FILE
from grail.network.store import Store
from grail.network.subnet import Subnet
from grail.protocol.commitment import SealKind
from grail.protocol.errors import GrailError, MalformedError
from grail.protocol.policy import Policy
from grail.runtime.checksums import checksum, checksums, damaged_files
from grail.runtime.threads import in_background

ANCHOR_INTERVAL = 10

_WORTHWHILE_DELTA = 0.5  # of the full size

log = logging.getLogger(__name__)


class SupersededError(GrailError):
    """Something else was announced with our hotkey meanwhile, such as a rollback."""


class DamagedSnapshotError(GrailError):
    """A snapshot's files have changed since they were written."""


@dataclass(frozen=True)
class Snapshot:
    """Weights that are ready to publish: a folder that must not change, and its provenance."""

    folder: Path
    policy: Policy
    step: int
    trained_through: int | None
    checksums: Mapping[str, str] | None = None  # of its files, when they were known to be right

    def require_whole(self) -> None:
        """Raise `DamagedSnapshotError` if a file no longer has its checksum."""
        if damaged := damaged_files(self.folder, self.checksums or {}):
            raise DamagedSnapshotError(f"{self.folder / damaged[0]} is damaged or gone")

    def with_canary(self) -> "Snapshot":
        """Add our logprobs on a fixed text to the folder, if the revision has them.

        They come from the very files that nodes get, in fp32 on the CPU, so no GPU's kernel
        vouches for itself, and the steps go on meanwhile.
        """
        from grail.model.canary import TEXT, Canary  # these import torch
        from grail.model.language_model import StreamedModel
        from grail.model.tokenizer import Tokenizer

        if not self.policy.market:
            return self
        model, path = StreamedModel(), self.folder / CANARY_FILE
        model.load(self.folder)
        canary = Canary.of(model, Tokenizer(self.folder).encode(TEXT), self.policy)
        path.write_text(canary.model_dump_json(), encoding="utf-8")
        sums = self.checksums and {**self.checksums, CANARY_FILE: checksum(path)}
        return replace(self, checksums=sums)


@dataclass(frozen=True)
class Parent:
    """The checkpoint announced last, which the next names and takes its delta from."""

    link: Link
    manifest: CheckpointManifest
    folder: Path | None  # without its files, we publish in full
    signed_manifest: bytes = b""


def publish_checkpoint(
    subnet: Subnet, snapshot: Snapshot, parent: Parent | Link | None, as_anchor: bool = False
) -> Parent:
    """Upload a snapshot and announce it on chain. Return it as the next one's parent.

    A parent whose manifest is lost is given by its link. Nothing is announced until all that the
    announcement points to is uploaded.
    """
    constants, folder = subnet.constants, snapshot.folder
    files, weights_hash = FileEntry.of_folder(folder), Weights.open(folder).hash()
    snapshot.require_whole()
    with tempfile.TemporaryDirectory(prefix=".delta-", dir=folder.parent) as scratch:
        delta_file, delta, depth = Path(scratch) / DELTA_FILE, None, 0
        if isinstance(parent, Parent) and parent.manifest.policy.run_id == snapshot.policy.run_id:
            delta = _applied_delta(parent, snapshot, delta_file)
            if delta and not as_anchor:
                depth = (parent.manifest.depth + 1) % ANCHOR_INTERVAL

        # The first window that looks up its checkpoint at a block after the head.
        window = constants.window_at(subnet.chain.head() - constants.checkpoint_offset)
        manifest = CheckpointManifest(
            format=snapshot.policy.format,
            hotkey=subnet.hotkey.address,
            window=window + constants.window_blocks,
            preset=constants.preset,
            policy=snapshot.policy,
            step=snapshot.step,
            trained_through=snapshot.trained_through,
            parent=link_of(parent),
            depth=depth,
            delta=delta,
            weights_hash=weights_hash,
            files=files,
        )
        envelope = manifest.sign(subnet.hotkey)
        link = Link(window=manifest.window, digest=envelope.digest)
        if delta:
            subnet.store.upload(link.prefix + DELTA_FILE, delta_file)
    for name in files if manifest.is_anchor else ():
        subnet.store.upload(link.prefix + name, folder / name)
    subnet.store.write(link.prefix + MANIFEST_FILE, envelope.encode())

    if announced_link(subnet) != manifest.parent:
        raise SupersededError("another checkpoint was announced with this hotkey meanwhile")
    subnet.commit(link.seal)
    return Parent(link, manifest, folder, envelope.encode())


def _applied_delta(parent: Parent, snapshot: Snapshot, target: Path) -> FileEntry | None:
    """Write the delta from the parent, unless it does not pay, or fails when we apply it."""
    if parent.folder is None:
        return None
    result = target.with_name("applied")
    try:
        diff(parent.folder, snapshot.folder, target)
        entry = FileEntry.of(target)
        size = sum(file.stat().st_size for file in snapshot.folder.iterdir())
        if entry.size > _WORTHWHILE_DELTA * size:
            return None
        is_parent = in_background(partial(parent.manifest.describes, parent.folder))
        patch(parent.folder, target, result)
        if not is_parent.result():
            raise MalformedError(f"our copy of its parent, {parent.folder}, is damaged")
        if damaged_files(result, snapshot.checksums or checksums(snapshot.folder)):
            raise MalformedError("the delta does not give its files")
    except (GrailError, OSError) as error:
        snapshot.require_whole()
        log.warning("step %d is published in full: %s", snapshot.step, error)
        return None
    finally:
        shutil.rmtree(result, ignore_errors=True)
    return entry


def link_of(parent: Parent | Link | None) -> Link | None:
    """Return a parent's link."""
    return parent.link if isinstance(parent, Parent) else parent


def announced_link(subnet: Subnet) -> Link | None:
    """Return the checkpoint that this node's hotkey announced last, if any."""
    seal = subnet.own_seal(SealKind.CHECKPOINT)
    return Link.of(seal) if seal else None


def prune_checkpoints(store: Store, lineage: Lineage, keep: int, keep_manifests: int) -> None:
    """Delete old checkpoints.

    The newest `keep` stay, with all that they rest on, and the very first. So do the newest
    `keep_manifests` manifests.
    """
    older = islice(lineage, keep - 1, None)
    anchor = next((published for published in older if published.manifest.is_anchor), None)
    if anchor is None:
        return
    # Any of a later window are from another chain, and must not take the place of ours.
    windows = {k: w for k, w in stored_windows(store).items() if w <= lineage.newest.window}
    first = min(windows.values(), default=0)
    manifests = [key for key in windows if key.endswith(f"/{MANIFEST_FILE}")]
    kept = set(manifests[-keep_manifests:])
    for key, window in windows.items():
        if first < window < anchor.link.window and key not in kept:
            store.delete(key)
