"""Who takes part in a local network, and the folder that it lives in."""

import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE
from grail.network.wallet import Hotkey, load_hotkey, write_hotkey
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.schema import Count, Record, parse_json

PLAN_FILE = "localnet.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
WALLET = "localnet"
MAX_MINERS = 32

_VALIDATOR_STAKE = 1000
_REGISTERED_AT = 1


@dataclass(frozen=True)
class Node:
    name: str
    command: Literal["train", "validate", "mine"]
    cheat: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.cheat})" if self.cheat else self.name


TRAINER = Node("trainer", "train")
VALIDATOR = Node("validator", "validate")


class Plan(Record):
    """What cannot change when a run resumes."""

    format: Literal[1] = 1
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
    def miner_nodes(self) -> list[Node]:
        kinds = [None] * self.miners + list(self.cheats)
        return [Node(f"miner-{n}", "mine", cheat) for n, cheat in enumerate(kinds, start=1)]

    @property
    def nodes(self) -> list[Node]:
        """In UID order."""
        return [TRAINER, VALIDATOR, *self.miner_nodes]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def wallets(self) -> Path:
        return self.path / "wallets"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def state(self, node: Node) -> Path:
        return self.path / "nodes" / node.name

    def hotkey(self, node: Node) -> Hotkey:
        return load_hotkey(self.wallets, WALLET, node.name)

    def labels(self) -> dict[str, str]:
        """By address. A network that was not made by `grail localnet` has none."""
        plan = self.saved_plan() if (self.path / PLAN_FILE).exists() else None
        return {self.hotkey(node).address: node.label for node in plan.nodes} if plan else {}

    def saved_plan(self) -> Plan | None:
        file = self.path / PLAN_FILE
        if file.exists():
            return parse_json(Plan, file.read_bytes(), str(file))
        for name in (LEDGER_FILE, SUMMARY_FILE, "cache", "nodes", "store", "wallets"):
            if (self.path / name).exists():
                raise ConfigError(
                    f"{self.path} already has {name}, and is no local network: use another --dir"
                )
        return None

    def has_begun(self) -> bool:
        """Until the nodes have started once, the plan may still change."""
        if not (self.path / LEDGER_FILE).exists():
            return False
        with closing(Ledger(self.path / LEDGER_FILE)) as ledger:
            return ledger.head() > _REGISTERED_AT

    def set_up(self, plan: Plan) -> Ledger:
        final, draft = self.path / LEDGER_FILE, self.path / f"{LEDGER_FILE}.new"
        if self.has_begun():
            return Ledger(final)
        self.write(PLAN_FILE, plan.model_dump_json(indent=2))
        for leftover in self.path.glob(f"{LEDGER_FILE}*"):
            leftover.unlink()
        shutil.rmtree(self.path / "store", ignore_errors=True)

        addresses = [self._write_hotkey(plan, node).address for node in plan.nodes]
        secret = tagged_hash("local-chain", plan.seed)
        with closing(Ledger.create(draft, secret, owner=addresses[0])) as ledger:
            for uid, (node, address) in enumerate(zip(plan.nodes, addresses, strict=True)):
                validates = node.command == "validate"
                ledger.register(uid, address, stake=validates * _VALIDATOR_STAKE, permit=validates)
            ledger.advance(_REGISTERED_AT)
        return Ledger(draft.rename(final))

    def _write_hotkey(self, plan: Plan, node: Node) -> Hotkey:
        seed = tagged_hash("local-key", plan.seed, node.name)
        return write_hotkey(self.wallets, WALLET, node.name, seed)

    def write(self, name: str, text: str) -> None:
        draft = self.path / f"{name}.new"
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(self.path / name)
