"""Mean reward and pass@k on problems that no miner is ever given."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from grail.envs.base import Grade
from grail.envs.task import Task
from grail.generate.engine import Engine
from grail.generate.rollouts import GroupRequest, generate_groups
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_int


@dataclass(frozen=True)
class Evaluation:
    """The result on held-out problems, of all environments and of each."""

    problems: int
    samples: int  # of each problem
    mean_reward: float
    pass_at: Mapping[int, float]  # by k: the powers of two below `samples`, and `samples`
    by_env: Mapping[str, "Evaluation"] = field(default_factory=dict)


def evaluate(
    engine: Engine,
    task: Task,
    problems: int,
    samples: int,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Evaluation:
    """Evaluate the engine's weights on fixed problems and seeds, so that checkpoints compare.

    A data set has held-out rows only if the task was opened with the mix's data sets.
    """
    requests = [
        GroupRequest(number, prompt, [tagged_int("eval-seed", number, n) for n in range(samples)])
        for number, prompt in enumerate(task.held_out_prompts(problems))
    ]
    if not requests:
        raise ConfigError(
            "no held-out problem is here that leaves room for max_tokens: use more data, or "
            "lower max_tokens"
        )
    groups: dict[str, list[Sequence[Grade]]] = defaultdict(list)
    progress(0, len(requests))
    for done, (request, group) in enumerate(generate_groups(engine, task, requests), start=1):
        groups[request.prompt.env].append(task.grade_all(request.prompt, group.episodes))
        progress(done, len(requests))
    whole = _summarize([group for env in groups.values() for group in env], samples)
    return replace(whole, by_env={env: _summarize(groups[env], samples) for env in sorted(groups)})


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _summarize(groups: Sequence[Sequence[Grade]], samples: int) -> Evaluation:
    successes = [sum(grade.success for grade in group) for group in groups]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return Evaluation(
        problems=len(groups),
        samples=samples,
        mean_reward=fmean(grade.reward for group in groups for grade in group),
        pass_at={k: fmean(pass_at_k(samples, count, k) for count in successes) for k in ks},
    )
