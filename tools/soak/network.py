"""The soak's subnet: its nodes, their settings, and where each keeps its files."""

from dataclasses import dataclass
from pathlib import Path

from grail.localnet.plan import TRAINER, VALIDATOR, Node, Plan, RunFolder
from grail.network.local.network import local_store
from grail.network.wallet import Hotkey
from grail.protocol.constants import LOCAL
from grail.protocol.hashing import tagged_hash
from tests.support.models import write_tiny_model

STEP = LOCAL.window_blocks
VALIDATORS = (VALIDATOR, Node("validator-2", "validate"))
LEARNING_RATE = 1e-5
KEPT_CHECKPOINTS = 8
KEPT_MANIFESTS = 20
SETTINGS = {
    "GRAIL_DEVICE": "cpu",
    "GRAIL_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "GRAIL_ENV_ID": "open_ended",
    "GRAIL_GEN_MAX_TOKENS": "16",
    "GRAIL_GEN_TEMPERATURE": "1",
    "GRAIL_TRAINER_LR": str(LEARNING_RATE),
    "GRAIL_TRAINER_SAVE_STEPS": "2",
    "GRAIL_TRAINER_EVAL_PROBLEMS": "4",
    "GRAIL_TRAINER_KEEP_CHECKPOINTS": str(KEPT_CHECKPOINTS),
    "GRAIL_TRAINER_KEEP_MANIFESTS": str(KEPT_MANIFESTS),
    "GRAIL_PRUNE": "true",
    "GRAIL_MINER_MAX_GROUPS": "4",
    "PYTHONDONTWRITEBYTECODE": "",  # nodes start often
}
REVISION_SETTINGS = {1: {}, 2: {"GRAIL_REVISION": "2", "GRAIL_TRAINER_KEEP_COPIES": "8"}}
_SHARED_CACHE = ("validator-2", "miner-2")  # the others have one each


class TwoValidators(Plan):
    @property
    def nodes(self) -> list[Node]:
        return [TRAINER, *VALIDATORS, *self.miner_nodes]


@dataclass(frozen=True)
class NodeFolder(RunFolder):
    """The run's folder as one node sees it."""

    node: Node

    @property
    def cache(self) -> Path:
        name = "shared" if self.node.name in _SHARED_CACHE else self.node.name
        return self.path / "caches" / name


class Network:
    """A trainer, two validators, two honest miners, a cheat, and a hotkey that only inherits."""

    def __init__(self, path: Path, seed: int, revision: int) -> None:
        self.path, self.folder = path, RunFolder(path)
        self.model = write_tiny_model(path / "model")
        plan = TwoValidators(
            seed=seed,
            model=str(self.model),
            model_folder=str(self.model),
            env="open_ended",
            recipe={},
            miners=2,
            cheats=("best-of-n",),
        )
        self.nodes, self.miners = plan.nodes, plan.miner_nodes
        self.honest = [miner for miner in self.miners if not miner.cheat]
        self.ledger = self.folder.set_up(plan)
        self.addresses = {node: self.folder.hotkey(node).address for node in self.nodes}
        self.heir = Hotkey.from_seed(tagged_hash("soak-heir", seed)).address
        self.ledger.register(len(self.nodes), self.heir)
        self.settings = SETTINGS | REVISION_SETTINGS[revision]
        self.settings |= {
            "GRAIL_TRAIN_MODEL_ID": str(self.model),
            "GRAIL_TRAINER_HOTKEY": self.addresses[TRAINER],  # whoever owns the subnet
        }
        (path / "buckets").mkdir()
        self.point_store_at("buckets")

    @property
    def window(self) -> int:
        """The current window's number."""
        return self.ledger.head() // STEP

    def cache(self, node: Node) -> Path:
        return NodeFolder(self.path, node).cache

    def bucket(self, node: Node) -> Path:
        account = local_store(self.path, self.addresses[node]).credentials.account
        return self.path / "buckets" / account

    def point_store_at(self, name: str) -> None:
        link = self.path / "store.new"
        link.symlink_to(name)
        link.replace(self.path / "store")
