"""Revision 1: work is a count of proved rollouts, up to a cap, and pay its fourth power."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

from grail.protocol.episode import Group
from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.policy import Policy
from grail.protocol.revision.base import Revision, Tally, binomial_limit, conclusive_breach
from grail.protocol.verdict import Breach, Outcome, Verdict

_FALSE_ALARM = 1e-6  # the chance that the binomial test fails an honest miner


class Revision1(Revision):
    """The rules of protocol revision 1."""

    submission_format = 1

    def group_work(self, group: Group, policy: Policy) -> int:
        return len(group.episodes)

    def audit_sizes(self, claims: Mapping[str, int], policy: Policy) -> dict[str, int]:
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
        self, challenge: bytes, hotkey: str, work: Sequence[int], budget: int, policy: Policy
    ) -> dict[int, list[int]]:
        """Draw the slots to audit, by group number, spread over as many groups as possible."""
        order = shuffled(len(work), tagged_hash("audit-groups", challenge, hotkey))
        chosen, sample = list(islice(order, budget)), {}
        for rank, number in enumerate(chosen):
            seed = tagged_hash("audit-slots", challenge, hotkey, number)
            slots = shuffled(self.constants.group_size, seed)
            sample[number] = list(islice(slots, len(range(rank, budget, len(chosen)))))
        return sample

    def slots_at(self, group: Group, points: Sequence[int], policy: Policy) -> list[int]:
        return list(points)

    def find_failure(
        self, verdicts: Sequence[Verdict], earlier: Tally, policy: Policy, honest_rate: float
    ) -> Breach | None:
        if breach := conclusive_breach(verdicts):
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

    def window_credit(self, work: int, verdicts: Sequence[Verdict], policy: Policy) -> float | None:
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
            _rejection_cost(verdict, typical, policy.sampling.max_tokens)
            for verdict in verdicts
            if verdict.outcome == Outcome.REJECTED
        )
        claimed = min(work, self.constants.rollout_cap)
        return claimed * max(0, 1 - lost / len(verdicts))

    def score(self, credit: float) -> float:
        """Return a mean credit's worth, from 0 to 1. The power favours a hotkey over its halves."""
        cap = self.constants.rollout_cap
        return (min(credit, cap) / cap) ** self.constants.exponent

    def weights(self, means: Mapping[str, float], owner: str | None) -> dict[str, float]:
        """Turn each miner's mean credit into weights by hotkey.

        What miners do not earn is burned by giving it to the subnet's owner. With no owner to
        give it to, nothing is burned.
        """
        scores = {hotkey: self.score(credit) for hotkey, credit in means.items()}
        share = 1.0 if owner is None else 1 - self.constants.burn
        scale = share / max(1.0, math.fsum(scores.values()))
        weights = {hotkey: scale * score for hotkey, score in scores.items() if hotkey != owner}
        if owner is not None:
            weights[owner] = 1 - math.fsum(weights.values())
        return weights


def allowed_rejections(trials: int, rate: float) -> int:
    """Return the most rejections that an honest miner with this rate could plausibly collect."""
    return binomial_limit(trials, rate, _FALSE_ALARM)


def _rejection_cost(verdict: Verdict, typical_tokens: float, max_tokens: int) -> float:
    """Return 1, or more if leaving the draw may have spared the miner several episodes' work."""
    if all(breach.check != "draw" for breach in verdict.breaches):
        return 1
    return max(1, (max_tokens - verdict.tokens) / typical_tokens / 2)
