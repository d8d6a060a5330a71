"""Training with a local engine, and no chain. A round stands in for a window."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from grail.envs.task import Task
from grail.generate.config import EngineConfig
from grail.generate.engine import Engine
from grail.generate.launch import open_engine
from grail.generate.rollouts import GroupRequest, generate_groups, grade_group
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_calls
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.seeds import Assignment
from grail.rl.advantages import is_useful, rewards_differ
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.limits import Limits, Stop
from grail.rl.trainer import Trainer
from grail.rl.workers import open_workers
from grail.runtime.files import exclusive
from grail.telemetry.events import EVENTS_FILE, Events
from grail.telemetry.logs import now_working_on
from grail.trainer.experiment import POLICY_FOLDER, Experiment
from grail.trainer.policy_changes import log_changes
from grail.trainer.run import Run

MODEL_FOLDER = "model"

_SNAPSHOTS = ".snapshots"
_FLAT_ROUNDS = 50  # in a row, before we give up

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
    with (
        exclusive(folder),
        open_events() as events,
        open_engine(engine, device, log_folder) as opened,
        open_workers(device, config.dist_nproc) as workers,
    ):
        trainer = Trainer(workers, config, limits, folder, events)
        OfflineLoop(run, trainer, opened, seed, folder).run()
    log.info("the model is in %s", folder / MODEL_FOLDER)


def sample_groups(
    engine: Engine, task: Task, assignment: Assignment, numbers: Iterable[int], step: int
) -> list[BufferedGroup]:
    """Generate and grade these groups, in order. They have no logprobs until `with_logprobs`."""
    requests = (GroupRequest.assigned(task, assignment, n, MAINNET.group_size) for n in numbers)
    groups = [
        BufferedGroup(
            grade_group(task, request.prompt, group),
            window=assignment.window,
            hotkey=assignment.hotkey,
            step=step,
            env=request.prompt.env,
            temperature=task.policy.sampling.temperature,
            max_tokens=task.policy.sampling.max_tokens,
        )
        for request, group in generate_groups(engine, task, requests)
    ]
    return sorted(groups, key=lambda entry: entry.group.number)


def with_logprobs(sampler: LanguageModel, task: Task, entry: BufferedGroup) -> BufferedGroup:
    """Add logprobs from our scoring pass, as on the network. They never come from an engine."""
    scores = iter(score_calls(sampler, entry.group.calls, task.policy.sampling))
    episodes = tuple(
        replace(e, calls=tuple(replace(c, logprobs=next(scores).logprobs.numpy()) for c in e.calls))
        for e in entry.group.episodes
    )
    return replace(entry, group=replace(entry.group, episodes=episodes))


class OfflineLoop:
    """Feeds a trainer round after round of groups that an engine draws from its weights."""

    def __init__(self, run: Run, trainer: Trainer, engine: Engine, seed: int, folder: Path) -> None:
        self._trainer, self._engine = trainer, engine
        self._seed, self._folder = seed, folder
        source, config = resolve_model(str(run.origin)), trainer.config
        if any(
            source.resolve().is_relative_to(folder.resolve() / name)
            for name in (MODEL_FOLDER, _SNAPSHOTS)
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
        self._run, self._task, self._side_files = run, run.task(source), run.side_files(source)
        policy = self._task.policy
        experiment = Experiment(first=earlier.first if earlier else policy, present=policy)
        run_id = experiment.id(seed, config)
        if saved and saved.run_id != run_id:
            unrecorded = ", or a policy that it has not recorded: give its first settings once, or"
            raise ConfigError(f"{other}{':' if earlier else unrecorded} use a new --dir")
        reference = resolve_model(config.ref_model_id) if config.ref_model_id else source
        trainer.start(run_id, source, reference if config.trainer_kl_coef else None)
        trainer.resume()
        (folder / EVENTS_FILE).touch()  # which marks the folder as a run's
        experiment.write(folder, run.mix.files())
        if earlier:
            log_changes(earlier.present, policy)
        self._sampler = LanguageModel(trainer.device)
        self._snapshots = folder / _SNAPSHOTS
        self._sampled_at: int | None = None
        shutil.rmtree(self._snapshots, ignore_errors=True)

    def run(self) -> None:
        """Train until a limit or a signal, and leave the weights in the folder `model`."""
        self._trainer.limits.run(self._train_forever, self._finish)

    def _train_forever(self) -> None:
        trainer, progress = self._trainer, self._trainer.progress
        flat, last_flat = 0, list[BufferedGroup]()
        while True:
            trainer.take_due_steps()
            number = (progress.window or 0) + 1
            now_working_on(number)
            self._update_sampler()
            if self._run.is_due_for_evaluation(number - 1):
                self._run.evaluate(self._engine, self._task, trainer.synced_step, trainer.events)
            trainer.add_groups(number, self._sample(number))
            # A running baseline also sees a difference between one round and the next.
            if rewards_differ(trainer.config.adv_estimator, last_flat + progress.buffer.entries):
                flat, last_flat = 0, []
            else:
                flat, last_flat = flat + 1, list(progress.buffer.entries)
            if flat == _FLAT_ROUNDS:
                nothing = f"in {flat} rounds no group had rewards that differ"
                if not progress.steps or flat == number:
                    raise ConfigError(f"{nothing}: use an easier task, or a stronger model")
                trainer.limits.request_stop(f"{nothing}, so there is no more to learn")

    def _finish(self, why: Stop) -> None:
        self._trainer.stop(why)
        model = self._write_snapshot()
        shutil.rmtree(self._folder / MODEL_FOLDER, ignore_errors=True)
        model.rename(self._folder / MODEL_FOLDER)
        shutil.rmtree(self._snapshots)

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
            self._sampler.load(folder)
            self._sampled_at = self._trainer.synced_step
            for old in older:
                shutil.rmtree(old)

    def _sample(self, number: int) -> list[BufferedGroup]:
        task, config, step = self._task, self._trainer.config, self._trainer.synced_step
        randomness = tagged_hash("offline", self._seed, number)
        assignment = Assignment("offline", number, randomness, "", self._engine.noise)
        numbers = range(config.groups_per_window)
        groups = sample_groups(self._engine, task, assignment, numbers, step)
        reward = fmean(reward for entry in groups for reward in entry.group.rewards)
        self._trainer.events.emit("sampled", window=number, step=step, reward=reward)
        useful = (entry for entry in groups if is_useful(config.adv_estimator, entry.group.rewards))
        return [with_logprobs(self._sampler, task, entry) for entry in useful]
