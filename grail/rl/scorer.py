"""The scoring pass of one group, shared among the ranks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores, score_calls
from grail.protocol.episode import Call, Noise
from grail.protocol.errors import OutageError
from grail.protocol.policy import Sampling
from grail.rl.distributed import WorkerGroup


class Scorer:
    """Scores calls on a published checkpoint, of which each rank holds a whole copy.

    If a copy is spread over several GPUs, only the first rank of those holds one.
    """

    def __init__(self, workers: WorkerGroup, model: LanguageModel) -> None:
        self.workers, self.model = workers, model

    def score(
        self, folder: Path, calls: Sequence[Call], sampling: Sampling, noise: Noise
    ) -> list[Scores]:
        """Return each call's scores, without hidden states. Any rank's fault is an `OutageError`.

        Called on rank 0, it runs on the others too.
        """
        with self.workers.together(Scorer.__name__, (folder, calls, sampling, noise), {}):
            world = self.workers.world
            holders = range(0, world.size, self.workers.device.gpus_per_model)
            shares = deal([len(call.completion) for call in calls], len(holders))
            own = dict(zip(holders, shares, strict=True)).get(world.rank, [])
            result: dict[int, Scores] | str
            try:
                if world.rank in holders:
                    self.model.load(folder)
                mine = [calls[index] for index in own]
                scores = score_calls(self.model, mine, sampling, noise) if own else []
                bare = (replace(each, hidden_states=torch.empty(0)) for each in scores)
                result = dict(zip(own, bare, strict=True))
            except Exception as error:  # noqa: BLE001 (a rank that left would stall the others)
                result = f"rank {world.rank} cannot score: {error!r:.300}"
            found: dict[int, Scores] = {}
            for part in world.all_gather_objects(result):
                if isinstance(part, str):
                    raise OutageError(part)
                found |= part
            return [found[index] for index in range(len(calls))]


def deal(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Return each rank's indices. The longest goes first, to the rank that has least."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        min(shares, key=lambda share: sum(lengths[i] for i in share)).append(index)
    return shares
