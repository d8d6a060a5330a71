"""A run: the model that it starts from, its data, and the policy that follows from them."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.weights import Weights
from grail.envs.base import Environment, defines_play
from grail.envs.data.pictures import Sight
from grail.envs.mix import Mix, read_mix
from grail.envs.own_grader import OwnGrader, require_taker
from grail.envs.registry import kind_of
from grail.envs.task import Task
from grail.generate.engine import Engine
from grail.generate.evaluate import CutShortError, evaluate
from grail.model.adapter import ADAPTER_WEIGHTS_FILE, Adapter, resolve_base
from grail.model.files import CONFIG_FILE, TOKENIZER_FILES, read_json, text_config
from grail.model.tokenizer import Tokenizer
from grail.model.vision import is_vision_model, takes_images
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Policy, Sampling, Tolerances
from grail.protocol.schema import describe
from grail.runtime.checksums import checksum
from grail.runtime.files import expand_home
from grail.telemetry.events import Events
from grail.trainer.config import RunConfig
from grail.trainer.market import market_of
from grail.trainer.policy_changes import kept_mix, names_all_data, settings_of
from grail.trainer.private_rows import keep_private_rows, open_private_rows
from grail.trainer.revision_choice import settled
from grail.window import WindowContext

log = logging.getLogger(__name__)


class _ModelUnknownError(Exception):
    """A table has images, and it is not yet known whether the model takes them."""


@dataclass(frozen=True)
class Run:
    """A run's config, with its origin settled, and its data."""

    config: RunConfig
    origin: str | int | None  # a model's name or folder, a window of ours, or the announced run
    announced_id: str | None = None  # of a run that goes on
    named_mix: Mix | None = None  # if the settings name all of it
    kept_mix: Mix | None = None  # if they do not, and the run goes on
    kept_demand: int | None = None  # of a run that goes on
    private_folder: Path | None = None  # where a trainer keeps the rows that it does not publish
    has_vision: bool = False  # if `on` has found that the model takes images
    # The operator's graders, which may be slow to load, by all that they were opened with.
    _equipped: dict[object, Environment] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, config: RunConfig, mix: Mix | None = None, offline: bool = False) -> "Run":
        """Settle the origin, and read the data now unless `going_on` could still supply some.

        `mix` is for a caller that has read it already. If `offline`, the hub is not asked whether
        the model takes images.
        """
        origin = _origin(config)
        settled(config, quiet=True)

        def sees() -> bool:
            if not isinstance(origin, str) or (offline and not expand_home(origin).is_dir()):
                raise _ModelUnknownError
            return is_vision_model(origin)

        if mix is None and names_all_data(config):
            with suppress(_ModelUnknownError):  # then the data is read after `on`
                mix = _read_mix(config, sees)
        return cls(RunConfig.of(config), origin, named_mix=mix)

    def on(self, folder: Path) -> "Run":
        """Return this run as a network trains the model in `folder`."""
        has_vision = takes_images(read_json(folder / CONFIG_FILE))
        return self if has_vision == self.has_vision else replace(self, has_vision=has_vision)

    def _sees(self) -> bool:
        return self.has_vision or (isinstance(self.origin, str) and is_vision_model(self.origin))

    def going_on(self, policy: Policy, folder: Path | None) -> "Run":
        """Return this run as it goes on from `policy`, keeping whatever of that was not set.

        `folder` holds the policy's published rows.
        """
        given = self.config.model_fields_set
        kept = {name: value for name, value in settings_of(policy).items() if name not in given}
        values: dict[str, Any] = dict(self.config) | kept
        if values["gen_max_tokens"] == policy.sampling.max_tokens:  # so its context need not grow
            given = given | {"trainer_max_length"}
        config = RunConfig.model_construct(given, **values)
        private = self.private_folder
        mix = None if self.named_mix else kept_mix(config, policy, folder, private, self._sees)
        demand = policy.market.demand if policy.market else None
        return replace(
            self, config=config, announced_id=policy.run_id, kept_mix=mix, kept_demand=demand
        )

    @cached_property
    def mix(self) -> Mix:
        """The environments and their data."""
        return self.named_mix or self.kept_mix or _read_mix(self.config, self._sees)

    @cached_property
    def published(self) -> Mix:
        """The mix as a network gets it. Its `datasets` have the whole rows too."""
        return self.mix if self._for_network(quiet=True).revision == 1 else self.mix.withheld()

    def _for_network(self, quiet: bool = False) -> RunConfig:
        return settled(self.config, self.config.env_id, quiet, self.has_vision)

    @cached_property
    def id(self) -> str:
        """Another origin starts a new run. A folder counts by its content, wherever it lies."""
        if self.announced_id:
            return self.announced_id
        return origin_id(self.origin)

    @cached_property
    def adapter(self) -> Adapter | None:
        """The adapter to go on from, if the origin is a PEFT folder."""
        return Adapter.find(self.origin)

    def side_files(self, folder: Path) -> dict[str, bytes]:
        """Return what is published beside the weights of the model in `folder`."""
        return self.model_files(folder) | self.published.files()

    def model_files(self, folder: Path) -> dict[str, bytes]:
        """Return those of them that are no data."""
        return model_files(folder, self.config.chat_template)

    def policy(self, folder: Path) -> Policy:
        """Return the policy for the model in `folder`, unless miners could not work under it."""
        return self.published_task(folder).policy

    def published_task(self, folder: Path) -> Task:
        """Open that policy's task, with its private columns and held-out rows."""
        return self._open(folder, self._for_network(), self.published)

    def task(self, folder: Path) -> Task:
        """Open the task for use on this machine alone, where nothing is private."""
        return self._open(folder, settled(self.config), self.mix)

    def require_publishable(self) -> None:
        """Raise `ConfigError` if no revision suits both our settings and our environments."""
        self._for_network(quiet=True)

    def keep_private_rows(self, earlier: Policy | None) -> None:
        """Store the private columns, and leave those of the policy that miners are still on."""
        if self.private_folder:
            specs = (*self.published.specs, *(earlier.envs if earlier else ()))
            keep_private_rows(self.private_folder, specs, self.published.datasets)

    def open_window(self, subnet: Subnet, feed: CheckpointFeed, window: int) -> WindowContext:
        """Open one of our windows for grading, even if it is under an earlier policy."""
        checkpoint = feed.for_window(window)
        datasets = {d: rows for d, rows in self.published.datasets.items() if rows.is_whole}
        for spec in checkpoint.manifest.policy.envs:
            if spec.private_digest and spec.private_digest not in datasets:
                datasets[spec.private_digest] = open_private_rows(self.private_folder, spec)
        context = WindowContext.on(subnet, checkpoint, window, datasets)
        return replace(context, task=self._with_graders(context.task))

    def _with_graders(self, task: Task) -> Task:
        envs, policy = dict(task.envs), task.policy
        for spec in policy.envs:
            if isinstance(env := envs[spec.key], OwnGrader):
                key = (spec, policy.thinking_mode, policy.answer_format)
                if key not in self._equipped or not self._equipped[key].data.is_whole:
                    env.equip(self.config)
                    self._equipped[key] = env
                envs[spec.key] = self._equipped[key]
        task = replace(task, envs=envs)
        task.start_graders()
        return task

    def _open(self, folder: Path, config: RunConfig, mix: Mix) -> Task:
        model, longest = text_config(read_json(folder / CONFIG_FILE)), config.trainer_max_length
        context = model.get("max_position_embeddings")
        context = min(longest, context) if isinstance(context, int) else longest
        has_agents = any(defines_play(kind_of(spec)) for spec in mix.specs)
        try:
            policy = Policy(
                run_id=self.id,
                revision=config.revision,
                market=market_of(config, model, self.kept_demand) if config.revision == 2 else None,
                proof=config.proof,
                envs=mix.specs,
                sampling=Sampling(
                    max_tokens=config.gen_max_tokens,
                    temperature=config.gen_temperature,
                    top_p=config.gen_top_p,
                    top_k=config.gen_top_k,
                    repetition_penalty=config.gen_repetition_penalty,
                ),
                context_length=context,
                episode=config.episode_limits(context) if has_agents else None,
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
        require_taker((spec.id for spec in policy.envs), config)
        task = self._with_graders(Task.open(policy, folder, mix.datasets))
        task.require_usable()
        return task

    def is_due_for_evaluation(self, windows: int) -> bool:
        """Return whether the model is evaluated after this many windows."""
        every = self.config.trainer_eval_windows
        return bool(every) and windows % every == 0

    def evaluate(
        self,
        engine: Engine,
        task: Task,
        step: int,
        events: Events,
        is_over: Callable[[], bool] = lambda: False,
    ) -> None:
        """Evaluate the engine's weights on held-out problems, and emit the result. Never raises."""
        problems, samples = self.config.trainer_eval_problems, self.config.trainer_eval_samples
        if all(env.size("held_out") == 0 for env in task.envs.values()):
            log.warning("step %d is not evaluated: no row is held out. Set GRAIL_ENV_DATA", step)
            return
        try:
            result = evaluate(engine, task, problems, samples, is_over=is_over)
        except CutShortError as error:
            remedy = "lower GRAIL_TRAINER_EVAL_PROBLEMS, or use grail eval on another GPU"
            log.warning("step %d is not evaluated, since %s: %s", step, error, remedy)
            return
        except Exception as error:  # noqa: BLE001 (no figure is worth the run, even out of memory)
            log.error("step %d is not evaluated: %r", step, error)
            return
        passes = {f"pass@{k}": share for k, share in result.pass_at.items()}
        events.emit("evaluated", step=step, mean_reward=result.mean_reward, **passes)


def origin_id(origin: str | int | None) -> str:
    """Return the id of a run that starts from this origin."""
    if not (isinstance(origin, str) and expand_home(origin).is_dir()):
        return tagged_hash("run", str(origin).lower()).hex()[:16]
    folder = resolve_base(origin)
    parts: list[bytes | str] = [(folder / n).read_bytes() for n in (CONFIG_FILE, "tokenizer.json")]
    if adapter := Adapter.find(origin):
        parts += [checksum(adapter.folder / ADAPTER_WEIGHTS_FILE), str(adapter.alpha)]
    return tagged_hash("run", Weights.open(folder).hash(), *parts).hex()[:16]


def model_files(folder: Path, chat_template: str) -> dict[str, bytes]:
    """Return the files that go beside the trained weights of the model in `folder`."""
    from grail.model.stored import read_config  # imports torch

    # The tokenizer's files keep their exact bytes, which the policy's digest covers.
    files = {n: (folder / n).read_bytes() for n in TOKENIZER_FILES if (folder / n).exists()}
    tokenizer = Tokenizer(folder, chat_template)
    files |= tokenizer.changed_files()
    files |= tokenizer.vision.processor_files(folder) if tokenizer.vision else {}
    config = read_config(folder) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    return files | {CONFIG_FILE: json.dumps(config, indent=2).encode()}


def _read_mix(config: RunConfig, sees: Sight) -> Mix:
    return read_mix(config.env_id, config.env_data, columns=config.env_columns, sees=sees)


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
