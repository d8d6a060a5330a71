"""What many turns cost: the learner's time, and the engine's while tools work."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from subprocess import PIPE

import numpy as np

from grail.bench.passes import Workload
from grail.bench.simulated_engine import MAX_RUNNING, MEAN_TOKENS
from grail.bench.stand_in import StandInNetwork
from grail.bench.timing import Figures, measure
from grail.envs.base import Agent, Environment, Grade, Problem, Split
from grail.envs.task import Task
from grail.generate.endpoint import Endpoint
from grail.generate.rollouts import GroupRequest, generate_groups
from grail.generate.server_api import SGLang
from grail.generate.server_engine import ServerEngine
from grail.protocol.episode import Call, Episode, Group
from grail.protocol.seeds import Assignment
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner
from grail.runtime.loop import run
from grail.runtime.process import Child, python_module
from grail.trainer.run import Run

TRAINED_TURNS = 8
_PLAYED_TURNS = 4
_RATE = 12.44  # completions a second, of a full server
_WARM_SECONDS, _MEASURED_SECONDS = 30, 900  # simulated. The first calls fill the server at once


def measure_turns(work: Workload, config: TrainConfig) -> Figures:
    """Time the gradient of an episode of many turns, beside one call on the same tokens."""
    learner = Learner(WorkerGroup(work.device), config, work.folder)
    turn, rng = work.prompt_tokens + work.completion_tokens, np.random.default_rng(0)
    vocabulary = len(learner.model.language_model.head)
    tokens = rng.integers(vocabulary, size=TRAINED_TURNS * turn, dtype=np.int32)
    ends = range(turn, len(tokens) + 1, turn)
    episodes = (  # with as many sampled tokens each
        [(end - work.completion_tokens, end) for end in ends],
        [(len(tokens) - TRAINED_TURNS * work.completion_tokens, len(tokens))],
    )
    actions = []
    for spans in episodes:
        calls = tuple(Call(tokens[:start], tokens[start:end]) for start, end in spans)
        entry = BufferedGroup(
            Group(0, (Episode(calls, 1.0),)),
            window=0,
            hotkey="bench",
            step=0,
            env="bench",
            temperature=1,
            max_tokens=len(tokens),
        )
        actions.append(partial(learner.accumulate, [entry], [[1.0]], 0))
    turns, single = measure(actions, work.turns)
    return {
        "train_ratio": turns.seconds / single.seconds,
        "train_seconds": turns.seconds,
        "train_spread": max(turns.spread, single.spread),
    }


class _SlowTools(Environment):
    """Each tool takes as long as the reply before it did."""

    id, version = "bench", 1

    def problem(self, seed: int, split: Split) -> Problem:
        return Problem([{"role": "user", "content": "word " * 100}], "")

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> None:
        messages = list(problem.messages)
        for _ in range(_PLAYED_TURNS):
            began = time.monotonic()
            messages.append(await agents["assistant"].chat(messages))
            await asyncio.sleep(time.monotonic() - began)
            messages.append({"role": "user", "content": "word " * 100})

    def grade(self, problem: Problem, completion: None) -> Grade:
        return Grade(0, False)


def measure_busy(scratch: Path, agents: Run, speed: float) -> Figures:
    """Run the real scheduler on a simulated server, and ask that how full it has been."""
    StandInNetwork(scratch, agents, others=0)
    folder = scratch / "step-0"
    opened = agents.task(folder)
    task = replace(opened, envs=dict.fromkeys(opened.envs, _SlowTools()))
    command = python_module("grail.bench.simulated_engine", str(_RATE), str(speed), "4")
    with Child(command, stdout=PIPE) as server:
        port = int(server.stdout.readline() if server.stdout else 0)
        endpoint = Endpoint(f"http://127.0.0.1:{port}")
        with closing(ServerEngine([(SGLang(endpoint), None)], MAX_RUNNING)) as engine:
            engine.load(folder, task.policy.context_length)
            (began, first), (ended, last) = _occupancy(engine, task, endpoint, speed)
    return {
        "busy_share": (last - first) / (ended - began),
        "full_tokens_per_second": _RATE * MEAN_TOKENS * speed,
        "speed": speed,
    }


def _occupancy(
    engine: ServerEngine, task: Task, endpoint: Endpoint, speed: float
) -> list[tuple[float, float]]:
    """Return the server's time and its seconds of being full, once it is warm and at the end."""
    assignment, readings = Assignment("bench", 0, b"", "", "sglang"), list[tuple[float, float]]()
    requests = (GroupRequest.assigned(task, assignment, number, 16) for number in count())
    due = [time.monotonic() + s / speed for s in (_WARM_SECONDS, _WARM_SECONDS + _MEASURED_SECONDS)]

    def is_over() -> bool:
        if len(readings) < len(due) and time.monotonic() > due[len(readings)]:
            state = json.loads(run(endpoint.call("/model_info", seconds=60)))
            readings.append((state["now"], state["full_seconds"]))
        return len(readings) == len(due)

    for _ in generate_groups(engine, task, requests, is_over):
        pass
    return readings
