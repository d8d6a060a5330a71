"""For a release only: its settings' names, and which of the offered values each one takes.

It finds them by their shape, since private names differ from release to release.
"""

import json
import sys
import typing
from pathlib import Path

from pydantic import BaseModel, ValidationError
from typer.testing import CliRunner

from grail.cli.app import app

offered = json.loads(Path(sys.argv[1]).read_text())
CliRunner().invoke(app, ["config", "miner"], catch_exceptions=False)  # which imports the settings
modules = [module for name, module in sys.modules.items() if name.startswith("grail.")]
things = [thing for module in modules for thing in vars(module).values()]
models = [t for t in things if isinstance(t, type(BaseModel)) and t is not BaseModel]
Settings = max(models, key=lambda model: (len(model.model_fields), -len(model.__mro__)))
fields = {
    name: field
    for table in things
    if isinstance(table, dict) and "GRAIL_DEVICE" in table
    for name, field in table.items()
    if field in Settings.model_fields
}


def choices(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def takes(field, value):
    try:
        Settings(**{field: value})
    except ValidationError:
        return False
    return True


def values(field):
    info = Settings.model_fields[field]
    bounds = [str(getattr(m, b)) for m in info.metadata for b in ("ge", "le") if hasattr(m, b)]
    named = [value for value in choices(info.annotation) if takes(field, value)]
    return named or [value for value in (*bounds, *offered) if takes(field, value)][:3]


found = {name: {"key": field, "values": values(field)} for name, field in fields.items()}
Path(sys.argv[2]).write_text(json.dumps(found))
