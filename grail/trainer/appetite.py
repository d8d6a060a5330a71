"""How many groups the trainer takes in a window, and the `demand` that follows from that.

A lower demand is a higher price, so nothing that miners can do by holding back may lower it.
"""

from collections.abc import Sequence
from statistics import fmean, median_high

from grail.protocol.constants import Constants
from grail.protocol.policy import Policy
from grail.rl.buffer import CAPACITY
from grail.rl.config import TrainConfig
from grail.trainer.market import typical_group_work

# Of the time from a seal to the next checkpoint's deadline. The rest is for reading and uploading.
_BUSY_SHARE = 0.75
_REMEMBERED_WINDOWS = 12
_LEAST_CHANGE = 0.1  # of demand
_MAX_DEMAND = 2**48  # that a policy can hold


class Appetite:
    """Follows what the trainer consumes. Under a policy with no market, the config decides."""

    def __init__(self, config: TrainConfig, constants: Constants) -> None:
        self._least = config.groups_per_window
        # On a local chain, time stands still while we work.
        self._is_timed = (
            constants.preset == "mainnet"
            and "trainer_groups_per_step" not in config.model_fields_set
        )
        blocks = 2 * constants.window_blocks + constants.checkpoint_offset - constants.seal_offset
        self._seconds = _BUSY_SHARE * blocks * constants.block_seconds
        self._affordable = 0.0  # the work that those seconds allow
        self._group_works = list[float]()  # each recent window's mean
        self._consumed = list[int]()
        self._demand: int | None = None

    def go_on_from(self, demand: int) -> None:
        """Take up the demand that the run has announced, so that a restart does not move it."""
        self._demand, self._consumed = demand, [demand] * _REMEMBERED_WINDOWS
        self._affordable = demand

    def group_work(self, policy: Policy) -> float:
        """Return the work to expect of a group under a policy with a market."""
        if self._group_works:
            return fmean(self._group_works)
        market = policy.require_market()
        return typical_group_work(market.group_size, policy.sampling.max_tokens, market.cost_length)

    def groups(self, policy: Policy) -> int:
        """Return how many groups to take from a window of this policy."""
        if not (self._is_timed and policy.market):
            return self._least
        return max(self._least, min(int(self._affordable / self.group_work(policy)), CAPACITY))

    def record(self, policy: Policy, works: Sequence[int], is_full: bool, seconds: float) -> None:
        """Note the work of each group of a batch, and how long verifying and the steps took."""
        if not (works and policy.market):
            return
        before = self.demand(policy)
        self._group_works = [*self._group_works, fmean(works)][-_REMEMBERED_WINDOWS:]
        allowed = sum(works) * self._seconds / max(seconds, 1e-3)
        if seconds <= self._seconds:  # a small batch is slow for its size, which proves nothing
            self._affordable = max(self._affordable, allowed)
        else:
            self._affordable = allowed if is_full else self._affordable * self._seconds / seconds
        consumed = max(1, round(self.groups(policy) * self.group_work(policy)))
        consumed = consumed if is_full else max(consumed, before)
        self._consumed = [*self._consumed, consumed][-_REMEMBERED_WINDOWS:]
        usual = median_high(self._consumed)
        self._demand = usual if abs(usual - before) > _LEAST_CHANGE * before else before

    def demand(self, policy: Policy) -> int:
        """Return the work a window that the trainer consumes, as a figure that seldom moves."""
        return min(self._demand or round(self._least * self.group_work(policy)), _MAX_DEMAND)
