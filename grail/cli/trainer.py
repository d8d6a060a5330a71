"""The trainer, from the settings."""

import logging
import os
from contextlib import AbstractContextManager
from pathlib import Path

from grail.cli.engines import open_sole_engine
from grail.cli.method import build_method
from grail.cli.node import open_node
from grail.cli.placing import place
from grail.cli.recipe import build_recipe
from grail.cli.settings import Settings
from grail.cli.telemetry import open_events
from grail.protocol.errors import ConfigError
from grail.runtime.files import exclusive
from grail.telemetry.events import EVENTS_FILE
from grail.telemetry.logs import choose_log_outputs
from grail.trainer.learning.launch import joined, launched
from grail.trainer.learning.ranks import Ranks
from grail.trainer.limits import Limits
from grail.trainer.offline import MODEL_FOLDER, OfflineTrainer
from grail.trainer.trainer import Trainer
from grail.trainer.training import Training

log = logging.getLogger(__name__)


def is_follower() -> bool:
    """`torchrun` runs the same command as every rank."""
    return _under_torchrun() and int(os.environ["RANK"]) > 0


def follow(settings: Settings) -> None:
    with _open_ranks(settings) as ranks:
        ranks.follow()


def run_trainer(settings: Settings, limits: Limits, dry_run: bool, test_mode: bool) -> None:
    recipe, method = build_recipe(settings), build_method(settings)
    with open_node(settings, "trainer", dry_run, test_mode) as node, _open_ranks(settings) as ranks:
        chain, us = node.subnet.chain, node.subnet.hotkey.address
        followed = settings.trainer_hotkey or chain.metagraph(chain.finalized()).owner_hotkey
        if followed != us and not dry_run:
            raise ConfigError(
                f"nodes use the checkpoints of {followed}: train with that hotkey, or set "
                f"GRAIL_TRAINER_HOTKEY={us} on every node"
            )
        training = Training(ranks, method, limits, node.state_dir, node.events)
        Trainer(node.subnet, node.feed, recipe, training, node.state_dir, node.events).run()


def run_offline(settings: Settings, limits: Limits, folder: Path, seed: int) -> None:
    recipe, method = build_recipe(settings), build_method(settings)
    if not isinstance(recipe.origin, str):
        raise ConfigError(
            "offline nothing is published: export a checkpoint, and pass it as --model"
        )
    if (folder / MODEL_FOLDER).exists() and not (folder / EVENTS_FILE).exists():
        raise ConfigError(f"{folder} has a {MODEL_FOLDER} that no run wrote: use another --dir")
    choose_log_outputs(settings.log_format == "json", settings.log_file)
    with (
        exclusive(folder),
        open_events(settings, "trainer", folder, False, lambda: True) as events,
        open_sole_engine(settings) as engine,
        _open_ranks(settings) as ranks,
    ):
        training = Training(ranks, method, limits, folder, events)
        OfflineTrainer(training, recipe, engine, seed, folder, events).run()
    log.info("the model is in %s", folder / MODEL_FOLDER)


def _under_torchrun() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _open_ranks(settings: Settings) -> AbstractContextManager[Ranks]:
    placement = place(settings)
    return joined(placement) if _under_torchrun() else launched(placement, settings.dist_nproc)
