"""`grail calibrate`."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from grail.cli.options import (
    ColumnsFlag,
    Config,
    Data,
    Device,
    EngineFlag,
    EngineUrls,
    Env,
    Json,
    Model,
)
from grail.cli.settings import CalibrateSettings, load_settings
from grail.config import variable_name
from grail.model.device import require_devices

if TYPE_CHECKING:
    from grail.ops.calibration import Calibration

_COLUMNS = {
    "miner / verifier": "{f.set_up}",
    "tokens": "{f.tokens}",
    "same draw": "{f.draw_match:.1%}",
    "mean margin": "{f.mean_margin:.2g}",
    "max margin": "{f.margin:.2f}",
    "max sketch error": "{f.sketch_error:.3f}",
    "rejected": "{f.rejected}/{f.rollouts}",
    "audits failed": "{f.failed_audits}/{f.audits}",
    "credit lost": "{f.credit_lost:.2%}",
}


def calibrate(
    model: Model = None,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
    device: Device = None,
    env: Env = None,
    data: Data = None,
    columns: ColumnsFlag = None,
    temperature: Annotated[float | None, Option(help="The policy's. [default: 0.7]")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest completion. [default: 256]")] = None,
    rollouts: Annotated[int, Option(min=1, max=10**6, help="Honest rollouts in all.")] = 960,
    long_rollouts: Annotated[
        int | None,
        Option(
            min=0,
            max=10**4,
            help="Also run this many past any stop to --max-tokens, and keep the others to 16.",
        ),
    ] = None,
    revision: Annotated[int | None, Option(help="The rules to judge by. [default: 1]")] = None,
    seed: Annotated[int, Option(min=0, max=2**32, help="Picks the rollouts.")] = 0,
    no_cheats: Annotated[bool, Option("--no-cheats", help="Honest set-ups only.")] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Measure honest drift and cheats, and propose tolerances."""
    settings = load_settings(
        CalibrateSettings,
        config,
        train_model_id=model,
        env_id=env,
        env_data=data,
        env_columns=columns,
        device=device,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
        gen_temperature=temperature,
        gen_max_tokens=max_tokens,
        revision=revision,
    )
    require_devices([settings.device])
    from rich.console import Console
    from rich.progress import track

    from grail.ops import calibration

    errors = Console(stderr=True)
    progress = partial(
        track, description="measuring", console=errors, disable=not errors.is_terminal
    )
    found = calibration.calibrate(
        config=settings,
        engine=settings,
        device=settings,
        log_folder=settings.cache_dir,
        rollouts=rollouts,
        seed=seed,
        cheats=not no_cheats,
        progress=progress,
        long_rollouts=long_rollouts,
    )
    for name in found.over_bounds:
        errors.print(f"warning: honest drift needs more {name} than the protocol allows")
    if as_json:
        print(json.dumps(found.as_json(), indent=2))
    else:
        _print(found)


def _print(found: "Calibration") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    columns = dict(_COLUMNS)
    if "sketch_error" not in found.in_force:
        del columns["max sketch error"]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[0].min_width = 12
    for result in found.results:
        table.add_row(*(cell.format(f=result) for cell in columns.values()))
    Console().print(table)
    print("Verdicts are under the tolerances in force. Proposed for the trainer:")
    for name, value in found.tolerances.items():
        print(f"{variable_name(f'tolerance_{name}')}={value:g}")
