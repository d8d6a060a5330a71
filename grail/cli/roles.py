"""`grail mine`, `grail validate` and `grail train`, and the commands that check their set-up."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from grail.cli.durations import parse_duration
from grail.cli.engine_options import EngineFlag, EngineUrls
from grail.cli.options import (
    Cold,
    Config,
    Data,
    Device,
    Drand,
    DryRun,
    Env,
    Hot,
    Json,
    LocalDir,
    Model,
    Role,
)
from grail.cli.settings import Settings
from grail.cli.sources import load_settings, trace_settings
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.trainer.limits import Limits

app = typer.Typer()

RoleName = Annotated[Role, Argument(help="Whose set-up.")]


@app.command()
def mine(
    config: Config = None,
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    device: Device = None,
    drand: Drand = None,
    dry_run: DryRun = False,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
    cheat: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Generate, prove and seal rollouts."""
    settings = load_settings(
        Settings,
        config,
        local_dir=local_dir,
        wallet_cold=wallet,
        wallet_hot=hotkey,
        device=device,
        use_drand=drand,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
    )
    from grail.cli.miner import run_miner

    run_miner(settings, cheat, dry_run)


@app.command()
def validate(
    config: Config = None,
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    device: Device = None,
    drand: Drand = None,
    dry_run: DryRun = False,
    test_mode: Annotated[bool, Option("--test-mode", help="Audit only our own hotkey.")] = False,
) -> None:
    """Audit miners, publish reports and set weights."""
    settings = load_settings(
        Settings,
        config,
        local_dir=local_dir,
        wallet_cold=wallet,
        wallet_hot=hotkey,
        device=device,
        use_drand=drand,
    )
    from grail.cli.node import open_node

    with open_node(settings, "validator", dry_run, test_mode) as node:
        from grail.cli.validator import open_validator

        with open_validator(settings, node) as validator:
            validator.run()


@app.command()
def train(
    config: Config = None,
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    device: Device = None,
    model: Model = None,
    from_window: Annotated[
        int | None, Option(min=0, help="Start a run from our checkpoint of this window.")
    ] = None,
    env: Env = None,
    data: Data = None,
    drand: Drand = None,
    dry_run: DryRun = False,
    test_mode: Annotated[bool, Option("--test-mode", help="Learn only from UID 0.")] = False,
    max_steps: Annotated[
        int | None, Option(min=0, help="Save and exit once the run has had this many.")
    ] = None,
    must_save_by: Annotated[
        str | None, Option(metavar="DURATION", help="Save and exit within, say, 3h50m or 3:50:00.")
    ] = None,
    offline: Annotated[bool, Option("--offline", help="Use a local engine, and no chain.")] = False,
    directory: Annotated[
        Path | None,
        Option("--dir", metavar="DIR", help="Holds an offline run. [default: runs/offline]"),
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32, help="Of an offline run.")] = None,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
) -> None:
    """Learn from verified rollouts and publish checkpoints."""
    if model and from_window is not None:
        raise ConfigError("--model and --from-window contradict each other: give one")
    settings = load_settings(
        Settings,
        config,
        local_dir=local_dir,
        wallet_cold=wallet,
        wallet_hot=hotkey,
        device=device,
        train_model_id=model,
        train_checkpoint_window=from_window,
        train_model_mode="hf" if model else None if from_window is None else "window",
        env_id=env,
        env_data=data,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
        use_drand=drand,
    )
    if offline and (dry_run or test_mode or local_dir):
        raise ConfigError("--offline joins no network: leave out the flags that are for one")
    if not offline and (directory or seed is not None or engine or engine_url):
        raise ConfigError("--dir, --seed and --engine are for --offline: add that")
    limits = Limits(max_steps, parse_duration(must_save_by) if must_save_by else None)
    from grail.cli import trainer

    if trainer.is_follower():
        trainer.follow(settings)
    elif offline:
        folder = expand_home(directory or "runs/offline").absolute()
        trainer.run_offline(settings, limits, folder, seed or 0)
    else:
        trainer.run_trainer(settings, limits, dry_run, test_mode)


@app.command()
def doctor(
    role: RoleName,
    offline: Annotated[bool, Option("--offline", help="Only what needs no network.")] = False,
    as_json: Json = False,
    config: Config = None,
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    device: Device = None,
) -> None:
    """Check that a role can run here. Exits 1 if it cannot."""
    from grail.cli.doctor import run_doctor

    flags = {"local_dir": local_dir, "wallet_cold": wallet, "wallet_hot": hotkey, "device": device}
    if not run_doctor(partial(load_settings, Settings, config, **flags), role, offline, as_json):
        raise typer.Exit(1)


@app.command("config")
def show_config(
    role: RoleName,
    as_json: Json = False,
    config: Config = None,
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    device: Device = None,
) -> None:
    """Print a role's settings and where each came from, with secrets masked."""
    from grail.cli.config import print_config

    flags = {"local_dir": local_dir, "wallet_cold": wallet, "wallet_hot": hotkey, "device": device}
    print_config(*trace_settings(Settings, config, **flags), role, as_json)
