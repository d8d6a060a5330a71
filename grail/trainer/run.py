"""A run: the model that it starts from, its data, and the policy that follows from them."""

import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grail.checkpoint.weights import Weights
from grail.envs.mix import Mix, parse_choices, read_mix
from grail.envs.own_grader import equip
from grail.envs.registry import require_shared_grading
from grail.envs.task import Task
from grail.generate.engine import Engine
from grail.generate.evaluate import evaluate
from grail.model.files import CONFIG_FILE, TOKENIZER_FILES, read_json, resolve_model
from grail.model.tokenizer import Tokenizer
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Policy, Sampling, Tolerances
from grail.protocol.schema import describe
from grail.runtime.files import expand_home
from grail.telemetry.events import Events
from grail.trainer.config import RunConfig
from grail.trainer.market import market_of
from grail.trainer.policy_changes import kept_mix, names_all_data, settings_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run's config, with its origin settled, and its data."""

    config: RunConfig
    origin: str | int | None  # a model's name or folder, a window of ours, or the announced run
    announced_id: str | None = None  # of a run that goes on
    named_mix: Mix | None = None  # if the settings name all of it
    kept_mix: Mix | None = None  # if they do not, and the run goes on

    @classmethod
    def of(cls, config: RunConfig, mix: Mix | None = None) -> "Run":
        """Settle the origin, and read the data now unless `going_on` could still supply some.

        `mix` is for a caller that has read it already.
        """
        origin = _origin(config)
        if mix is None and names_all_data(config):
            mix = _read_mix(config)
        return cls(RunConfig.of(config), origin, named_mix=mix)

    def going_on(self, policy: Policy, folder: Path | None) -> "Run":
        """Return this run as it goes on from `policy`, keeping whatever of that was not set.

        `folder` holds the policy's published rows.
        """
        given = self.config.model_fields_set
        kept = {name: value for name, value in settings_of(policy).items() if name not in given}
        values: dict[str, Any] = dict(self.config) | kept
        config = RunConfig.model_construct(given, **values)
        mix = None if self.named_mix else kept_mix(config, policy, folder)
        return replace(self, config=config, announced_id=policy.run_id, kept_mix=mix)

    @cached_property
    def mix(self) -> Mix:
        """The environments and their data."""
        return self.named_mix or self.kept_mix or _read_mix(self.config)

    @cached_property
    def id(self) -> str:
        """Another origin starts a new run. A folder counts by its content, wherever it lies."""
        if self.announced_id:
            return self.announced_id
        if isinstance(self.origin, str) and expand_home(self.origin).is_dir():
            folder = resolve_model(self.origin)
            files = ((folder / name).read_bytes() for name in (CONFIG_FILE, "tokenizer.json"))
            return tagged_hash("run", Weights.open(folder).hash(), *files).hex()[:16]
        return tagged_hash("run", str(self.origin).lower()).hex()[:16]

    def side_files(self, folder: Path) -> dict[str, bytes]:
        """Return what is published beside the weights of the model in `folder`."""
        from grail.model.language_model import read_config  # imports torch

        # The tokenizer's files keep their exact bytes, which the policy's digest covers.
        files = {n: (folder / n).read_bytes() for n in TOKENIZER_FILES if (folder / n).exists()}
        files |= Tokenizer(folder, self.config.chat_template).changed_files()
        config = read_config(folder) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
        return files | self.mix.files() | {CONFIG_FILE: json.dumps(config, indent=2).encode()}

    def policy(self, folder: Path) -> Policy:
        """Return the policy for the model in `folder`, unless miners could not work under it."""
        self.require_publishable()
        return self.task(folder).policy

    def require_publishable(self) -> None:
        """Raise `ConfigError` if a network under our revision cannot use our environments."""
        kinds = (choice.kind for choice in parse_choices(self.config.env_id))
        require_shared_grading(kinds, self.config.revision)

    def task(self, folder: Path) -> Task:
        """Open that policy's task, with its held-out rows."""
        config, longest = self.config, self.config.trainer_max_length
        model = read_json(folder / CONFIG_FILE)
        context = model.get("max_position_embeddings")
        try:
            policy = Policy(
                run_id=self.id,
                revision=config.revision,
                market=market_of(config, model, 8) if config.revision == 2 else None,
                proof=config.proof,
                envs=self.mix.specs,
                sampling=Sampling(
                    max_tokens=config.gen_max_tokens,
                    temperature=config.gen_temperature,
                    top_p=config.gen_top_p,
                    top_k=config.gen_top_k,
                    repetition_penalty=config.gen_repetition_penalty,
                ),
                context_length=min(longest, context) if isinstance(context, int) else longest,
                thinking_mode=config.thinking_mode,
                tolerances=Tolerances(
                    margin=config.tolerance_margin,
                    mean_margin=config.tolerance_mean_margin,
                    sketch_error=config.tolerance_sketch_error,
                ),
                tokenizer_digest=Tokenizer(folder, config.chat_template).digest,
                answer_format=config.answer_format,
                system_prompt=config.system_prompt,
                chat_template=config.chat_template,
            )
        except ValidationError as error:
            raise ConfigError(describe(error)) from None
        task = Task.open(policy, folder, self.mix.datasets)
        equip(task.envs.values(), config)
        task.require_usable()
        return task

    def is_due_for_evaluation(self, windows: int) -> bool:
        """Return whether the model is evaluated after this many windows."""
        every = self.config.trainer_eval_windows
        return bool(every) and windows % every == 0

    def evaluate(self, engine: Engine, task: Task, step: int, events: Events) -> None:
        """Evaluate the engine's weights on held-out problems, and emit the result. Never raises."""
        problems, samples = self.config.trainer_eval_problems, self.config.trainer_eval_samples
        if all(env.size("held_out") == 0 for env in task.envs.values()):
            log.warning("step %d is not evaluated: no row is held out. Set GRAIL_ENV_DATA", step)
            return
        try:
            result = evaluate(engine, task, problems, samples)
        except Exception as error:  # noqa: BLE001 (no figure is worth the run, even out of memory)
            log.error("step %d is not evaluated: %r", step, error)
            return
        passes = {f"pass@{k}": share for k, share in result.pass_at.items()}
        events.emit("evaluated", step=step, mean_reward=result.mean_reward, **passes)


def _read_mix(config: RunConfig) -> Mix:
    return read_mix(config.env_id, config.env_data, columns=config.env_columns)


def _origin(config: RunConfig) -> str | int | None:
    mode, window = config.train_model_mode, config.train_checkpoint_window
    if mode == "latest":
        return None
    if mode != "hf" and window is not None:
        return window
    if mode == "window":
        raise ConfigError("no window: pass --from-window, or set GRAIL_TRAIN_CHECKPOINT_WINDOW")
    if config.train_model_id is None:
        raise ConfigError("no model: pass --model, or set GRAIL_TRAIN_MODEL_ID")
    return config.train_model_id
