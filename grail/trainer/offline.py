"""Training with a local engine, and no chain. A round stands in for a window."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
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
from grail.generate.server_engine import ServerEngine
from grail.memory.roles import Training
from grail.model.adapter import resolve_base
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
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
from grail.trainer.folder import leave_model, require_free, require_outside
from grail.trainer.policy_changes import log_changes
from grail.trainer.rounds import Round, Rounds
from grail.trainer.run import Run
from grail.trainer.sampler import CollectiveSampler, RoundAhead, Sampler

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
    if run.config.trainer_overlap:
        _require_room_to_overlap(config)
    if not isinstance(run.origin, str):
        raise ConfigError(
            "offline nothing is published: export a checkpoint, and pass it as --model"
        )
    require_free(folder, bool(config.lora_rank or run.adapter))
    started = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # by torchrun, on GPUs of its choice
    asked = fixed_ranks(config, folder)
    plan = EnginePlan.of(engine, device).beside(started or asked, may_move=not started)
    if run.config.trainer_weight_sync == "collective":
        plan = plan.with_collectives()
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


def _require_room_to_overlap(config: TrainConfig) -> None:
    """A round that is drawn ahead waits through the steps of the one before, and then its own."""
    if (
        oldest := 2 * config.trainer_steps_per_window + config.sync_interval - 2
    ) > config.max_staleness:
        raise ConfigError(
            f"under GRAIL_TRAINER_OVERLAP groups are up to {oldest} steps stale: raise "
            f"GRAIL_TRAINER_MAX_STALENESS from {config.max_staleness} to that, or do not overlap"
        )


def sample_groups(
    engine: Engine,
    task: Task,
    assignment: Assignment,
    numbers: Iterable[int],
    is_over: Callable[[], bool] = lambda: False,
) -> list[GradedGroup]:
    """Generate and grade these groups, in order."""
    size = revision_for("mainnet", task.policy.revision).constants_for(task.policy).group_size
    requests = (GroupRequest.assigned(task, assignment, n, size) for n in numbers)
    groups = generate_groups(engine, task, requests, is_over)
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
        require_outside(folder, bool(config.lora_rank), source, run.adapter)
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
        overlaps = run.config.trainer_overlap
        training = training.offline(engine_groups, self._scores_rounds, overlaps)
        training.require(trainer.workers)
        admit_all(source, used, teacher)
        trainer.start(run_id, source, used, teacher=teacher, adapter=run.adapter)
        trainer.resume()
        (folder / EVENTS_FILE).touch()  # which marks the folder as a run's
        experiment.write(folder, run.mix)
        log_changes(earlier.present if earlier else experiment.first, policy)
        self._snapshots = folder / SNAPSHOTS_FOLDER
        self._ahead: RoundAhead | None = None
        self._is_finished = False  # rather than stopped by a clock or a signal
        shutil.rmtree(self._snapshots, ignore_errors=True)
        self._sampler = Sampler(trainer, engine, self._snapshots, self._side_files, overlaps)
        if run.config.trainer_weight_sync == "collective" and isinstance(engine, ServerEngine):
            self._sampler = CollectiveSampler(
                trainer, engine, self._snapshots, self._side_files, source
            )

    def run(self) -> None:
        """Train until a limit or a signal, and leave the weights in the folder `model`.

        They are then evaluated, unless time is short.
        """
        trainer = self._trainer
        try:
            try:
                trainer.limits.run(self._train_forever, self._finish)
            finally:
                if self._ahead:
                    self._ahead.close()
            evaluated = [event.get("step") for event in trainer.events.read("evaluated")]
            is_due = self._is_finished and self._run.config.trainer_eval_windows
            if is_due and evaluated[-1:] != [trainer.synced_step]:
                self._sampler.update(self._task.policy.context_length)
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
            sampled = self._ahead.result() if self._ahead else self._prepare(number)()
            step, reward = self._sampler.step, fmean(r for each in sampled for r in each.rewards)
            trainer.events.emit("sampled", window=number, step=step, reward=reward)
            if self._run.config.trainer_overlap:
                self._sampler.scorer_of(step)  # before the engine's weights move on
                self._ahead = RoundAhead(self._prepare(number + 1))
            if flat % _EXPLAIN_EVERY == 0 and trainer.config.trainer_objective != "distill":
                warn_if_unrewarded(sampled, f"in round {number}")
            trainer.add_groups(number, self._keep(number, step, sampled))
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
        if self._ahead:  # a resumed run draws that round again
            self._ahead.cancel()
        progress = self._trainer.progress
        if progress.window and not all(entry.is_scored for entry in progress.buffer.entries):
            # A save holds only scored groups. The round's seed draws these again.
            progress.buffer.entries.clear()
            progress.window, progress.due = progress.window - 1, 0
        self._trainer.stop(why)
        leave_model(self._trainer, self._folder, self._side_files, str(self._run.origin))

    def _prepare(self, number: int) -> Callable[..., list[GradedGroup]]:
        """Give the engine the newest weights, and evaluate if that is due. Returns what draws."""
        self._sampler.update(self._task.policy.context_length)
        if self._scores_rounds and not self._run.config.trainer_overlap:
            self._sampler.scorer_of(self._sampler.step)  # which lets go of the older weights
        if self._run.is_due_for_evaluation(number - 1):
            self._evaluate()
        randomness = tagged_hash("offline", self._seed, number)
        assignment = Assignment(_HOTKEY, number, randomness, "", self._engine.noise)
        numbers = range(self._trainer.config.groups_per_window)
        return partial(sample_groups, self._engine, self._task, assignment, numbers)

    @property
    def _scores_rounds(self) -> bool:
        """Whether rounds need scoring, since weights that did not draw them may learn from them."""
        config = self._trainer.config
        return (
            self._run.config.trainer_score_rounds
            or self._run.config.trainer_overlap
            or config.is_diloco
            or bool(config.lora_rank)  # the engine has the adapter merged, and so rounded
            or max(config.trainer_steps_per_window, config.trainer_max_uses) > 1
            # In fp32 the learner computes with its masters, and the engine has their rounding.
            or self._trainer.device.torch_dtype != torch.bfloat16
        )

    def _keep(self, number: int, step: int, groups: Sequence[GradedGroup]) -> list[BufferedGroup]:
        """Store a round's rollouts, and return its useful groups. Only those may be scored."""
        trainer, useful, kept = self._trainer, [], list[Rollout]()
        # A save from other settings may have left groups, which would share the step.
        skips_scoring = not (self._scores_rounds or trainer.progress.buffer.entries)
        for graded in groups:
            rollouts = graded.rollouts(window=number)
            has_use = is_useful_by_role(trainer.config.needed_estimator, graded.for_training())
            if has_use and skips_scoring:
                useful.append(to_buffer(graded, None, number, step))
            elif has_use:
                scorer = self._sampler.scorer_of(step)
                scores = score_calls(scorer, graded.group.calls, self._task.policy.sampling)
                useful.append(to_buffer(graded, scores, number, step))
                raw = _by_slot(graded, [*map(raw_logprobs, scores)])
                rollouts = [
                    r.with_logprobs(own.tolist()) for r, own in zip(rollouts, raw, strict=True)
                ]
            kept += rollouts
        Rounds(self._folder).keep(Round(number=number, rollouts=kept))
        return useful
