"""Environments outside any run: listing them, showing an episode, and grading answers."""

import re
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from grail.envs.base import Environment, Grade, Problem, RowEnvironment, defines_play, grade_text
from grail.envs.data.columns import Columns, Fields
from grail.envs.data.hub import Hub
from grail.envs.data.tables import read_table
from grail.envs.grading import grade_outcome
from grail.envs.play import play_episode
from grail.envs.registry import find_env
from grail.envs.rehearsal import no_model, rehearsal_stage
from grail.envs.sandbox.pool import usable_cores
from grail.envs.tags import marked
from grail.generate.transcript import Turn, turns_of
from grail.model.images import is_image_part
from grail.model.messages import text_of
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.policy import EpisodeLimits
from grail.runtime.loop import run

_ANSWERS = Columns({"index": ("index",), "completion": ("completion",)})
_SEEDS = 2**63
_ROWS_AT_ONCE = 256


def describe_env(env_id: str) -> dict[str, Any]:
    """Return an environment's version, variants, summary and default data."""
    entry: dict[str, Any] = {"id": env_id, "version": None, "variants": [], "data": None}
    try:
        if kind := find_env(env_id):
            summary = (kind.__doc__ or "No description.").strip().partition("\n")[0]
            entry |= {"version": kind.version, "variants": kind.variants, "summary": summary}
        if kind and issubclass(kind, RowEnvironment):
            data = kind.default_data(next(iter(kind.variants), None))
            entry["data"] = data.name if isinstance(data, Hub) else None
    except ConfigError as error:  # one that cannot be used must not hide the others
        entry["summary"] = f"Unavailable: {error}"
    return entry


def message_text(message: Mapping[str, Any]) -> str:
    """Return a message's text, and its images and tool calls in words."""
    parts = content if isinstance(content := message.get("content"), list | tuple) else ()
    images = ("<image>" for part in parts if is_image_part(part))
    calls = (call.get("function", {}) for call in message.get("tool_calls") or ())
    lines = (f"calls {call.get('name')}({call.get('arguments')})" for call in calls)
    return "\n".join(filter(None, (*images, text_of(content), *lines)))


def rehearse(
    env: Environment, problem: Problem, seed: int, limits: EpisodeLimits, system_prompt: str
) -> tuple[list[Turn], str]:
    """Play an episode on made-up replies, and return its turns and how it ended."""
    stage = rehearsal_stage(env, problem, limits, system_prompt)
    episode = run(play_episode(stage, seed, no_model))
    grade = None if env.trainer_only else grade_outcome(env, env.id, problem, episode)
    return turns_of(episode, grade, stage.template), episode.ending


def grade_answers(env: Environment, file: Path) -> Generator[tuple[int, Grade], None, None]:
    """Yield each answer's row and grade, in the file's order. The whole file is checked first."""
    if defines_play(type(env)):
        raise ConfigError(f"{env.id} grades whole episodes, and no single answer: use grail eval")
    answers = [_read_answer(fields, env) for fields in read_table(file, _ANSWERS)]
    if not answers:
        raise ConfigError(
            f'{file} has no answers: write lines like {{"index": 0, "completion": ""}}'
        )
    env.start()

    def graded(answer: tuple[int, str]) -> tuple[int, Grade]:
        index, completion = answer
        return index, grade_text(env, env.problem(index, "train"), completion)

    threads = ThreadPoolExecutor(usable_cores() if env.uses_workers else 1)
    try:
        yield from threads.map(graded, answers)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def check_rows(env: Environment) -> Generator[tuple[int, Problem, str | None], None, None]:
    """Grade each row's own answer, and yield the row's index, its problem and its fault, if any."""
    size = env.size("train") or 0
    env.start()

    def checked(index: int) -> tuple[int, Problem, str | None]:
        problem = env.problem(index, "train")
        return index, problem, _fault_of(env, problem)

    with ThreadPoolExecutor(usable_cores() if env.uses_workers else 1) as threads:
        for start in range(0, size, _ROWS_AT_ONCE):
            yield from threads.map(checked, range(start, min(size, start + _ROWS_AT_ONCE)))


def _fault_of(env: Environment, problem: Problem) -> str | None:
    if not problem.answer.strip():  # it has only tests
        return None
    try:
        grade = grade_text(env, problem, marked(env.thinking_mode, problem.answer))
    except OutageError as error:
        return str(error)
    if grade.success:
        return None
    return "its own answer runs out of time" if grade.clock_share == 1 else "its own answer fails"


def _read_answer(fields: Fields, env: Environment) -> tuple[int, str]:
    size = env.size("train") or _SEEDS
    try:
        index = fields.text("index").strip().removesuffix(".0")
        if not re.fullmatch(r"[0-9]{1,19}", index) or int(index) >= size:
            raise ValueError(f"its index is {index[:30]!r}, not a row from 0 to {size - 1}")
        return int(index), fields.text("completion", may_be_empty=True)
    except ValueError as error:
        raise ConfigError(f"{fields.where}: {error}: correct it") from None
