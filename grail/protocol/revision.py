"""The rules of pay: which episodes are audited, what verdicts earn, and the weights that follow.

Every validator must get the same answers. A miner fails only on what drift cannot produce.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice

from grail.protocol.constants import LOCAL, LOCAL_NO_DRAND, MAINNET, Constants, Preset
from grail.protocol.errors import UnknownRevisionError
from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.policy import Policy, Sampling
from grail.protocol.verdict import Breach, Outcome, Verdict

# These only cost credit. v5 rejects honest samples for the first four, as often as the policy
# makes it, and a very slow machine or a program that reads the clock can cause the last.
_NO_EVIDENCE = ("termination", "distribution", "duplicate", "copy", "timed_reward")
_FALSE_ALARM = 1e-6  # the chance that the binomial test fails an honest miner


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
class Revision:
    """The rules of protocol revision 1, under one preset's constants. `revision_for` picks it."""

    constants: Constants

    def audit_order(self, challenge: bytes, hotkeys: Iterable[str]) -> list[str]:
        """Order the miners, so that validators short of time all leave out the same ones."""
        return sorted(hotkeys, key=lambda hotkey: tagged_hash("audit-order", challenge, hotkey))

    def audit_sizes(self, claims: Mapping[str, int]) -> dict[str, int]:
        """Share the audit's budget of episodes among hotkeys, by their groups up to the cap."""
        constants = self.constants
        groups = {hotkey: min(claim, constants.group_cap) for hotkey, claim in claims.items()}
        total = max(1, sum(groups.values()))
        return {
            hotkey: min(
                max(constants.audit_budget * credited // total, constants.audit_min),
                constants.audit_max,
                credited * constants.group_size,
            )
            for hotkey, credited in groups.items()
        }

    def audit_sample(
        self, challenge: bytes, hotkey: str, groups: int, size: int
    ) -> dict[int, list[int]]:
        """Draw the slots to audit, by group number, spread over as many groups as possible."""
        order = shuffled(groups, tagged_hash("audit-groups", challenge, hotkey))
        chosen, sample = list(islice(order, size)), {}
        for rank, number in enumerate(chosen):
            seed = tagged_hash("audit-slots", challenge, hotkey, number)
            slots = shuffled(self.constants.group_size, seed)
            sample[number] = list(islice(slots, len(range(rank, size, len(chosen)))))
        return sample

    def find_failure(
        self, verdicts: Sequence[Verdict], earlier: Tally, policy: Policy, honest_rate: float
    ) -> Breach | None:
        """Return why this audit fails the miner, if it does.

        `earlier` is its recent record, and `honest_rate` the share of honest episodes that the
        policy's proof may reject.
        """
        for verdict in verdicts:
            for breach in verdict.breaches:
                if breach.conclusive:
                    return breach
        if tokens := sum(verdict.tokens for verdict in verdicts):
            mean = math.fsum(verdict.margin_sum for verdict in verdicts) / tokens
            limit = policy.tolerances.mean_margin_limit(policy.sampling, tokens)
            if mean > limit:
                detail = "not the seeded draw, mean margin"
                return Breach(check="draw", detail=detail, value=mean, limit=limit, conclusive=True)
        now = Tally.of(verdicts)
        total = earlier + now
        allowed = allowed_rejections(total.trials, honest_rate)
        if now.rejections and total.rejections > allowed:
            return Breach(
                check="rejections",
                detail=f"rejections and strained stops in {total.trials} recently audited groups:",
                value=total.rejections,
                limit=allowed,
                conclusive=True,
            )
        return None

    def window_credit(
        self, groups: int, verdicts: Sequence[Verdict], sampling: Sampling
    ) -> float | None:
        """Return credited episodes times the pass rate, or None if the audit was not completed.

        The cap comes first, so that extra episodes cannot make up for rejected ones. An episode
        that lacks only its grade is paid: a miner can aim at a row that breaks the grader, and
        must not get a poor window left out of its average that way.
        """
        if any(verdict.outcome == Outcome.UNDECIDED and not verdict.tokens for verdict in verdicts):
            return None
        accepted = [verdict.tokens for verdict in verdicts if verdict.outcome != Outcome.REJECTED]
        if not accepted:
            return 0.0
        typical = max(1, sum(accepted) / len(accepted))
        lost = sum(
            _rejection_cost(verdict, typical, sampling.max_tokens)
            for verdict in verdicts
            if verdict.outcome == Outcome.REJECTED
        )
        claimed = min(groups * self.constants.group_size, self.constants.rollout_cap)
        return claimed * max(0, 1 - lost / len(verdicts))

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

    def score(self, credit: float) -> float:
        """Return a mean credit's worth, from 0 to 1. The power favours a hotkey over its halves."""
        cap = self.constants.rollout_cap
        return (min(credit, cap) / cap) ** self.constants.exponent

    def weights(self, credits: Mapping[str, float], owner: str | None) -> dict[str, float]:
        """Turn each miner's mean credit into weights by hotkey.

        What miners do not earn is burned by giving it to the subnet's owner. With no owner to
        give it to, nothing is burned.
        """
        scores = {hotkey: self.score(credit) for hotkey, credit in credits.items()}
        share = 1.0 if owner is None else 1 - self.constants.burn
        scale = share / max(1.0, math.fsum(scores.values()))
        weights = {hotkey: scale * score for hotkey, score in scores.items() if hotkey != owner}
        if owner is not None:
            weights[owner] = 1 - math.fsum(weights.values())
        return weights


_REVISIONS = tuple(map(Revision, (MAINNET, LOCAL, LOCAL_NO_DRAND)))


def revision_for(preset: Preset, number: int) -> Revision:
    """Return the revision that a policy or a report names."""
    known = {r.constants.revision: r for r in _REVISIONS if r.constants.preset == preset}
    if number not in known:
        raise UnknownRevisionError(
            f"the policy names protocol revision {number}, and this release knows up to "
            f"{max(known)}: upgrade grail"
        )
    return known[number]


def unbroken_run(numbers: Iterable[int]) -> int:
    """Count the groups from 0 to the first gap, so that skipping a hard problem gains nothing."""
    present = set(numbers)
    return next(number for number in count() if number not in present)


def allowed_rejections(trials: int, rate: float) -> int:
    """Return the most rejections that an honest miner with this rate could plausibly collect."""
    probability, tail = (1 - rate) ** trials, 1.0
    for rejections in range(trials):
        tail -= probability
        if tail < _FALSE_ALARM:
            return rejections
        probability *= (trials - rejections) / (rejections + 1) * rate / (1 - rate)
    return trials


def _rejection_cost(verdict: Verdict, typical_tokens: float, max_tokens: int) -> float:
    """Return 1, or more if leaving the draw may have spared the miner several episodes' work."""
    if all(breach.check != "draw" for breach in verdict.breaches):
        return 1
    return max(1, (max_tokens - verdict.tokens) / typical_tokens / 2)
