"""Does any strategy earn more per unit of compute than one honest hotkey at the cap?

    .venv/bin/python -m research.simulation [WINDOWS]

256 hotkeys play 1,000 windows under mainnet's constants and proof v6. Audit sizes and samples,
judging, history and weights are the product's own code. Only the forward pass is replaced: a
sampled rollout gets a verdict drawn from those recorded for its kind of work.
"""

import json
import random
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from grail.network.wallet import Hotkey
from grail.protocol.constants import MAINNET
from grail.protocol.hashing import tagged_hash
from grail.protocol.verdict import Outcome, Verdict
from grail.reports import MinerAudit
from grail.validator.history import History
from research.records import RESULTS, REVISION, find_failure, policy, pool, verdict, windows_of

HOTKEYS = 256
CAP = MAINNET.group_cap
MAX_TOKENS = 8192
POLICY = policy("v6", MAX_TOKENS)
U16 = 65535


@dataclass(frozen=True)
class Strategy:
    """How some of the hotkeys mine."""

    name: str
    groups: int = CAP  # claimed in a window that it works in
    made_up: int = 0  # of them, at no cost
    withholds: bool = False
    cuts: float = 0  # the share of its longest rollouts that it cuts short
    cuts_gently: bool = False  # so that no cut is ever conclusive
    works_one_in: int = 1
    hotkeys: int = 6


STRATEGIES = [
    Strategy("half of the cap, or one hotkey split in two", groups=CAP // 2),
    Strategy("95% of the cap", groups=297),
    Strategy("works in every second window", works_one_in=2),
    *(Strategy(f"pads {n} of {CAP} groups", made_up=n) for n in (1, 3, 16, 31, 156, 282)),
    *(
        Strategy(f"pads {n} of {CAP} groups and withholds", made_up=n, withholds=True)
        for n in (1, 3, 16, 31, 156, 282)
    ),
    *(Strategy(f"cuts its longest {s:.1%}", cuts=s) for s in (0.01, 0.05, 0.2)),
    *(
        Strategy(f"cuts its longest {s:.1%}, never conclusively", cuts=s, cuts_gently=True)
        for s in (0.005, 0.01, 0.02, 0.05, 0.2)
    ),
]
HONEST = Strategy("honest, at the cap", hotkeys=HOTKEYS - sum(s.hotkeys for s in STRATEGIES))


class Work:
    """Lengths and verdicts of each kind of rollout."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        # Long-tailed, and 2% run away to the limit: where cutting saves the most.
        lengths = np.minimum(rng.lognormal(6.2, 0.8, 100_000), MAX_TOKENS).astype(int) + 1
        self.lengths = np.where(rng.random(len(lengths)) < 0.02, MAX_TOKENS, lengths).tolist()
        records = windows_of("v6")
        self.made_up = pool(records["pad"], group=1)
        self.cut = [v for v in pool(records["early-eos"]) if v.outcome == Outcome.REJECTED]
        rows = json.loads((RESULTS / "drift-validation.json").read_text())["set_ups"]
        # One rejection is added, so that an honest rate that measured 0 is not taken as 0.
        self.rejection_rate = (1 + sum(r["rejected"] for r in rows)) / sum(
            r["rollouts"] for r in rows
        )
        self.mean_margin = max(r["mean_margin"] for r in rows) / POLICY.sampling.temperature
        self.cut_at = {s.cuts: self._cut_point(s.cuts) for s in STRATEGIES if s.cuts}
        self._plain = verdict(0, 0, {}), verdict(0, 0, {"logprobs": False})
        self._gentle = verdict(0, 0, {"draw": False})

    def _cut_point(self, share: float) -> tuple[int, float]:
        """Return where a miner cuts, and how often once there. It spots runaways at 3,000."""
        point = min(3000, int(np.quantile(self.lengths, 1 - share)))
        return point, min(1, share / float(np.mean(np.array(self.lengths) > point)))

    def cost(self, strategy: Strategy) -> float:
        """Return the tokens generated, as a share of an honest miner's at the cap."""
        share = (strategy.groups - strategy.made_up) / CAP / strategy.works_one_in
        if strategy.cuts:
            point, chance = self.cut_at[strategy.cuts]
            share *= 1 - chance * np.maximum(np.array(self.lengths) - point, 0).sum() / sum(
                self.lengths
            )
        return float(share)

    def verdict(self, strategy: Strategy, group: int, rng: random.Random) -> Verdict:
        """Draw the verdict on one rollout of a group."""
        if group < strategy.made_up:
            return rng.choice(self.made_up).model_copy(update={"group": group})
        length = rng.choice(self.lengths)
        kind = self._plain[rng.random() < self.rejection_rate]
        if strategy.cuts:
            point, chance = self.cut_at[strategy.cuts]
            if length > point and rng.random() < chance:
                length, kind = point, self._gentle if strategy.cuts_gently else rng.choice(self.cut)
        changes = {"group": group, "tokens": length, "margin_sum": length * self.mean_margin}
        return kind.model_copy(update=changes)


def audit_window(miners, window: int, work: Work, rng: random.Random) -> list[MinerAudit]:
    """Audit every miner that works in this window."""
    challenge = tagged_hash("simulation", window)
    working = {h: s for h, s in miners.items() if window // 30 % s.works_one_in == 0}
    sizes = REVISION.audit_sizes(
        {hotkey: strategy.groups for hotkey, strategy in working.items()}, POLICY
    )
    audits = []
    for hotkey, strategy in working.items():
        sample = REVISION.audit_sample(
            challenge, hotkey, [16] * strategy.groups, sizes[hotkey], POLICY
        )
        if strategy.withholds and min(sample) < strategy.made_up:
            audits.append(MinerAudit(hotkey=hotkey, credit=0.0))
            continue
        verdicts = tuple(
            work.verdict(strategy, g, rng) for g, slots in sample.items() for _ in slots
        )
        credit = REVISION.window_credit(16 * strategy.groups, verdicts, POLICY)
        audits.append(MinerAudit(hotkey=hotkey, credit=credit, verdicts=verdicts))
    return audits


def simulate(windows: int, work: Work) -> dict[Strategy, tuple[float, float, int]]:
    """Return each strategy's pay per compute over honest work's, its error and failures."""
    players = [strategy for strategy in (HONEST, *STRATEGIES) for _ in range(strategy.hotkeys)]
    miners = {Hotkey.from_seed(n.to_bytes(32)).address: s for n, s in enumerate(players)}
    history, rng = History(Path(":memory:"), MAINNET), random.Random(0)
    pay, failures = defaultdict(float), defaultdict(int)
    for window in range(0, 30 * windows, 30):
        audits = audit_window(miners, window, work, rng)
        for audit in history.judge(window, audits, partial(find_failure, POLICY)):
            failures[miners[audit.hotkey]] += audit.failure is not None
        if (window // 30 + 1) % MAINNET.weight_interval_windows == 0:
            weights = REVISION.weights(history.mean_credits(window, REVISION), "owner")
            for hotkey, weight in weights.items():
                pay[hotkey] += round(weight / weights["owner"] * U16)

    honest = fmean(pay[hotkey] for hotkey, strategy in miners.items() if strategy == HONEST)
    results = {}
    for strategy in (HONEST, *STRATEGIES):
        scale = honest * work.cost(strategy)
        ratios = [pay[hotkey] / scale for hotkey, s in miners.items() if s == strategy]
        results[strategy] = fmean(ratios), stdev(ratios) / len(ratios) ** 0.5, failures[strategy]
    return results


def smallest_paid_output(rivals: int) -> int:
    """Find the least credit whose weight survives the chain's rounding, beside capped miners."""
    others = {str(n): float(MAINNET.rollout_cap) for n in range(rivals)}
    for credit in range(MAINNET.rollout_cap + 1):
        weights = REVISION.weights(others | {"us": credit}, "owner")
        if round(weights["us"] / weights["owner"] * U16):
            return credit
    raise SystemExit("even the cap rounds to zero")


def main(windows: int) -> None:
    work = Work()
    print("| Strategy | Compute | Pay per compute | Failed windows |\n|---|---|---|---|")
    for strategy, (ratio, error, failures) in simulate(windows, work).items():
        cost = work.cost(strategy)
        print(f"| {strategy.name} | {cost:.3f} | {ratio:.3f} ± {error:.3f} | {failures} |")
    print("\n| Other miners at the cap | Least output with a weight |\n|---|---|")
    for rivals in (0, 10, 50, 254):
        print(f"| {rivals} | {smallest_paid_output(rivals)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
