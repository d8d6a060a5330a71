"""From a step's groups to each rank's micro-batches, which are single rows without padding.

Sizes count the tokens that are fed, in which a shared beginning stands once. An episode is never
cut, since a loss may need all of its tokens at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from grail.model.batch import Indices, PackedBatch
from grail.protocol.episode import Call, Episode, Floats
from grail.rl.buffer import BufferedGroup, sampling_logprobs
from grail.rl.config import TrainConfig
from grail.rl.losses import loss_of
from grail.rl.mesh_shape import MeshShape


@dataclass(frozen=True)
class Chunk:
    """Episodes of one group that go into the same micro-batch."""

    episodes: Sequence[Episode]
    advantages: Sequence[float]
    temperature: float
    size: int

    @property
    def calls(self) -> list[Call]:
        return [call for episode in self.episodes for call in episode.calls]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """A packed batch, with what the loss needs beside it."""

    batch: PackedBatch
    temperatures: list[float]  # by call
    # By sampled token:
    sampling_logprobs: Floats | None  # None if they are the learner's own
    episodes: Indices  # counted from 0
    advantages: Floats
    weights: Floats

    @classmethod
    def filler(cls) -> "MicroBatch":
        """Return one token of weight 0, for a rank that must join a pass and has nothing left."""
        token, zero = np.zeros(1, np.int32), np.zeros(1, np.float32)
        batch = PackedBatch.pack([Call(token, token)])
        return cls(batch, [1.0], zero, np.zeros(1, np.int64), zero, zero)

    def padded(self, multiple: int) -> "MicroBatch":
        """Return the micro-batch with its row padded, so that a compiled graph sees few shapes."""
        return replace(self, batch=self.batch.padded(multiple))


@dataclass(frozen=True)
class Share:
    """All that a rank is sent of a step's batch."""

    chunks: list[Chunk]
    weights: list[float]  # of each episode's tokens in the loss


def deal(
    groups: Sequence[BufferedGroup],
    advantages: Sequence[Sequence[float]],
    config: TrainConfig,
    shape: MeshShape,
) -> list[Share]:
    """Cut a step's batch into a share for each data-parallel rank."""
    count = shape.replicas * shape.dp
    parts = balance(groups, advantages, config.trainer_micro_batch_tokens, count)
    max_tokens, shares = max((entry.max_tokens for entry in groups), default=1), []
    size = shape.dp if config.is_diloco else count  # there a replica takes a whole step of its own
    for step in (parts[start : start + size] for start in range(0, count, size)):
        lengths = [[e.sampled_tokens for chunk in part for e in chunk.episodes] for part in step]
        weights = iter(loss_of(config.trainer_objective).weights([*chain(*lengths)], max_tokens))
        pairs = zip(step, lengths, strict=True)
        shares += [Share(part, list(islice(weights, len(own)))) for part, own in pairs]
    return shares


def balance(
    groups: Sequence[BufferedGroup], advantages: Sequence[Sequence[float]], budget: int, ranks: int
) -> list[list[Chunk]]:
    """Cut groups into chunks, and give those, longest first, each to the rank that has least."""
    trees = [PackedBatch.pack(entry.group.calls) for entry in groups]
    most = min(budget, -(-sum(map(len, trees)) // ranks))
    chunks = [
        Chunk(entry.group.episodes[slots], own[slots], entry.temperature, size)
        for entry, own, tree in zip(groups, advantages, trees, strict=True)
        for slots, size in _cut(entry.group.episodes, tree, most)
    ]
    shares: list[list[Chunk]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for chunk in sorted(chunks, key=lambda chunk: -chunk.size):
        lightest = loads.index(min(loads))
        shares[lightest].append(chunk)
        loads[lightest] += chunk.size
    return shares


def pack(chunks: Sequence[Chunk], weights: Sequence[float], budget: int) -> list[MicroBatch]:
    """Put each chunk into the first micro-batch that has room. One over the budget goes alone.

    `weights` has one for each of the chunks' episodes.
    """
    remaining = iter(weights)
    own_weights = [list(islice(remaining, len(chunk.episodes))) for chunk in chunks]
    members: list[list[int]] = []
    batches: list[PackedBatch] = []
    for number, chunk in enumerate(chunks):
        fitting = (n for n, batch in enumerate(batches) if len(batch) + chunk.size <= budget)
        if (index := next(fitting, None)) is None:
            members.append([number])
            batches.append(PackedBatch.pack(chunk.calls))
        else:
            members[index].append(number)
            batches[index] = PackedBatch.pack([*batches[index].calls, *chunk.calls])
    return [
        _micro_batch(batch, [chunks[n] for n in own], [w for n in own for w in own_weights[n]])
        for batch, own in zip(batches, members, strict=True)
    ]


def _cut(episodes: Sequence[Episode], tree: PackedBatch, most: int) -> Iterator[tuple[slice, int]]:
    """Yield runs of episodes of at most `most` tokens, and their sizes. A longer one goes alone."""
    paths, start, size = iter(tree.paths), 0, 0
    is_fed: NDArray[np.bool_] = np.zeros(len(tree), dtype=bool)
    for slot, episode in enumerate(episodes):
        places = np.unique(np.concatenate(list(islice(paths, len(episode.calls)))))
        if size and size + np.count_nonzero(~is_fed[places]) > most:
            yield slice(start, slot), size
            start, is_fed[:] = slot, False
        is_fed[places] = True
        size = int(np.count_nonzero(is_fed))
    yield slice(start, None), size


def _micro_batch(batch: PackedBatch, chunks: list[Chunk], weights: list[float]) -> MicroBatch:
    lengths = [episode.sampled_tokens for chunk in chunks for episode in chunk.episodes]
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    advantages = [advantage for chunk in chunks for advantage in chunk.advantages]
    sampled = None
    if any(call.logprobs is not None for call in batch.calls):
        sampled = np.concatenate([sampling_logprobs(c) for c in batch.calls], dtype=np.float32)
    return MicroBatch(
        batch,
        [chunk.temperature for chunk in chunks for _ in chunk.calls],
        sampled,
        episodes,
        np.array(advantages, np.float32)[episodes],
        np.array(weights, np.float32)[episodes],
    )
