"""Does any strategy earn more than honest work for its compute, and what does drift cost?

    .venv/bin/python -m research.simulation [WINDOWS]

Operators with equal hardware play under mainnet's constants. Work, audit sizes and samples,
verdicts, failures, credit and weights are the product's own code, for both revisions.
"""

import json
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from grail.protocol.constants import MAINNET
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import DEFAULT_TOLERANCES
from grail.protocol.revision import Tally, revision_for
from grail.protocol.verdict import Outcome, Verdict
from research.records import RESULTS
from research.strategies import HONEST, STRATEGIES, WITHIN_DRIFT, Strategy, honest
from research.workload import MEASURED, Shelf, Workload

MEAN_LENGTHS = (500, 2000, 16_000)
GROUPS = 128  # that an operator's hardware makes in a window, which is under revision 1's cap
OPERATORS = 8  # of each strategy
SPAN = MAINNET.history_windows
# Miners of three sizes, and how many there are of each. Their audits have 8 to 64 episodes.
SIZES = {
    Strategy("small", hardware=1 / 64): 40,
    Strategy("medium", hardware=1 / 10): 12,
    Strategy("large", hardware=2): 4,
}


@dataclass
class Miner:
    """One hotkey, with its results since the last weights."""

    strategy: Strategy
    tallies: deque[Tally] = field(default_factory=lambda: deque(maxlen=SPAN - 1))
    pay: list[float | None] = field(default_factory=list)
    cost: np.ndarray | float = 0
    has_failed: bool = False

    @property
    def record(self) -> Tally:
        tallies = self.tallies
        return Tally(sum(t.trials for t in tallies), sum(t.rejections for t in tallies))


class Game:
    """A subnet with one validator, which sets weights once in each span of its history."""

    def __init__(self, task: Workload, operators: dict[Strategy, int]) -> None:
        self.task, self.rng = task, random.Random(0)
        edits = dict.fromkeys([honest, *(strategy.edit for strategy in operators)])
        self.shelves = {edit: Shelf(task, edit(task)) for edit in edits}
        players = [s for s, count in operators.items() for _ in range(count * s.hotkeys)]
        self.miners = {str(number): Miner(strategy) for number, strategy in enumerate(players)}
        # By strategy: each hotkey's weight and its true costs, in each span.
        self.spans: dict[Strategy, list[list[float]]] = defaultdict(list)
        self.failures = Counter[Strategy]()

    def play(self, windows: int) -> "Game":
        for window in range(windows):
            self._play_window(window)
            if (window + 1) % SPAN == 0:
                self._set_weights()
        return self

    def pay_per_compute(self, strategy: Strategy) -> tuple[np.ndarray, np.ndarray]:
        """Return it at each cost of attention, and half the width of its 95% interval."""
        table = np.array(self.spans[strategy])
        pay, cost = table[:, :1], table[:, 1:]
        ratio = pay.sum() / cost.sum(axis=0)
        error = (pay - ratio * cost).std(axis=0, ddof=1) / cost.mean(axis=0) / len(table) ** 0.5
        return ratio, 1.96 * error

    def relative(self, strategy: Strategy, base: Strategy) -> tuple[np.ndarray, np.ndarray]:
        """Return the same over that of another strategy."""
        (own, own_error), (other, other_error) = map(self.pay_per_compute, (strategy, base))
        return own / other, np.hypot(own_error, other_error * own / other) / other

    def _play_window(self, window: int) -> None:
        revision, policy = self.task.revision, self.task.policy
        compute, sealed = GROUPS * self.shelves[honest].mean_cost, {}
        for hotkey, miner in self.miners.items():
            if (window + int(hotkey)) % (strategy := miner.strategy).works_one_in == 0:
                shelf = self.shelves[strategy.edit if strategy.dares(miner.record) else honest]
                start = self.rng.randrange(len(shelf.groups))
                work, cost = shelf.take(start, compute * strategy.hardware / strategy.hotkeys)
                sealed[hotkey], miner.cost = (shelf, start, work), miner.cost + cost

        challenge, credits = tagged_hash("simulation", window), {}
        sizes = revision.audit_sizes({h: len(seal[2]) for h, seal in sealed.items()}, policy)
        for hotkey, (shelf, start, work) in sealed.items():
            sample = revision.audit_sample(challenge, hotkey, work, sizes[hotkey], policy)
            verdicts = []
            for number, points in sample.items():
                row = (start + number) % len(shelf.groups)
                for slot in revision.slots_at(shelf.groups[row], points, policy):
                    verdicts.append(self.task.verdict(shelf.output, row, slot))
            credits[hotkey] = self._judge(self.miners[hotkey], sum(work), verdicts)
        for hotkey, pay in revision.window_pay(credits, policy).items():
            self.miners[hotkey].pay.append(pay)

    def _judge(self, miner: Miner, work: int, verdicts: Sequence[Verdict]) -> float | None:
        revision, policy = self.task.revision, self.task.policy
        rate = self.task.proof.honest_rejection_rate
        if not revision.find_failure(verdicts, miner.record, policy, rate):
            miner.tallies.append(Tally.of(verdicts))
            return revision.window_credit(work, verdicts, policy)
        if not miner.strategy.withholds:
            miner.has_failed = True
            miner.tallies.clear()
            self.failures[miner.strategy] += 1
        return 0.0

    def _set_weights(self) -> None:
        revision = self.task.revision
        means = {
            hotkey: 0.0 if miner.has_failed else revision.mean_credit(miner.pay, SPAN)
            for hotkey, miner in self.miners.items()
        }
        weights = revision.weights(means, "owner")
        for hotkey, miner in self.miners.items():
            self.spans[miner.strategy].append([weights[hotkey], *miner.cost])
            miner.pay, miner.cost, miner.has_failed = [], 0, False


def strategies(revision: int, mean_length: int, windows: int) -> dict[str, dict]:
    """Return each strategy's pay for its compute over honest work's, at each cost of attention."""
    players = dict.fromkeys((*STRATEGIES, *WITHIN_DRIFT), OPERATORS)
    task = Workload(revision, mean_length, 1000, MEASURED.mean)
    game = Game(task, {HONEST: 2 * OPERATORS} | players).play(windows)
    results = {}
    for strategy in players:
        pay, error = game.relative(strategy, HONEST)
        claimed = game.shelves[strategy.edit].work_per_cost / game.shelves[honest].work_per_cost
        columns = {"pay": pay, "error": error, "unaudited": claimed}
        results[strategy.name] = {name: v.round(4).tolist() for name, v in columns.items()}
    return results


def drift(revision: int, mean_length: int, mean_margin: float, windows: int) -> dict:
    """Return what becomes of honest miners of three sizes that all drift by this much."""
    task = Workload(revision, mean_length, 2000, mean_margin)
    game, (*smaller, large) = Game(task, SIZES).play(windows), SIZES
    rejected = [v for v in task.verdicts.values() if v.outcome == Outcome.REJECTED]
    is_paid = game.pay_per_compute(large)[0].any()
    return {
        "revision": revision,
        "mean_length": mean_length,
        "mean_margin": round(mean_margin, 5),
        "over_large": {
            size.name: [round(float(v[1]), 4) for v in game.relative(size, large)]
            for size in (smaller if is_paid else ())
        },
        "episodes": len(task.verdicts),
        "rejected": Counter(v.breaches[0].detail.partition(", ")[2] for v in rejected),
        "audits": windows * len(game.miners),
        "failures": game.failures.total(),
    }


def undecided(share: float, spans: int) -> dict[str, list[float]]:
    """Return the pay for compute under revision 2, if a share of the audits is left undecided.

    An operator pays only for the windows that it works in, and seals junk in the others.
    """
    revision, rng = revision_for("mainnet", 2), np.random.default_rng(0)
    missed = rng.random((spans, SPAN)) < share
    place = np.broadcast_to(np.arange(SPAN), missed.shape)
    so_far = missed.cumsum(axis=1) - missed
    plans = {
        "honest": (place >= 0, missed),
        "works in the last window before weights are set": (place == SPAN - 1, missed),
        "works once it has been undecided": (so_far > 0, missed),
        "can make any window undecided, and works in every second": (place % 2, place % 2 == 0),
    }
    results = {}
    for name, (works, is_undecided) in plans.items():
        credits = np.where(is_undecided, None, works.astype(float)).tolist()
        pairs = pairwise(credits)
        pay = np.array([revision.mean_credit(now, SPAN, before[::-1]) for before, now in pairs])
        # Batches of spans, since each span's pay depends on the one before.
        batches = zip(np.array_split(pay, 100), np.array_split(works[1:], 100), strict=True)
        ratios = np.array([paid.mean() / worked.mean() for paid, worked in batches])
        results[name] = [round(ratios.mean(), 4), round(1.96 * ratios.std(ddof=1) / 10, 4)]
    return results


def simulate(windows: int) -> dict:
    """Run everything."""
    tolerance = DEFAULT_TOLERANCES.mean_margin
    drifts = [
        *((2, length, MEASURED.mean, SPAN) for length in MEAN_LENGTHS),
        *((2, length, 3 * tolerance, windows * 2) for length in MEAN_LENGTHS),
        (2, 500, 1.25 * tolerance, windows // 2),
        (1, 500, 3 * tolerance, SPAN),
    ]
    return {
        "revision_1": strategies(1, 500, windows),
        "revision_2": {length: strategies(2, length, windows) for length in MEAN_LENGTHS},
        "drift": [drift(*each) for each in drifts],
        "undecided": undecided(0.05, 500 * windows),
    }


def print_tables(results: dict) -> None:
    """Print each strategy's best case under revision 2, beside its pay under revision 1."""
    print("| Strategy | Revision 2 | With no audit | Revision 1 |\n|---|---|---|---|")
    for name, first in results["revision_1"].items():
        runs = [by_name[name] for by_name in results["revision_2"].values()]
        cases = (case for run in runs for case in zip(run["pay"], run["error"], strict=True))
        pay, error = max(cases, key=sum)
        unaudited = max(max(run["unaudited"]) for run in runs)
        before = f"{first['pay'][1]:.3f} ± {first['error'][1]:.3f}"
        print(f"| {name} | {pay:.3f} ± {error:.3f} | {unaudited:.2f} | {before} |")
    for row in (*results["drift"], results["undecided"]):
        print(json.dumps(row))


if __name__ == "__main__":
    found = simulate(int(sys.argv[1]) if len(sys.argv) > 1 else 144)
    if len(sys.argv) == 1:
        (RESULTS / "simulation.json").write_text(json.dumps(found) + "\n")
    print_tables(found)
