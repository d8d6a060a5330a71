"""Predictable runs, such as loops, which a miner can write down without decoding them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grail.protocol.episode import Floats

# A token's doubt is 1 - p. Any this many tokens in a row, with less doubt than this, are a run.
_RUN_TOKENS, _RUN_DOUBT = 64, 4
# Drift explains this many times the mean margin's tolerance, and this many limits on top.
_EXPLAINED_MEANS, _EXPLAINED_LIMITS = 4, 2


@dataclass(frozen=True)
class Runs:
    """What an episode's predictable runs amount to, in tokens."""

    discounted: int = 0  # off the length that allows for drift
    steered: int = 0  # in runs, from where the episode left the draw


def find_runs(logprobs: Floats, margins: Floats, limit: float, mean_limit: float) -> Runs:
    """Measure an episode's runs, given the limits on one margin and on their steady mean."""
    doubt = -np.expm1(logprobs.astype(np.float64))
    in_run = _in_run(doubt)
    if not in_run.any():
        return Runs()
    # Drift can flip a draw only as far as it is in doubt.
    weights = np.where(in_run, doubt * _RUN_TOKENS / _RUN_DOUBT, 1)
    # The excess of the worst stretch up to each token, so that honest text saves up no allowance.
    balance = np.cumsum(margins - _EXPLAINED_MEANS * mean_limit * weights)
    excess = balance - np.minimum.accumulate(np.minimum(balance, 0))
    has_left = np.maximum.accumulate(excess) > _EXPLAINED_LIMITS * limit
    counted = min(len(doubt), max(1, math.ceil(weights.sum())))
    return Runs(discounted=len(doubt) - counted, steered=int((in_run & has_left).sum()))


def _in_run(doubt: NDArray[np.float64]) -> NDArray[np.bool_]:
    if len(doubt) < _RUN_TOKENS:
        return np.zeros(len(doubt), bool)
    window = np.ones(_RUN_TOKENS)
    starts = np.convolve(doubt, window, "valid") < _RUN_DOUBT
    return np.convolve(starts, window) > 0
