"""`grail env` and `grail eval`."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from grail.cli.options import Config, Data, Device, Env, Json, Model
from grail.cli.settings import Settings, VerifySettings, load_settings
from grail.protocol.errors import ConfigError
from grail.telemetry.logs import printable

app = typer.Typer()
env_app = typer.Typer(help="List environments, see problems, grade answers.", no_args_is_help=True)
app.add_typer(env_app, name="env")

Name = Annotated[str, Argument(metavar="ENV", help="An id, or ID/VARIANT as in custom/number.")]
Thinking = Annotated[
    str | None, Option(metavar="MODE", help="instructed or native. [default: instructed]")
]

_EVAL_BATCH_COMPLETIONS = 64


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
    held_out: Annotated[bool, Option("--held-out", help="From the held-out split.")] = False,
    thinking_mode: Thinking = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Print a problem and its reference answer."""
    settings = load_settings(Settings, config, thinking_mode=thinking_mode)
    from grail.envs.mix import read_env

    opened = read_env(env, data, settings.thinking_mode, splits=True)
    if opened.size("train") is None:  # it may need its workers to make a problem
        opened.start()
    problem = opened.problem(seed, "held_out" if held_out else "train")
    if as_json:
        print(
            json.dumps({"env": opened.id, "messages": problem.messages, "answer": problem.answer})
        )
        return
    sections = [(message["role"], message["content"]) for message in problem.messages]
    for title, text in [*sections, ("reference answer", problem.answer)]:
        print(*map(printable, [f"[{title}]", *text.expandtabs(4).split("\n"), ""]), sep="\n")


@env_app.command()
def grade(
    env: Name,
    answers: Annotated[
        Path, Option(metavar="FILE", help='JSON lines: {"index": row from 0, "completion": text}.')
    ],
    data: Data = None,
    thinking_mode: Thinking = None,
    config: Config = None,
) -> None:
    """Print each answer's index, reward and success, as JSON lines."""
    settings = load_settings(Settings, config, thinking_mode=thinking_mode)
    from grail.envs.mix import read_env
    from grail.ops.envs import grade_answers

    opened = read_env(env, data, settings.thinking_mode, splits=False)
    with closing(grade_answers(opened, answers)) as grades:
        for index, given in grades:
            line = {"index": index, "reward": given.reward, "success": given.success}
            details = {"parts": given.parts, "timed_out": given.clock_share == 1}
            print(json.dumps(line | details), flush=True)


@app.command("eval")
def run_eval(
    model: Model = None,
    env: Env = None,
    data: Data = None,
    problems: Annotated[int, Option(min=1, max=100_000, help="At most this many.")] = 64,
    samples: Annotated[int, Option("--samples", "-k", min=1, max=1024, help="Of each.")] = 4,
    all_rows: Annotated[bool, Option("--all-rows", help="Not only the held-out ones.")] = False,
    temperature: Annotated[float | None, Option(help="[default: 0.7]")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest completion. [default: 2048]")
    ] = None,
    thinking_mode: Thinking = None,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Measure a model's mean reward and pass@k on held-out problems."""
    settings = load_settings(
        VerifySettings,
        config,
        train_model_id=model,
        env_id=env,
        env_data=data,
        gen_temperature=temperature,
        gen_max_tokens=max_tokens,
        thinking_mode=thinking_mode,
        device=device,
    )
    if settings.train_model_id is None:
        raise ConfigError("no model: pass --model")
    from grail.envs.mix import read_mix
    from grail.model.files import resolve_model

    # Both can fail, and should before torch has loaded.
    mix = read_mix(settings.env_id, settings.env_data, all_held_out=all_rows)
    folder = resolve_model(settings.train_model_id)

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from grail.generate.evaluate import evaluate
    from grail.generate.torch_engine import TorchEngine
    from grail.model.language_model import LanguageModel
    from grail.trainer.run import Run

    task = Run.of(settings, mix).task(folder)
    batch_groups = max(1, _EVAL_BATCH_COMPLETIONS // samples)
    with closing(TorchEngine(LanguageModel(settings.activate()), batch_groups)) as engine:
        engine.load(folder)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            bar = progress.add_task("evaluating", total=None)
            result = evaluate(
                engine,
                task,
                problems,
                samples,
                lambda done, total: progress.update(bar, completed=done, total=total),
            )
    if as_json:
        sources = [spec.model_dump() for spec in mix.specs]
        print(json.dumps({"model": settings.train_model_id, "envs": sources, **asdict(result)}))
        return
    for name, row in {**result.by_env, **({"all": result} if len(mix.specs) > 1 else {})}.items():
        passes = "  ".join(f"pass@{k} {share:.3f}" for k, share in row.pass_at.items())
        print(f"{name}: {row.problems} problems  mean reward {row.mean_reward:.3f}  {passes}")
