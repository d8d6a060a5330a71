"""The id and the policy of an offline run, which has no published checkpoint to hold them."""

from itertools import product
from pathlib import Path
from typing import Literal

from grail.envs.mix import Mix
from grail.envs.registry import find_env
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import EnvSpec, Policy
from grail.protocol.schema import Record, parse_json
from grail.rl.config import TrainConfig
from grail.runtime.files import staged
from grail.telemetry.events import EVENTS_FILE

MODEL_FOLDER = "model"
ADAPTER_FOLDER = "adapter"
POLICY_FOLDER = "policy"
SNAPSHOTS_FOLDER = ".snapshots"
_FILE = "policy.json"
_RELEASED = {"revision": 1, "market": None}  # of every policy of grail 0.1.0


def is_offline_run(folder: Path) -> bool:
    """Return whether `grail train --offline` has run in this folder."""
    own = (MODEL_FOLDER, POLICY_FOLDER, SNAPSHOTS_FOLDER)
    return (folder / EVENTS_FILE).exists() and any((folder / name).is_dir() for name in own)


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

    def as_begun(self, run_id: str, seed: int, config: TrainConfig, folder: Path) -> "Experiment":
        """Find the first policy of a run without a record, whose graders were corrected since.

        A correction may also read other rows from the same data. The run's models hold its own.
        """
        files = (
            f
            for own in (MODEL_FOLDER, SNAPSHOTS_FOLDER)
            for f in (folder / own).rglob("data-*.jsonl")
        )
        digests = {file.stem.removeprefix("data-") for file in files}
        for envs in product(*(_former_specs(spec, digests) for spec in self.first.envs)):
            begun = self.model_copy(
                update={"first": self.first.model_copy(update={"envs": envs} | _RELEASED)}
            )
            if begun.id(seed, config) == run_id:
                return begun
        return self

    def write(self, folder: Path, mix: Mix) -> None:
        """Keep this record, after the files of its training rows."""
        mix.save(folder / POLICY_FOLDER)
        with staged(folder / POLICY_FOLDER / _FILE) as draft:
            draft.write_text(self.model_dump_json(indent=2), encoding="utf-8")


def _former_specs(spec: EnvSpec, digests: set[str]) -> list[EnvSpec]:
    """Return how grail 0.1.0, where all built-in versions were 1, may have named an environment."""
    kind = find_env(spec.id)
    if not kind or 1 not in kind.former_versions or spec.label:
        return [spec]
    rows = {spec.data_digest, *digests} if spec.data_digest else {None}
    return [spec.model_copy(update={"version": 1, "data_digest": digest}) for digest in rows]
