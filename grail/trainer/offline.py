"""Training with a local engine, and no chain. A round stands in for a window."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from grail.envs.task import Task
from grail.generate.admission import admit_all
from grail.generate.config import EngineConfig
from grail.generate.diagnosis import warn_if_unrewarded
from grail.generate.engine import Engine
from grail.generate.graded import GradedGroup, Rollout
from grail.generate.launch import EnginePlan
from grail.generate.rollouts import GroupRequest, generate_groups
from grail.memory.roles import Training
from grail.model.adapter import resolve_base
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores, score_calls
from grail.proof.base import raw_logprobs
from grail.protocol.episode import Floats
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.revision import revision_for
from grail.protocol.seeds import Assignment
from grail.rl.advantages import is_useful_by_role, rewards_differ
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.limits import Limits, Stop
from grail.rl.lora import going_on_from
from grail.rl.teacher import resolve_teacher
from grail.rl.trainer import Trainer, fixed_ranks, rank_count
from grail.rl.workers import open_workers
from grail.runtime.files import exclusive
from grail.telemetry.events import EVENTS_FILE, Events
from grail.telemetry.logs import now_working_on
from grail.trainer.experiment import MODEL_FOLDER, POLICY_FOLDER, SNAPSHOTS_FOLDER, Experiment
from grail.trainer.policy_changes import log_changes
from grail.trainer.rounds import Round, Rounds
from grail.trainer.run import Run

_HOTKEY = "offline"
_FLAT_ROUNDS = 50  # in a row, before we give up
_EXPLAIN_EVERY = 10  # of those

log = logging.getLogger(__name__)


def run_offline(
    run: Run,
    config: TrainConfig,
    device: DeviceConfig,
    engine: EngineConfig,
    limits: Limits,
    folder: Path,
    seed: int,
    open_events: Callable[[], AbstractContextManager[Events]],
    log_folder: Path,
) -> None:
    """Start the engine and the ranks, and train in `folder` until a limit or a signal.

    A server that we launch writes its log to `log_folder`.
    """
    TrainConfig.of(config).check()
    if not isinstance(run.origin, str):
        raise ConfigError(
            "offline nothing is published: export a checkpoint, and pass it as --model"
        )
    for name in (MODEL_FOLDER, POLICY_FOLDER):
        if (folder / name).exists() and not (folder / EVENTS_FILE).exists():
            raise ConfigError(f"{folder} has a {name} that no run wrote: use another --dir")
    started = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # by torchrun, on GPUs of its choice
    asked = fixed_ranks(config, folder)
    plan = EnginePlan.of(engine, device).beside(started or asked, may_move=not started)
    ranks = plan.own_gpus or rank_count(config, device, folder)
    engine_groups = engine.miner_batch_groups if plan.name == "torch" else 0
    with (
        exclusive(folder),
        open_events() as events,
        closing(plan.open(log_folder)) as opened,
        open_workers(plan.device, ranks) as workers,
    ):
        trainer = Trainer(workers, config, limits, folder, events)
        OfflineLoop(run, trainer, opened, seed, folder, engine_groups).run()
    log.info("the model is in %s", folder / MODEL_FOLDER)


def sample_groups(
    engine: Engine, task: Task, assignment: Assignment, numbers: Iterable[int]
) -> list[GradedGroup]:
    """Generate and grade these groups, in order."""
    size = revision_for("mainnet", task.policy.revision).constants_for(task.policy).group_size
    requests = (GroupRequest.assigned(task, assignment, n, size) for n in numbers)
    groups = generate_groups(engine, task, requests)
    graded = [GradedGroup.of(task, request.prompt, group) for request, group in groups]
    return sorted(graded, key=lambda each: each.group.number)


def to_buffer(
    graded: GradedGroup, scores: Sequence[Scores] | None, window: int, step: int
) -> BufferedGroup:
    """Add the rewards, and any logprobs from our scoring pass. They never come from an engine."""
    sampling = graded.task.policy.sampling
    logprobs = _by_slot(graded, [each.logprobs.numpy() for each in scores]) if scores else None
    return BufferedGroup(
        graded.for_training(logprobs),
        window=window,
        hotkey=_HOTKEY,
        step=step,
        env=graded.prompt.env,
        temperature=sampling.temperature,
        max_tokens=sampling.max_tokens,
    )


def _by_slot(graded: GradedGroup, by_call: Sequence[Floats]) -> list[Floats]:
    """Join the values of each episode's calls."""
    values = iter(by_call)
    return [np.concatenate([next(values) for _ in e.calls]) for e in graded.group.episodes]


class OfflineLoop:
    """Feeds a trainer round after round of groups that an engine draws from its weights."""

    _snapshot: Path  # the weights that the engine has, from the first round on

    def __init__(
        self,
        run: Run,
        trainer: Trainer,
        engine: Engine,
        seed: int,
        folder: Path,
        engine_groups: int = 0,
    ) -> None:
        """Plan the memory, with an embedded engine's of `engine_groups`, and start or resume."""
        self._trainer, self._engine = trainer, engine
        self._seed, self._folder = seed, folder
        source = resolve_base(str(run.origin))
        config = trainer.config = going_on_from(run.adapter, trainer.config)
        if any(
            source.resolve().is_relative_to(folder.resolve() / name)
            for name in (MODEL_FOLDER, SNAPSHOTS_FOLDER)
        ):
            raise ConfigError(f"the run would replace its own model, {source}: use another --dir")
        saved, other = (
            trainer.saved(),
            f"{folder} holds a run with another model, objective or seed",
        )
        if earlier := Experiment.read(folder) if saved else None:
            if earlier.first.run_id != run.id:
                raise ConfigError(f"{other}: use a new --dir")
            run = run.going_on(earlier.present, folder / POLICY_FOLDER)
        self._run, self._task = run, run.task(source)
        self._side_files = run.model_files(source)
        policy = self._task.policy
        experiment = Experiment(first=earlier.first if earlier else policy, present=policy)
        if saved and not earlier:
            experiment = experiment.as_begun(saved.run_id, seed, config, folder)
        run_id = experiment.id(seed, config)
        if saved and saved.run_id != run_id:
            unrecorded = ", or a policy that it has not recorded: give its first settings once, or"
            raise ConfigError(f"{other}{':' if earlier else unrecorded} use a new --dir")
        reference = resolve_model(config.ref_model_id) if config.ref_model_id else source
        used = reference if config.trainer_kl_coef else None
        teacher = resolve_teacher(config, source, policy.context_length)
        samples = run.config.evaluated_samples
        training = Training.of(trainer, policy, source, used, samples, teacher)
        training.offline(engine_groups, self._scores_rounds).require(trainer.workers)
        admit_all(source, used, teacher)
        trainer.start(run_id, source, used, teacher=teacher, adapter=run.adapter)
        trainer.resume()
        (folder / EVENTS_FILE).touch()  # which marks the folder as a run's
        experiment.write(folder, run.mix)
        log_changes(earlier.present if earlier else experiment.first, policy)
        self._sampler = LanguageModel(trainer.device)
        self._snapshots = folder / SNAPSHOTS_FOLDER
        self._sampled_at: int | None = None
        self._is_finished = False  # rather than stopped by a clock or a signal
        shutil.rmtree(self._snapshots, ignore_errors=True)

    def run(self) -> None:
        """Train until a limit or a signal, and leave the weights in the folder `model`.

        They are then evaluated, unless time is short.
        """
        trainer = self._trainer
        try:
            trainer.limits.run(self._train_forever, self._finish)
            evaluated = [event.get("step") for event in trainer.events.read("evaluated")]
            is_due = self._is_finished and self._run.config.trainer_eval_windows
            if is_due and evaluated[-1:] != [trainer.synced_step]:
                self._update_sampler()
                self._evaluate()
        finally:
            shutil.rmtree(self._snapshots, ignore_errors=True)

    def _evaluate(self) -> None:
        trainer = self._trainer
        self._run.evaluate(self._engine, self._task, trainer.synced_step, trainer.events)

    def _train_forever(self) -> None:
        trainer, progress = self._trainer, self._trainer.progress
        flat, last_flat = 0, list[BufferedGroup]()
        while True:
            trainer.take_due_steps()
            number = (progress.window or 0) + 1
            now_working_on(number)
            self._update_sampler()
            if self._run.is_due_for_evaluation(number - 1):
                self._evaluate()
            sampled = self._sample(number)
            if flat % _EXPLAIN_EVERY == 0 and trainer.config.trainer_objective != "distill":
                warn_if_unrewarded(sampled, f"in round {number}")
            trainer.add_groups(number, self._keep(number, sampled))
            # A running baseline also sees a difference between one round and the next.
            estimator = trainer.config.needed_estimator
            if not estimator or rewards_differ(estimator, last_flat + progress.buffer.entries):
                flat, last_flat = 0, []
            else:
                flat, last_flat = flat + 1, list(progress.buffer.entries)
            if flat == _FLAT_ROUNDS:
                nothing = f"in {flat} rounds no group had rewards that differ"
                if not progress.steps or flat == number:
                    raise ConfigError(f"{nothing}: use an easier task, or a stronger model")
                self._is_finished = True
                trainer.limits.request_stop(f"{nothing}, so there is no more to learn")

    def _finish(self, why: Stop) -> None:
        self._is_finished |= why.is_finished
        progress = self._trainer.progress
        if progress.window and not all(entry.is_scored for entry in progress.buffer.entries):
            # A save holds only scored groups. The round's seed draws these again.
            progress.buffer.entries.clear()
            progress.window, progress.due = progress.window - 1, 0
        self._trainer.stop(why)
        model = self._write_snapshot()
        shutil.rmtree(self._folder / MODEL_FOLDER, ignore_errors=True)
        model.rename(self._folder / MODEL_FOLDER)

    def _write_snapshot(self) -> Path:
        """Write the model under a new name each time, since engines know weights by their path."""
        self._snapshots.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._snapshots))
        self._trainer.write_model(self._side_files, folder)
        return folder

    def _update_sampler(self) -> None:
        if self._sampled_at != self._trainer.synced_step:
            older, folder = list(self._snapshots.glob("*")), self._write_snapshot()
            self._engine.load(folder, self._task.policy.context_length)
            self._snapshot, self._sampled_at = folder, self._trainer.synced_step
            for old in older:
                shutil.rmtree(old)

    def _sample(self, number: int) -> list[GradedGroup]:
        trainer, randomness = self._trainer, tagged_hash("offline", self._seed, number)
        assignment = Assignment(_HOTKEY, number, randomness, "", self._engine.noise)
        numbers = range(trainer.config.groups_per_window)
        groups = sample_groups(self._engine, self._task, assignment, numbers)
        reward = fmean(reward for graded in groups for reward in graded.rewards)
        trainer.events.emit("sampled", window=number, step=trainer.synced_step, reward=reward)
        return groups

    @property
    def _scores_rounds(self) -> bool:
        """Whether rounds need scoring, since weights that did not draw them may learn from them."""
        config = self._trainer.config
        return (
            self._run.config.trainer_score_rounds
            or config.is_diloco
            or bool(config.lora_rank)  # the engine has the adapter merged, and so rounded
            or max(config.trainer_steps_per_window, config.trainer_max_uses) > 1
            # In fp32 the learner computes with its masters, and the engine has their rounding.
            or self._trainer.device.torch_dtype != torch.bfloat16
        )

    def _keep(self, number: int, groups: Sequence[GradedGroup]) -> list[BufferedGroup]:
        """Store a round's rollouts, and return its useful groups. Only those may be scored."""
        trainer, useful, kept = self._trainer, [], list[Rollout]()
        # A save from other settings may have left groups, which would share the step.
        skips_scoring = not (self._scores_rounds or trainer.progress.buffer.entries)
        for graded in groups:
            rollouts = graded.rollouts(window=number)
            has_use = is_useful_by_role(trainer.config.needed_estimator, graded.for_training())
            if has_use and skips_scoring:
                useful.append(to_buffer(graded, None, number, trainer.synced_step))
            elif has_use:
                self._sampler.load(self._snapshot)
                scores = score_calls(self._sampler, graded.group.calls, self._task.policy.sampling)
                useful.append(to_buffer(graded, scores, number, trainer.synced_step))
                raw = _by_slot(graded, [*map(raw_logprobs, scores)])
                rollouts = [
                    r.with_logprobs(own.tolist()) for r, own in zip(rollouts, raw, strict=True)
                ]
            kept += rollouts
        Rounds(self._folder).keep(Round(number=number, rollouts=kept))
        return useful
