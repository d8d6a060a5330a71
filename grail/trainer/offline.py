"""The same training with a local engine, and no chain. A round stands in for a window."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from grail.envs.task import Task
from grail.generate.engine import Engine
from grail.generate.groups import Draft, assigned_order, generate_groups
from grail.model.files import resolve_model
from grail.model.language_model import LanguageModel
from grail.model.scoring import Replay, score_group
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.seeds import Assignment
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.trainer.group import TrainingGroup
from grail.trainer.limits import Stop
from grail.trainer.recipe import Recipe
from grail.trainer.training import Training

MODEL_FOLDER = "model"

_SNAPSHOTS = ".snapshots"
_FLAT_ROUNDS = 50  # in a row, before we give up


def training_group(
    sampler: LanguageModel, draft: Draft, assignment: Assignment, step: int
) -> TrainingGroup:
    """Logprobs come from our scoring pass, as they do on the network, and never from an engine."""
    sampling, prompt = draft.task.policy.sampling, draft.order.prompt
    replay = Replay(None, sampling.temperature, assignment.noise)
    scored = score_group(sampler, prompt.tokens, draft.completions, replay)
    return TrainingGroup(
        window=assignment.window,
        hotkey=assignment.hotkey,
        number=draft.order.number,
        sampled_at=step,
        env=prompt.env,
        temperature=sampling.temperature,
        max_tokens=sampling.max_tokens,
        prompt=prompt.tokens.tolist(),
        completions=[tokens.tolist() for tokens in draft.completions],
        rewards=[grade.reward for grade in draft.grades],
        sampling_logprobs=[
            s.sampling_logprobs.tolist() for s in scored if s.sampling_logprobs is not None
        ],
    )


class OfflineTrainer:
    def __init__(
        self,
        training: Training,
        recipe: Recipe,
        engine: Engine,
        seed: int,
        folder: Path,
        events: Events,
    ) -> None:
        self._training, self._engine, self._seed = training, engine, seed
        self._folder, self._events = folder, events
        source, method = resolve_model(str(recipe.origin)), training.method
        self._task = Task.open(recipe.policy(source, MAINNET.revision), source)
        self._side_files = recipe.side_files(source)
        if any(
            source.resolve().is_relative_to(folder.resolve() / n)
            for n in (MODEL_FOLDER, _SNAPSHOTS)
        ):
            raise ConfigError(f"the run would replace its own model, {source}: use another --dir")
        # All that makes two experiments different ones. Sizes and rates may change on the way.
        trial = (seed, method.objective, method.estimator, self._task.policy.model_dump_json())
        run_id = tagged_hash("offline-run", *trial).hex()[:16]
        if (saved := training.saved()) and saved.run_id != run_id:
            raise ConfigError(
                f"{folder} holds a run with another model, task, objective or seed: use a new --dir"
            )
        reference = resolve_model(method.reference) if method.reference else source
        training.start(run_id, source, reference if method.kl_coef else None)
        training.resume()
        self._sampler = LanguageModel(training.placement)
        self._snapshots = folder / _SNAPSHOTS
        self._sampled_at: int | None = None
        shutil.rmtree(self._snapshots, ignore_errors=True)

    def run(self) -> None:
        """Until a limit or a signal. Then the weights are left in the folder `model`."""
        training, flat = self._training, 0
        with training.limits.watching():
            try:
                while True:
                    training.take_due_steps()
                    number = (training.progress.window or 0) + 1
                    now_working_on(number)
                    self._update_sampler()
                    if training.is_due_for_evaluation(number - 1):
                        training.evaluate(self._engine, self._task, training.agreed_step)
                    training.take_in(number, list(self._sample(number)))
                    flat = 0 if training.progress.buffer.entries else flat + 1
                    if flat == _FLAT_ROUNDS:
                        nothing = f"in {flat} rounds no group had rewards that differ"
                        if not training.progress.steps:
                            raise ConfigError(f"{nothing}: use an easier task, or a stronger model")
                        training.limits.request_stop(f"{nothing}, so there is no more to learn")
            except Stop as why:
                training.stop(why)
                model = self._write()
                shutil.rmtree(self._folder / MODEL_FOLDER, ignore_errors=True)
                model.rename(self._folder / MODEL_FOLDER)
                shutil.rmtree(self._snapshots)

    def _write(self) -> Path:
        """Under a new name each time, since engines know weights by their path."""
        self._snapshots.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._snapshots))
        self._training.write_model(self._side_files, folder)
        return folder

    def _update_sampler(self) -> None:
        if self._sampled_at != self._training.agreed_step:
            older, folder = list(self._snapshots.glob("*")), self._write()
            self._engine.load(folder, self._task.policy.context_length)
            self._sampler.load(folder)
            self._sampled_at = self._training.agreed_step
            for old in older:
                shutil.rmtree(old)

    def _sample(self, number: int) -> Iterator[TrainingGroup]:
        task, method = self._task, self._training.method
        randomness = tagged_hash("offline", self._seed, number)
        assignment = Assignment("offline", number, randomness, "", self._engine.noise, "v6")
        orders = (
            assigned_order(task, assignment, group, MAINNET.group_size)
            for group in range(method.groups_per_step * method.steps_per_window)
        )
        drafts = sorted(generate_groups(self._engine, task, orders), key=lambda d: d.order.number)
        reward = fmean(grade.reward for draft in drafts for grade in draft.grades)
        self._events.emit("sampled", window=number, step=self._sampled_at, reward=reward)
        for draft in drafts:
            if len({grade.reward for grade in draft.grades}) > 1:
                yield training_group(self._sampler, draft, assignment, self._training.agreed_step)
