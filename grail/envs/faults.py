"""Errors in an environment's own code, told with the file and line that its author needs."""

import logging
import sysconfig
import time
import traceback
from functools import cache, lru_cache
from pathlib import Path

from grail.envs.base import Environment, Problem, Split
from grail.protocol.errors import ConfigError, GrailError

ENTRY_POINT_GROUP = "grail.environments"

_OURS = str(Path(__file__).parents[1])
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_REPEAT_SECONDS = 600

log = logging.getLogger(__name__)


def describe_fault(error: BaseException) -> str:
    """Return an error's type and text, and where in the author's code it arose."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error!s:.300}{_place(error)}"


def make_problem(env: Environment, seed: int, split: Split) -> Problem:
    """Return a problem. An error in making it becomes a `ConfigError` that names its line."""
    try:
        return env.problem(seed, split)
    except GrailError:
        raise
    except Exception as error:  # it may be another package's
        raise ConfigError(f"{env.id} cannot make a problem: {describe_fault(error)}") from error


def is_authors(file: str) -> bool:
    """Return whether a file of code is a plug-in's, or else neither ours nor a library's."""
    if file.startswith(_LIBRARIES):
        package = (
            Path(file).relative_to(_LIBRARIES[1]).parts[0] if file.startswith(_LIBRARIES[1]) else ""
        )
        return package.removesuffix(".py") in _plug_in_packages()
    return not file.startswith(f"{_OURS}/")


@cache
def _plug_in_packages() -> set[str]:
    from importlib.metadata import entry_points

    return {point.module.partition(".")[0] for point in entry_points(group=ENTRY_POINT_GROUP)}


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
    if chosen := [frame for frame in frames if is_authors(frame.filename)] or frames:
        return f" ({chosen[-1].filename}, line {chosen[-1].lineno})"
    return ""
