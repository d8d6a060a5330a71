"""Child processes. None outlives the process that started it."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO

from grail.runtime.threads import in_background

_TAIL_BYTES = 4096


class Child(subprocess.Popen[bytes]):
    """A child process whose input is a pipe from us, which closes however we end.

    Its output is appended to `log`, goes to `stdout` or else to our own. With `own_group` it
    has no terminal, and `stop` also ends every process that it started.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        log: Path | None = None,
        stdin: int = subprocess.PIPE,
        stdout: int | IO[bytes] | None = None,
        stderr: int | IO[bytes] | None = None,
        pass_fds: Sequence[int] = (),
        own_group: bool = False,
    ) -> None:
        self._own_group = own_group
        self._is_stopped = False
        with log.open("ab") if log else nullcontext() as file:
            super().__init__(
                command,
                env=env,
                cwd=cwd,
                stdin=stdin,
                stdout=file or stdout,
                stderr=file or stderr,
                pass_fds=pass_fds,
                start_new_session=own_group,
            )

    @property
    def is_alive(self) -> bool:
        return self.poll() is None

    def stop(self) -> None:
        """Kill the process, reap it and close its pipes. Calling this again does nothing."""
        if self._is_stopped:  # by now its id may be another process's
            return
        self._is_stopped = True
        if self._own_group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.kill()
        self.wait()
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()


def python_module(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module in our Python, ignoring the working directory."""
    return [sys.executable, "-P", "-m", module, *arguments]


def last_line(log: Path) -> str:
    """Return the last line of a child's log, which usually says why it ended."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else ""


def end_with_parent(end: Callable[[], object] = lambda: os._exit(0)) -> None:
    """In a `Child`, call `end` once the parent is gone. By default, exit even in mid-job."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        end()

    in_background(watch)
