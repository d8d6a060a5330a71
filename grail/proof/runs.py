"""Predictable runs, such as loops, which a miner can write down without decoding them."""

import numpy as np
from numpy.typing import NDArray

from grail.protocol.episode import Floats

# A token's doubt is 1 - p. Any this many tokens in a row, with less doubt than this, are a run.
_RUN_TOKENS, _RUN_DOUBT = 64, 4
# Drift explains this many times the mean margin's tolerance, and this many limits on top.
_EXPLAINED_MEANS, _EXPLAINED_LIMITS = 4, 2


def count_steered(logprobs: Floats, margins: Floats, limit: float, mean_limit: float) -> int:
    """Count the tokens in runs that closely follow more margin than drift explains.

    `limit` is that on one margin, and `mean_limit` that on their steady mean.
    """
    doubt = -np.expm1(logprobs.astype(np.float64))
    in_run = _in_run(doubt)
    # Drift can flip a draw only as far as it is in doubt, so a loop never works an edit off.
    weights = np.where(in_run, doubt * _RUN_TOKENS / _RUN_DOUBT, 1)
    # The excess of the worst stretch that ends at each token: honest text saves up no allowance.
    balance = np.cumsum(margins - _EXPLAINED_MEANS * mean_limit * weights)
    excess = balance - np.minimum.accumulate(np.minimum(balance, 0))
    return int((in_run & (excess > _EXPLAINED_LIMITS * limit)).sum())


def _in_run(doubt: NDArray[np.float64]) -> NDArray[np.bool_]:
    if len(doubt) < _RUN_TOKENS:
        return np.zeros(len(doubt), bool)
    window = np.ones(_RUN_TOKENS)
    starts = np.convolve(doubt, window, "valid") < _RUN_DOUBT
    return np.convolve(starts, window) > 0
