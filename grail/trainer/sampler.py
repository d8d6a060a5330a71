"""The weights that draw an offline run's rounds, and the round that is drawn ahead."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from pathlib import Path

from grail.generate.collective import HeldWeights
from grail.generate.engine import Engine
from grail.generate.graded import GradedGroup
from grail.generate.server_engine import ServerEngine
from grail.generate.torch_engine import TorchEngine
from grail.model.files import weight_files
from grail.model.language_model import LanguageModel
from grail.rl.trainer import Trainer
from grail.runtime.loop import WAKE_SECONDS
from grail.runtime.threads import in_background

_UNWIND_SECONDS = 30


class Sampler:
    """Hands the learner's weights to an engine, as files in `folder`."""

    def __init__(
        self,
        trainer: Trainer,
        engine: Engine,
        folder: Path,
        side_files: Mapping[str, bytes],
        overlaps: bool = False,
    ) -> None:
        """Unless it `overlaps`, an embedded engine on our device lends its model for scoring."""
        self._trainer, self._engine = trainer, engine
        self._folder, self._side_files = folder, side_files
        self._scorer = LanguageModel(trainer.device)
        if isinstance(engine, TorchEngine) and not overlaps and _alike(engine.model, self._scorer):
            self._scorer = engine.model
        self._snapshot = folder
        self.step = self._scored = -1  # whose weights the engine has, and the scorer

    def update(self, context_length: int) -> None:
        """Give the engine, which must be idle, the weights that all ranks share."""
        if self.step != self._trainer.synced_step:
            self._hand_over(context_length)
            self.step = self._trainer.synced_step

    def scorer_of(self, step: int) -> LanguageModel:
        """Return a model with a step's weights: the engine's, or those that it returned last."""
        if step != self._scored:
            if step != self.step:
                raise ValueError(f"the weights of step {step} are gone")
            self._load_scorer()
            self._scored = step
        return self._scorer

    def _load_scorer(self) -> None:
        self._scorer.load(self._snapshot)

    def _hand_over(self, context_length: int) -> None:
        """Each snapshot has a new name, since engines know weights by their path."""
        older, self._snapshot = list(self._folder.glob("*")), self._new_folder()
        self._trainer.write_model(self._side_files, self._snapshot)
        self._engine.load(self._snapshot, context_length)
        for old in older:
            shutil.rmtree(old)

    def _new_folder(self) -> Path:
        self._folder.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._folder))


class CollectiveSampler(Sampler):
    """Hands them to servers by broadcasts. A server that we launch begins on those in `source`."""

    _engine: ServerEngine
    _held: HeldWeights  # from the first update on, also for a server that restarts

    def __init__(
        self,
        trainer: Trainer,
        engine: ServerEngine,
        folder: Path,
        side_files: Mapping[str, bytes],
        source: Path,
    ) -> None:
        super().__init__(trainer, engine, folder, side_files)
        self._snapshot = self._new_folder()
        for name, content in side_files.items():
            (self._snapshot / name).write_bytes(content)
        for file in (*weight_files(source), *source.glob("model.safetensors.index.json")):
            (self._snapshot / file.name).symlink_to(file.absolute())

    def _load_scorer(self) -> None:
        self._scorer.load_tensors(self._snapshot, self._held.tensors)

    def _hand_over(self, context_length: int) -> None:
        self._held = HeldWeights(self._trainer.weights(), self._trainer.device.torch_device)
        self._engine.load_held(self._snapshot, context_length, self._held)


class RoundAhead:
    """A round that is drawn and graded on a thread, while the learner steps."""

    def __init__(self, draw: Callable[[Callable[[], bool]], list[GradedGroup]]) -> None:
        """`draw` is given the test of whether to give up."""
        self._cancelled = threading.Event()
        self._groups = in_background(lambda: draw(self._cancelled.is_set))

    def result(self) -> list[GradedGroup]:
        """Wait for the round. A stop can interrupt that."""
        while not self._groups.done():
            wait([self._groups], WAKE_SECONDS)
        return self._groups.result()

    def cancel(self) -> None:
        """Give the round up, without waiting."""
        self._cancelled.set()

    def close(self) -> None:
        """Give it up, and wait for the engine to be idle."""
        self.cancel()
        wait([self._groups], _UNWIND_SECONDS)


def _alike(*models: LanguageModel) -> bool:
    """Return whether these compute on one device, in one precision."""
    return len({(m.device.type, m.device.index or 0, m.dtype) for m in models}) == 1
