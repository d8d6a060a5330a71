"""Revision 2: work is sampled tokens at their cost, and pay is in proportion to it."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from grail.protocol.constants import Constants
from grail.protocol.episode import Group
from grail.protocol.hashing import tagged_int
from grail.protocol.policy import Policy
from grail.protocol.revision.base import Revision, Tally, conclusive_breach
from grail.protocol.verdict import Breach, Outcome, Verdict

# How many times its tolerance a mean margin must be, to be proof of fabrication. Drift far below
# this has already lost its credit, so a lower figure would only put honest miners at risk.
FABRICATED_DRIFT = 20
# Half of an audit's draws measure the rejected share of work, and half that of episodes. Each
# share costs twice, or junk would break even.
_REJECTION_COST = 4


def scaled_work(prompt_length: int, tokens: int, cost_length: int) -> int:
    """Return a call's work times `cost_length`. A token at position p is 1 + p / cost_length."""
    return tokens * (cost_length + prompt_length) + tokens * (tokens - 1) // 2


def total_work(calls: Iterable[tuple[int, int]], cost_length: int) -> int:
    """Return the work of calls, given each one's prompt length and sampled tokens, rounded down."""
    return sum(scaled_work(*call, cost_length) for call in calls) // cost_length


class Revision2(Revision):
    """The rules of protocol revision 2."""

    submission_format = 2
    pays_for_delivery = True

    def constants_for(self, policy: Policy) -> Constants:
        market, constants = policy.require_market(), self.constants
        return replace(
            constants,
            group_size=market.group_size,
            rollout_cap=constants.max_groups * market.group_size,
            burn=market.burn,
        )

    def group_work(self, group: Group, policy: Policy) -> int:
        calls = ((call.prompt_length, len(call.completion)) for call in group.calls)
        return total_work(calls, policy.require_market().cost_length)

    def audit_sizes(self, claims: Mapping[str, int], policy: Policy) -> dict[str, int]:
        """Share the policy's budget of tokens."""
        groups = {hotkey: min(claim, self.constants.max_groups) for hotkey, claim in claims.items()}
        budget, total = policy.require_market().audit_tokens, max(1, sum(groups.values()))
        return {hotkey: budget * sealed // total for hotkey, sealed in groups.items()}

    def audit_sample(
        self, challenge: bytes, hotkey: str, work: Sequence[int], budget: int, policy: Policy
    ) -> dict[int, list[int]]:
        """Draw units of work, and as many slots. A group's slots are numbered on from its work.

        Draws by work alone would never find a stub in the place of an episode that was skipped.
        """
        if not (total := sum(work)):
            return {}
        constants, size = self.constants, policy.require_market().group_size
        slots = size * len(work)
        # A draw by work favours long episodes. One by slot costs no more.
        affordable = budget * size * total // (2 * sum(each * each for each in work))
        draws = min(max(affordable, constants.audit_min), constants.audit_max // 2, slots)
        ends, sample = list(accumulate(work)), defaultdict(list)
        for point in _spread(draws, total, "audit-work", challenge, hotkey):
            number = bisect_right(ends, point)
            sample[number].append(point - (ends[number] - work[number]))
        for point in _spread(draws, slots, "audit-episodes", challenge, hotkey):
            number, slot = divmod(point, size)
            sample[number].append(work[number] + slot)
        return dict(sample)

    def slots_at(self, group: Group, points: Sequence[int], policy: Policy) -> list[int]:
        scale = policy.require_market().cost_length
        ends = list(
            accumulate(
                sum(scaled_work(c.prompt_length, len(c.completion), scale) for c in episode.calls)
                for episode in group.episodes
            )
        )
        work = ends[-1] // scale
        return [bisect_right(ends, p * scale) if p < work else p - work for p in points]

    def find_failure(
        self, verdicts: Sequence[Verdict], earlier: Tally, policy: Policy, honest_rate: float
    ) -> Breach | None:
        """Fail a miner for fabrication alone. Its record plays no part."""
        if breach := conclusive_breach(verdicts):
            return breach
        margins, tokens = _pooled(verdicts)
        if not tokens:
            return None
        mean = margins / tokens
        limit = policy.tolerances.mean_margin_limit(policy.sampling, tokens, FABRICATED_DRIFT)
        if mean <= limit:
            return None
        detail = "not the seeded draw, mean margin"
        return Breach(check="draw", detail=detail, value=mean, limit=limit, conclusive=True)

    def window_credit(self, work: int, verdicts: Sequence[Verdict], policy: Policy) -> float | None:
        """Return the delivered work, less rejections and steered runs, and scaled for drift."""
        if any(verdict.outcome == Outcome.UNDECIDED for verdict in verdicts):
            return None
        if not verdicts:
            return 0.0
        rejected = sum(verdict.outcome == Outcome.REJECTED for verdict in verdicts) / len(verdicts)
        kept = max(0, 1 - _REJECTION_COST * rejected) * unsteered_share(verdicts, policy)
        return work * kept * drift_scale(verdicts, policy)

    def window_pay(
        self, credits: Mapping[str, float | None], policy: Policy
    ) -> dict[str, float | None]:
        """Return each miner's share of the emission: a fixed price up to demand, then a pool."""
        market = policy.require_market()
        supply = math.fsum(credit or 0 for credit in credits.values())
        price = (1 - market.burn) / max(market.demand, supply)
        return {h: None if credit is None else price * credit for h, credit in credits.items()}

    def mean_credit(
        self,
        credits: Sequence[float | None],
        judged_windows: int,
        earlier: Sequence[float | None] = (),
    ) -> float:
        """Let the mean of the earlier, decided windows stand in for each undecided one.

        If the newest stood in, it would be worth more than the rest, and miners would work in it.
        """
        decided = [credit for credit in earlier if credit is not None]
        mean = math.fsum(decided) / max(1, len(decided))
        evened = [None if credit is None else mean for credit in earlier]
        return super().mean_credit(credits, judged_windows, evened)

    def weights(self, means: Mapping[str, float], owner: str | None) -> dict[str, float]:
        """Give each miner its mean share, and the owner the rest."""
        # The windows that stand in for undecided ones could add up to more than there is.
        scale = 1 / max(1.0, math.fsum(means.values()))
        weights = {hotkey: scale * share for hotkey, share in means.items() if hotkey != owner}
        if owner is not None:
            weights[owner] = max(0.0, 1 - math.fsum(weights.values()))
        return weights


def unsteered_share(verdicts: Sequence[Verdict], policy: Policy) -> float:
    """Return the share of work outside steered runs, by the worse half of an audit's draws.

    That half shows at least what the draws by work do. A run counts as its episode's dearest part.
    """
    scale = policy.require_market().cost_length
    shares = sorted(
        scaled_work(0, v.tokens - v.steered, scale) / scaled_work(0, v.tokens, scale)
        if v.steered
        else 1.0
        for v in verdicts
    )
    return fmean(shares[: math.ceil(len(shares) / 2)])


def drift_scale(verdicts: Sequence[Verdict], policy: Policy) -> float:
    """Return 1 if an audit's mean margin is within the limit and its noise.

    Otherwise each draw counts as the tolerance over its own mean margin, and at most as 1. Such a
    mean is the same in audits of every size. A ratio of pooled sums would favour small ones.
    """
    margins, tokens = _pooled(verdicts)
    tolerances, sampling = policy.tolerances, policy.sampling
    if not tokens or margins <= tokens * tolerances.mean_margin_limit(sampling, tokens):
        return 1.0
    tolerance = tolerances.mean_margin / sampling.temperature
    means = [verdict.margin_sum / verdict.tokens for verdict in verdicts if verdict.tokens]
    return math.fsum(tolerance / max(tolerance, mean) for mean in means) / len(means)


def _pooled(verdicts: Sequence[Verdict]) -> tuple[float, int]:
    """Return the sum of the clipped margins and their number, counting each slot once."""
    distinct = {(verdict.group, verdict.slot): verdict for verdict in verdicts}.values()
    return math.fsum(v.margin_sum for v in distinct), sum(v.tokens for v in distinct)


def _spread(draws: int, total: int, domain: str, challenge: bytes, hotkey: str) -> list[int]:
    """Cut the numbers below `total` into equal stretches, and draw one from each."""
    offsets = (tagged_int(domain, challenge, hotkey, draw) % total for draw in range(draws))
    return [(draw * total + offset) // draws for draw, offset in enumerate(offsets)]
