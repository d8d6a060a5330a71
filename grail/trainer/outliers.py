"""Finds miners whose rewards depart from the others' by more than chance.

Problems are dealt at random, so honest miners' rewards have one distribution in each window and
environment. A miner that picks among near-ties passes every audit, and shows only here.

Each pair of miners gets a stratified test of its own (Cochran-Mantel-Haenszel), so that no third
can shift it. An outlier departs, in one direction, from the holders of most of the credit.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DECAY = 0.995  # for each window, so that evidence halves in 138 and a miner can come back
_FORGOTTEN_WINDOWS = 480  # without a trial
_SURPRISE = 10  # Bernstein's bound on one false departure is e to the minus this
_ROUNDING = 1e-9


class Trial(NamedTuple):
    """One audited episode. There is one for each group, since a problem's episodes go together."""

    hotkey: str
    env: str
    reward: float


class RewardComparison:
    """Accumulates, for each environment and pair of miners, how far their rewards differ."""

    def __init__(self) -> None:
        self._idle: dict[str, int] = {}  # windows since its last trial, in the matrices' order
        # [3, miner, other]: the miner's excess reward, its variance, and the range of one trial.
        self._pairs: dict[str, NDArray[np.float64]] = {}

    def add(self, trials: Sequence[Trial]) -> None:
        """Add one window's trials, and let the earlier ones fade."""
        index = self._reindex({trial.hotkey for trial in trials})
        for pairs in self._pairs.values():
            pairs *= np.array([_DECAY, _DECAY**2, _DECAY])[:, None, None]
        by_env = defaultdict(list)
        for trial in trials:
            by_env[trial.env].append(trial)
        for env, own in by_env.items():
            miners = np.array([index[trial.hotkey] for trial in own])
            new = _compare(miners, np.array([trial.reward for trial in own]), len(index))
            pairs = self._pairs.setdefault(env, np.zeros_like(new))
            pairs[:2] += new[:2]
            pairs[2] = np.maximum(pairs[2], new[2])

    def outliers(self, credit: Mapping[str, float]) -> dict[str, str]:
        """Return each outlier, and how it departs. Its own credit counts on its side."""
        tests = {f" in {env}": pairs for env, pairs in self._pairs.items()}
        if len(tests) > 1:  # a small shift in each adds up, and opposite ones would cancel
            every = np.array(list(tests.values()))
            tests[""] = np.concatenate((every[:, :2].sum(axis=0), every[:, 2:].max(axis=0)))
        hotkeys, found = list(self._idle), {}
        votes = np.array([credit.get(hotkey, 0.0) for hotkey in hotkeys])
        for where, (excess, variance, spread) in tests.items():
            skew = _SURPRISE * spread / 3
            limit = skew + np.sqrt(skew**2 + 2 * _SURPRISE * variance) + _ROUNDING
            for side, departs in (("above", excess > limit), ("below", excess < -limit)):
                for miner in np.flatnonzero(2 * (departs @ votes) > votes.sum()):
                    found[hotkeys[miner]] = f"its audited rewards{where} are {side} the others'"
        return found

    def _reindex(self, present: set[str]) -> dict[str, int]:
        """Forget miners that have long gone, make room for new ones, and return each one's row."""
        kept = [h in present or idle < _FORGOTTEN_WINDOWS for h, idle in self._idle.items()]
        idle = {h: n + 1 for (h, n), keep in zip(self._idle.items(), kept, strict=True) if keep}
        self._idle = idle | dict.fromkeys(sorted(present), 0)
        if (added := len(self._idle) - len(idle)) or not all(kept):
            for env, pairs in self._pairs.items():
                self._pairs[env] = np.pad(pairs[:, kept][:, :, kept], ((0, 0), *[(0, added)] * 2))
        return {hotkey: row for row, hotkey in enumerate(self._idle)}


def _compare(
    miners: NDArray[np.int64], rewards: NDArray[np.float64], size: int
) -> NDArray[np.float64]:
    """Compare each pair's rewards with what dealing them out between the two anew would give."""
    rewards = rewards - np.median(rewards)  # so that an offset costs the squares no precision
    n, sums, squares = (np.bincount(miners, rewards**power, size) for power in range(3))
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    np.minimum.at(low, miners, rewards)
    np.maximum.at(high, miners, rewards)

    both, product = np.maximum(np.add.outer(n, n), 2), np.outer(n, n)
    scatter = np.maximum(np.add.outer(squares, squares) - np.add.outer(sums, sums) ** 2 / both, 0)
    excess = (np.outer(sums, n) - np.outer(n, sums)) / both
    spread = np.where(product, np.maximum.outer(high, high) - np.minimum.outer(low, low), 0)
    return np.array([excess, product / both * scatter / (both - 1), spread])
