"""Runs many `grail` commands in one interpreter, since each start costs seconds."""

import json
import sys
from pathlib import Path

from typer.testing import CliRunner

from grail.cli.app import app


def run(arguments, settings=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=settings)
    error = repr(result.exception) + result.stderr[-1000:] if result.exit_code else ""
    return {"status": result.exit_code, "stdout": result.stdout, "error": error}


jobs = json.loads(Path(sys.argv[1]).read_text())
Path(sys.argv[2]).write_text(json.dumps({name: run(**job) for name, job in jobs.items()}))
