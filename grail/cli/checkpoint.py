"""`grail checkpoint`. None of it imports torch."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from grail.cli.options import Cold, Config, Hot, Json, LocalDir, Output
from grail.cli.settings import Settings, load_settings
from grail.protocol.errors import ConfigError

if TYPE_CHECKING:
    from grail.checkpoint.feed import CheckpointFeed
    from grail.checkpoint.manifest import Lineage
    from grail.public_network.checkpoints import PublicCheckpoints

app = typer.Typer(help="Hash, diff, patch, list and export checkpoints.", no_args_is_help=True)

ModelPath = Annotated[Path, Argument(help="A safetensors file, or a model's folder.")]
Public = Annotated[
    Path | None, Option(metavar="DIR", help="Read this copy of a public-network trainer's bucket.")
]
Trainer = Annotated[str | None, Option(metavar="HOTKEY", help="Whose signature to require.")]


@app.command("hash")
def print_hash(path: ModelPath) -> None:
    """Print the weights hash."""
    from grail.checkpoint.weights import Weights

    print(Weights.open(path).hash())


@app.command("diff")
def make_delta(base: ModelPath, new: ModelPath, output: Output) -> None:
    """Write the delta that turns BASE into NEW."""
    from grail.ops import checkpoints, outputs

    output = outputs.checked_output(output, outputs.DELTA)
    checkpoints.write_delta(base, new, output)
    print(f"{output.stat().st_size:,} bytes")


@app.command("apply")
def apply_delta(
    base: ModelPath,
    delta: Annotated[Path, Argument(help="Ours, or the public network's.")],
    output: Output,
) -> None:
    """Apply a delta, and print the result's weights hash."""
    from grail.checkpoint.weights import Weights
    from grail.ops import checkpoints, outputs

    output = outputs.checked_output(output, outputs.WEIGHTS)
    checkpoints.apply_delta(base, delta, output)
    print(Weights.open(output).hash())


@app.command("list")
def list_checkpoints(
    local_dir: LocalDir = None,
    public: Public = None,
    trainer: Trainer = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """List the trainer's checkpoints, oldest first."""
    from grail.ops import checkpoints

    settings = load_settings(Settings, config, local_dir=local_dir, trainer_hotkey=trainer)
    if public:
        rows = [asdict(listed) for listed in _public(public, "").listing().values()]
    else:
        rows = checkpoints.list_published(_announced(settings)[1])
    if as_json:
        print(json.dumps(rows))
        return
    if not rows:
        raise ConfigError(f"{public} holds no grail/checkpoints/: name the bucket's top folder")
    table = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


@app.command()
def export(
    output: Output,
    window: Annotated[int | None, Option(min=0, help="[default: the newest]")] = None,
    local_dir: LocalDir = None,
    public: Public = None,
    trainer: Trainer = None,
    config: Config = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder, and print its weights hash."""
    from grail.ops import checkpoints, outputs

    output = outputs.checked_output(output, outputs.MODEL)
    settings = load_settings(Settings, config, local_dir=local_dir, trainer_hotkey=trainer)
    if public is None:
        checkpoint = checkpoints.fetch_window(*_announced(settings), window)
        checkpoints.export(checkpoint, output)
        print(checkpoint.manifest.weights_hash)
    elif settings.trainer_hotkey is None:
        raise ConfigError("--public needs --trainer, the hotkey whose signature to require")
    else:
        print(_public(public, settings.trainer_hotkey).export(window, output))


@app.command()
def rollback(
    window: Annotated[int, Option(min=0, help="The window whose checkpoint to go back to.")],
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    config: Config = None,
) -> None:
    """Publish an earlier checkpoint as the newest. Needs the trainer's hotkey."""
    from grail.node.connect import connect, open_feed
    from grail.ops import checkpoints

    settings = load_settings(
        Settings, config, local_dir=local_dir, wallet_cold=wallet, wallet_hot=hotkey
    )
    subnet = connect(settings)
    manifest = checkpoints.rollback(subnet, open_feed(settings, subnet), window)
    print(f"Step {manifest.step} ({manifest.weights_hash}) is used from window {manifest.window}.")


def _announced(settings: Settings) -> tuple["CheckpointFeed", "Lineage"]:
    from grail.node.connect import connect_reader, open_feed
    from grail.trainer.experiment import MODEL_FOLDER, is_offline_run

    if settings.local_dir and is_offline_run(settings.local_dir):
        model = settings.local_dir / MODEL_FOLDER
        raise ConfigError(f"an offline run publishes no checkpoints: its model is in {model}")
    subnet = connect_reader(settings)
    feed = open_feed(settings, subnet)
    return feed, feed.as_of(subnet.chain.finalized())


def _public(folder: Path, trainer: str) -> "PublicCheckpoints":
    from grail.network.local.store import FolderBucket
    from grail.public_network.checkpoints import PublicCheckpoints

    return PublicCheckpoints(FolderBucket(folder), trainer)
