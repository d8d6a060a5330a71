"""How many windows the trainer takes to leave out a miner that picks among near-ties.

Audited rewards are drawn as coins, and given to the trainer's own comparison.
"""

import numpy as np

from grail.trainer.outliers import RewardComparison, Trial
from research.records import REVISION, policy

HONEST, SHIFTED = 0.3, (0.19, 0.52)
RUNS, WINDOWS = 5, 600


def run(miners: int, rate: float, seed: int) -> tuple[list[int], set[str]]:
    """Return when each fork-picker was first left out, and the honest miners that ever were.

    Every miner is at the cap, and a tenth of them succeed at `rate`.
    """
    credit = dict.fromkeys(map(str, range(miners)), REVISION.constants.group_cap)
    sizes, pickers = (
        REVISION.audit_sizes(credit, policy("v6")),
        set(list(credit)[: round(miners / 10)]),
    )
    comparison, rng, first = RewardComparison(), np.random.default_rng(seed), {}
    for window in range(1, WINDOWS + 1):
        comparison.add(
            [
                Trial(miner, "task", float(draw < (rate if miner in pickers else HONEST)))
                for miner, size in sizes.items()
                for draw in rng.random(size)
            ]
        )
        first = dict.fromkeys(comparison.outliers(credit), window) | first
        if rate != HONEST and pickers <= first.keys():
            break
    return [first.get(miner, WINDOWS + 1) for miner in pickers], first.keys() - pickers


def main() -> None:
    """Print the median and the 90th percentile of the windows, and the false alarms."""
    for miners in (10, 64, 256):
        cells, wronged = [], 0
        for rate in SHIFTED:
            runs = [run(miners, rate, seed) for seed in range(RUNS * max(1, 64 // miners))]
            windows = [window for found, _ in runs for window in found]
            wronged += sum(len(honest) for _, honest in runs)
            cells.append("{:.0f}, {:.0f}".format(*np.percentile(windows, (50, 90))))
        found, honest = run(miners, HONEST, 0)
        wronged += len(honest) + sum(window <= WINDOWS for window in found)
        print(f"| {miners} | {' | '.join(cells)} | {wronged} |")


if __name__ == "__main__":
    main()
