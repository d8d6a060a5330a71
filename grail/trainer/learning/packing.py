"""From a step's groups to each rank's micro-batches, which are single rows without padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from grail.model.batch import Row
from grail.model.scoring import batches
from grail.trainer.group import TrainingGroup


@dataclass(frozen=True)
class Piece:
    """Completions of one group, which share one computation of its prompt."""

    group: TrainingGroup
    slots: range
    advantages: Sequence[float]  # of the whole group

    @property
    def lengths(self) -> list[int]:
        return [len(self.group.completions[slot]) for slot in self.slots]

    @property
    def size(self) -> int:
        """At most. A completion's last token predicts nothing, so it is not fed."""
        return len(self.group.prompt) + sum(self.lengths) - len(self.slots)


def deal(
    groups: Sequence[TrainingGroup], advantages: Sequence[Sequence[float]], budget: int, ranks: int
) -> list[list[Piece]]:
    """Longest first, each to the rank that has least."""
    whole = [Piece(g, range(len(a)), a) for g, a in zip(groups, advantages, strict=True)]
    most = min(budget, -(-sum(piece.size for piece in whole) // ranks))
    pieces = [
        Piece(piece.group, piece.slots[part], piece.advantages)
        for piece in whole
        for part in batches([n - 1 for n in piece.lengths], most - len(piece.group.prompt))
    ]
    shares: list[list[Piece]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        lightest = loads.index(min(loads))
        shares[lightest].append(piece)
        loads[lightest] += piece.size
    return shares


@dataclass
class MicroBatch:
    row: Row = field(default_factory=Row)
    # By completion token:
    predictors: list[int] = field(default_factory=list)  # where its state is in the row
    targets: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    temperatures: list[float] = field(default_factory=list)
    sampled: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)

    @classmethod
    def filler(cls) -> "MicroBatch":
        """One token of weight 0, for a rank that must join a pass and has nothing left."""
        row = Row()
        return cls(row, row.add([0]), [0], [0], [1.0], [0.0], [0.0], [0.0])

    @property
    def size(self) -> int:
        return len(self.row.tokens)

    def add(self, piece: Piece, weights: Sequence[float]) -> None:
        group = piece.group
        prompt_end = self.row.add(group.prompt)[-1]
        for slot, weight in zip(piece.slots, weights, strict=True):
            completion = group.completions[slot]
            length = len(completion)
            self.predictors += [prompt_end, *self.row.add(completion[:-1], prompt_end)]
            self.targets += completion
            self.sequences += [self.sequences[-1] + 1 if self.sequences else 0] * length
            self.temperatures += [group.temperature] * length
            self.sampled += group.sampling_logprobs[slot]
            self.advantages += [piece.advantages[slot]] * length
            self.weights += [weight] * length

    def pad(self, multiple: int) -> None:
        """With a segment of its own, so that a compiled graph sees few shapes."""
        self.row.extend([0] * (-self.size % multiple))


def pack(pieces: Sequence[Piece], weights: Sequence[float], budget: int) -> list[MicroBatch]:
    """First fit. `weights` has one per completion. A piece over the budget goes alone."""
    rows: list[MicroBatch] = []
    done = 0
    for piece in pieces:
        row = next((row for row in rows if row.size + piece.size <= budget), None)
        if row is None:
            rows.append(row := MicroBatch())
        row.add(piece, weights[done : done + len(piece.slots)])
        done += len(piece.slots)
    return rows
