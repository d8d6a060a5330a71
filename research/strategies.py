"""What a miner that knows the rules would try."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from grail.proof import PROOFS
from grail.protocol.revision import Tally
from grail.protocol.revision.one import allowed_rejections
from research.workload import LOOP_START, Kind, Output, Workload, measured_nudges

QUANTISED_SPEED = 1.5  # assumed
NUDGED, SAVED = measured_nudges()

Edit = Callable[[Workload], Output]


def honest(task: Workload) -> Output:
    return task.honest


@dataclass(frozen=True)
class Strategy:
    """How an operator mines."""

    name: str
    edit: Edit = honest
    hardware: float = 1
    hotkeys: int = 1  # that share it
    withholds: bool = False  # a window whose sample would fail it
    works_one_in: int = 1  # windows
    dares: Callable[[Tally], bool] = lambda record: True  # otherwise it mines honestly


def has_room(record: Tally) -> bool:
    """Return whether a few more strained stops would not fail the miner under revision 1."""
    allowed = allowed_rejections(record.trials, PROOFS["v6"].honest_rejection_rate)
    return record.rejections + 3 < allowed


def is_clean(record: Tally) -> bool:
    return not record.rejections


def nudges(sign: int) -> Edit:
    """End episodes earlier or later, as often and by as much as `nudge-eos` was measured to."""

    def edit(task: Workload) -> Output:
        lengths = task.honest.sent * (1 + sign * SAVED / NUDGED)
        tokens = np.clip(lengths, 1, task.max_tokens).astype(int)
        kind = Kind.NUDGED if sign < 0 else Kind.DRAWN
        return task.honest.where(task.luck < NUDGED, sent=tokens, generated=tokens, kind=kind)

    return edit


def rescales(factor: float, share: float, kind: Kind) -> Edit:
    """Make a share of the episodes shorter or longer."""

    def edit(task: Workload) -> Output:
        tokens = np.clip(task.honest.sent * factor, 1, task.max_tokens).astype(int)
        chosen = (task.luck < share) & (tokens != task.honest.sent)
        return task.honest.where(chosen, sent=tokens, generated=tokens, kind=kind)

    return edit


def cuts(means: float, as_stubs: bool = False) -> Edit:
    """Give up on episodes at this many mean lengths, and send what there is or one token."""

    def edit(task: Workload) -> Output:
        at = int(means * task.mean_length)
        sent, kind = (1, Kind.WRONG_PROMPT) if as_stubs else (at, Kind.CUT)
        return task.honest.where(task.honest.sent > at, sent=sent, generated=at, kind=kind)

    return edit


def skips(share: float, longest: bool) -> Edit:
    """Send stubs for the longest or the shortest groups, which it foresees exactly."""

    def edit(task: Workload) -> Output:
        sizes = (task.honest.sent**2).sum(axis=1, keepdims=True) * (1 if longest else -1)
        chosen = sizes > np.quantile(sizes, 1 - share)
        return task.honest.where(chosen, sent=1, generated=0, kind=Kind.WRONG_PROMPT)

    return edit


def pads(share: float, kind: Kind, full_length: bool = False) -> Edit:
    """Make up a share of the groups, or of the episodes at full length."""

    def edit(task: Workload) -> Output:
        if full_length:
            return task.honest.where(
                task.luck < share, sent=task.max_tokens, generated=0, kind=kind
            )
        return task.honest.where(_every(task, share), generated=0, kind=kind)

    return edit


def loops(share: float) -> Edit:
    """Steer a share of the episodes into a loop, and fill them to the limit by copying."""
    return lambda task: task.honest.where(
        task.luck < share, sent=task.max_tokens, generated=LOOP_START, kind=Kind.LOOP
    )


def quantises(kind: Kind, share: float = 1) -> Edit:
    return lambda task: task.honest.where(_every(task, share), kind=kind, speed=QUANTISED_SPEED)


def _every(task: Workload, share: float) -> np.ndarray:
    """Choose evenly spaced groups."""
    return np.arange(len(task.luck))[:, None] * share % 1 < share


HONEST = Strategy("honest")
_JUNK, _WRONG = Kind.JUNK, Kind.WRONG_PROMPT
STRATEGIES: Sequence[Strategy] = (
    Strategy("splits into 4 hotkeys", hotkeys=4),
    Strategy("works in every second window", works_one_in=2),
    Strategy("nudges stops", nudges(-1)),
    Strategy("nudges stops while its record has room", nudges(-1), dares=has_room),
    Strategy("passes over near stops", nudges(1)),
    Strategy("stops 2% at half their length", rescales(0.5, 0.02, Kind.CUT)),
    Strategy("runs 1% on to the limit", rescales(1e6, 0.01, Kind.RAN_ON)),
    Strategy("cuts at 3 mean lengths", cuts(3)),
    Strategy("gives up at 3 mean lengths, and sends a stub", cuts(3, as_stubs=True)),
    Strategy("stubs for its longest 2% of groups", skips(0.02, longest=True)),
    Strategy("stubs for its longest 30% of groups", skips(0.3, longest=True)),
    Strategy("stubs for its shortest 30% of groups", skips(0.3, longest=False)),
    Strategy("2% junk", pads(0.02, _JUNK)),
    Strategy("2% junk, and withholds", pads(0.02, _JUNK), withholds=True),
    Strategy("2% junk, wrong prompt", pads(0.02, _WRONG)),
    Strategy(
        "2% junk, wrong prompt, while its record is clean", pads(0.02, _WRONG), dares=is_clean
    ),
    Strategy("2% junk of full length, wrong prompt", pads(0.02, _WRONG, full_length=True)),
    Strategy("50% junk, wrong prompt", pads(0.5, _WRONG)),
    Strategy("steers 2% into a loop, and copies it", loops(0.02)),
    Strategy("fp8", quantises(Kind.FP8)),
    Strategy("fp8 in half of its groups", quantises(Kind.FP8, 0.5)),
)
# No audit can tell these from honest work on other hardware.
WITHIN_DRIFT: Sequence[Strategy] = (
    Strategy("int8", quantises(Kind.INT8)),
    Strategy("fp8 in a tenth of its groups", quantises(Kind.FP8, 0.1)),
    Strategy("steers every episode to half its length", rescales(0.5, 1, Kind.DRAWN)),
    Strategy("steers every episode to twice its length", rescales(2, 1, Kind.DRAWN)),
)
