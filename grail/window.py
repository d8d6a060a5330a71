"""What a window is mined, audited and trained under. All roles work it out the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.checkpoint.manifest import CheckpointManifest
from grail.envs.data.rows import Dataset, RowsInUse
from grail.envs.task import Task
from grail.model.files import resting_file
from grail.network.subnet import Subnet
from grail.proof import Proof, proof_for
from grail.protocol.constants import Constants
from grail.protocol.episode import Noise
from grail.protocol.errors import OutageError
from grail.protocol.hashing import sha256_hex
from grail.protocol.policy import Policy
from grail.protocol.revision import Revision, Tally
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Verdict

_ROWS = RowsInUse()


def open_task(
    checkpoint: Checkpoint,
    datasets: Mapping[str, Dataset] | None = None,
    resting: Mapping[str, bytes] | None = None,
) -> Task:
    """Open a checkpoint's task, on its published rows wherever `datasets` has no whole copy.

    `resting` takes the place of its files of resting rows.
    """
    policy = checkpoint.manifest.policy
    own = {digest: rows for digest, rows in (datasets or {}).items() if rows.is_whole}
    digests = {spec.data_digest for spec in policy.envs if spec.data_digest} - own.keys()
    task = Task.open(policy, checkpoint.folder, own | _ROWS.open(digests, checkpoint.rows_folder))
    return task.with_resting(resting or resting_files(checkpoint.manifest, checkpoint.folder))


def resting_files(manifest: CheckpointManifest, folder: Path) -> dict[str, bytes]:
    """Read a checkpoint's files of resting rows, by key. Raises `OutageError` if one is damaged."""
    files = {}
    for spec in manifest.policy.envs if manifest.policy.market else ():
        if entry := manifest.files.get(name := resting_file(spec.key)):
            try:
                files[spec.key] = (folder / name).read_bytes()
            except OSError as error:
                raise OutageError(f"cannot read {folder / name}: {error.strerror}") from None
            if sha256_hex(files[spec.key]) != entry.sha256:
                raise OutageError(f"{folder / name} is not the checkpoint's")
    return files


@dataclass(frozen=True, eq=False)
class WindowContext:
    """A window with its randomness, its checkpoint, and the task and rules that this names."""

    window: int
    randomness: bytes
    checkpoint: Checkpoint
    task: Task

    @classmethod
    def open(
        cls,
        subnet: Subnet,
        feed: CheckpointFeed,
        window: int,
        datasets: Mapping[str, Dataset] | None = None,
    ) -> "WindowContext":
        """Fetch the window's checkpoint, and wait for its randomness.

        `datasets` are those that the caller has read from their source, as `Task.open` takes them.
        """
        return cls.on(subnet, feed.for_window(window), window, datasets)

    @classmethod
    def on(
        cls,
        subnet: Subnet,
        checkpoint: Checkpoint,
        window: int,
        datasets: Mapping[str, Dataset] | None = None,
    ) -> "WindowContext":
        """Open a window whose checkpoint has been fetched."""
        task = open_task(checkpoint, datasets)
        return cls(window, subnet.window_randomness(window), checkpoint, task)

    @property
    def policy(self) -> Policy:
        return self.task.policy

    @property
    def revision(self) -> Revision:
        return self.checkpoint.revision

    @cached_property
    def constants(self) -> Constants:
        return self.revision.constants_for(self.policy)

    @cached_property
    def proof(self) -> Proof:
        return proof_for(self.policy, self.task.tokenizer.stop_ids)

    def assignment(self, hotkey: str, noise: Noise) -> Assignment:
        """Return a miner's part in this window."""
        return Assignment(hotkey, self.window, self.randomness, self.checkpoint.digest, noise)

    def find_failure(self, verdicts: Sequence[Verdict], earlier: Tally) -> Breach | None:
        """Return why these verdicts fail a miner whose recent record is `earlier`, if they do."""
        rate = self.proof.honest_rejection_rate
        return self.revision.find_failure(verdicts, earlier, self.policy, rate)
