"""`grail eval`."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from grail.cli.options import (
    AnswerFormatFlag,
    ChatTemplate,
    ColumnsFlag,
    Config,
    Data,
    Device,
    EngineFlag,
    EngineUrls,
    Env,
    Grader,
    Json,
    Model,
    SystemPrompt,
    Thinking,
)
from grail.cli.settings import Settings, VerifySettings, load_settings
from grail.model.device import require_devices
from grail.protocol.errors import ConfigError

if TYPE_CHECKING:
    from grail.envs.task import Task
    from grail.generate.engine import Engine
    from grail.generate.evaluate import Evaluation
    from grail.generate.graded import Rollout

app = typer.Typer()

_BATCH_COMPLETIONS = 64

log = logging.getLogger(__name__)


@app.command("eval")
def run_eval(
    model: Model = None,
    env: Env = None,
    data: Data = None,
    columns: ColumnsFlag = None,
    grader: Grader = None,
    problems: Annotated[int, Option(min=1, max=100_000, help="At most this many.")] = 64,
    samples: Annotated[int, Option("--samples", "-k", min=1, max=1024, help="Of each.")] = 4,
    all_rows: Annotated[bool, Option("--all-rows", help="Not only the held-out ones.")] = False,
    temperature: Annotated[float | None, Option(help="[default: 0.7]")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest completion. [default: 2048]")
    ] = None,
    thinking_mode: Thinking = None,
    answer_format: AnswerFormatFlag = None,
    system_prompt: SystemPrompt = None,
    chat_template: ChatTemplate = None,
    show: Annotated[
        int, Option(min=0, max=10_000, metavar="N", help="Print N completions, with their grades.")
    ] = 0,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save all: JSON lines, or Parquet if *.parquet.")
    ] = None,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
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
        env_columns=columns,
        grader=grader,
        gen_temperature=temperature,
        gen_max_tokens=max_tokens,
        thinking_mode=thinking_mode,
        answer_format=answer_format,
        system_prompt=system_prompt,
        chat_template=chat_template,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
        device=device,
    )
    if settings.train_model_id is None:
        raise ConfigError("no model: pass --model")
    from grail.envs.mix import read_mix
    from grail.model.files import resolve_model
    from grail.model.vision import is_vision_model
    from grail.ops.outputs import EXPORT, checked_output

    # These can fail, and should before torch has loaded.
    output = checked_output(output, EXPORT) if output else None
    require_devices([settings.device])  # before the hub is asked
    sees = partial(is_vision_model, settings.train_model_id)
    mix = read_mix(settings.env_id, settings.env_data, all_rows, settings.env_columns, sees)
    folder = resolve_model(settings.train_model_id).absolute()

    from grail.trainer.run import Run

    task = Run.of(settings, mix).task(folder)
    on_server = bool(engine_url) or bool(engine and settings.pipeline_backend != "torch")
    if not (engine or engine_url) and (
        settings.pipeline_url or settings.pipeline_backend not in (None, "torch")
    ):
        log.warning("eval uses the torch engine: for the server in your settings, pass --engine")
    with _open_engine(settings, on_server, folder, task, samples) as opened:
        opened.load(folder, task.policy.context_length)
        result, shown = _evaluate(opened, task, problems, samples, show, output)
    for rollout in shown:
        file = sys.stderr if as_json else sys.stdout
        print(*rollout.lines(shades=file.isatty()), "", sep="\n", file=file)
    if as_json:
        sources = [spec.model_dump() for spec in mix.specs]
        print(json.dumps({"model": settings.train_model_id, "envs": sources, **asdict(result)}))
        return
    for name, row in {**result.by_env, **({"all": result} if len(mix.specs) > 1 else {})}.items():
        passes = "  ".join(f"pass@{k} {share:.3f}" for k, share in row.pass_at.items())
        scores = f"mean reward {row.mean_reward:.3f}  {passes}"
        left_out = f"  ({row.too_long} rows too long)" if row.too_long else ""
        print(f"{name}: {row.problems} problems  {scores}{left_out}")


@contextmanager
def _open_engine(
    settings: Settings, on_server: bool, folder: Path, task: "Task", samples: int
) -> Iterator["Engine"]:
    """Only a flag picks a server: the settings may name a miner's, whose weights we would swap."""
    from grail.generate.admission import admit
    from grail.generate.launch import open_engine
    from grail.generate.torch_engine import TorchEngine
    from grail.memory.roles import groups_that_fit
    from grail.memory.sizes import Shape, Work
    from grail.model.language_model import LanguageModel

    if on_server:
        with open_engine(settings, settings, settings.cache_dir) as engine:
            yield engine
    else:
        device, work = settings.activate(), replace(Work.of(task.policy), episodes=samples)
        most = _BATCH_COMPLETIONS // samples
        groups = groups_that_fit(Shape.of_folder(folder), device, work, most)
        admit(folder)
        yield TorchEngine(LanguageModel(device), groups)


def _evaluate(
    engine: "Engine", task: "Task", problems: int, samples: int, show: int, output: Path | None
) -> tuple["Evaluation", list["Rollout"]]:
    """Evaluate under a progress bar. Also returns `show` rollouts, spread over the problems."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from grail.generate.diagnosis import EXAMINED_GROUPS, warn_if_unrewarded
    from grail.generate.evaluate import evaluate
    from grail.generate.graded import GradedGroup
    from grail.ops.rollout_files import rollout_writer

    first: list[GradedGroup] = []
    grades: set[tuple[float, bool]] = set()  # until two differ

    def on_group(graded: GradedGroup) -> None:
        if len(grades) < 2:
            grades.update((grade.reward, grade.success) for grade in graded.grades)
        if graded.group.number < max(show, EXAMINED_GROUPS):
            first.append(graded)
        if write:
            write(graded.rollouts())

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with ExitStack() as stack:
        write = stack.enter_context(rollout_writer(output, prefers_json=True)) if output else None
        progress = stack.enter_context(Progress(*columns, console=Console(stderr=True)))
        bar = progress.add_task("evaluating", total=None)

        def advance(done: int, total: int) -> None:
            progress.update(bar, completed=done, total=total)

        result = evaluate(engine, task, problems, samples, advance, on_group)
    first.sort(key=lambda graded: graded.group.number)
    if len(grades) == 1:
        warn_if_unrewarded(first, "in this evaluation")
    rollouts = (rollout for graded in first[:show] for rollout in graded.rollouts())
    return result, sorted(rollouts, key=lambda rollout: rollout.slot)[:show]
