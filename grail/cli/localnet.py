"""`grail localnet`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from grail.cli.options import (
    AnswerFormatFlag,
    ChatTemplate,
    ColumnsFlag,
    Config,
    Data,
    Device,
    EngineFlag,
    EngineUrls,
    Env,
    Grader,
    Model,
    RevisionFlag,
    SystemPrompt,
)
from grail.cli.settings import DEFAULT_MODEL, LocalnetSettings, load_settings
from grail.localnet.catalogue import CHEATS, describe_cheat
from grail.model.device import require_devices
from grail.protocol.errors import ConfigError
from grail.runtime.files import exclusive, expand_home

EPILOG = "\b\nCheats:\n" + "\n".join(f"  {name:<16} {describe_cheat(name)}" for name in CHEATS)
_DEMOS = ("last_word", "boxes")
_ROOM_TO_REASON = 64


def localnet(
    directory: Annotated[
        Path | None,
        Option(
            "--dir", metavar="DIR", help="Holds the run, and resumes it. [default: runs/seed-S]"
        ),
    ] = None,
    windows: Annotated[int, Option(min=1, max=100_000, help="Windows to mine in all.")] = 14,
    seed: Annotated[
        int | None, Option(min=0, max=2**32, help="Fixes keys and randomness. [default: 0]")
    ] = None,
    revision: RevisionFlag = None,
    model: Model = None,
    env: Env = None,
    data: Data = None,
    columns: ColumnsFlag = None,
    answer_format: AnswerFormatFlag = None,
    system_prompt: SystemPrompt = None,
    chat_template: ChatTemplate = None,
    grader: Grader = None,
    miners: Annotated[int | None, Option(min=0, max=32, help="Honest miners. [default: 2]")] = None,
    cheat: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Add a cheating miner; repeatable. [default: best-of-n]"),
    ] = None,
    no_cheats: Annotated[bool, Option("--no-cheats", help="Honest miners only.")] = False,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Run a whole subnet on this machine."""
    if cheat and no_cheats:
        raise ConfigError("--cheat and --no-cheats contradict each other: give one")
    settings = load_settings(
        LocalnetSettings,
        config,
        revision=revision,
        train_model_id=model,
        env_id=env,
        env_data=data,
        env_columns=columns,
        answer_format=answer_format,
        system_prompt=system_prompt,
        chat_template=chat_template,
        grader=grader,
        device=device,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
    )
    require_devices([settings.device, *settings.validator_devices])
    from rich.console import Console

    from grail.localnet.display import Display
    from grail.localnet.driver import Driver
    from grail.localnet.plan import REPORT_FILE, SUMMARY_FILE, RunFolder
    from grail.localnet.planning import plan_run

    shown = directory or Path("runs", f"seed-{seed or 0}")
    folder = RunFolder(expand_home(shown).absolute())
    cheats = [] if no_cheats else cheat or None
    plan, mix = plan_run(folder, settings, DEFAULT_MODEL, seed, miners, cheats)
    settings = plan.applied_to(settings)

    display = Display(Console(highlight=False))
    with exclusive(folder.path), folder.reading(), display:
        display.say(
            f"{'Resuming' if folder.has_begun() else 'Starting'} a local subnet in {shown}: "
            f"{plan.model} learns {plan.env} for {windows} windows"
            f"{'' if plan.revision == 1 else f', under revision {plan.revision}'}."
        )
        cast = (f"{node.name} ({node.cheat or 'honest'})" for node in plan.miner_nodes)
        display.say(f"One trainer, one validator, {', '.join(cast)}.")
        for change in plan.changes_from(folder.plan()) if folder.has_begun() else ():
            display.say(f"The policy changes: {change}.")
        if settings.gen_max_tokens < _ROOM_TO_REASON and any(s.id not in _DEMOS for s in mix.specs):
            display.say(
                f"Completions end at {settings.gen_max_tokens} tokens, which is too few to learn "
                "most tasks: set GRAIL_GEN_MAX_TOKENS."
            )
        views = Driver(folder, plan, display).run(windows, settings)
        display.status("evaluating the first and the last checkpoint on held-out problems")
        from grail.localnet.results import write_report, write_summary

        summary = write_summary(folder, plan, views, mix, settings.activate(), settings)
        display.status("writing the report")
        write_report(folder, settings, folder.path / REPORT_FILE)
    display.summary(summary)
    display.say(f"Wrote {shown / REPORT_FILE} and {SUMMARY_FILE}. Raise --windows to go on.")
