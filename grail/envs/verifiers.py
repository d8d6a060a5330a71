"""A task set of the `verifiers` package: its prompts are published, and its rewards run in process.

Only the trainer has the package and the task set, which its own setting names.
"""

import asyncio
import inspect
import json
import math
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import islice
from typing import Any

from grail.envs.base import Columns, Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.config import AdapterConfig
from grail.envs.faults import describe_fault, warn_of_fault
from grail.model.messages import Chat, in_openai_form, with_system
from grail.protocol.errors import ConfigError
from grail.runtime.threads import in_background

_ENDLESS_TASKS = 10_000  # that are taken of a task set without an end
_SCORING_SECONDS = 120


class Verifiers(RowEnvironment):
    """The single-turn tasks of an installed verifiers task set, scored by its own rewards."""

    id = "verifiers"
    version = 1
    trainer_only = True
    private_columns = ("task",)
    columns = Columns({})

    @classmethod
    def default_data(cls, variant: str | None) -> Sequence[Row]:
        tasks = _taskset()
        try:
            return [_row(t) for t in (tasks if tasks.bounded else islice(tasks, _ENDLESS_TASKS))]
        except Exception as error:  # it is another package's
            raise ConfigError(f"cannot use {tasks.config.id}: {describe_fault(error)}") from error

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        raise ConfigError("verifiers takes its rows from its task set: leave out --data")

    def start(self) -> None:
        _taskset()

    def problem_of(self, row: Row) -> Problem:
        return Problem(json.loads(row.prompt), "", row.details)

    def grade(self, problem: Problem, completion: str) -> Grade:
        tasks = _taskset()
        data = tasks.task_type().data_type().model_validate_json(problem.details["task"][0])
        task = tasks.task_type()(data, tasks.config.task)
        scoring = in_background(lambda: asyncio.run(_score(task, problem, completion)))
        try:
            parts = scoring.result(_SCORING_SECONDS)
        except Exception as error:  # noqa: BLE001 (a reply that breaks a reward must not end a run)
            warn_of_fault(f"a reply gets 0, since {tasks.config.id} cannot score it", error)
            return Grade(0.0, success=False)
        reward = math.fsum(parts.values())
        return Grade(reward, reward >= 1, parts)


async def _score(task: Any, problem: Problem, completion: str) -> dict[str, float]:
    from verifiers.v1 import AgentConfig, Trace
    from verifiers.v1.graph import MessageNode
    from verifiers.v1.state import state_cls
    from verifiers.v1.trace import AgentInfo, TraceTask

    chat = [*problem.messages, {"role": "assistant", "content": completion}]
    trace = Trace(
        task=TraceTask(type=type(task).__name__, data=task.data, key=task.key, hash=task.hash),
        state=state_cls(type(task))(),
        agent=AgentInfo(config=AgentConfig()),
        nodes=[
            MessageNode(parent=n - 1 if n else None, message=message, sampled=n == len(chat) - 1)
            for n, message in enumerate(chat)
        ],
    )
    await task.score(trace)
    parts = {name: float(r.value) for name, r in trace.rewards.items() if r is not None}
    if not all(map(math.isfinite, parts.values())):
        raise ValueError(f"its rewards are {parts}")
    return parts


def _row(task: Any) -> Row:
    if needs := next(_needs(task), None):
        raise ValueError(f"it needs {needs}: write a plug-in with a play of its own")
    prompt = task.data.prompt
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = map(in_openai_form, Chat.of(given).messages)
    chat = json.dumps(with_system([*messages], task.data.system_prompt or ""))
    return Row(prompt=chat, answer="", details={"task": (task.data.model_dump_json(),)})


def _needs(task: Any) -> Iterator[str]:
    """Yield what a task needs beyond one reply and this process."""
    from verifiers.v1 import Task

    kind, rewards = type(task), task.hooks("reward")
    runtimes = (inspect.signature(reward).parameters.get("runtime") for reward in rewards)
    has_hooks = kind.setup is not Task.setup or kind.finalize is not Task.finalize
    if kind.NEEDS_CONTAINER or has_hooks or any(p and p.default is p.empty for p in runtimes):
        yield "a runtime"
    if task.toolsets(task.config):
        yield "tool servers"
    if task.config.judges:
        yield "a hosted judge"
    if not rewards:
        yield "a reward"


def _taskset() -> Any:
    if not find_spec("verifiers"):
        raise ConfigError('verifiers needs an extra: run `pip install "verifiers>=0.4,<0.5"`')
    config = AdapterConfig.shared()
    if not config.verifiers_taskset:
        raise ConfigError("verifiers needs an installed task set: set GRAIL_VERIFIERS_TASKSET")
    return _load(config.verifiers_taskset, config.verifiers_config)


@cache
def _load(name: str, options: str) -> Any:
    from verifiers.v1.utils import loaders

    try:
        config = loaders.taskset_config_type(name)(**json.loads(options or "{}"), id=name)
        tasks = loaders.load_taskset(config)
        has_turns = loaders.environment_class(name) is not loaders.environment_class("")
    except Exception as error:  # another package's import may raise anything
        raise ConfigError(f"cannot load the task set {name}: {describe_fault(error)}") from error
    if has_turns or tasks.toolsets(config):
        raise ConfigError(
            f"{name} has tools or turns of its own: write a plug-in with a play of its own"
        )
    return tasks
