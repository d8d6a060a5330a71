"""The validator, from the settings."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from grail.cli.node import Node
from grail.cli.settings import Settings
from grail.model.device import choose_placement, every_device
from grail.model.language_model import LanguageModel
from grail.validator.history import History
from grail.validator.validator import Validator


@contextmanager
def open_validator(settings: Settings, node: Node) -> Iterator[Validator]:
    with closing(History(node.state_dir / "history.sqlite", node.subnet.constants)) as history:
        devices = settings.validator_devices or every_device(settings.device)
        placements = (choose_placement(d, settings.dtype, settings.threads) for d in devices)
        models = [LanguageModel(placement) for placement in placements]
        yield Validator(node.subnet, node.feed, models, history, node.events)
