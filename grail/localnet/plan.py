"""Who takes part in a local network, and the folder that it lives in."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import Field

from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE
from grail.network.wallet import Hotkey, load_hotkey, write_hotkey
from grail.node.state import MARK_FILE
from grail.protocol.errors import ConfigError, MalformedError, MissingObjectError
from grail.protocol.hashing import tagged_hash
from grail.protocol.schema import Count, Record, parse_json
from grail.trainer.config import RunConfig
from grail.trainer.policy_changes import differences
from grail.trainer.revision_choice import MARKET_SETTINGS

PLAN_FILE = "localnet.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
WALLET = "localnet"
MAX_MINERS = 32

_VALIDATOR_STAKE = 1000
_REGISTERED_AT = 1
# A recipe has these only once they were set, and its plan is then of format 2.
LATER_SETTINGS = {
    *("answer_format", "system_prompt", "chat_template", "env_columns"),
    *("revision", *MARKET_SETTINGS),
    *(name for name in RunConfig.model_fields if name.startswith("episode_")),
}
# Groups a window, which honest miners take in turn, so that pay can be seen to follow work. A
# cheat has the first. Under revision 1 each reaches the cap.
_HARDWARE = (2, 4, 3)
_GROUPS_PER_STEP = 4  # under revision 2: a batch that two honest miners more than fill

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
        if LATER_SETTINGS & plan.recipe.keys() or ":" in plan.env:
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
