"""`grail sft`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field
from typer import Option

from grail.cli.options import (
    ChatTemplate,
    ColumnsFlag,
    Config,
    Device,
    Model,
    SystemPrompt,
    Thinking,
)
from grail.cli.settings import Settings, load_settings
from grail.model.device import require_devices
from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits, parse_duration
from grail.runtime.files import expand_home
from grail.telemetry.logs import choose_log_outputs


class SftSettings(Settings):
    """Defaults of `grail sft`."""

    trainer_lr: float = Field(2e-5, gt=0, le=1)


def sft(
    data: Annotated[
        list[Path],
        Option(metavar="FILE", help="Chats in JSON, Parquet or CSV, or an export; repeatable."),
    ],
    directory: Annotated[Path, Option("--dir", metavar="DIR", help="Holds the run.")] = Path(
        "runs/sft"
    ),
    model: Model = None,
    columns: ColumnsFlag = None,
    epochs: Annotated[int, Option(min=1, max=10**6, help="Passes over the data.")] = 1,
    min_reward: Annotated[
        float | None, Option(help="Of an export, learn only the rollouts with this reward or more.")
    ] = None,
    max_steps: Annotated[
        int | None, Option(min=0, help="Save and exit once the run has had this many.")
    ] = None,
    must_save_by: Annotated[
        str | None, Option(metavar="DURATION", help="Save and exit within, say, 3h50m or 3:50:00.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32, help="Of the chats' order.")] = 0,
    thinking_mode: Thinking = None,
    system_prompt: SystemPrompt = None,
    chat_template: ChatTemplate = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Fine-tune a model on chats, with loss on the assistant's tokens alone."""
    settings = load_settings(
        SftSettings,
        config,
        train_model_id=model,
        thinking_mode=thinking_mode,
        system_prompt=system_prompt,
        chat_template=chat_template,
        device=device,
    )
    if settings.train_model_id is None:
        raise ConfigError("no model: pass --model, or set GRAIL_TRAIN_MODEL_ID")
    paths = [*map(expand_home, data)]
    if absent := [path for path in paths if path.is_dir() or not path.exists()]:
        raise ConfigError(f"{absent[0]} is no file: give --data a file of chats")
    limits = Limits(max_steps, parse_duration(must_save_by) if must_save_by else None)
    require_devices([settings.device])
    from grail.rl.workers import follow, is_follower
    from grail.telemetry.sinks import open_events
    from grail.trainer.sft import SftRun, run_sft

    if is_follower():
        follow(settings)
        return
    choose_log_outputs(settings.log_format == "json", settings.log_file)
    folder = expand_home(directory).absolute()
    run = SftRun.of(
        settings.train_model_id, paths, settings, epochs, seed, min_reward, columns or ""
    )
    events = partial(open_events, settings, "trainer", folder, False, lambda: True)
    run_sft(run, settings, settings, limits, folder, events)
