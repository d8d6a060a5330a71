"""The adapters of a LoRA run's newest checkpoints, which only the trainer's state folder has.

A checkpoint is merged, so without these a restart could not tell its base from its adapter.
"""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grail.checkpoint.feed import Checkpoint
from grail.checkpoint.weights import Weights
from grail.model.adapter import Adapter
from grail.model.files import CONFIG_FILE, read_json
from grail.protocol.errors import ConfigError, MalformedError, SetUpError
from grail.protocol.schema import Record, parse_json
from grail.rl.config import TrainConfig
from grail.runtime.checksums import checksums, damaged_files
from grail.runtime.files import staged
from grail.trainer.recovery import kept_copy

ADAPTERS_FOLDER = "adapters"
_RECORD_FILE = "kept.json"

log = logging.getLogger(__name__)


class _Kept(Record):
    format: Literal[1] = 1
    base_hash: str  # the base's weights hash
    files: dict[str, str]


class KeptAdapters:
    """A PEFT folder for each of the newest `keep` checkpoints, named by its weights hash."""

    def __init__(self, state_dir: Path, keep: int = 1) -> None:
        self._folder, self._keep = state_dir / ADAPTERS_FOLDER, keep

    def add(self, weights_hash: str, base_hash: str, write: Callable[[Path], None]) -> None:
        """Have `write` make a checkpoint's adapter, and delete the oldest."""
        shutil.rmtree(self._folder / weights_hash, ignore_errors=True)
        with staged(self._folder / weights_hash) as draft:
            write(draft)
            record = _Kept(base_hash=base_hash, files=checksums(draft))
            (draft / _RECORD_FILE).write_text(record.model_dump_json(), encoding="utf-8")
        for old in sorted(self._folder.iterdir(), key=lambda p: p.stat().st_mtime)[: -self._keep]:
            shutil.rmtree(old, ignore_errors=True)

    def read(self, weights_hash: str) -> tuple[Adapter, str]:
        """Return a checkpoint's adapter and its base's hash. Raises `ConfigError` if it is lost."""
        folder = self._folder / weights_hash
        if not folder.is_dir():
            raise ConfigError(f"{self._folder} has no adapter of the weights {weights_hash}")
        try:
            record = parse_json(_Kept, (folder / _RECORD_FILE).read_bytes(), _RECORD_FILE)
        except (OSError, MalformedError) as error:
            raise ConfigError(f"the adapter in {folder} is damaged: {error}") from None
        if damaged := damaged_files(folder, record.files):
            raise ConfigError(f"the adapter in {folder} is damaged: {damaged[0]} has changed")
        return Adapter.read(folder), record.base_hash


@dataclass(frozen=True)
class LoRAStart:
    """The base that a trainer adapts, and the adapter that it goes on from, if any."""

    base: Path
    base_name: str  # by which a restart, or `peft`, finds it
    base_hash: str
    adapter: Adapter | None

    def has_base(self, folder: Path) -> bool:
        """Return whether a folder holds the base's very config and weights."""
        if folder == self.base:
            return True
        own, other = (read_json(each / CONFIG_FILE) for each in (self.base, folder))
        return own == other and Weights.open(folder).hash() == self.base_hash


def lora_start(
    config: TrainConfig,
    origin: str | int | None,
    best: Checkpoint | None,
    source: Path,
    state_dir: Path,
) -> LoRAStart:
    """Split the weights to go on from, `best` or else the origin in `source`, for LoRA.

    A checkpoint whose adapter is lost, or of other settings, becomes the base of a new one.
    """
    if best:
        try:
            return _kept_start(config, best, state_dir)
        except SetUpError:
            raise
        except ConfigError as error:
            log.warning("%s: step %d is the base of a new adapter", error, best.manifest.step)
    base_hash = Weights.open(source).hash()
    if not best and isinstance(origin, str):
        adapter = Adapter.find(origin)
        return LoRAStart(source, adapter.base if adapter else origin, base_hash, adapter)
    base = kept_copy(state_dir / f"base-{base_hash}", lambda: source)  # the cache will evict it
    return LoRAStart(base, str(base), base_hash, None)


def _kept_start(config: TrainConfig, best: Checkpoint, state_dir: Path) -> LoRAStart:
    from grail.rl.lora import has_shape  # imports torch

    adapter, base_hash = KeptAdapters(state_dir).read(best.manifest.weights_hash)
    try:
        base = adapter.resolve_base()
    except ConfigError as error:  # it may come back, and a new base could not be undone
        remedy = f"To go on without it, delete {state_dir / ADAPTERS_FOLDER}"
        raise SetUpError(f"{error}. {remedy}") from None
    try:
        is_same = Weights.open(base).hash() == base_hash
    except MalformedError:
        is_same = False
    if not is_same:
        raise ConfigError(f"the base {adapter.base} has changed")
    if not has_shape(adapter, config, base):
        raise ConfigError("the GRAIL_LORA_* settings have changed")
    return LoRAStart(base, adapter.base, base_hash, adapter)
