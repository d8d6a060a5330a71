"""Python as an agent's tool: text for any code, and the same text on every node."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from grail.envs.data.rows import Row
from grail.envs.sandbox.guest.python_tools import PASSED
from grail.envs.sandbox.pool import MIB, Job, Limits, Profile, Sandbox
from grail.protocol.errors import UnknownRevisionError

LIMITS = Limits(cpu_seconds=3, memory_bytes=512 * MIB)
WORKERS = Sandbox(Profile("python_tools", packages=("numpy",), alone=True))

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# One text for every limit: which of them comes first depends on the machine.
_STOPPED = "The code was stopped: it crashed, or took too long."


def run_script(readings: Sequence[str]) -> str:
    """Return what a script prints, and its error. Raises `OutageError` if the sandbox is down."""
    return _run("run_script", readings=readings) or "The code printed nothing."


def failure_of(readings: Sequence[str], setup: str, test: str) -> str | None:
    """Return how code fails a test, if it does. The code sees the test, so this is no grade."""
    result = _run("run_test", readings=readings, setup=setup, test=test)
    return None if result == PASSED else result


def with_our_python(row: Row) -> Row:
    """Name our release of Python in a row, since another words its errors differently."""
    return row.model_copy(update={"details": row.details | {"python": (_PYTHON,)}})


def start_tools(rows: Sequence[Row]) -> None:
    """Raise unless we have a sandbox, and the Python that these rows name, if there are any."""
    [wanted] = rows[0].details["python"] if rows else [_PYTHON]
    if wanted != _PYTHON:
        raise UnknownRevisionError(
            f"the policy's tools run on Python {wanted[:20]}, not {_PYTHON}: install grail on that"
        )
    WORKERS.start()


def _run(function: str, **request: object) -> str:
    relay = Job("relay", {}, replace(LIMITS, cpu_seconds=2 * LIMITS.cpu_seconds))
    result = WORKERS.run(relay, Job(function, request, LIMITS)).result
    return _STOPPED if result is None else str(result)
