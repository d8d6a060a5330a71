"""A chat in OpenAI's form: checked, in one spelling, and rewritten for plainer templates."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, takewhile
from typing import Any

from pydantic import BaseModel

from grail.model.images import MAX_IMAGES, is_image_part, part_of, read_part
from grail.model.tool_calls import ToolCall, Tools, load_json, require_shallow, write_in_tags
from grail.protocol.episode import Picture
from grail.protocol.hashing import tagged_hash

Message = dict[str, Any]

_ROLES = {"developer": "system"} | {r: r for r in ("system", "user", "assistant", "tool")}
_TOOLS_PROMPT = (
    "You can use these tools:\n{tools}\n\nTo use one, write\n"
    '<tool_call>\n{{"name": ..., "arguments": {{...}}}}\n</tool_call>\nand wait for its result.'
)


@dataclass(frozen=True, eq=False)
class Chat:
    """Messages and the tools on offer, as templates take them.

    Content is a string, and a tool call's arguments are a mapping. A message that has images
    lists them under `images`, each after its place in the content.
    """

    messages: tuple[Message, ...]
    tools: tuple[Message, ...] = ()

    @classmethod
    def of(cls, messages: Sequence[Any], tools: Sequence[Any] | None = None) -> "Chat":
        """Check and copy a request. Raises `ValueError`, which says what is wrong with it."""
        if not (isinstance(messages, list | tuple) and messages):
            raise ValueError("messages must be a list of at least one message")
        if not isinstance(tools or (), list | tuple):
            raise ValueError("tools must be a list")
        read, names = [], dict[str, str]()
        for index, given in enumerate(messages):
            try:
                message = _read_message(given)
            except ValueError as error:
                raise ValueError(f"messages[{index}]: {error}") from None
            names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
            if message["role"] == "tool":
                message["name"] = names.get(message["tool_call_id"], "")
            read.append(message)
        if (count := len(pictures_in(read))) > MAX_IMAGES:
            raise ValueError(f"the messages have {count} images, and {MAX_IMAGES} are allowed")
        return cls(tuple(read), tuple(map(_read_tool, tools or ())))

    def with_system(self, text: str) -> "Chat":
        """Return the chat with a text at the start of its system message."""
        return Chat(tuple(map(dict, with_system(self.messages, text))), self.tools)

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of the chat up to each message, whatever its JSON's layout or its calls' ids."""
        start = tagged_hash("tools", json.dumps(self.tools, sort_keys=True))
        return list(accumulate(self.messages, _chained, initial=start))[1:]

    def digest_with(self, message: Message) -> bytes:
        """Return the last of the digests that one more message would give."""
        return _chained(self.digests[-1], _read_message(message))

    @property
    def observations(self) -> list[str]:
        """The text of each message since the assistant's last. A first turn has none."""
        replies = [n for n, message in enumerate(self.messages) if message["role"] == "assistant"]
        return [m["content"] for m in self.messages[replies[-1] + 1 :]] if replies else []


def with_system(messages: Sequence[Mapping[str, Any]], text: str) -> list[Mapping[str, Any]]:
    """Put a text at the start of a chat's system message, which is added if there is none."""
    if not text:
        return list(messages)
    if messages and messages[0]["role"] == "system":
        text, messages = f"{text}\n\n{text_of(messages[0]['content'])}", messages[1:]
    return [{"role": "system", "content": text}, *messages]


def common_start(first: str, second: str) -> int:
    """Return how many characters two texts start with alike."""
    return len([*takewhile(bool, map(str.__eq__, first, second))])


def called(call_id: str, call: ToolCall) -> Message:
    """Return a tool call as templates take it."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call_id, "type": "function", "function": function}


def in_openai_form(message: Message) -> Message:
    """Return one of a chat's messages with its images as parts, and its arguments as JSON."""
    if "images" in message:
        parts = [
            {"type": "text", "text": piece} if isinstance(piece, str) else part_of(piece)
            for piece in pieces_of(message)
        ]
        return {key: value for key, value in message.items() if key != "images"} | {
            "content": parts
        }
    calls = [
        call | {"function": {**f, "arguments": json.dumps(f["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for f in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def text_of(content: object) -> str:
    """Return a message's content as one string, without its images. Raises `ValueError`."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple):
        parts = (part for part in content if not is_image_part(part))
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise ValueError("content must be a string, null, or a list of text parts and images")


def has_images(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether any of these messages, in OpenAI's form, has an image."""
    contents = (message.get("content") for message in messages)
    return any(isinstance(c, list | tuple) and any(map(is_image_part, c)) for c in contents)


def image_urls(messages: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the images of messages that `in_openai_form` has written, as data URLs."""
    contents = (m["content"] for m in messages if isinstance(m["content"], list))
    return [part["image_url"]["url"] for parts in contents for part in parts if "image_url" in part]


def pictures_in(messages: Sequence[Message]) -> list[Picture]:
    """Return the pictures of a chat's messages, in order."""
    return [picture for message in messages for _, picture in message.get("images", ())]


def pieces_of(message: Message) -> list[str | Picture]:
    """Return the texts and the pictures of one of a chat's messages, in order."""
    pieces: list[str | Picture] = []
    text, start = message["content"], 0
    for place, picture in message.get("images", ()):
        pieces += [text[start:place], picture]
        start = place
    return [piece for piece in (*pieces, text[start:]) if piece]


def as_plain_turns(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Write tools into the system message, calls into the assistant's, and results as a user's."""
    turns: list[Message] = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        calls = (ToolCall(**call["function"]) for call in message.get("tool_calls", ()))
        text = "\n".join(filter(None, (text, *map(write_in_tags, calls))))
        if (
            turns and turns[-1]["role"] == role == "user"
        ):  # some templates demand that they alternate
            text = f"{turns.pop()['content']}\n{text}"
        turns.append({"role": role, "content": text})
    if tools:
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        text = "\n\n".join((*own, _TOOLS_PROMPT.format(tools=lines)))
        turns.insert(0, {"role": "system", "content": text})
    return turns


def with_system_as_user(messages: Sequence[Message]) -> list[Message]:
    """Put a system message at the start of the user's first."""
    first, *rest = messages
    if first["role"] != "system":
        return list(messages)
    own = [rest.pop(0)["content"]] if rest and rest[0]["role"] == "user" else []
    return [{"role": "user", "content": "\n\n".join((first["content"], *own))}, *rest]


def _read_message(given: object) -> Message:
    given = _as_mapping(given)
    if not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise ValueError(f"the role {role!r:.40} is none of {', '.join(_ROLES)}")
    message: Message = {"role": _ROLES[role], "content": text_of(given.get("content"))}
    if has_images([given]):
        if role not in ("user", "tool"):
            raise ValueError(f"a message of the role {role} cannot hold an image")
        message |= _with_images(given["content"])
    if role == "tool":
        message["tool_call_id"] = str(given.get("tool_call_id") or "")
    if role == "assistant" and (calls := given.get("tool_calls")):
        if not isinstance(calls, list | tuple):
            raise ValueError("tool_calls must be a list")
        message["tool_calls"] = [_read_call(_as_mapping(call)) for call in calls]
    return message


def _with_images(parts: Sequence[Any]) -> Message:
    if len([*filter(is_image_part, parts)]) > MAX_IMAGES:  # before any is decoded
        raise ValueError(f"it has over {MAX_IMAGES} images")
    text, images = "", []
    for is_image, run in groupby(parts, is_image_part):
        if is_image:
            images += [(len(text), read_part(part)) for part in run]
        else:
            text += text_of(list(run))
    return {"content": text, "images": tuple(images)}


def _read_call(call: Mapping[str, Any]) -> Message:
    function = _as_mapping(call.get("function"))
    name, arguments = function.get("name"), function.get("arguments") or {}
    try:
        arguments = load_json(arguments) if isinstance(arguments, str) else _copied(arguments)
    except ValueError as error:
        raise ValueError(f"a tool call's arguments are no JSON: {error}") from None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a tool call needs a name, and an object of arguments")
    return called(str(call.get("id") or ""), ToolCall(name, arguments))


def _read_tool(given: object) -> Message:
    function = _as_mapping(given).get("function")
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError('a tool must be like {"type": "function", "function": {"name": ...}}')
    try:
        function = _copied(function)
        if not isinstance(
            _as_mapping(function.get("parameters") or {}).get("properties", {}), dict
        ):
            raise ValueError("its properties must be an object")
    except ValueError as error:
        raise ValueError(f"the schema of the tool {function['name']!r:.60}: {error}") from None
    return {"type": "function", "function": function}


def _as_mapping(value: object) -> Mapping[str, Any]:
    if isinstance(value, BaseModel):  # as the official clients return a reply
        return value.model_dump()
    if not isinstance(value, Mapping):
        raise ValueError(f"{value!r:.40} is no object")
    return value


def _copied(value: object) -> Any:
    require_shallow(value)
    try:
        return load_json(json.dumps(value))
    except TypeError as error:
        raise ValueError(str(error)) from None


def _chained(digest: bytes, message: Message) -> bytes:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    # Clients and agents often trim a reply, or leave out one that is only white space.
    text = message["content"].strip() if message["role"] == "assistant" else message["content"]
    fields = json.dumps([message["role"], text, calls], sort_keys=True)
    images = (part for at, picture in message.get("images", ()) for part in (at, picture.digest))
    return tagged_hash("message", digest, fields, *images)
