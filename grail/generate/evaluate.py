"""Mean reward and pass@k on problems that no miner is ever given."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import takewhile
from statistics import fmean

from grail.envs.base import Grade
from grail.envs.task import Task
from grail.generate.engine import Engine
from grail.generate.graded import GradedGroup
from grail.generate.rollouts import GroupRequest, generate_groups
from grail.protocol.errors import ConfigError, GrailError
from grail.protocol.hashing import tagged_int

log = logging.getLogger(__name__)


class CutShortError(GrailError):
    """An evaluation was cancelled, and has no result."""


@dataclass(frozen=True)
class Evaluation:
    """The result on held-out problems, of all environments and of each."""

    problems: int
    samples: int  # of each problem
    mean_reward: float
    pass_at: Mapping[int, float]  # by k: the powers of two below `samples`, and `samples`
    too_long: int  # rows that were passed over, since they leave no room for a completion
    by_env: Mapping[str, "Evaluation"] = field(default_factory=dict)


def evaluate(
    engine: Engine,
    task: Task,
    problems: int,
    samples: int,
    progress: Callable[[int, int], object] = lambda done, total: None,
    on_group: Callable[[GradedGroup], object] = lambda graded: None,
    is_over: Callable[[], bool] = lambda: False,
) -> Evaluation:
    """Evaluate the engine's weights on fixed problems and seeds, so that checkpoints compare.

    A data set has held-out rows only if the task was opened with the mix's data sets. Once
    `is_over`, it raises `CutShortError`: the groups that end first are no fair sample.
    """
    too_long = Counter[str]()
    requests = [
        GroupRequest(number, prompt, [tagged_int("eval-seed", number, n) for n in range(samples)])
        for number, prompt in enumerate(task.held_out_prompts(problems, too_long))
    ]
    room = task.policy.context_length - task.policy.sampling.max_tokens
    over = (
        f"{too_long.total()} held-out rows are too long for the {room} tokens that max_tokens "
        "leaves of the context"
    )
    if not requests:
        raise ConfigError(
            f"all {over}: lower max_tokens"
            if too_long
            else "no held-out problem is here: use more data, or pass --all-rows"
        )
    if too_long:
        log.warning("%s, and are left out: lower max_tokens to include them", over)
    groups: dict[str, list[Sequence[Grade]]] = defaultdict(list)
    progress(0, len(requests))
    done = 0
    with closing(generate_groups(engine, task, requests, is_over)) as generated:
        for request, group in takewhile(lambda _: not is_over(), generated):
            graded = GradedGroup.of(task, request.prompt, group)
            groups[request.prompt.env].append(graded.grades)
            on_group(graded)
            progress(done := done + 1, len(requests))
    if done < len(requests):
        raise CutShortError(f"time was over after {done} of {len(requests)} problems")
    whole = _summarize(
        [group for env in groups.values() for group in env], samples, too_long.total()
    )
    by_env = {env: _summarize(groups[env], samples, too_long[env]) for env in sorted(groups)}
    return replace(whole, by_env=by_env)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _summarize(groups: Sequence[Sequence[Grade]], samples: int, too_long: int) -> Evaluation:
    successes = [sum(grade.success for grade in group) for group in groups]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return Evaluation(
        problems=len(groups),
        samples=samples,
        mean_reward=fmean(grade.reward for group in groups for grade in group),
        pass_at={k: fmean(pass_at_k(samples, count, k) for count in successes) for k in ks},
        too_long=too_long,
    )
