"""Describes the commands, and the Python names that are asked for."""

import dataclasses
import inspect
import json
import sys
import typing
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel

from grail.cli.app import app


def commands(command, path="grail"):
    positional = [p for p in command.params if p.param_type_name == "argument"]
    found = {
        "arguments": [parameter(p) for p in positional],
        "flags": {
            flag: parameter(p) | {"negates": flag in p.secondary_opts}
            for p in command.params
            if p not in positional
            for flag in (*p.opts, *p.secondary_opts)
        },
    }
    below = getattr(command, "commands", {}).items()
    return {path: found} | {k: v for n, c in below for k, v in commands(c, f"{path} {n}").items()}


def parameter(p):
    kind = p.type_descriptor.annotation
    is_choice = typing.get_origin(kind) is typing.Literal
    return {
        "required": p.required,
        "default": repr(p.default),
        "type": "choice" if is_choice else getattr(kind, "__name__", None),
        "repeats": p.multiple,
        "takes_value": not (getattr(p, "is_flag", False) or getattr(p, "count", False)),
        "range": [p.min, p.max],
        "choices": dict.fromkeys(typing.get_args(kind) if is_choice else (), True),
    }


def signature(function):
    """Parameters by name, with the place of those that can be given by position."""
    return {
        p.name: {
            "place": place if p.kind <= p.POSITIONAL_OR_KEYWORD else None,
            "kind": p.kind.name,
            "default": None if p.default is p.empty else repr(p.default),
        }
        for place, p in enumerate(inspect.signature(function).parameters.values())
    }


def describe(thing):
    if inspect.isclass(thing):
        return describe_class(thing)
    if inspect.isroutine(thing):
        return {"parameters": signature(thing)}
    if typing.get_origin(thing) is typing.Literal:
        return {"values": dict.fromkeys(typing.get_args(thing), True)}
    return {"value": repr(thing)} if isinstance(thing, str | int | tuple) else {}


def describe_class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("grail.")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel):
        names -= {"model_config", *signature(kind)}
    return {
        "parameters": signature(kind),
        "members": {n: describe(getattr(kind, n, None)) for n in names if not n.startswith("_")},
        "abstract": sorted(getattr(kind, "__abstractmethods__", ())),
    }


def python_names(paths):
    found = {}
    for path in paths:
        module, _, name = path.rpartition(".")
        try:
            thing = getattr(import_module(module), name)
        except (ImportError, AttributeError):
            continue
        found[path] = describe(thing)
        returned = typing.get_type_hints(thing).get("return") if inspect.isfunction(thing) else None
        if dataclasses.is_dataclass(returned):  # its caller needs its fields, though not its name
            fields = [field.name for field in dataclasses.fields(returned)]
            found[path]["returns"] = dict.fromkeys([*fields, *describe(returned)["members"]], True)
    return found


surface = {
    "commands": commands(typer.main.get_command(app)),
    "python": python_names(json.loads(Path(sys.argv[1]).read_text())),
}
Path(sys.argv[2]).write_text(json.dumps(surface))
