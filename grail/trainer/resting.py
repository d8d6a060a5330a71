"""Which rows rest, since the trainer's grades show that they are always or never solved."""

import logging

import numpy as np
from numpy.typing import NDArray

from grail.checkpoint.feed import Checkpoint
from grail.envs.resting import decode_resting, encode_resting
from grail.envs.task import Task
from grail.model.files import resting_file
from grail.protocol.errors import GrailError
from grail.protocol.policy import Policy
from grail.trainer.results import Result
from grail.window import resting_files

_EPISODES_TO_REST = 16
_MAX_STREAK = np.iinfo(np.uint8).max
# However few rows have mixed results, the model does not train on a handful alone.
_LEAST_AWAKE, _LEAST_AWAKE_SHARE = 256, 0.1

log = logging.getLogger(__name__)


class RestingRows:
    """Counts each row's episodes since a group of it last had both a success and a failure.

    Nothing is stored but the checkpoints' files, from which a restarted trainer goes on.
    """

    def __init__(self, task: Task, checkpoint: Checkpoint | None) -> None:
        self._policy = task.policy
        sizes = {key: task.rows(key) for key in task.envs} if task.policy.market else {}
        self._streaks = {key: np.zeros(rows, np.uint8) for key, rows in sizes.items() if rows}
        # The operator's own grader may give a scale, of which a success is only the top.
        self._by_reward = {key for key, env in task.envs.items() if env.trainer_only}
        if checkpoint:
            try:
                self._go_on_from(checkpoint)
            except GrailError as error:
                log.warning("it is learned anew which rows rest: %s", error)

    def record(self, result: Result) -> None:
        """Take in the grades of one group."""
        key, row, successes = result.prompt.env, result.prompt.row, result.stored.successes
        if row is None or not self._has_our_rows(result.policy, key):
            return
        streaks = self._streaks[key]
        is_uniform = result.is_flat if key in self._by_reward else len(set(successes)) == 1
        streaks[row] = min(int(streaks[row]) + len(successes), _MAX_STREAK) if is_uniform else 0

    def files(self) -> dict[str, bytes]:
        """Return the next checkpoint's files, by name. An entry with no resting row has none."""
        resting = {key: _resting(streaks) for key, streaks in self._streaks.items()}
        return {resting_file(key): encode_resting(r) for key, r in resting.items() if r.any()}

    def _go_on_from(self, checkpoint: Checkpoint) -> None:
        for key, data in resting_files(checkpoint.manifest, checkpoint.folder).items():
            if self._has_our_rows(checkpoint.manifest.policy, key):
                streaks = self._streaks[key]
                streaks[decode_resting(data, len(streaks))] = _EPISODES_TO_REST

    def _has_our_rows(self, policy: Policy, key: str) -> bool:
        theirs, ours = (
            [(s.name, s.version, s.whole_digest) for s in each.envs if s.key == key]
            for each in (policy, self._policy)
        )
        return key in self._streaks and theirs == ours and policy.run_id == self._policy.run_id


def _resting(streaks: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return whether each row rests. If too many would, those with the least evidence do not."""
    rests = streaks >= _EPISODES_TO_REST
    least = min(_LEAST_AWAKE, int(np.ceil(_LEAST_AWAKE_SHARE * len(streaks))))
    if len(streaks) - np.count_nonzero(rests) < least:
        rests[np.argsort(streaks, kind="stable")[:least]] = False
    return rests
