"""`grail bench`."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from grail.cli.options import ColumnsFlag, Config, Device, EngineFlag, EngineUrls, Json, Model
from grail.cli.settings import DEFAULT_MODEL, BenchSettings, load_settings
from grail.model.device import DeviceConfig

if TYPE_CHECKING:
    from grail.bench.passes import Workload

app = typer.Typer(help="Measure speed and size on this machine.", no_args_is_help=True)

PromptTokens = Annotated[int, Option(min=1, max=2**20)]
CompletionTokens = Annotated[int, Option(min=1, max=8192)]
Repeats = Annotated[int, Option(min=1, help="Times are medians of this many turns.")]
Baseline = Annotated[bool, Option(help="Leave it out where it would not fit the memory.")]


@app.command()
def delta(
    model: Model = None,
    lr: Annotated[float | None, Option(help="The learning rate. [default: 1e-5]")] = None,
    steps: Annotated[int, Option(min=1, help="Optimizer steps between the checkpoints.")] = 1,
    warmup: Annotated[int, Option(min=0, help="Steps before the first of them.")] = 4,
    synthetic_gb: Annotated[
        float | None, Option(min=0.01, max=1000, help="Use random weights of this size instead.")
    ] = None,
    repeats: Repeats = 5,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Make and apply the delta of real training steps."""
    settings = load_settings(
        BenchSettings, config, train_model_id=model, trainer_lr=lr, device=device
    )
    from grail.bench.delta import measure_delta

    figures = measure_delta(
        settings.train_model_id or DEFAULT_MODEL,
        run=settings,
        config=settings,
        device=settings,
        warmup=warmup,
        steps=steps,
        synthetic_gb=synthetic_gb,
        repeats=repeats,
    )
    _print(figures, as_json)


@app.command()
def prove(
    model: Model = None,
    prompt_tokens: PromptTokens = 128,
    completion_tokens: CompletionTokens = 64,
    group_size: Annotated[int, Option(min=1, max=1024, help="Completions of the prompt.")] = 16,
    repeats: Repeats = 5,
    baseline: Baseline = True,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Prove a group, beside a padded batch that computes all logits."""
    settings = load_settings(BenchSettings, config, train_model_id=model, device=device)
    from grail.bench.passes import measure_prove

    work = _workload(settings, prompt_tokens, completion_tokens, repeats, baseline)
    _print(measure_prove(replace(work, group_size=group_size)), as_json)


@app.command()
def verify(
    model: Model = None,
    prompt_tokens: PromptTokens = 128,
    completion_tokens: CompletionTokens = 64,
    repeats: Repeats = 5,
    baseline: Baseline = True,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Verify a group with its draw, beside a padded batch that computes all logits."""
    settings = load_settings(BenchSettings, config, train_model_id=model, device=device)
    from grail.bench.passes import measure_verify

    work = _workload(settings, prompt_tokens, completion_tokens, repeats, baseline)
    _print(measure_verify(work), as_json)


@app.command()
def generate(
    model: Model = None,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
    groups: Annotated[int, Option(min=1, max=10_000, help="Groups of 16.")] = 4,
    prompt_tokens: PromptTokens = 128,
    completion_tokens: CompletionTokens = 64,
    repeats: Repeats = 3,
    baseline: Baseline = True,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Generate with the seeded draw, beside `generate` of transformers."""
    settings = load_settings(
        BenchSettings,
        config,
        train_model_id=model,
        device=device,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
    )
    from grail.bench.passes import measure_generate
    from grail.generate.launch import EnginePlan

    work = _workload(settings, prompt_tokens, completion_tokens, repeats, baseline)
    plan = EnginePlan.of(settings, settings)
    if baseline:  # a server leaves it no room
        plan = plan.beside()
        work = replace(work, device=DeviceConfig.of(plan.device))
    with closing(plan.open(settings.cache_dir)) as opened:
        _print(measure_generate(work, opened, groups), as_json)


@app.command()
def train(
    model: Model = None,
    prompt_tokens: PromptTokens = 128,
    completion_tokens: CompletionTokens = 64,
    repeats: Repeats = 3,
    baseline: Baseline = True,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """A group's gradient, beside that of a padded batch that computes all logits."""
    settings = load_settings(BenchSettings, config, train_model_id=model, device=device)
    from grail.bench.train import measure_train

    work = _workload(settings, prompt_tokens, completion_tokens, repeats, baseline)
    _print(measure_train(work, settings), as_json)


@app.command()
def mine(
    model: Model = None,
    engine: EngineFlag = None,
    groups: Annotated[int, Option(min=1, max=300, help="Groups of 16, in each turn.")] = 12,
    completion_tokens: CompletionTokens = 64,
    repeats: Repeats = 1,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Mine and seal a window under revision 2, beside the same under revision 1."""
    settings = load_settings(
        BenchSettings, config, train_model_id=model, device=device, pipeline_backend=engine
    )
    from grail.bench.mine import MineBench
    from grail.model.files import resolve_model
    from grail.trainer.run import Run

    folder = resolve_model(settings.train_model_id or DEFAULT_MODEL)
    first, second = (
        Run.of(BenchSettings(gen_max_tokens=completion_tokens, revision=n)) for n in (1, 2)
    )
    settings.cache_dir.mkdir(parents=True, exist_ok=True)  # where an attached server can read
    with tempfile.TemporaryDirectory(prefix="bench-", dir=settings.cache_dir) as scratch:
        bench = MineBench(Path(scratch), folder, settings, settings.activate(), groups)
        _print(bench.measure(first, second, repeats), as_json)


@app.command()
def pipeline(
    rate: Annotated[
        float, Option(min=1, max=100, help="Rollouts a second of a server on four GPUs.")
    ] = 12.44,
    prove_rate: Annotated[float, Option(min=1, help="The four simulated provers' together.")] = 16,
    speed: Annotated[
        float | None,
        Option(min=1, max=100, help="How much faster time runs. [default: 10, or 3 in revision 2]"),
    ] = None,
    windows: Annotated[int, Option(min=1, max=1000)] = 4,
    revision: Annotated[int, Option(min=1, max=2, help="The protocol's.")] = 1,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Run the real scheduler, signer, writer and store on eight simulated GPUs."""
    safety = load_settings(BenchSettings, config).miner_safety_blocks
    speed = speed or {1: 10.0, 2: 3.0}[revision]  # what two cores keep up with
    from grail.bench.pipeline import COST_LENGTH, measure_pipeline
    from grail.bench.simulated_engine import MAX_TOKENS
    from grail.trainer.run import Run

    market: dict[str, Any] = {"cost_length": COST_LENGTH} if revision == 2 else {}
    run = Run.of(BenchSettings(gen_max_tokens=MAX_TOKENS, revision=revision, **market))
    with tempfile.TemporaryDirectory(prefix="grail-bench-") as scratch:
        _print(
            measure_pipeline(Path(scratch), run, rate, prove_rate, speed, windows, safety),
            as_json,
        )


@app.command()
def agent(
    model: Model = None,
    prompt_tokens: Annotated[int, Option(min=1, max=2**16, help="Of each observation.")] = 64,
    completion_tokens: CompletionTokens = 32,
    repeats: Repeats = 5,
    speed: Annotated[float, Option(min=1, max=100, help="How much faster time runs.")] = 10,
    device: Device = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Train on 8 turns beside one sequence, and keep a simulated server full beside slow tools."""
    settings = load_settings(BenchSettings, config, train_model_id=model, device=device)
    from grail.bench.agent import measure_busy, measure_turns
    from grail.bench.simulated_engine import MAX_TOKENS
    from grail.trainer.run import Run

    work = _workload(settings, prompt_tokens, completion_tokens, repeats, False)
    figures = measure_turns(work, settings)
    roomy: dict[str, Any] = {"trainer_max_length": 2**15, "episode_tool_seconds": 3600}
    run = Run.of(BenchSettings(env_id="boxes", gen_max_tokens=MAX_TOKENS, **roomy))
    with tempfile.TemporaryDirectory(prefix="grail-bench-") as scratch:
        _print(figures | measure_busy(Path(scratch), run, speed), as_json)


@app.command()
def scale(
    miners: Annotated[int, Option(min=1, max=1024, help="Each has 5,008 rollouts.")] = 256,
    tokens: Annotated[int, Option(min=1, max=8192, help="In each rollout.")] = 1000,
    revision: Annotated[int, Option(min=1, max=2, help="The protocol's.")] = 1,
    as_json: Json = False,
) -> None:
    """Time a validator's work other than forward passes and grading, on a full subnet."""
    from grail.bench.pipeline import COST_LENGTH
    from grail.bench.scale import measure_scale
    from grail.trainer.run import Run

    market: dict[str, Any] = {"cost_length": COST_LENGTH} if revision == 2 else {}
    run = Run.of(BenchSettings(gen_max_tokens=tokens, revision=revision, **market))
    with tempfile.TemporaryDirectory(prefix="grail-bench-") as scratch:
        _print(measure_scale(Path(scratch), run, miners), as_json)


@app.command()
def grade(
    env: Annotated[str, Option(help="The environment.")] = "mbpp",
    data: Annotated[
        str | None, Option(metavar="PATH", help="Its data. For mbpp, by default, a few samples.")
    ] = None,
    columns: ColumnsFlag = None,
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
    opened = sample_mbpp() if is_sample else read_env(env, data, "instructed", False, columns)
    figures = measure_grading(
        opened, answers or max(200, opened.size("train") or 0), usable_cores()
    )
    if as_json:
        print(json.dumps({"env": opened.id, "data": "samples" if is_sample else data, **figures}))
    else:
        for name, value in figures.items():
            print(f"{name:<12}{f'{value:,.1f}'.removesuffix('.0')}")


def _print(figures: Mapping[str, float | str | None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        shown = f"{value:.4g}" if isinstance(value, float) and value < 1000 else value
        shown = f"{shown:,.0f}" if isinstance(shown, int | float) else shown
        print(f"{name:<{width}}  {shown or '-'}")


def _workload(
    settings: BenchSettings, prompt: int, completion: int, repeats: int, baseline: bool
) -> "Workload":
    from grail.bench.passes import Workload
    from grail.model.files import resolve_model

    device = settings.activate()
    folder = resolve_model(settings.train_model_id or DEFAULT_MODEL)
    return Workload(folder, device, prompt, completion, repeats, baseline)
