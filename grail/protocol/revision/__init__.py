"""The revisions of the protocol, and the one place that picks between them."""

from dataclasses import replace

from grail.protocol.constants import LOCAL, LOCAL_NO_DRAND, MAINNET, Preset
from grail.protocol.errors import UnknownRevisionError
from grail.protocol.revision.base import Revision, Tally, unbroken_run
from grail.protocol.revision.one import Revision1
from grail.protocol.revision.two import Revision2

__all__ = ["Revision", "Tally", "revision_for", "unbroken_run"]

_KINDS: dict[int, type[Revision]] = {1: Revision1, 2: Revision2}
_PRESETS = {constants.preset: constants for constants in (MAINNET, LOCAL, LOCAL_NO_DRAND)}


def revision_for(preset: Preset, number: int) -> Revision:
    """Return the revision that a policy or a report names."""
    if number not in _KINDS:
        raise UnknownRevisionError(
            f"the policy names protocol revision {number}, and this release knows up to "
            f"{max(_KINDS)}: upgrade grail"
        )
    return _KINDS[number](replace(_PRESETS[preset], revision=number))
