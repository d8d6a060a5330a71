"""`grail env`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from grail.cli.options import (
    AnswerFormatFlag,
    ColumnsFlag,
    Config,
    Data,
    Grader,
    Json,
    SystemPrompt,
    Thinking,
)
from grail.cli.settings import Settings, load_settings
from grail.telemetry.logs import printable

app = typer.Typer()
env_app = typer.Typer(help="List environments, see problems, grade answers.", no_args_is_help=True)
app.add_typer(env_app, name="env")

Name = Annotated[str, Argument(metavar="ENV", help="An id, or ID/VARIANT as in custom/number.")]


@env_app.command("list")
def list_envs(as_json: Json = False) -> None:
    """The installed environments."""
    from grail.envs.registry import installed_ids
    from grail.ops.envs import describe_env

    entries = [describe_env(env_id) for env_id in installed_ids()]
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


@env_app.command()
def show(
    env: Name,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Picks the problem.")] = 0,
    data: Data = None,
    columns: ColumnsFlag = None,
    held_out: Annotated[bool, Option("--held-out", help="From the held-out split.")] = False,
    thinking_mode: Thinking = None,
    answer_format: AnswerFormatFlag = None,
    system_prompt: SystemPrompt = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Print a problem and its reference answer."""
    settings = load_settings(
        Settings,
        config,
        thinking_mode=thinking_mode,
        answer_format=answer_format,
        system_prompt=system_prompt,
        env_columns=columns,
    )
    from grail.envs.mix import read_env
    from grail.model.messages import with_system

    opened = read_env(env, data, settings.style, splits=True, columns=settings.env_columns)
    if opened.size("train") is None:  # it may need its workers to make a problem
        opened.start()
    problem = opened.problem(seed, "held_out" if held_out else "train")
    messages = with_system(problem.messages, settings.system_prompt)
    if as_json:
        print(json.dumps({"env": opened.id, "messages": messages, "answer": problem.answer}))
        return
    sections = [(message["role"], message["content"]) for message in messages]
    for title, text in [*sections, ("reference answer", problem.answer)]:
        print(*map(printable, [f"[{title}]", *text.expandtabs(4).split("\n"), ""]), sep="\n")


@env_app.command()
def grade(
    env: Name,
    answers: Annotated[
        Path, Option(metavar="FILE", help='JSON lines: {"index": row from 0, "completion": text}.')
    ],
    data: Data = None,
    columns: ColumnsFlag = None,
    thinking_mode: Thinking = None,
    answer_format: AnswerFormatFlag = None,
    grader: Grader = None,
    config: Config = None,
) -> None:
    """Print each answer's index, reward and success, as JSON lines."""
    settings = load_settings(
        Settings,
        config,
        thinking_mode=thinking_mode,
        answer_format=answer_format,
        grader=grader,
        env_columns=columns,
    )
    from grail.envs.mix import read_env
    from grail.envs.own_grader import equip
    from grail.ops.envs import grade_answers

    opened = read_env(env, data, settings.style, splits=False, columns=settings.env_columns)
    equip([opened], settings)
    with closing(grade_answers(opened, answers)) as grades:
        for index, given in grades:
            line = {"index": index, "reward": given.reward, "success": given.success}
            details = {"parts": given.parts, "timed_out": given.clock_share == 1}
            print(json.dumps(line | details), flush=True)


@env_app.command()
def check(env: Name, data: Data = None, columns: ColumnsFlag = None, config: Config = None) -> None:
    """Print the rows whose own answer fails, as JSON lines. The status is 1 if there are any."""
    settings = load_settings(Settings, config, env_columns=columns)
    from grail.envs.mix import read_env
    from grail.ops.envs import check_rows

    opened = read_env(env, data, "instructed", splits=False, columns=settings.env_columns)
    faults = 0
    for index, problem, fault in check_rows(opened):
        if fault:
            faults += 1
            prompt = problem.messages[-1]["content"][:200]
            print(json.dumps({"index": index, "fault": fault, "prompt": prompt}), flush=True)
    typer.echo(f"{faults} of {opened.size('train')} rows are at fault", err=True)
    raise typer.Exit(1 if faults else 0)
