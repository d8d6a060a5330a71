"""`grail mine`, `grail validate` and `grail train`, and the commands that check their set-up."""

import json
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from grail.cli.options import (
    AnswerFormatFlag,
    ChatTemplate,
    Cold,
    ColumnsFlag,
    Config,
    Data,
    Device,
    Drand,
    DryRun,
    EngineFlag,
    EngineUrls,
    Env,
    Grader,
    Hot,
    Json,
    LocalDir,
    Model,
    RevisionFlag,
    SystemPrompt,
)
from grail.cli.settings import FORMER_NAMES, Settings, describe_settings, load_settings
from grail.model.device import require_devices
from grail.node.config import Role
from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits, parse_duration
from grail.runtime.files import expand_home
from grail.telemetry.logs import choose_log_outputs, printable

app = typer.Typer()

FromWindow = Annotated[
    int | None, Option(min=0, help="Start a run from our checkpoint of this window.")
]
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
    """Generate and seal rollouts, with proofs if the subnet's revision has them."""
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
    from grail.generate.launch import EnginePlan
    from grail.localnet.catalogue import cheat_name
    from grail.localnet.cheats import MINERS
    from grail.miner.feedback import Feedback
    from grail.miner.miner import Miner
    from grail.miner.rig import Rig
    from grail.node.lifecycle import open_node

    kind = MINERS[cheat_name(cheat)] if cheat else Miner
    if cheat:  # cheats alter their engine's weights, which would harm a shared server's others
        settings = settings.model_copy(update={"pipeline_backend": "torch", "pipeline_url": ()})
    if settings.gpus_per_model > 1:
        raise ConfigError(
            "a miner does not spread its models by GRAIL_GPUS_PER_MODEL: unset that, and split its "
            "servers with GRAIL_PIPELINE_ENGINE_TP"
        )
    plan = EnginePlan.of(settings, settings)  # before any network work
    with (
        open_node(settings, "miner", dry_run, audit_device=plan.audit_device) as node,
        closing(Rig(plan, settings, node.state_dir, audits=dry_run)) as rig,
    ):
        kind(
            node.subnet,
            node.feed,
            rig.engine,
            rig.provers,
            node.events,
            settings.miner_safety_blocks,
            settings.miner_max_groups,
            rig,
            feedback=None if dry_run else Feedback(node.subnet),
        ).run()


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
    from grail.node.lifecycle import open_node

    with open_node(settings, "validator", dry_run, test_mode, settings.validator_devices) as node:
        from grail.validator.validator import open_validator

        with open_validator(
            node.subnet, node.feed, settings, settings, node.state_dir, node.events
        ) as validator:
            validator.run()


@app.command()
def train(
    config: Config = None,
    local_dir: LocalDir = None,
    wallet: Cold = None,
    hotkey: Hot = None,
    device: Device = None,
    model: Model = None,
    from_window: FromWindow = None,
    revision: RevisionFlag = None,
    env: Env = None,
    data: Data = None,
    columns: ColumnsFlag = None,
    answer_format: AnswerFormatFlag = None,
    system_prompt: SystemPrompt = None,
    chat_template: ChatTemplate = None,
    grader: Grader = None,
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
    settings = load_settings(
        Settings,
        config,
        local_dir=local_dir,
        wallet_cold=wallet,
        wallet_hot=hotkey,
        device=device,
        **_origin_flags(model, from_window),
        revision=revision,
        env_id=env,
        env_data=data,
        env_columns=columns,
        answer_format=answer_format,
        system_prompt=system_prompt,
        chat_template=chat_template,
        grader=grader,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
        use_drand=drand,
    )
    if offline and (dry_run or test_mode or local_dir):
        raise ConfigError("--offline joins no network: leave out the flags that are for one")
    if not offline and (directory or seed is not None or engine or engine_url):
        raise ConfigError("--dir, --seed and --engine are for --offline: add that")
    limits = Limits(max_steps, parse_duration(must_save_by) if must_save_by else None)
    require_devices([settings.device])  # before the data, which may come from the hub
    from grail.rl.workers import follow, is_follower

    if is_follower():
        follow(settings)
    elif offline:
        folder = expand_home(directory or "runs/offline").absolute()
        _train_offline(settings, limits, folder, seed or 0)
    else:
        _train_on_network(settings, limits, dry_run, test_mode)


def _origin_flags(model: str | None, from_window: int | None) -> dict[str, Any]:
    if model and from_window is not None:
        raise ConfigError("--model and --from-window contradict each other: give one")
    return {
        "train_model_id": model,
        "train_checkpoint_window": from_window,
        "train_model_mode": "hf" if model else None if from_window is None else "window",
    }


def _train_on_network(settings: Settings, limits: Limits, dry_run: bool, test_mode: bool) -> None:
    from grail.node.lifecycle import open_node
    from grail.trainer.node import run_trainer
    from grail.trainer.run import Run

    run = Run.of(settings)
    run.require_publishable()
    settings.check()  # before any network work
    with open_node(settings, "trainer", dry_run, test_mode) as node:
        run_trainer(
            node.subnet,
            node.feed,
            run,
            config=settings,
            device=settings,
            limits=limits,
            state_dir=node.state_dir,
            events=node.events,
            followed_hotkey=settings.trainer_hotkey,
            dry_run=dry_run,
        )


def _train_offline(settings: Settings, limits: Limits, folder: Path, seed: int) -> None:
    from grail.telemetry.sinks import open_events
    from grail.trainer.offline import run_offline
    from grail.trainer.run import Run

    run = Run.of(settings)
    choose_log_outputs(settings.log_format == "json", settings.log_file)
    run_offline(
        run,
        config=settings,
        device=settings,
        engine=settings,
        limits=limits,
        folder=folder,
        seed=seed,
        open_events=partial(open_events, settings, "trainer", folder, False, lambda: True),
        log_folder=settings.cache_dir,
    )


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
    model: Model = None,
    from_window: FromWindow = None,
    revision: RevisionFlag = None,
    env: Env = None,
    data: Data = None,
    columns: ColumnsFlag = None,
    answer_format: AnswerFormatFlag = None,
    system_prompt: SystemPrompt = None,
    chat_template: ChatTemplate = None,
    grader: Grader = None,
) -> None:
    """Check that a role can run here. Exits 1 if it cannot."""
    from grail.ops.doctor import Doctor, Finding

    flags = {"local_dir": local_dir, "wallet_cold": wallet, "wallet_hot": hotkey, "device": device}
    try:
        s = load_settings(
            Settings,
            config,
            **flags,
            **_origin_flags(model, from_window),
            revision=revision,
            env_id=env,
            env_data=data,
            env_columns=columns,
            answer_format=answer_format,
            system_prompt=system_prompt,
            chat_template=chat_template,
            grader=grader,
        )
        checks = Doctor(role, offline, node=s, engine=s, validator=s, run=s, train=s).findings()
    except ConfigError as error:
        checks = iter([Finding("settings", "failed", str(error))])
    findings = []
    for finding in checks:
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8}{finding.check:<14}{printable(finding.detail)}", flush=True)
    healthy = all(finding.status != "failed" for finding in findings)
    if as_json:
        print(json.dumps({"role": role, "ok": healthy, "checks": list(map(asdict, findings))}))
    if not healthy:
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
    flags = {"local_dir": local_dir, "wallet_cold": wallet, "wallet_hot": hotkey, "device": device}
    rows = describe_settings(role, config, **flags)
    if as_json:
        former = {old: rows[name] for old, name in FORMER_NAMES.items() if name in rows}
        print(json.dumps(rows | former))
        return
    for name, row in rows.items():
        print(printable(f"{name + '=' + row['value']:<60}  # {row['source']}"))
