"""Publishing: delta and files, then the signed manifest, then its hash on chain."""

import re
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from grail.checkpoint.delta import diff
from grail.checkpoint.manifest import (
    DELTA_FILE,
    MANIFEST_FILE,
    PREFIX,
    CheckpointManifest,
    FileEntry,
    Lineage,
    Link,
)
from grail.checkpoint.weights import Weights
from grail.network.store import Store
from grail.network.subnet import Subnet
from grail.protocol.commitment import SealKind
from grail.protocol.errors import GrailError
from grail.protocol.policy import Policy

ANCHOR_INTERVAL = 10

_WORTHWHILE_DELTA = 0.5  # of the full size


class SupersededError(GrailError):
    """Something else was announced with our hotkey meanwhile, such as a rollback."""


@dataclass(frozen=True)
class Snapshot:
    """Weights that are ready to publish: a folder that will not change, and its provenance."""

    folder: Path
    policy: Policy
    step: int
    trained_through: int | None


@dataclass(frozen=True)
class Parent:
    """The checkpoint announced last, which the next names and takes its delta from."""

    link: Link
    manifest: CheckpointManifest
    folder: Path | None  # without its files, we publish in full


def publish_checkpoint(subnet: Subnet, snapshot: Snapshot, parent: Parent | None) -> Parent:
    """Upload a snapshot and announce it on chain. Return it as the next one's parent.

    Nothing is announced until all that the announcement points to can be read.
    """
    constants, folder = subnet.constants, snapshot.folder
    files = FileEntry.of_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".delta-", dir=folder.parent) as scratch:
        delta_file, delta, depth = Path(scratch) / DELTA_FILE, None, 0
        if parent and parent.folder and parent.manifest.policy.run_id == snapshot.policy.run_id:
            diff(parent.folder, folder, delta_file)
            if delta_file.stat().st_size <= _WORTHWHILE_DELTA * sum(f.size for f in files.values()):
                delta, depth = (
                    FileEntry.of(delta_file),
                    (parent.manifest.depth + 1) % ANCHOR_INTERVAL,
                )

        # The first window that looks up its checkpoint at a block after the head.
        window = constants.window_at(subnet.chain.head() - constants.checkpoint_offset)
        manifest = CheckpointManifest(
            hotkey=subnet.hotkey.address,
            window=window + constants.window_blocks,
            preset=constants.preset,
            policy=snapshot.policy,
            step=snapshot.step,
            trained_through=snapshot.trained_through,
            parent=parent.link if parent else None,
            depth=depth,
            delta=delta,
            weights_hash=Weights.open(folder).hash(),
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
    return Parent(link, manifest, folder)


def announced_link(subnet: Subnet) -> Link | None:
    """Return the checkpoint that this node's hotkey announced last, if any."""
    seal = subnet.own_seal(SealKind.CHECKPOINT)
    return Link.of(seal) if seal else None


def prune_checkpoints(store: Store, lineage: Lineage, keep: int) -> None:
    """Delete the files of old checkpoints.

    The newest `keep` stay, with all that they rest on, the very first, and every manifest.
    """
    older = islice(lineage, keep - 1, None)
    anchor = next((published for published in older if published.manifest.is_anchor), None)
    if anchor is None:
        return
    ours = (re.match(rf"{PREFIX}([0-9]{{10}})-[0-9a-f]{{16}}/", key) for key in store.keys(PREFIX))
    windows = {match.string: int(match[1]) for match in ours if match}
    first = min(windows.values(), default=0)
    for key, window in windows.items():
        if first < window < anchor.link.window and not key.endswith(f"/{MANIFEST_FILE}"):
            store.delete(key)
