"""One trial of an environment, in a process of its own: a few problems and episodes, written down.

Run as a module, it reads a `Trial` from the first file that it is given, and writes its `Record`
to the second, as JSON. Only this package writes the first, which is pickled.
"""

import asyncio
import json
import logging
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from grail.envs.base import Problem, defines_play
from grail.envs.data.rows import Dataset
from grail.envs.faults import describe_fault, is_authors
from grail.envs.grading import grade_outcome
from grail.envs.play import PlayedEpisode, play_episode
from grail.envs.registry import is_idle, kind_of
from grail.envs.rehearsal import no_model, rehearsal_stage
from grail.protocol.episode import Call, Tokens
from grail.protocol.errors import GrailError
from grail.protocol.hashing import tagged_int
from grail.protocol.policy import EnvSpec, EpisodeLimits, ThinkingMode
from grail.runtime.loop import run
from grail.runtime.process import end_with_parent
from grail.runtime.threads import in_parallel

PROBLEMS = 8
SLOTS = 2
_LATER_SECONDS = 400 * 86400 + 7 * 3600 + 13 * 60 + 17  # so that every part of a date differs
_GATHER_SECONDS = 0.01  # that a call takes, in which others may join it
_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "localtime", "gmtime", "strftime"}
_DATES = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}


@dataclass(frozen=True)
class Trial:
    """An environment, and which of its conditions differ from the first trial's."""

    spec: EnvSpec
    style: ThinkingMode
    limits: EpisodeLimits
    whole: Dataset
    shown: Dataset  # as miners have it
    varied: frozenset[str] = frozenset()


@dataclass
class Record:
    """What a trial has found."""

    texts: dict[str, list[str]] = field(default_factory=dict)  # by problem or episode
    errors: dict[str, str] = field(default_factory=dict)  # likewise
    failure: str | None = None  # that left it nothing to compare
    clock: str | None = None  # where the author's code first read one
    problem_seconds: float = 0  # the mean, as is the next
    play_seconds: float = 0
    calls: float = 0


class _Runner:
    def __init__(self, trial: Trial, record: Record) -> None:
        self._trial, self._varied, self._record = trial, trial.varied, record
        kind = kind_of(trial.spec)
        self._env = self._shown = kind(trial.style, trial.spec.variant, trial.whole)
        if kind.private_columns:
            self._shown = kind(trial.style, trial.spec.variant, trial.shown)
        if not is_idle(kind, grades=False):
            self._env.start()

    def run(self) -> None:
        numbers, record = self._in_order(range(PROBLEMS)), self._record
        started, width = time.monotonic(), PROBLEMS if "concurrency" in self._varied else 1
        problems = dict(zip(numbers, in_parallel(self._problem, numbers, width), strict=True))
        record.problem_seconds = (time.monotonic() - started) / PROBLEMS
        if defines_play(type(self._env)):
            run(self._play_all(problems))

    def _problem(self, number: int) -> Problem:
        self._seed_globals(number)
        problem = self._shown.problem(_seed(number), "train")
        fields = {
            "messages": problem.messages,
            "answer": problem.answer,
            "details": problem.details,
        }
        self._record.texts[f"problem {number}"] = [json.dumps(fields, default=_as_json)]
        return problem

    async def _play_all(self, problems: dict[int, Problem]) -> None:
        slots = self._in_order(
            [(number, slot) for number in range(PROBLEMS) for slot in range(SLOTS)]
        )
        if "concurrency" in self._varied:
            await asyncio.gather(*(self._play(problems[number], number, s) for number, s in slots))
            return
        for number, slot in slots:
            if (await self._play(problems[number], number, slot)).ending == "timeout":
                return

    async def _play(self, problem: Problem, number: int, slot: int) -> PlayedEpisode:
        waiting: set[int] = set()

        async def sample(call: Call) -> Tokens:
            if "random" in self._varied:  # as another episode would
                random.random(), np.random.random()
            # Concurrent calls end in the order of their seeds, or in the reverse.
            waiting.add(seed := call.seed or 0)
            await asyncio.sleep(_GATHER_SECONDS)
            while seed != (max if "concurrency" in self._varied else min)(waiting):
                await asyncio.sleep(_GATHER_SECONDS)
            waiting.remove(seed)
            return await no_model(call)

        self._seed_globals(number * SLOTS + slot)
        record, limits, started = self._record, self._trial.limits, time.monotonic()
        stage = rehearsal_stage(self._env, problem, limits)
        episode = await play_episode(stage, tagged_int("trial", number, slot), sample)
        record.play_seconds += (time.monotonic() - started) / PROBLEMS / SLOTS
        record.calls += len(episode.calls) / PROBLEMS / SLOTS

        name = f"episode {slot} of problem {number}"
        calls = [
            (
                len(r.chat.messages),
                f"{r.call.role}: {json.dumps([r.chat.messages, r.chat.tools], default=_as_json)}",
            )
            for r in episode.replies
        ]
        record.texts[name] = [text for _, text in sorted(calls)]
        if episode.error:
            record.errors[name] = f"play raises {describe_fault(episode.error)}"
        elif episode.ending == "timeout":
            record.errors[name] = f"play makes no call in {limits.tool_seconds:g} s"
        elif not (self._varied or self._env.trainer_only):
            try:
                whole = self._env.problem(_seed(number), "train")
                await asyncio.to_thread(grade_outcome, self._env, self._env.id, whole, episode)
            except GrailError as error:
                record.errors[name] = str(error)
        return episode

    def _in_order(self, items: Any) -> list[Any]:
        return list(items)[:: -1 if "state" in self._varied else 1]

    def _seed_globals(self, number: int) -> None:
        """Hold the global generators still, so that they explain no difference but their own."""
        seed = number + 1000 * ("random" in self._varied)
        random.seed(seed)
        np.random.seed(seed)


def _seed(number: int) -> int:
    return tagged_int("trial-problem", number)


def _as_json(value: Any) -> object:
    return dict(value) if hasattr(value, "keys") else repr(value)


def _move_clock(record: Record) -> None:
    """Put the clock forward, and note where the author's code reads any."""

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or record.clock:
            return
        name = getattr(function, "__qualname__", "")
        if name in _DATES or (name in _CLOCKS and function.__module__ == "time"):
            caller = frame.f_back if frame.f_code.co_filename == __file__ else frame
            if caller and is_authors(caller.f_code.co_filename):
                record.clock = f"{caller.f_code.co_filename}, line {caller.f_lineno}"

    def later(clock: Callable[[], Any], scale: int) -> Callable[[], Any]:
        return lambda: clock() + _LATER_SECONDS * scale

    time.time, time.time_ns = later(time.time, 1), later(time.time_ns, 10**9)
    threading.setprofile(watch)


def main(trial_file: Path, record_file: Path) -> None:
    """Run a trial, and write its record."""
    end_with_parent()
    logging.disable(logging.WARNING)  # the record has them
    trial, record = pickle.loads(trial_file.read_bytes()), Record()
    if "clock" in trial.varied:
        _move_clock(record)
    try:
        _Runner(trial, record).run()
    except GrailError as error:
        record.failure = str(error)
    except Exception as error:  # noqa: BLE001 (it is another package's)
        record.failure = f"it raises {describe_fault(error)}"
    record_file.write_text(json.dumps(vars(record)), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
