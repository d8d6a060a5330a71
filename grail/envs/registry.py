"""The installed environments. A policy names one by id and version, never by import path."""

import inspect
import logging
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path

from grail.envs.base import Environment, RowEnvironment, defines_play
from grail.envs.data.rows import Dataset, open_rows
from grail.envs.faults import ENTRY_POINT_GROUP, describe_fault
from grail.protocol.episode import MAX_ROLES
from grail.protocol.errors import ConfigError, MalformedError, SetUpError, UnknownRevisionError
from grail.protocol.policy import EnvSpec, ThinkingMode

# Each is in the module of its id, which is imported only when it is wanted.
_BUILT_IN = {
    "last_word": "LastWord",
    "boxes": "Boxes",
    "shapes": "Shapes",
    "open_ended": "OpenEnded",
    "sat": "Sat",
    "gsm8k": "Gsm8k",
    "math": "Math",
    "mbpp": "Mbpp",
    "humaneval": "HumanEval",
    "triton_kernel": "TritonKernel",
    "reasoning_gym": "ReasoningGym",
    "calculator": "Calculator",
    "python_tool": "PythonTool",
    "code_repair": "CodeRepair",
    "nim": "Nim",
    "textarena": "TextArena",
    "verifiers": "Verifiers",
    "openenv": "OpenEnv",
    "custom": "Custom",
    "function": "Function",
    "judge": "Judge",
}
_OTHER_NAMES = {"python_code": "mbpp"}

log = logging.getLogger(__name__)


def installed_ids() -> list[str]:
    """Return the ids of the built-in environments, then those of plug-ins."""
    from importlib.metadata import entry_points

    return [*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - _BUILT_IN.keys())]


def is_built_in(env_id: str) -> bool:
    """Return whether an environment is our own, and no plug-in."""
    return env_id in _BUILT_IN


def canonical_id(name: str) -> str:
    """Return the id that an operator's spelling of a name stands for."""
    name = name.strip().lower().replace("-", "_")
    return _OTHER_NAMES.get(name, name)


def find_env(env_id: str) -> type[Environment] | None:
    """Import the class of an environment, or return None if it is not installed."""
    if env_id not in _BUILT_IN:
        return _plugged_in(env_id)
    kind: type[Environment] = getattr(import_module(f"grail.envs.{env_id}"), _BUILT_IN[env_id])
    return kind


def open_env(
    spec: EnvSpec,
    thinking_mode: ThinkingMode,
    folder: Path,
    datasets: Mapping[str, Dataset] | None = None,
    grades: bool = True,
) -> Environment:
    """Open a policy's environment, on rows from `datasets` or else the checkpoint's folder.

    Unless it `grades`, it is started only if its problems may need that.
    """
    kind = kind_of(spec)
    if spec.version != kind.version:
        _warn_of_former(spec.id, spec.version, kind.version)
    if issubclass(kind, RowEnvironment) != bool(spec.data_digest):
        raise MalformedError(f"the policy's data digest does not suit {spec.id}")
    data = None
    if digest := spec.data_digest:
        held = datasets or {}
        data = held.get(str(spec.whole_digest)) or held.get(digest) or open_rows(digest, folder)
    env = kind(thinking_mode, spec.variant, data)
    return env if is_idle(kind, grades) else started(env)


def require_runnable(spec: EnvSpec, grades: bool) -> None:
    """Raise unless this machine can open an environment. Its data is not fetched."""
    kind = kind_of(spec)
    if not is_idle(kind, grades):
        started(kind(variant=spec.variant))


def is_idle(kind: type[Environment], grades: bool) -> bool:
    """Return whether a node leaves an environment unstarted, since only its grader needs that."""
    return bool(kind.private_columns) and not (grades or defines_play(kind))


def kind_of(spec: EnvSpec) -> type[Environment]:
    """Return the class that a policy's entry names, or say what to upgrade."""
    kind = find_env(spec.id)
    versions = (kind.version, *kind.former_versions) if kind else ()
    if not kind or spec.version not in versions or spec.variant not in (kind.variants or [None]):
        raise UnknownRevisionError(
            f"the policy needs version {spec.version} of environment {spec.name!r}, which is not "
            "installed: upgrade grail, or install the package that has it"
        )
    return kind


@cache
def _warn_of_former(env_id: str, former: int, version: int) -> None:
    log.warning(
        "the policy names version %d of %s, which is graded here by the corrected version %d. "
        "Claimed rewards are not checked until the trainer is upgraded and restarted, and a "
        "validator that is not upgraded rejects those that the correction changes",
        former,
        env_id,
        version,
    )


def started(env: Environment) -> Environment:
    """Start an environment. Raises `SetUpError` if this machine cannot run it."""
    try:
        env.start()
    except ConfigError as error:
        raise SetUpError(str(error)) from None
    return env


def _plugged_in(env_id: str) -> type[Environment] | None:
    from importlib.metadata import entry_points

    points = {point.value: point for point in entry_points(group=ENTRY_POINT_GROUP, name=env_id)}
    if not points:
        return None
    if len(points) > 1:
        raise ConfigError(f"{' and '.join(points)} both claim to be {env_id}: uninstall one")
    [(where, point)] = points.items()
    try:
        kind = point.load()
    except Exception as error:  # another package's import may raise anything
        raise ConfigError(
            f"cannot load environment {env_id} from {where}: {describe_fault(error)}"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise ConfigError(f"{where} is not a subclass of grail.envs.base.Environment")
    if getattr(kind, "id", None) != env_id or not isinstance(getattr(kind, "version", None), int):
        raise ConfigError(f"{where} must have the id {env_id!r}, as its entry point, and a version")
    if not inspect.iscoroutinefunction(kind.play):
        raise ConfigError(f"the play of {where} must be an `async def`")
    roles = kind.roles if isinstance(kind.roles, tuple | list) else ()
    named = {
        role for role in roles if isinstance(role, str) and re.fullmatch(r"[\w -]{1,64}", role)
    }
    if not 1 <= len(named) == len(roles) <= MAX_ROLES:
        raise ConfigError(
            f"the roles of {where} must be a tuple of 1 to {MAX_ROLES} different names, "
            "of letters, digits, spaces, _ and -"
        )
    return kind
