"""From rewards to advantages, and which groups an estimator can learn from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

from grail.protocol.episode import Group
from grail.rl.buffer import BufferedGroup
from grail.rl.config import Estimator

_BASELINE_DECAY = 0.95


def standardized(rewards: Sequence[float]) -> list[float]:
    """Return each reward less the mean, over the standard deviation."""
    spread = max(pstdev(rewards), 1e-8)
    return [gap / spread for gap in centered(rewards)]


def centered(rewards: Sequence[float]) -> list[float]:
    """Return each reward less the mean."""
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def ranked(rewards: Sequence[float]) -> list[float]:
    """Return ranks, from -1 for the worst to 1 for the best. Ties share their mean rank."""
    ranks = (sum(o < r for o in rewards) + (rewards.count(r) - 1) / 2 for r in rewards)
    return [2 * rank / max(1, len(rewards) - 1) - 1 for rank in ranks]


WITHIN_GROUP = {"grpo": standardized, "dr_grpo": centered, "dapo": ranked}


def is_useful(estimator: Estimator | None, rewards: Sequence[float]) -> bool:
    """Return whether a group with these rewards is worth training on.

    Equal rewards have no advantage over each other. Over a running baseline they have one, and
    the baseline would be biased without them. With no estimator, rewards play no part.
    """
    return len(set(rewards)) > 1 if estimator in WITHIN_GROUP else bool(rewards)


def is_useful_by_role(estimator: Estimator | None, group: Group) -> bool:
    """Return whether the rewards of any one of a group's roles are worth training on."""
    return any(is_useful(estimator, rewards) for rewards in group.rewards_by_role.values())


def rewards_differ(estimator: Estimator, groups: Iterable[BufferedGroup]) -> bool:
    """Return whether two rewards that share a baseline differ, as learning needs."""
    if estimator in WITHIN_GROUP:
        return any(is_useful_by_role(estimator, entry.group) for entry in groups)
    return any(len(set(rewards)) > 1 for rewards in _by_baseline(groups).values())


def estimate(
    estimator: Estimator, groups: Sequence[BufferedGroup], baselines: dict[str, float]
) -> list[list[float]]:
    """Return each episode's advantage, by group. Only those of one role are compared.

    `rae` (arXiv:2506.24119) reads `baselines` for all the groups, and then updates them.
    """
    if estimator in WITHIN_GROUP:
        return [_within_roles(estimator, entry.group) for entry in groups]
    advantages = [[r - baselines.get(key, 0) for key, r in _keyed(entry)] for entry in groups]
    for key, rewards in _by_baseline(groups).items():
        old = baselines.get(key, 0)
        baselines[key] = _BASELINE_DECAY * old + (1 - _BASELINE_DECAY) * fmean(rewards)
    return advantages


def _within_roles(estimator: Estimator, group: Group) -> list[float]:
    own = {role: iter(WITHIN_GROUP[estimator](r)) for role, r in group.rewards_by_role.items()}
    return [next(own[episode.calls[0].role]) for episode in group.episodes]


def _keyed(entry: BufferedGroup) -> Iterable[tuple[str, float]]:
    """Pair each reward with the key of its baseline."""
    keys = (f"{entry.env}/{episode.calls[0].role}" for episode in entry.group.episodes)
    return zip(keys, entry.group.rewards, strict=True)


def _by_baseline(groups: Iterable[BufferedGroup]) -> dict[str, list[float]]:
    rewards = defaultdict(list)
    for entry in groups:
        for key, reward in _keyed(entry):
            rewards[key].append(reward)
    return rewards
