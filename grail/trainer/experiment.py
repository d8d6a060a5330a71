"""The id and the policy of an offline run, which has no published checkpoint to hold them."""

from pathlib import Path
from typing import Literal

from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Policy
from grail.protocol.schema import Record, parse_json
from grail.rl.config import TrainConfig
from grail.runtime.files import staged

POLICY_FOLDER = "policy"
_FILE = "policy.json"


class Experiment(Record):
    """An offline run's first policy, which is part of its id, and its present one."""

    format: Literal[1] = 1
    first: Policy
    present: Policy

    @classmethod
    def read(cls, folder: Path) -> "Experiment | None":
        """Read a run's record. Runs of grail 0.1.0 have none."""
        path = folder / POLICY_FOLDER / _FILE
        try:
            return parse_json(cls, path.read_bytes(), str(path)) if path.exists() else None
        except MalformedError as error:
            raise ConfigError(
                f"{error}: delete it, and give the settings that the run began with"
            ) from None

    def id(self, seed: int, config: TrainConfig) -> str:
        """Hash all that makes two experiments different ones. Sizes and rates may change."""
        trial = (seed, config.trainer_objective, config.adv_estimator, self.first.identity())
        return tagged_hash("offline-run", *trial).hex()[:16]

    def write(self, folder: Path, rows: dict[str, bytes]) -> None:
        """Keep this record, after the files of its training rows."""
        files = rows | {_FILE: self.model_dump_json(indent=2).encode()}
        for name, content in files.items():
            with staged(folder / POLICY_FOLDER / name) as draft:
                draft.write_bytes(content)
        for old in (folder / POLICY_FOLDER).glob("data-*.jsonl"):
            if old.name not in files:
                old.unlink()
