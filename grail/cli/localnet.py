"""Builds a local network from the flags, or resumes the one in its folder."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console

from grail.checkpoint.feed import Checkpoint
from grail.cli.placing import place
from grail.cli.settings import DEFAULT_MODEL, Settings
from grail.config import variable_name
from grail.envs.mix import Mix, data_by_env, parse_choices, read_mix
from grail.envs.registry import open_env
from grail.localnet.catalogue import DEFAULT_CHEATS, cheat_name
from grail.localnet.display import Display
from grail.localnet.driver import Driver
from grail.localnet.plan import REPORT_FILE, SUMMARY_FILE, Plan, RunFolder
from grail.model.files import resolve_model
from grail.protocol.errors import ConfigError
from grail.protocol.schema import describe
from grail.runtime.files import exclusive, expand_home

_DEFAULT_MINERS = 2
_DEMO = "last_word"
_ROOM_TO_REASON = 64
# Settings that make the policy. Were they to change, "before" and "after" would not compare.
_RECIPE_PREFIXES = ("gen_", "tolerance_", "proof", "thinking_mode", "trainer_max_length")
# The local network has its own, whatever the operator's settings say.
_PER_NETWORK = {
    *("local_dir", "cache_dir", "state_dir", "trainer_hotkey", "train_checkpoint_window"),
    *("train_model_mode", "log_file", "metrics_port"),
}


def run_localnet(
    settings: Settings,
    directory: Path | None,
    windows: int,
    seed: int | None,
    miners: int | None,
    cheats: Sequence[str] | None,
) -> None:
    """An argument is None where its flag was not given."""
    shown = directory or Path("runs", f"seed-{seed or 0}")
    folder = RunFolder(expand_home(shown).absolute())
    asked = {
        "seed": seed,
        "env": _canonical_env(settings.env_id) if "env_id" in settings.model_fields_set else None,
        "miners": miners,
        "cheats": None if cheats is None else tuple(map(cheat_name, cheats)),
        "model": _canonical(settings.train_model_id) if settings.train_model_id else None,
    }
    # While we keep the mix, the final evaluation finds its held-out rows.
    plan, mix = _plan(folder, {key: v for key, v in asked.items() if v is not None}, settings)
    planned = {"train_model_id": plan.model_folder, "env_id": plan.env, "env_data": plan.data}
    settings = settings.model_copy(update=planned | plan.recipe)

    display = Display(Console(highlight=False))
    with exclusive(folder.path), display:
        display.say(
            f"{'Resuming' if folder.has_begun() else 'Starting'} a local subnet in {shown}: "
            f"{plan.model} learns {plan.env} for {windows} windows."
        )
        cast = (f"{node.name} ({node.cheat or 'honest'})" for node in plan.miner_nodes)
        display.say(f"One trainer, one validator, {', '.join(cast)}.")
        if settings.gen_max_tokens < _ROOM_TO_REASON and any(s.id != _DEMO for s in mix.specs):
            display.say(
                f"Completions end at {settings.gen_max_tokens} tokens, which is too few to learn "
                "most tasks: set GRAIL_GEN_MAX_TOKENS for a new run."
            )
        driver = Driver(folder, plan, display)
        driver.run(windows, _node_variables(settings, len(plan.nodes)))
        summary = driver.summarize(partial(_evaluate, settings))
        display.status("writing the report")
        _write_report(settings, folder)
    display.summary(summary)
    display.say(f"Wrote {shown / REPORT_FILE} and {SUMMARY_FILE}. Raise --windows to go on.")


def _canonical(model: str) -> str:
    folder = expand_home(model)
    return str(folder.resolve()) if folder.is_dir() else model


def _canonical_env(env: str) -> str:
    return ",".join(map(str, parse_choices(env)))


def _canonical_data(env: str, data: str) -> str:
    """Nodes run in folders of their own, so a file's path must be absolute."""
    paths = {n: (s, expand_home(s)) for n, s in data_by_env(parse_choices(env), data).items()}
    return ",".join(f"{n}={p.resolve() if p.exists() else s}" for n, (s, p) in paths.items())


def _read_mix(env: str, data: str | None, folder: RunFolder, settings: Settings) -> Mix:
    """Whatever the trainer would refuse is refused here, before any node starts."""
    mix = read_mix(env, data)
    mix.files()
    for spec in mix.specs:
        open_env(spec, settings.thinking_mode, folder.path).problem(0, "held_out")
    return mix


def _plan(folder: RunFolder, asked: dict[str, object], settings: Settings) -> tuple[Plan, Mix]:
    saved = folder.saved_plan()
    env = str(asked.get("env", saved.env if saved else settings.env_id))
    if settings.env_data:
        asked = asked | {"data": _canonical_data(env, settings.env_data)}
    elif saved and saved.env != env:
        asked = asked | {"data": None}
    recipe = {k: v for k, v in settings.model_dump().items() if k.startswith(_RECIPE_PREFIXES)}
    if saved and folder.has_begun():
        fixed = saved.model_dump() | saved.recipe
        given = {key: recipe[key] for key in recipe.keys() & settings.model_fields_set}
        for key, value in (asked | given).items():
            if value != fixed.get(key, value):
                raise ConfigError(
                    f"{folder.path} holds a run with {key} {fixed[key]!r}, not {value!r}: "
                    "leave that out to resume it, or use another --dir"
                )
        mix = _read_mix(saved.env, saved.data, folder, settings)
        if tuple(mix.datasets) != saved.data_digests:
            raise ConfigError(
                f"the data of the run in {folder.path} has changed: restore it, or use a new --dir"
            )
        return saved, mix
    defaults = {
        "seed": 0,
        "env": settings.env_id,
        "miners": _DEFAULT_MINERS,
        "cheats": DEFAULT_CHEATS,
        "model": DEFAULT_MODEL,
    }
    fields = (saved.model_dump() if saved else defaults) | asked
    if not fields["miners"] and not fields["cheats"]:
        raise ConfigError("a subnet needs a miner: raise --miners, or add a --cheat")
    mix = _read_mix(env, str(fields["data"]) if fields.get("data") else None, folder, settings)
    fields |= {"recipe": recipe, "data_digests": tuple(mix.datasets)}
    try:
        source = resolve_model(str(fields["model"]))
        return Plan.model_validate(fields | {"model_folder": str(source)}), mix
    except ValidationError as error:
        raise ConfigError(describe(error)) from None


# These import torch once the nodes have ended, so that it adds nothing to their peak memory.
def _evaluate(settings: Settings, checkpoint: Checkpoint) -> float:
    from grail.localnet.evaluation import evaluate_checkpoint

    return evaluate_checkpoint(place(settings), checkpoint)


def _write_report(settings: Settings, folder: RunFolder) -> None:
    from grail.cli.report import write_report

    write_report(folder, place(settings), folder.path / REPORT_FILE)


def _node_variables(settings: Settings, nodes: int) -> dict[str, str]:
    values = settings.model_dump(exclude=_PER_NETWORK, exclude_none=True)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = values.setdefault("threads", max(1, (cores or 1) // nodes))
    values |= {field: ",".join(map(str, v)) for field, v in values.items() if isinstance(v, tuple)}
    if settings.pipeline_admin_key:  # it would be written as asterisks
        values["pipeline_admin_key"] = settings.pipeline_admin_key.get_secret_value()
    return {variable_name(field): str(value) for field, value in values.items()} | {
        "OMP_NUM_THREADS": str(threads),
        "THP_MEM_ALLOC_ENABLE": "1",  # torch's huge pages save a fifth of a training step
        "MALLOC_ARENA_MAX": "1",  # or glibc keeps freed tensors, for each thread apart
        "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(32 << 20),  # or each small tensor costs page faults
        "TOKENIZERS_PARALLELISM": "false",
    }
