"""What `grail env` does."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from grail.envs.base import Environment, RowEnvironment
from grail.envs.data.hub import Hub
from grail.envs.data.tables import Columns, Fields, read_table
from grail.envs.mix import read_env
from grail.envs.registry import find_env, installed_ids
from grail.envs.sandbox.pool import usable_cores
from grail.protocol.errors import ConfigError
from grail.protocol.policy import ThinkingMode
from grail.telemetry.logs import printable

_ANSWERS = Columns({"index": ("index",), "completion": ("completion",)})
_SEEDS = 2**63


def run_list(as_json: bool) -> None:
    entries = [_describe(env_id) for env_id in installed_ids()]
    if as_json:
        print(json.dumps(entries))
        return
    for entry in entries:
        lines = [entry["summary"], entry["data"] and f"data: {entry['data']}"]
        lines += [entry["variants"] and f"variants: {', '.join(entry['variants'])}"]
        heading = f"{entry['id']} v{entry['version'] or '?'}"
        for line in filter(None, lines):
            print(printable(f"{heading:<17} {line}"))
            heading = ""


def _describe(env_id: str) -> dict[str, Any]:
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


def run_show(
    name: str, data: str | None, mode: ThinkingMode, seed: int, held_out: bool, as_json: bool
) -> None:
    env = read_env(name, data, mode, splits=True)
    if env.size("train") is None:  # it may need its workers to make a problem
        env.start()
    problem = env.problem(seed, "held_out" if held_out else "train")
    if as_json:
        print(json.dumps({"env": env.id, "messages": problem.messages, "answer": problem.answer}))
        return
    sections = [(message["role"], message["content"]) for message in problem.messages]
    for title, text in [*sections, ("reference answer", problem.answer)]:
        print(*map(printable, [f"[{title}]", *text.expandtabs(4).split("\n"), ""]), sep="\n")


def run_grade(name: str, data: str | None, mode: ThinkingMode, file: Path) -> None:
    env = read_env(name, data, mode, splits=False)
    answers = [_read_answer(fields, env) for fields in read_table(file, _ANSWERS)]
    if not answers:
        raise ConfigError(
            f'{file} has no answers: write lines like {{"index": 0, "completion": ""}}'
        )
    env.start()

    def graded(answer: tuple[int, str]) -> str:
        index, completion = answer
        grade = env.grade(env.problem(index, "train"), completion)
        line = {"index": index, "reward": grade.reward, "success": grade.success}
        return json.dumps(line | {"parts": grade.parts, "timed_out": grade.clock_share == 1})

    threads = ThreadPoolExecutor(usable_cores() if env.uses_workers else 1)
    try:
        for line in threads.map(graded, answers):
            print(line, flush=True)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _read_answer(fields: Fields, env: Environment) -> tuple[int, str]:
    size = env.size("train") or _SEEDS
    try:
        index = fields.text("index").strip().removesuffix(".0")
        if not re.fullmatch(r"[0-9]{1,19}", index) or int(index) >= size:
            raise ValueError(f"its index is {index[:30]!r}, not a row from 0 to {size - 1}")
        return int(index), fields.text("completion", may_be_empty=True)
    except ValueError as error:
        raise ConfigError(f"{fields.where}: {error}: correct it") from None
