"""A model in a process of its own, so that several devices do not share one interpreter."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from grail.memory.roles import require_scorer
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.proof import Proof
from grail.proof.base import Claim
from grail.proof.worker import ProofWorker, WorkerError
from grail.protocol.errors import OutageError
from grail.verifier import Checked, Verifier
from grail.window import WindowContext

log = logging.getLogger(__name__)


class WorkerModel(LanguageModel):
    """Stands for the model that a worker holds. Here it has only its sizes."""

    def __init__(self, config: DeviceConfig) -> None:
        super().__init__(config)
        self.worker = ProofWorker(config)
        self._judges: set[int] = set()  # the processes that have checked claims since `load`

    def load(self, folder: Path) -> None:
        self._shape, self._context_length = self.worker.run(partial(_load, folder))
        self._checkpoint, self._judges = folder, set()

    def unload(self) -> None:
        with suppress(WorkerError):  # its last replacement holds nothing
            self.worker.run(LanguageModel.unload)

    def holds(self, folder: Path) -> bool:
        """Return whether every claim since `load` was checked on the folder's weights."""
        if not self._judges:
            return True
        is_sound = self.worker.run(partial(LanguageModel.holds, folder=folder))
        if self._judges != {self.worker.pid}:
            log.warning("a worker on %s has died, so its weights cannot be checked", self.device)
            return False
        return is_sound

    def check(self, proof: Proof, claims: Sequence[Claim]) -> list[Checked]:
        """Have the worker run `Verifier.check`. The scores stay there."""
        checked = self.worker.run(partial(_check, self._checkpoint, proof, claims))
        self._judges.add(self.worker.pid)
        return checked

    def close(self) -> None:
        """Stop the worker."""
        self.worker.close()

    @property
    def head(self) -> Tensor:
        return torch.empty(self._shape, device="meta")

    @property
    def context_length(self) -> int:
        return self._context_length


@dataclass(frozen=True)
class _WorkerVerifier(Verifier):
    """Keeps the task and its graders in this process, and sends the worker only the passes."""

    model: WorkerModel

    def check(self, claims: Sequence[Claim]) -> list[Checked]:
        return self.model.check(self.proof, claims)


def load_verifier(context: WindowContext, model: LanguageModel) -> Verifier:
    """Load a window's checkpoint into a model, wherever that is held, and return its verifier."""
    if isinstance(model, WorkerModel):
        return _WorkerVerifier.load(model, context)
    _load(context.checkpoint.folder, model)
    return Verifier.load(model, context)


def _load(folder: Path, model: LanguageModel) -> tuple[tuple[int, ...], int]:
    require_scorer("the validator", model.device_config, folder, None)
    model.load(folder)
    return tuple(model.head.shape), model.context_length


def _check(
    folder: Path, proof: Proof, claims: Sequence[Claim], model: LanguageModel
) -> list[Checked]:
    model.load(folder)  # in case this process replaces one that died
    with suppress(torch.OutOfMemoryError):  # which needs a smaller batch, not a new process
        return [replace(each, scores=None) for each in Verifier(model, proof).check(claims)]
    raise OutageError(f"{model.device} is out of memory: stop whatever else uses it")
