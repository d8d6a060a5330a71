"""Where this process computes, from the settings."""

from typing import TYPE_CHECKING

from grail.cli.settings import Settings

if TYPE_CHECKING:
    from grail.model.device import Placement


def place(settings: Settings) -> "Placement":
    """Imports torch."""
    from grail.model.device import choose_placement

    placement = choose_placement(settings.device, settings.dtype, settings.threads)
    placement.apply()
    return placement
