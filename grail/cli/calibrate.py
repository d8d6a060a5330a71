"""`grail calibrate`."""

import json
import math
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from grail.cli.engines import open_sole_engine
from grail.cli.recipe import build_recipe
from grail.cli.settings import Settings
from grail.config import variable_name
from grail.envs.task import Task
from grail.model.device import choose_placement
from grail.model.files import resolve_model
from grail.ops.calibration.findings import Finding, propose, summarize
from grail.ops.calibration.trials import CHEATING, honest_set_ups, run_trials
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError

_COLUMNS = {
    "set-up (miner / verifier)": "{f.set_up}",
    "tokens": "{f.tokens}",
    "same draw": "{f.draw_match:.1%}",
    "mean margin": "{f.mean_margin:.2g}",
    "max margin": "{f.margin:.2f}",
    "max sketch error": "{f.sketch_error:.3f}",
    "rejected": "{f.rejected}/{f.rollouts}",
    "audits failed": "{f.failed_audits}/{f.audits}",
}


def run_calibrate(
    settings: Settings, rollouts: int, seed: int, cheats: bool, as_json: bool
) -> None:
    if settings.proof != "v6":
        raise ConfigError("proof v5's tolerances are fixed, so there is nothing to calibrate")
    recipe = build_recipe(settings.model_copy(update={"train_model_mode": "hf"}))
    placement = choose_placement(settings.device, "bfloat16", settings.threads)
    placement.apply()
    folder = resolve_model(str(settings.train_model_id))
    task = Task.open(recipe.policy(folder, MAINNET.revision), folder)

    errors, findings = Console(stderr=True), []
    with open_sole_engine(settings) as engine:
        honest = honest_set_ups(engine)
        groups = math.ceil(rollouts / MAINNET.group_size / len(honest))
        set_ups = (*honest, *(CHEATING if cheats else ()))
        for set_up in track(set_ups, "measuring", console=errors, disable=not errors.is_terminal):
            trials = list(run_trials(set_up, task, folder, placement, groups, seed))
            findings.append(summarize(set_up, trials, task.policy))
    proposal, cut = propose(findings)
    for name in cut:
        errors.print(f"warning: honest drift needs more {name} than the protocol allows")
    if as_json:
        report = {
            "model": settings.train_model_id,
            "engine": engine.noise if honest[0].server else "torch",
            "device": settings.device,
            "temperature": recipe.sampling.temperature,
            "in_force": recipe.tolerances.model_dump(),
            "set_ups": [asdict(finding) for finding in findings],
            "tolerances": proposal,
        }
        print(json.dumps(report, indent=2))
    else:
        _print(findings, proposal)


def _print(findings: list[Finding], proposal: dict[str, float]) -> None:
    table = Table(*_COLUMNS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for finding in findings:
        table.add_row(*(cell.format(f=finding) for cell in _COLUMNS.values()))
    Console().print(table)
    print("Verdicts are under the tolerances in force. Proposed for the trainer:")
    for name, value in proposal.items():
        print(f"{variable_name(f'tolerance_{name}')}={value:g}")
