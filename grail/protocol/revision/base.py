"""What roles ask of a revision: which episodes are audited, what they earn, and the weights.

Every validator must get the same answers. A miner fails only on what drift cannot produce.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

from grail.protocol.constants import Constants
from grail.protocol.episode import Group
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Policy
from grail.protocol.verdict import Breach, Outcome, Verdict

# These only cost credit. v5 rejects honest samples for the first four, as often as the policy
# makes it, and a very slow machine or a program that reads the clock can cause the last.
_NO_EVIDENCE = ("termination", "distribution", "duplicate", "copy", "timed_reward")


@dataclass(frozen=True)
class Tally:
    """Counts independent trials: one episode a group, since those of a prompt drift together."""

    trials: int = 0
    rejections: int = 0

    @classmethod
    def of(cls, verdicts: Sequence[Verdict]) -> "Tally":
        """Count each group's first verdict. A strained stop counts as a rejection."""
        first = {verdict.group: verdict for verdict in reversed(verdicts)}
        decided = [verdict for verdict in first.values() if verdict.outcome != Outcome.UNDECIDED]
        suspect = sum(
            verdict.strained_stop or any(b.check not in _NO_EVIDENCE for b in verdict.breaches)
            for verdict in decided
        )
        return cls(len(decided), suspect)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.trials + other.trials, self.rejections + other.rejections)


@dataclass(frozen=True)
class Revision(ABC):
    """The rules of pay under one preset. Miners are paid for work, which each revision defines."""

    submission_format: ClassVar[int]
    # Whether validators read every sealed byte, and the trainer keeps a copy for them.
    pays_for_delivery: ClassVar[bool] = False

    constants: Constants

    def constants_for(self, policy: Policy) -> Constants:
        """Return the constants, with those that a policy may choose."""
        return self.constants

    @abstractmethod
    def group_work(self, group: Group, policy: Policy) -> int:
        """Return the work that a group is."""

    def audit_order(self, challenge: bytes, hotkeys: Iterable[str]) -> list[str]:
        """Order the miners, so that validators short of time all leave out the same ones."""
        return sorted(hotkeys, key=lambda hotkey: tagged_hash("audit-order", challenge, hotkey))

    @abstractmethod
    def audit_sizes(self, claims: Mapping[str, int], policy: Policy) -> dict[str, int]:
        """Share the audit's budget among hotkeys, by the groups in their seals."""

    @abstractmethod
    def audit_sample(
        self, challenge: bytes, hotkey: str, work: Sequence[int], budget: int, policy: Policy
    ) -> dict[int, list[int]]:
        """Draw the points to audit, by group number, given each credited group's work."""

    @abstractmethod
    def slots_at(self, group: Group, points: Sequence[int], policy: Policy) -> list[int]:
        """Return the slot at each of a group's points. One that comes twice counts twice."""

    @abstractmethod
    def find_failure(
        self, verdicts: Sequence[Verdict], earlier: Tally, policy: Policy, honest_rate: float
    ) -> Breach | None:
        """Return why this audit fails the miner, if it does.

        `earlier` is its recent record, and `honest_rate` the share of honest episodes that the
        policy's proof may reject.
        """

    @abstractmethod
    def window_credit(self, work: int, verdicts: Sequence[Verdict], policy: Policy) -> float | None:
        """Return the credit for this much work, or None if the audit was not completed."""

    def window_pay(
        self, credits: Mapping[str, float | None], policy: Policy
    ) -> dict[str, float | None]:
        """Turn a window's credits into the figures that are averaged over windows."""
        return dict(credits)

    def mean_credit(
        self,
        credits: Sequence[float | None],
        judged_windows: int,
        earlier: Sequence[float | None] = (),
    ) -> float:
        """Average a miner's credit over the judged windows, given that of those which it sealed.

        A window with no seal counts as 0. An undecided one leaves the mean as it was: its place
        goes to the newest decided one in `earlier`, which has the credit in each judged window of
        the span before this one, newest first. Places that stay empty are left out, but only down
        to half of both spans, so that no decided window is paid for more than twice.
        """
        decided = [credit for credit in credits if credit is not None]
        undecided = len(credits) - len(decided)
        stand_ins = [credit for credit in earlier if credit is not None][:undecided]
        counted = judged_windows - undecided + len(stand_ins)
        least = min(judged_windows, math.ceil((judged_windows + len(earlier)) / 2))
        return math.fsum(decided + stand_ins) / max(1, counted, least)

    @abstractmethod
    def weights(self, means: Mapping[str, float], owner: str | None) -> dict[str, float]:
        """Turn each miner's mean pay into weights by hotkey. The owner's weight is burned."""


def unbroken_run(numbers: Iterable[int]) -> int:
    """Count the groups from 0 to the first gap, so that skipping a hard problem gains nothing."""
    present = set(numbers)
    return next(number for number in count() if number not in present)


def conclusive_breach(verdicts: Sequence[Verdict]) -> Breach | None:
    """Return the first breach that is proof of fabrication."""
    return next((b for verdict in verdicts for b in verdict.breaches if b.conclusive), None)


def binomial_limit(trials: int, rate: float, false_alarm: float) -> int:
    """Return the least count that events of this rate exceed with a chance under `false_alarm`."""
    log_probability, tail = trials * math.log1p(-rate), 1.0
    for events in range(trials):
        tail -= math.exp(log_probability)
        if tail < false_alarm:
            return events
        log_probability += math.log((trials - events) / (events + 1) * rate / (1 - rate))
    return trials
