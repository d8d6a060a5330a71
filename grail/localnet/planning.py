"""Planning a local network from flags and settings, and the rules of resuming one."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import ValidationError

from grail.envs.base import defines_play
from grail.envs.data.pictures import blind
from grail.envs.data.sources import local_paths
from grail.envs.mix import Mix, data_by_env, parse_choices, read_mix
from grail.envs.own_grader import equip
from grail.envs.registry import open_env
from grail.localnet.catalogue import (
    DEFAULT_CHEATS,
    FOR_AGENTS,
    FOR_IMAGES,
    FOR_ONE_TURN,
    cheat_name,
    cheats_under,
)
from grail.localnet.plan import LATER_SETTINGS, Plan, RunFolder
from grail.model.files import resolve_model
from grail.model.vision import is_vision_model
from grail.protocol.errors import ConfigError
from grail.protocol.schema import describe
from grail.runtime.files import expand_home
from grail.trainer.config import RunConfig
from grail.trainer.revision_choice import MARKET_SETTINGS, settled

_DEFAULT_MINERS = 2
# Settings that make the policy, besides its environments and data.
_RECIPE_PREFIXES = ("gen_", "tolerance_", "proof", "thinking_mode", "trainer_max_length")
_AUDIT_TOKENS = 32  # under revision 2: the smallest audits


def plan_run(
    folder: RunFolder,
    config: RunConfig,
    default_model: str,
    seed: int | None,
    miners: int | None,
    cheats: Sequence[str] | None,
) -> tuple[Plan, Mix]:
    """Plan a new run, or how the one in `folder` goes on. Also returns its data.

    An argument is None where its flag was not given.
    """
    given = {
        "seed": seed,
        "env": _canonical_env(config.env_id) if "env_id" in config.model_fields_set else None,
        "miners": miners,
        "cheats": None if cheats is None else tuple(map(cheat_name, cheats)),
        "model": _canonical_model(config.train_model_id) if config.train_model_id else None,
    }
    asked: dict[str, object] = {key: value for key, value in given.items() if value is not None}
    saved = folder.saved_plan()
    env = str(asked.get("env", saved.env if saved else config.env_id))
    data = asked["data"] = _canonical_data(env, config.env_data, saved)
    if saved and folder.has_begun():
        return _resume(folder, saved, saved.model_copy(update=asked), config)

    defaults = {
        "seed": 0,
        "env": config.env_id,
        "miners": _DEFAULT_MINERS,
        "cheats": DEFAULT_CHEATS,
        "model": default_model,
    }
    fields: dict[str, Any] = (saved.model_dump() if saved else defaults) | asked
    if not fields["miners"] and not fields["cheats"]:
        raise ConfigError("a subnet needs a miner: raise --miners, or add a --cheat")
    recipe = _recipe(config, env, fields["cheats"], {})
    mix = _read_mix(env, data, folder, config, model := str(fields["model"]))
    if is_vision_model(str(source := resolve_model(model))):
        recipe = _recipe(config, env, fields["cheats"], {}, has_vision=True)
    fields |= {"recipe": recipe, "data_digests": tuple(mix.datasets)}
    try:
        return Plan.model_validate(fields | {"model_folder": str(source)}), mix
    except ValidationError as error:
        raise ConfigError(describe(error)) from None


def _resume(folder: RunFolder, saved: Plan, plan: Plan, config: RunConfig) -> tuple[Plan, Mix]:
    """Refuse a change of anything but the policy, and read the data."""
    for key in ("seed", "model", "miners", "cheats"):
        if (fixed := getattr(saved, key)) != (value := getattr(plan, key)):
            raise ConfigError(
                f"{folder.path} holds a run with {key} {fixed!r}, not {value!r}: "
                "leave that out to resume it, or use another --dir"
            )
    recipe = _recipe(config, plan.env, plan.cheats, saved.recipe)
    # Under revision 1 the model takes no images, so its folder need not still be there.
    model = plan.model_folder if recipe.get("revision") == 2 else None
    mix = _read_mix(plan.env, plan.data, folder, config.model_copy(update=recipe), model)
    digests = tuple(mix.datasets)
    if digests != saved.data_digests and plan.env == saved.env and not config.env_data:
        raise ConfigError(
            f"the data of the run in {folder.path} has changed: restore it, or pass it as --data"
        )
    return plan.model_copy(update={"recipe": recipe, "data_digests": digests}), mix


def _recipe(
    config: RunConfig,
    env: str,
    cheats: Sequence[str],
    kept: Mapping[str, Any],
    has_vision: bool = False,
) -> dict[str, Any]:
    """Return the policy's settings, under the revision that they, `env` and the cheats need.

    `kept` is the recipe of a run that goes on, which holds for whatever is not set.
    """
    _require_suited(cheats, env)
    given = config.model_fields_set
    values = dict(config) | {name: value for name, value in kept.items() if name not in given}
    if "revision" not in given and not set(cheats) <= set(cheats_under(1)):
        values["revision"] = 2
    config = settled(type(config).model_construct(set(given), **values), env, True, has_vision)
    if unfit := [cheat for cheat in cheats if cheat not in cheats_under(config.revision)]:
        other = next(revision for revision in (1, 2) if unfit[0] in cheats_under(revision))
        remedy = "a run keeps its cheats, so use another --dir" if kept else "leave it out"
        raise ConfigError(
            f"the cheat {unfit[0]} applies only under revision {other}, and this run would be "
            f"under revision {config.revision}: {remedy}, or pass --revision {other}"
        )

    values = config.model_dump(exclude_none=True)
    names = {name for name in values if name.startswith(_RECIPE_PREFIXES)} - LATER_SETTINGS
    if kept:
        names &= {*kept, *given}
    # One that is set back to its default must replace what the run had.
    names |= LATER_SETTINGS & {*config.model_dump(exclude_defaults=True), *kept}
    if config.revision == 1:
        names -= set(MARKET_SETTINGS)
    else:
        names.add("audit_tokens")
        if "audit_tokens" not in {*given, *kept}:
            values["audit_tokens"] = _AUDIT_TOKENS
    return {name: value for name, value in values.items() if name in names}


def _require_suited(cheats: Sequence[str], env: str) -> None:
    has_agents = any(defines_play(choice.kind) for choice in parse_choices(env))
    if unfit := [c for c in cheats if c in (FOR_ONE_TURN if has_agents else FOR_AGENTS)]:
        needed = "tasks of one turn" if has_agents else "an agent's task, such as --env boxes"
        raise ConfigError(f"the cheat {unfit[0]} needs {needed}: leave it out, or change --env")
    may_show = any(c.kind.shows_images or c.reads_rows for c in parse_choices(env))
    if not may_show and (unfit := [cheat for cheat in cheats if cheat in FOR_IMAGES]):
        raise ConfigError(
            f"the cheat {unfit[0]} needs a task with images, such as --env shapes: "
            "leave it out, or change --env"
        )


def _canonical_model(model: str) -> str:
    folder = expand_home(model)
    return str(folder.resolve()) if folder.is_dir() else model


def _canonical_env(env: str) -> str:
    return ",".join(map(str, parse_choices(env)))


def _canonical_data(env: str, data: str | None, saved: Plan | None) -> str | None:
    """Name each environment's source: the one in `data`, or else the one that it had.

    A file's path becomes absolute, since nodes run in folders of their own.
    """
    choices = parse_choices(env)
    had = data_by_env(parse_choices(saved.env), saved.data) if saved else {}
    sources = {c.key: had[c.key] for c in choices if c.key in had}
    for name, source in data_by_env(choices, data or None).items():
        paths = local_paths(source) or []
        sources[name] = ",".join(str(path.resolve()) for path in paths) or source
    return ",".join(f"{name}={source}" for name, source in sources.items()) or None


def _read_mix(
    env: str, data: str | None, folder: RunFolder, config: RunConfig, model: str | None
) -> Mix:
    """Read the data, and refuse whatever the trainer would, before any node starts."""
    sees = partial(is_vision_model, model) if model else blind
    mix = read_mix(env, data, columns=config.env_columns, sees=sees)
    envs = [open_env(spec, config.style, folder.path, mix.datasets) for spec in mix.specs]
    equip(envs, config)
    for opened in envs:
        opened.problem(0, "held_out")
    return mix
