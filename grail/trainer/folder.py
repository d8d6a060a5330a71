"""The folder of a run without a chain: what may be in it, and the model that is left there."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from grail.model.adapter import Adapter
from grail.protocol.errors import ConfigError
from grail.rl.trainer import Trainer
from grail.telemetry.events import EVENTS_FILE
from grail.trainer.experiment import ADAPTER_FOLDER, MODEL_FOLDER, POLICY_FOLDER, SNAPSHOTS_FOLDER


def require_free(folder: Path, has_adapter: bool) -> None:
    """Raise `ConfigError` if a run in this folder would replace what no run wrote."""
    for name in (*_results(has_adapter), POLICY_FOLDER):
        if (folder / name).exists() and not (folder / EVENTS_FILE).exists():
            raise ConfigError(f"{folder} has a {name} that no run wrote: use another --dir")


def require_outside(folder: Path, has_adapter: bool, *models: Path | Adapter | None) -> None:
    """Raise `ConfigError` if a run in this folder would replace a model that it reads."""
    written = [folder.resolve() / n for n in (*_results(has_adapter), SNAPSHOTS_FOLDER)]
    for model in filter(None, models):
        path = model.folder if isinstance(model, Adapter) else model
        if any(map(path.resolve().is_relative_to, written)):
            raise ConfigError(f"the run would replace its own model, {path}: use another --dir")


def leave_model(
    trainer: Trainer, folder: Path, side_files: Mapping[str, bytes], origin: str
) -> None:
    """Write the weights to `model` in the folder, and under LoRA the adapter to `adapter`."""
    (folder / SNAPSHOTS_FOLDER).mkdir(exist_ok=True)
    drafts = Path(tempfile.mkdtemp(dir=folder / SNAPSHOTS_FOLDER))
    (drafts / MODEL_FOLDER).mkdir()
    trainer.write_model(side_files, drafts / MODEL_FOLDER)
    if trainer.config.lora_rank:
        adapter = Adapter.find(origin)
        trainer.write_adapter(drafts / ADAPTER_FOLDER, adapter.base if adapter else origin)
    for draft in list(drafts.iterdir()):
        shutil.rmtree(folder / draft.name, ignore_errors=True)
        draft.rename(folder / draft.name)


def _results(has_adapter: bool) -> tuple[str, ...]:
    return (MODEL_FOLDER, ADAPTER_FOLDER) if has_adapter else (MODEL_FOLDER,)
