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
    adapter: Annotated[
        bool, Option("--adapter", help="Of a LoRA run, write the adapter alone, as a PEFT folder.")
    ] = False,
    config: Config = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder, and print its weights hash."""
    from grail.ops import checkpoints, outputs

    output = outputs.checked_output(output, outputs.MODEL)
    settings = load_settings(Settings, config, local_dir=local_dir, trainer_hotkey=trainer)
    if adapter and public:
        raise ConfigError("--public has merged weights alone: leave out --adapter")
    if adapter:
        folder, weights_hash = _kept_adapter(settings, window)
        checkpoints.export_adapter(folder, output)
        print(weights_hash)
    elif public is None:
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


def _kept_adapter(settings: Settings, window: int | None) -> tuple[Path, str]:
    """Find an adapter, which is never published, and the hash of the weights that it merges to."""
    from grail.checkpoint.feed import published_for
    from grail.checkpoint.weights import Weights
    from grail.localnet.plan import PLAN_FILE, TRAINER, RunFolder
    from grail.node.state import state_folder
    from grail.trainer.adapters import KeptAdapters
    from grail.trainer.experiment import ADAPTER_FOLDER, MODEL_FOLDER, is_offline_run

    if (run := settings.local_dir) and is_offline_run(run):
        if window is not None:
            raise ConfigError("an offline run keeps only its last adapter: leave out --window")
        if not (run / ADAPTER_FOLDER).is_dir():
            raise ConfigError(f"{run} has no adapter: a run with GRAIL_LORA_RANK ends with one")
        return run / ADAPTER_FOLDER, Weights.open(run / MODEL_FOLDER).hash()
    lineage = _announced(settings)[1]
    chosen = lineage.read(lineage.newest) if window is None else published_for(lineage, window)
    state = state_folder(settings, "trainer", lineage.trainer)
    if run and not settings.state_dir and (run / PLAN_FILE).exists():
        state = RunFolder(run).state(TRAINER)
    weights_hash = chosen.manifest.weights_hash
    try:
        return KeptAdapters(state).read(weights_hash)[0].folder, weights_hash
    except ConfigError as error:
        raise ConfigError(
            f"{error}: only a LoRA trainer has those of its newest checkpoints. Run this on its "
            "host, with its GRAIL_STATE_DIR"
        ) from None


def _public(folder: Path, trainer: str) -> "PublicCheckpoints":
    from grail.network.local.store import FolderBucket
    from grail.public_network.checkpoints import PublicCheckpoints

    return PublicCheckpoints(FolderBucket(folder), trainer)
