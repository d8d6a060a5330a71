"""Supervised fine-tuning on chats, with the learner, limits and saves of RL.

On unscored tokens with an advantage of 1, `cispo`'s loss is the cross-entropy.
"""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from grail.generate.admission import admit
from grail.memory.roles import Training
from grail.memory.sizes import Shape, Work
from grail.model.adapter import Adapter, resolve_base
from grail.model.device import DeviceConfig
from grail.model.files import CONFIG_FILE, read_json, text_config
from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import Episode, Group
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import shuffled, tagged_hash
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.limits import Limits, Stop
from grail.rl.lora import going_on_from
from grail.rl.trainer import Trainer, rank_count
from grail.rl.workers import open_workers
from grail.runtime.files import exclusive
from grail.telemetry.events import EVENTS_FILE, Events
from grail.trainer.chats import ChatReader, digest
from grail.trainer.config import PolicyConfig
from grail.trainer.experiment import MODEL_FOLDER, SNAPSHOTS_FOLDER
from grail.trainer.folder import leave_model, require_free, require_outside
from grail.trainer.run import model_files, origin_id

# What a file of settings may have for RL, and what it is here.
_SUPERVISED = {
    "trainer_objective": "cispo",
    "trainer_kl_coef": 0,
    "trainer_kl_target": None,
    "trainer_entropy_coef": 0,
    "teacher_model_id": None,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SftRun:
    """A model, and the chats that it is to learn."""

    origin: str
    chats: Sequence[Episode]
    chat_template: str
    epochs: int
    seed: int

    @classmethod
    def of(
        cls,
        origin: str,
        paths: Sequence[Path],
        policy: PolicyConfig,
        epochs: int = 1,
        seed: int = 0,
        min_reward: float | None = None,
        columns: str = "",
    ) -> "SftRun":
        """Read and tokenize the chats, under the template and the thinking mode of `policy`."""
        source, longest = resolve_base(origin), policy.trainer_max_length
        context = text_config(read_json(source / CONFIG_FILE))["max_position_embeddings"]
        reader = ChatReader(
            Tokenizer(source, policy.chat_template),
            policy.thinking_mode,
            min(longest, context),
            policy.system_prompt,
            min_reward,
            columns,
        )
        return cls(origin, reader.read(paths), policy.chat_template, epochs, seed)

    @property
    def id(self) -> str:
        """Hash all that a resumed run must share. Epochs, sizes and rates may change."""
        return tagged_hash("sft", origin_id(self.origin), digest(self.chats), self.seed).hex()[:16]

    def batch(self, seen: int, size: int) -> list[Episode]:
        """Return the chats that follow `seen` others. Each epoch has an order of its own."""
        count = len(self.chats)
        places = (divmod(n, count) for n in range(seen, min(seen + size, self.epochs * count)))
        return [self.chats[_order(count, self.seed, epoch)[index]] for epoch, index in places]


def run_sft(
    run: SftRun,
    config: TrainConfig,
    device: DeviceConfig,
    limits: Limits,
    folder: Path,
    open_events: Callable[[], AbstractContextManager[Events]],
) -> None:
    """Start the ranks, and train in `folder` until the epochs end, or a limit or a signal."""
    config = _supervised(run, TrainConfig.of(config))
    config.check()
    require_free(folder, bool(config.lora_rank))
    with (
        exclusive(folder),
        open_events() as events,
        open_workers(device, rank_count(config, device, folder)) as workers,
    ):
        SftLoop(run, Trainer(workers, config, limits, folder, events), folder).run()
    log.info("the model is in %s", folder / MODEL_FOLDER)


class SftLoop:
    """Feeds a trainer batches of chats. Its progress's `window` counts the chats that it took."""

    def __init__(self, run: SftRun, trainer: Trainer, folder: Path) -> None:
        """Plan the memory, and start or resume."""
        self._run, self._trainer, self._folder = run, trainer, folder
        source, adapter, run_id = resolve_base(run.origin), Adapter.find(run.origin), run.id
        require_outside(folder, bool(trainer.config.lora_rank), source, adapter)
        saved = trainer.saved()
        if saved and saved.run_id != run_id:
            raise ConfigError(
                f"{folder} holds a run with another model, data, template or seed: use a new --dir"
            )
        self._side_files = model_files(source, run.chat_template)
        calls = (call for chat in run.chats for call in chat.calls)
        work = Work(1, 1, max(len(call.prompt) + len(call.completion) for call in calls))
        training = Training(Shape.of_folder(source), trainer.device, trainer.config, work)
        replace(training, is_offline=True, rescores=False).require(trainer.workers)
        admit(source)
        trainer.start(run_id, source, None, adapter=adapter)
        trainer.resume()
        (folder / EVENTS_FILE).touch()  # which marks the folder as a run's
        tokens = sum(chat.sampled_tokens for chat in run.chats)
        log.info("learning %d tokens of %d chats, %d times", tokens, len(run.chats), run.epochs)

    def run(self) -> None:
        """Train, and leave the weights in the folder `model`."""
        try:
            self._trainer.limits.run(self._train, self._finish)
        finally:
            shutil.rmtree(self._folder / SNAPSHOTS_FOLDER, ignore_errors=True)

    def _train(self) -> None:
        trainer, run = self._trainer, self._run
        while (trainer.progress.window or 0) < run.epochs * len(run.chats):
            trainer.take_step(self._step)
        trainer.limits.request_stop(f"--epochs {run.epochs} is reached")
        trainer.limits.check(trainer.progress.steps)

    def _step(self) -> bool:
        trainer, progress = self._trainer, self._trainer.progress
        chats = self._run.batch(progress.window or 0, trainer.config.trainer_groups_per_step)
        seen = progress.window = (progress.window or 0) + len(chats)
        groups = [
            BufferedGroup(
                Group(number, (chat,)),
                window=seen,
                hotkey="sft",
                step=progress.steps,
                env="sft",
                temperature=1,
                max_tokens=chat.sampled_tokens,
            )
            for number, chat in enumerate(chats)
        ]
        epoch = seen / len(self._run.chats)
        return trainer.learn(groups, [[1]] * len(groups), groups=len(groups), epoch=epoch)

    def _finish(self, why: Stop) -> None:
        self._trainer.stop(why)
        if lost := self._trainer.progress.steps - self._trainer.synced_step:
            log.warning("the model lacks the last %d steps, which DiLoCo has not synced", lost)
        leave_model(self._trainer, self._folder, self._side_files, self._run.origin)


def _supervised(run: SftRun, config: TrainConfig) -> TrainConfig:
    for name, value in _SUPERVISED.items():
        if getattr(config, name) != value:
            log.warning("GRAIL_%s is for RL, and grail sft goes without it", name.upper())
    changes: dict[str, object] = dict(_SUPERVISED)
    if "trainer_total_steps" not in config.model_fields_set:
        chats = run.epochs * len(run.chats)
        changes["trainer_total_steps"] = -(-chats // config.trainer_groups_per_step)
    return going_on_from(Adapter.find(run.origin), config.model_copy(update=changes))


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return list(shuffled(count, tagged_hash("sft-order", seed, epoch)))
