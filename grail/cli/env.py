"""`grail env`."""

import json
import sys
from contextlib import closing
from functools import partial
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
    """Print a problem and its reference answer, and an agent's episode on made-up replies."""
    settings = load_settings(
        Settings,
        config,
        thinking_mode=thinking_mode,
        answer_format=answer_format,
        system_prompt=system_prompt,
        env_columns=columns,
    )
    from grail.envs.base import defines_play
    from grail.envs.faults import make_problem
    from grail.envs.mix import read_env
    from grail.model.messages import with_system
    from grail.ops.envs import message_text, rehearse

    opened = read_env(env, data, settings.style, splits=True, columns=settings.env_columns)
    plays = defines_play(type(opened))
    if plays or opened.size("train") is None:  # it may need its workers to make a problem
        opened.start()
    problem = make_problem(opened, seed, "held_out" if held_out else "train")
    messages = with_system(problem.messages, settings.system_prompt)
    limits = settings.episode_limits(settings.trainer_max_length)
    turns, ending = (
        rehearse(opened, problem, seed, limits, settings.system_prompt) if plays else ([], None)
    )
    if as_json:
        shown: dict[str, object] = {
            "env": opened.id,
            "messages": [*map(dict, messages)],
            "answer": problem.answer,
        }
        if plays:
            spelled = [t.model_dump(exclude={"prompt_tokens", "completion_tokens"}) for t in turns]
            shown |= {"roles": opened.roles, "turns": spelled, "ending": ending}
        print(json.dumps(shown))
        return
    sections = [(message["role"], message_text(message)) for message in messages]
    for title, text in [*sections, ("reference answer", problem.answer)]:
        print(*map(printable, [f"[{title}]", *text.expandtabs(4).split("\n"), ""]), sep="\n")
    if plays:
        from grail.generate.transcript import transcript_lines

        print("An episode, on made-up replies in the place of a model's:")
        print(*transcript_lines(turns, ending, sys.stdout.isatty()), sep="\n")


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
    """Check that problems and episodes repeat, and that rows' own answers pass.

    Each fault is a JSON line, and the status is then 1.
    """
    settings = load_settings(Settings, config, env_columns=columns)
    from grail.envs.base import defines_play
    from grail.envs.check import check_env, empty_splits
    from grail.envs.mix import read_env
    from grail.envs.registry import started
    from grail.model.messages import text_of
    from grail.ops.envs import check_rows

    read = partial(read_env, env, data, settings.style, columns=settings.env_columns)
    opened, rows = read(splits=True), 0
    found = check_env(opened, settings.episode_limits(settings.trainer_max_length))
    faults = [*filter(None, [found.refusal]), *found.faults]
    if not found.refusal:
        faults += empty_splits(started(opened))
    if opened.size("train") and not (defines_play(type(opened)) or opened.trainer_only):
        for index, problem, fault in check_rows(whole := read(splits=False)):
            if fault:
                rows += 1
                prompt = text_of(problem.messages[-1]["content"])[:200]
                print(json.dumps({"index": index, "fault": fault, "prompt": prompt}), flush=True)
        found.notes.append(f"{rows} of {whole.size('train')} rows are at fault")
    for fault in faults:
        print(json.dumps({"fault": fault}))
    if not faults:
        found.notes.append("it repeats across processes, and both splits have problems")
    for line in (*found.notes, *faults):
        typer.echo(printable(f"{opened.id}: {line}"), err=True)
    raise typer.Exit(1 if faults or rows else 0)
