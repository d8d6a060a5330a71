"""Who takes part in a local network, the folder that it lives in, and the rules of resuming."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError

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
from grail.model.files import resolve_model
from grail.model.vision import is_vision_model
from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE
from grail.network.wallet import Hotkey, load_hotkey, write_hotkey
from grail.node.state import MARK_FILE
from grail.protocol.errors import ConfigError, MalformedError, MissingObjectError
from grail.protocol.hashing import tagged_hash
from grail.protocol.schema import Count, Record, describe, parse_json
from grail.runtime.files import expand_home
from grail.trainer.config import RunConfig
from grail.trainer.policy_changes import differences
from grail.trainer.revision_choice import MARKET_SETTINGS, settled

PLAN_FILE = "localnet.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
WALLET = "localnet"
MAX_MINERS = 32

_DEFAULT_MINERS = 2
_VALIDATOR_STAKE = 1000
_REGISTERED_AT = 1
# Settings that make the policy, besides its environments and data.
_RECIPE_PREFIXES = ("gen_", "tolerance_", "proof", "thinking_mode", "trainer_max_length")
# A recipe has these only once they were set, and its plan is then of format 2.
_LATER_SETTINGS = {
    *("answer_format", "system_prompt", "chat_template", "env_columns"),
    *("revision", *MARKET_SETTINGS),
    *(name for name in RunConfig.model_fields if name.startswith("episode_")),
}
# Groups a window, which honest miners take in turn, so that pay can be seen to follow work. A
# cheat has the first. Under revision 1 each reaches the cap.
_HARDWARE = (2, 4, 3)
# Under revision 2: the smallest audits, and a batch that two honest miners more than fill.
_AUDIT_TOKENS = 32
_GROUPS_PER_STEP = 4

_Config = TypeVar("_Config", bound=RunConfig)


@dataclass(frozen=True)
class Node:
    """One process of a local network."""

    name: str
    command: Literal["train", "validate", "mine"]
    cheat: str | None = None
    max_groups: int | None = None  # a miner's, in a window

    @property
    def label(self) -> str:
        return f"{self.name} ({self.cheat})" if self.cheat else self.name


TRAINER = Node("trainer", "train")
VALIDATOR = Node("validator", "validate")


class Plan(Record):
    """What a run keeps when it resumes. Only its policy can be changed then."""

    format: Literal[1, 2] = 1
    seed: Count
    model: str
    model_folder: str
    env: str
    data: str | None = None
    data_digests: tuple[str, ...] = ()
    recipe: dict[str, int | float | str]  # settings, by field
    miners: int = Field(ge=0, le=MAX_MINERS)  # the honest ones
    cheats: tuple[str, ...] = Field(max_length=MAX_MINERS)

    @property
    def revision(self) -> int:
        return int(self.recipe.get("revision", 1))

    @property
    def miner_nodes(self) -> list[Node]:
        kinds: list[tuple[str | None, int]] = [
            *((None, _HARDWARE[n % len(_HARDWARE)]) for n in range(self.miners)),
            *((cheat, _HARDWARE[0]) for cheat in self.cheats),
        ]
        return [Node(f"miner-{n}", "mine", *kind) for n, kind in enumerate(kinds, start=1)]

    @property
    def nodes(self) -> list[Node]:
        """All nodes, in UID order."""
        return [TRAINER, VALIDATOR, *self.miner_nodes]

    @property
    def settings(self) -> dict[str, object]:
        """The settings that the plan fixes, by field."""
        fixed = {"train_model_id": self.model_folder, "env_id": self.env, "env_data": self.data}
        return {**fixed, **self.recipe}

    def applied_to(self, config: _Config) -> _Config:
        """Return the settings that the nodes get."""
        changes = self.settings
        if self.revision == 2 and "trainer_groups_per_step" not in config.model_fields_set:
            changes["trainer_groups_per_step"] = _GROUPS_PER_STEP
        return config.model_copy(update=changes)

    def changes_from(self, earlier: "Plan") -> list[str]:
        """Describe how the policy differs from an earlier plan's."""
        old, new = (
            plan.settings
            | {"revision": plan.revision, "data_digests": ",".join(plan.data_digests) or None}
            for plan in (earlier, self)
        )
        return list(differences(old, new))


@dataclass(frozen=True)
class RunFolder:
    """The `--dir` of a local network."""

    path: Path

    @classmethod
    def last_written(cls, parent: Path) -> "RunFolder | None":
        """Return the run in `parent` that changed last, if there is any."""
        runs = [plan.parent for plan in parent.glob(f"*/{PLAN_FILE}")]
        return cls(max(runs, key=lambda run: run.stat().st_mtime)) if runs else None

    @property
    def wallets(self) -> Path:
        return self.path / "wallets"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def state(self, node: Node) -> Path:
        """Return the folder of a node's events, log and state."""
        return self.path / "nodes" / node.name

    def hotkey(self, node: Node) -> Hotkey:
        """Load a node's hotkey."""
        try:
            return load_hotkey(self.wallets, WALLET, node.name)
        except ConfigError:
            file = self.wallets / WALLET / "hotkeys" / node.name
            raise ConfigError(
                f"{file} is missing or damaged: copy it from a run of the same --seed"
            ) from None

    def labels(self) -> dict[str, str]:
        """Return the nodes' labels by address, or none if `grail localnet` did not make it."""
        plan = self.saved_plan() if (self.path / PLAN_FILE).exists() else None
        return {self.hotkey(node).address: node.label for node in plan.nodes} if plan else {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name this run in the error that a damaged or missing file of it causes."""
        try:
            yield
        except (MalformedError, MissingObjectError) as error:
            raise MalformedError(
                f"the run in {self.path} cannot be read: {error}. Restore that file, or start "
                "again in another --dir"
            ) from None

    def plan(self) -> Plan:
        """Read the plan."""
        file = self.path / PLAN_FILE
        return parse_json(Plan, file.read_bytes(), str(file))

    def keep_plan(self, plan: Plan) -> None:
        """Write the plan."""
        if _LATER_SETTINGS & plan.recipe.keys() or ":" in plan.env:
            plan = plan.model_copy(update={"format": 2})
        self.write(PLAN_FILE, plan.model_dump_json(indent=2))

    def saved_plan(self) -> Plan | None:
        """Read the plan, if there is one. Refuse a folder that a new run would overwrite."""
        if (self.path / PLAN_FILE).exists():
            return self.plan()
        for name in (LEDGER_FILE, SUMMARY_FILE, "cache", "nodes", "store", "wallets"):
            if (self.path / name).exists():
                raise ConfigError(
                    f"{self.path} already has {name}, and no {PLAN_FILE}: use another --dir"
                )
        return None

    def has_begun(self) -> bool:
        """Return whether the nodes have started once. Until then, the plan may still change."""
        if not (self.path / LEDGER_FILE).exists():
            if (self.path / "store").exists():  # which starting again would delete
                raise ConfigError(
                    f"the run in {self.path} has lost {LEDGER_FILE}: "
                    "restore it, or use another --dir"
                )
            return False
        with closing(Ledger(self.path / LEDGER_FILE)) as ledger:
            return ledger.head() > _REGISTERED_AT

    def set_up(self, plan: Plan) -> Ledger:
        """Open the run's chain. For a new run, first write its plan, keys and registrations."""
        final, temporary = self.path / LEDGER_FILE, self.path / f"{LEDGER_FILE}.new"
        if self.has_begun():
            return Ledger(final)
        self.keep_plan(plan)
        shutil.rmtree(self.path / "store", ignore_errors=True)
        # A start that failed has tied its nodes to a chain that is now made anew.
        for pattern in (f"{LEDGER_FILE}*", f"nodes/*/{MARK_FILE}"):
            for leftover in self.path.glob(pattern):
                leftover.unlink()

        addresses = [self._write_hotkey(plan, node).address for node in plan.nodes]
        secret = tagged_hash("local-chain", plan.seed)
        with closing(Ledger.create(temporary, secret, owner=addresses[0])) as ledger:
            for uid, (node, address) in enumerate(zip(plan.nodes, addresses, strict=True)):
                validates = node.command == "validate"
                ledger.register(uid, address, stake=validates * _VALIDATOR_STAKE, permit=validates)
            ledger.advance(_REGISTERED_AT)
        return Ledger(temporary.rename(final))

    def _write_hotkey(self, plan: Plan, node: Node) -> Hotkey:
        seed = tagged_hash("local-key", plan.seed, node.name)
        return write_hotkey(self.wallets, WALLET, node.name, seed)

    def write(self, name: str, text: str) -> None:
        """Replace one of the run's text files in one step."""
        temporary = self.path / f"{name}.new"
        temporary.write_text(text + "\n", encoding="utf-8")
        temporary.replace(self.path / name)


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
    names = {name for name in values if name.startswith(_RECIPE_PREFIXES)} - _LATER_SETTINGS
    if kept:
        names &= {*kept, *given}
    # One that is set back to its default must replace what the run had.
    names |= _LATER_SETTINGS & {*config.model_dump(exclude_defaults=True), *kept}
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
