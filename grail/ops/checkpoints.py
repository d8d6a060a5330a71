"""What an operator does with checkpoints and their deltas."""

import shutil
from pathlib import Path

from grail.checkpoint.data import absent_objects
from grail.checkpoint.delta import diff, patch
from grail.checkpoint.feed import Checkpoint, CheckpointFeed, published_for
from grail.checkpoint.manifest import CheckpointManifest, Lineage
from grail.checkpoint.publish import Snapshot, publish_checkpoint
from grail.model.adapter import ADAPTER_WEIGHTS_FILE
from grail.model.files import ADAPTER_CONFIG_FILE, is_data_file
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, MissingObjectError, OutageError
from grail.public_network.checkpoints import DELTA_MAGIC, patch_public
from grail.runtime.checksums import checksums
from grail.runtime.files import staged


def list_published(lineage: Lineage) -> list[dict[str, object]]:
    """Describe each checkpoint whose manifest is in the bucket, oldest first."""
    return [
        {
            "window": published.link.window,
            "step": published.manifest.step,
            "kind": "anchor" if published.manifest.is_anchor else "delta",
            "bytes": published.manifest.download_size,
            "run": published.manifest.policy.run_id,
            "weights_hash": published.manifest.weights_hash,
        }
        for published in reversed(list(lineage.surviving()))
    ]


def fetch_window(feed: CheckpointFeed, lineage: Lineage, window: int | None) -> Checkpoint:
    """Fetch the checkpoint of a window, or the newest."""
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
    """Copy a checkpoint out as a Hugging Face folder, without the training rows."""
    with staged(target) as temporary:
        shutil.copytree(
            checkpoint.folder, temporary, ignore=lambda _, names: list(filter(is_data_file, names))
        )


def export_adapter(folder: Path, target: Path) -> None:
    """Copy a PEFT folder's own files out."""
    with staged(target) as temporary:
        temporary.mkdir()
        for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE):
            shutil.copyfile(folder / name, temporary / name)


def rollback(subnet: Subnet, feed: CheckpointFeed, window: int) -> CheckpointManifest:
    """Publish an earlier checkpoint again, as the newest. History is added to, never rewritten."""
    lineage = feed.own()
    earlier = fetch_window(feed, lineage, window)
    newest = next(lineage.surviving())
    manifest = earlier.manifest
    if manifest.policy.run_id != newest.manifest.policy.run_id:
        raise ConfigError(
            f"window {window} is of an earlier run: start a new one from it, "
            f"with grail train --from-window {window}"
        )
    if absent := absent_objects(lineage.bucket, manifest.policy):
        raise ConfigError(
            f"the data of window {window}, {min(absent)}, is no longer in the bucket: start a "
            f"new run from it, with grail train --from-window {window} and --data"
        )
    through, folder = newest.manifest.trained_through, earlier.folder
    snapshot = Snapshot(folder, manifest.policy, manifest.step, through, checksums(folder))
    if not feed.prove(earlier):
        raise OutageError(f"{folder} was damaged meanwhile: run the command again")
    # In full: the newest checkpoint may be the very thing that is broken.
    return publish_checkpoint(subnet, snapshot, lineage.newest).manifest


def write_delta(base: Path, new: Path, output: Path) -> None:
    """Write the delta that turns `base` into `new`."""
    _require_distinct(output, base, new)
    diff(base, new, output)


def apply_delta(base: Path, delta: Path, output: Path) -> None:
    """Apply a delta of ours, or of the public network's."""
    _require_distinct(output, base, delta)
    with delta.open("rb") as file:
        is_public = file.read(len(DELTA_MAGIC)) == DELTA_MAGIC
    if is_public:
        patch_public(base, delta, output)
    else:
        patch(base, delta, output)


def _require_distinct(output: Path, *inputs: Path) -> None:
    target = output.resolve()
    for path in inputs:
        replaces_part = target.parent == path.resolve() and target.exists()
        if target == path.resolve() or (
            replaces_part and target.suffix in (".safetensors", ".json")
        ):
            raise ConfigError(f"the output would overwrite {path}: name another")
