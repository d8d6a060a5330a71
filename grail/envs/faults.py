"""Errors in an environment's own code, told with the file and line that its author needs."""

import logging
import sysconfig
import time
import traceback
from functools import lru_cache
from pathlib import Path

_OURS = str(Path(__file__).parents[1])
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_REPEAT_SECONDS = 600

log = logging.getLogger(__name__)


def describe_fault(error: BaseException) -> str:
    """Return an error's type and text, and where in the author's code it arose."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error!s:.300}{_place(error)}"


def warn_of_fault(what: str, error: BaseException | None = None) -> None:
    """Log a fault, but each kind once in ten minutes, since thousands of episodes may share it."""
    said = _said(
        what, type(error).__name__, _place(error) if error else "", time.time() // _REPEAT_SECONDS
    )
    if not said:
        said.append(True)
        log.warning("%s%s", what, f": {describe_fault(error)}" if error else "")


@lru_cache(256)
def _said(*kind: object) -> list[bool]:
    return []


def _place(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.filename[0] != "<":
        return f" ({error.filename}, line {error.lineno})"
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if not frame.filename.startswith(f"{_OURS}/")]
    own = [frame for frame in foreign if not frame.filename.startswith(_LIBRARIES)]
    # An installed plug-in lies among the libraries, and is the first of them that we call.
    installed = [frame for frame in foreign if frame.filename.startswith(_LIBRARIES[1])][:1]
    if chosen := own or installed or frames:
        return f" ({chosen[-1].filename}, line {chosen[-1].lineno})"
    return ""
