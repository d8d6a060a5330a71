"""`grail env`, `grail eval` and `grail bench grade`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from grail.cli import bench
from grail.cli.options import Config, Data, Device, Env, Json, Model
from grail.cli.settings import Settings
from grail.cli.sources import load_settings
from grail.config import DeviceName

app = typer.Typer()
env_app = typer.Typer(help="List environments, see problems, grade answers.", no_args_is_help=True)
app.add_typer(env_app, name="env")

Name = Annotated[str, Argument(metavar="ENV", help="An id, or ID/VARIANT as in custom/number.")]
Thinking = Annotated[
    str | None, Option(metavar="MODE", help="instructed or native. [default: instructed]")
]


class EvalSettings(Settings):
    device: DeviceName = "cpu"


@env_app.command("list")
def list_envs(as_json: Json = False) -> None:
    """The installed environments."""
    from grail.cli.env_run import run_list

    run_list(as_json)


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
    from grail.cli.env_run import run_show

    run_show(env, data, settings.thinking_mode, seed, held_out, as_json)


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
    from grail.cli.env_run import run_grade

    run_grade(env, data, settings.thinking_mode, answers)


@app.command("eval")
def evaluate(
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
        EvalSettings,
        config,
        train_model_id=model,
        env_id=env,
        env_data=data,
        gen_temperature=temperature,
        gen_max_tokens=max_tokens,
        thinking_mode=thinking_mode,
        device=device,
    )
    from grail.cli.eval_run import run_eval

    run_eval(settings, problems, samples, all_rows, as_json)


@bench.app.command("grade")
def bench_grade(
    env: Annotated[str, Option(help="The environment.")] = "mbpp",
    data: Annotated[
        str | None, Option(metavar="PATH", help="Its data. For mbpp, by default, a few samples.")
    ] = None,
    answers: Annotated[
        int | None, Option(min=1, max=10**6, help="How many. [default: each row, and 200 or more]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Grade reference answers on all cores."""
    from grail.bench.grade import measure_grading, sample_mbpp
    from grail.envs.mix import read_env
    from grail.envs.sandbox.pool import usable_cores

    is_sample = (env, data) == ("mbpp", None)
    opened = sample_mbpp() if is_sample else read_env(env, data, "instructed", splits=False)
    figures = measure_grading(
        opened, answers or max(200, opened.size("train") or 0), usable_cores()
    )
    if as_json:
        print(json.dumps({"env": opened.id, "data": "samples" if is_sample else data, **figures}))
    else:
        for name, value in figures.items():
            print(f"{name:<12}{f'{value:,.1f}'.removesuffix('.0')}")
