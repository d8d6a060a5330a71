"""Running the real command."""

import subprocess
import sys

from typer.testing import CliRunner

from grail.cli.app import app

GRAIL = [sys.executable, "-m", "grail"]


def grail(*arguments, cwd, env=None, timeout=300):
    command = [*GRAIL, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout, check=False
    )


def in_process(monkeypatch, *arguments):
    monkeypatch.setattr("grail.cli.app.configure_logging", lambda *_: None)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
