"""The ways in which models write tool calls, each read back from a reply's text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

MAX_NESTING = 32  # of a call's arguments, and of a tool's schema

# A reply is a stranger's, so each is matched once, on a piece that has been cut out.
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?", re.DOTALL)
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)", re.DOTALL)

Tools = Sequence[Mapping[str, Any]]  # in OpenAI's form


class ToolCall(NamedTuple):
    """A call that a reply makes."""

    name: str
    arguments: dict[str, Any]


# (reply, offered tools) -> the text beside the calls, and the calls. Raises `ValueError`.
Parser = Callable[[str, Tools], tuple[str, list[ToolCall]]]


def load_json(text: str) -> Any:
    """Parse JSON that any client could read. Raises `ValueError`."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError(f"it nests more than {MAX_NESTING} deep") from None
    require_shallow(value)
    return value


def require_shallow(value: object) -> None:
    """Raise `ValueError` if lists and mappings nest more than `MAX_NESTING` deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = ([*each.values()] if isinstance(each, Mapping) else each for each in level)
        level = [inner for group in groups if isinstance(group, list | tuple) for inner in group]
    if level:
        raise ValueError(f"it nests more than {MAX_NESTING} deep")


def write_in_tags(call: ToolCall) -> str:
    """Write a call as `json_in_tags` reads it."""
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def _json_call(text: str, tools: Tools) -> ToolCall:
    call = load_json(text)
    if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    raise ValueError("a call needs a name, and an object of arguments")


def _xml_call(text: str, tools: Tools) -> ToolCall:
    if not (function := _FUNCTION.fullmatch(text.strip())):
        raise ValueError("a call needs a function")
    return _typed(function[1], _PARAMETER, function[2].split("</parameter>"), tools)


def _keyed_call(text: str, tools: Tools) -> ToolCall:
    name, tag, rest = text.partition("<arg_key>")
    if not re.fullmatch(r"[\w.-]+", name.strip()):
        raise ValueError("a call needs a name")
    return _typed(name.strip(), _ARGUMENT, (tag + rest).split("</arg_value>"), tools)


def _typed(name: str, argument: re.Pattern[str], pieces: list[str], tools: Tools) -> ToolCall:
    """Read arguments that are written without quotes, so that only the schema has their types."""
    matches = [match for piece in pieces[:-1] if (match := argument.fullmatch(piece.lstrip()))]
    if len(matches) < len(pieces) - 1 or pieces[-1].strip():
        raise ValueError("a call has text between its arguments")
    schema: Any = next((t["function"] for t in tools if t["function"]["name"] == name), {})
    properties = (schema.get("parameters") or {}).get("properties") or {}
    arguments = {match[1]: match[2] for match in matches}
    for key, value in arguments.items():
        declared = properties.get(key)
        if not (isinstance(declared, Mapping) and declared.get("type") == "string"):
            with suppress(ValueError):
                arguments[key] = load_json(value.lower() if value in ("True", "False") else value)
    require_shallow(arguments)
    return ToolCall(name, arguments)


def _in_tags(
    read: Callable[[str, Tools], ToolCall], text: str, tools: Tools
) -> tuple[str, list[ToolCall]]:
    rest, *opened = text.split("<tool_call>")
    blocks = [piece.split("</tool_call>") for piece in opened]
    if "</tool_call>" in rest or any(len(block) != 2 for block in blocks):
        raise ValueError("a call is not closed")
    return rest + "".join(after for _, after in blocks), [read(body, tools) for body, _ in blocks]


def _bare_json(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Llama's call is its whole reply. Without its arguments' key, that is an answer in JSON."""
    body = text.strip().removeprefix("<|python_tag|>")
    call = _json_call(body, tools)
    if load_json(body).keys().isdisjoint(("parameters", "arguments")):
        raise ValueError("a call needs its parameters")
    return "", [call]


json_in_tags: Parser = partial(_in_tags, _json_call)  # Qwen2.5, Qwen3, SmolLM3
PARSERS: tuple[Parser, ...] = (
    json_in_tags,
    partial(_in_tags, _xml_call),  # Qwen3.5, Qwen3-Coder
    partial(_in_tags, _keyed_call),  # GLM
    _bare_json,
)
