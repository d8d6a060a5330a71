"""A grader that is one Python function in the operator's file."""

import inspect
import math
import runpy
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, SupportsFloat

from grail.envs.base import Grade, Problem
from grail.envs.config import GraderConfig
from grail.envs.faults import describe_fault
from grail.envs.own_grader import OwnGrader
from grail.envs.tags import read_reply
from grail.model.messages import text_of
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.runtime.threads import in_background

_ARGUMENTS = ("completion", "final_answer", "answer", "answers", "prompt", "messages")


class Function(OwnGrader):
    """Your own prompts, graded by your own Python function."""

    id = "function"
    version = 1

    def equip(self, config: GraderConfig) -> None:
        if not config.grader:
            raise ConfigError("function needs your grader: pass --grader FILE, or set GRAIL_GRADER")
        file, _, name = config.grader.rpartition(":")
        if not (file and name.isidentifier()):
            file, name = config.grader, "grade"
        self._file, self._seconds = expand_home(file), config.grader_seconds
        self._one_at_a_time = threading.Lock()
        if not self._file.is_file():
            raise ConfigError(f"the grader {self._file} is no file: check its path")
        self._function = self._call(partial(runpy.run_path, str(self._file))).get(name)
        if not callable(self._function) or inspect.iscoroutinefunction(self._function):
            raise ConfigError(f"{self._file} has no `def {name}`: add it, or pass FILE:NAME")
        self._wanted = _wanted_by(self._function, f"{name} in {self._file}")

    def grade(self, problem: Problem, completion: str) -> Grade:
        offered = {
            "completion": completion,
            "final_answer": read_reply(self.thinking_mode, completion).plain,
            "answer": problem.answer,
            "answers": list(problem.details["answers"]),
            "prompt": text_of(problem.messages[-1]["content"]),
            "messages": [dict(message) for message in problem.messages],
        }
        result = self._call(partial(self._function, **{n: offered[n] for n in self._wanted}))
        parts = dict(result) if isinstance(result, Mapping) else {"reward": result}
        success = parts.pop("success", None)
        if not parts or not all(isinstance(n, str) and _is_finite(v) for n, v in parts.items()):
            raise ConfigError(
                f"the grader in {self._file} returned {result!r:.100}: return a finite number, "
                "a bool, or a dict of the reward's named parts"
            )
        parts = {name: float(value) for name, value in parts.items()}
        reward = round(math.fsum(parts.values()), 9)
        return Grade(reward, reward >= 1 if success is None else bool(success), parts)

    def _call(self, work: Callable[[], Any]) -> Any:
        """Run the operator's code under the deadline, and say where in it an error arose."""
        with self._one_at_a_time:
            future = in_background(work)
            try:
                error = future.exception(self._seconds)
            except TimeoutError:
                raise ConfigError(
                    f"the grader in {self._file} took over {self._seconds:g} s: make it quicker, "
                    "or raise GRAIL_GRADER_SECONDS"
                ) from None
        if error is None:
            return future.result()
        raise ConfigError(f"the grader in {self._file} failed: {describe_fault(error)}")


def _wanted_by(function: Callable[..., object], name: str) -> list[str]:
    """Return the arguments that a function takes, which it chooses by their names."""
    wanted: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            wanted += _ARGUMENTS
        elif parameter.name in _ARGUMENTS and parameter.kind != parameter.POSITIONAL_ONLY:
            wanted.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise ConfigError(
                f"{name} takes {parameter.name!r}: name its arguments among {', '.join(_ARGUMENTS)}"
            )
    return wanted


def _is_finite(value: object) -> bool:
    return isinstance(value, SupportsFloat) and math.isfinite(value)
