"""What an operator does with published checkpoints."""

import shutil
from pathlib import Path

from grail.checkpoint.feed import Checkpoint, CheckpointFeed, published_for
from grail.checkpoint.manifest import CheckpointManifest, Lineage
from grail.checkpoint.publish import Parent, Snapshot, publish_checkpoint
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, MissingObjectError
from grail.runtime.files import staged


def fetch_window(feed: CheckpointFeed, lineage: Lineage, window: int | None) -> Checkpoint:
    if window is not None:
        lineage = lineage.back_to(published_for(lineage, window).link)
    try:
        return feed.fetch(lineage)
    except MissingObjectError as error:
        raise ConfigError(
            f"the checkpoint of window {lineage.newest.window} is no longer in the trainer's "
            f"bucket ({error}): choose a newer one"
        ) from None


def export(checkpoint: Checkpoint, target: Path) -> None:
    with staged(target) as draft:
        shutil.copytree(checkpoint.folder, draft)


def rollback(subnet: Subnet, feed: CheckpointFeed, window: int) -> CheckpointManifest:
    """Publish an earlier checkpoint again, as the newest. History is added to, never rewritten."""
    lineage = feed.own()
    newest, earlier = next(iter(lineage)), fetch_window(feed, lineage, window)
    manifest = earlier.manifest
    if manifest.policy.run_id != newest.manifest.policy.run_id:
        raise ConfigError(
            f"window {window} is of an earlier run: start a new one from it, "
            f"with grail train --from-window {window}"
        )
    # In full: the newest checkpoint may be the very thing that is broken.
    parent = Parent(newest.link, newest.manifest, folder=None)
    snapshot = Snapshot(
        earlier.folder, manifest.policy, manifest.step, newest.manifest.trained_through
    )
    return publish_checkpoint(subnet, snapshot, parent).manifest
