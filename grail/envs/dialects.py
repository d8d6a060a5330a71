"""OpenAI's chat completions and Anthropic's messages, to and from an agent's calls.

A response holds nothing that differs between a miner and a validator, such as the time.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from grail.model.chat import Reply
from grail.model.messages import Message, called
from grail.model.tool_calls import ToolCall

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # of a stream: its name, and its data

MODEL = "policy"
_MAX_CHOICES = 16
# Claude Code starts its system prompt with this line, which changes with every request.
_BILLING_LINE = "x-anthropic-billing-header:"


class Request(NamedTuple):
    """What we take of a request. All else, such as its sampling, is the policy's."""

    messages: Any
    tools: Any
    choices: int = 1


class Dialect(ABC):
    """One vendor's API."""

    @abstractmethod
    def read(self, body: Json) -> Request:
        """Return a request in OpenAI's form. Raises `ValueError`."""

    @abstractmethod
    def whole(self, body: Json, replies: Sequence[Reply]) -> Json:
        """Return the response to a request."""

    @abstractmethod
    def events(self, body: Json, whole: Json) -> Iterator[Event]:
        """Cut a response into a stream's events. A reply is sent only once it is whole."""

    @abstractmethod
    def error(self, kind: str, message: str) -> Json:
        """Return an error's body."""


class OpenAi(Dialect):
    def read(self, body: Json) -> Request:
        choices = 1 if body.get("n") is None else body["n"]
        if type(choices) is not int or not 1 <= choices <= _MAX_CHOICES:
            raise ValueError(f"n must be a whole number from 1 to {_MAX_CHOICES}")
        return Request(body.get("messages"), body.get("tools"), choices)

    def whole(self, body: Json, replies: Sequence[Reply]) -> Json:
        prompt, sampled = len(replies[0].call.prompt), sum(len(r.call.completion) for r in replies)
        return {
            "id": f"chatcmpl-{replies[0].call.seed:016x}",
            "object": "chat.completion",
            "created": 0,
            "model": _model(body),
            "choices": [self._choice(index, reply) for index, reply in enumerate(replies)],
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": sampled,
                "total_tokens": prompt + sampled,
            },
        }

    def events(self, body: Json, whole: Json) -> Iterator[Event]:
        head = whole | {"object": "chat.completion.chunk", "usage": None}
        for choice in whole["choices"]:
            delta = dict(choice["message"])
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)]
            for part, reason in ((delta, None), ({}, choice["finish_reason"])):
                chunk = {"index": choice["index"], "delta": part, "finish_reason": reason}
                yield None, head | {"choices": [chunk]}
        options = body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield None, head | {"choices": [], "usage": whole["usage"]}
        yield None, "[DONE]"

    def error(self, kind: str, message: str) -> Json:
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def _choice(self, index: int, reply: Reply) -> Json:
        message, reason = reply.message, "length" if reply.is_cut_off else "stop"
        if "tool_calls" in message:
            message, reason = message | {"content": message["content"] or None}, "tool_calls"
        return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}


class Anthropic(Dialect):
    def read(self, body: Json) -> Request:
        system = [
            block
            for block in _blocks(body.get("system") or [])
            if not str(block.get("text")).startswith(_BILLING_LINE)
        ]
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for message in _objects(body.get("messages"), "messages"):
            messages += self._turns(message.get("role"), _blocks(message.get("content")))
        tools = [self._tool(tool) for tool in _objects(body.get("tools") or [], "tools")]
        return Request(messages, tools)

    def whole(self, body: Json, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        text, calls = reply.message["content"], reply.message.get("tool_calls", [])
        uses = [
            {"type": "tool_use", "id": call["id"], "name": f["name"], "input": json.loads(given)}
            for call in calls
            for f, given in [(call["function"], call["function"]["arguments"])]
        ]
        return {
            "id": f"msg_{reply.call.seed:016x}",
            "type": "message",
            "role": "assistant",
            "model": _model(body),
            "content": [{"type": "text", "text": text}] * bool(text or not uses) + uses,
            "stop_reason": "max_tokens" if reply.is_cut_off else "tool_use" if uses else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(reply.call.prompt),
                "output_tokens": len(reply.call.completion),
            },
        }

    def events(self, body: Json, whole: Json) -> Iterator[Event]:
        def event(kind: str, **fields: object) -> Event:
            return kind, {"type": kind, **fields}

        yield event("message_start", message=whole | {"content": [], "stop_reason": None})
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
                yield event("content_block_start", index=index, content_block=block | empty)
            else:
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                yield event("content_block_start", index=index, content_block=block | {"input": {}})
            yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield event("message_delta", delta=ending, usage=whole["usage"])
        yield event("message_stop")

    def error(self, kind: str, message: str) -> Json:
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _turns(self, role: object, blocks: Sequence[Json]) -> Iterator[Message]:
        """Results of tools are messages of their own, and come before the user's text."""
        calls, rest, has_results = [], [], False
        for block in blocks:
            if block.get("type") == "tool_result":
                has_results = True
                content, call_id = block.get("content"), block.get("tool_use_id")
                yield {"role": "tool", "content": content, "tool_call_id": call_id}
            elif block.get("type") == "tool_use":
                call = ToolCall(block.get("name"), block.get("input"))  # type: ignore[arg-type]
                calls.append(called(str(block.get("id")), call))
            elif block.get("type") not in ("thinking", "redacted_thinking"):
                rest.append(block)
        if rest or not has_results:
            yield {"role": role, "content": rest, "tool_calls": calls}

    def _tool(self, tool: Json) -> Json:
        if "input_schema" not in tool:
            raise ValueError("a tool needs an input_schema: no tool is run by this server")
        described = {key: tool[key] for key in ("name", "description") if key in tool}
        return {"type": "function", "function": described | {"parameters": tool["input_schema"]}}


DIALECTS: Mapping[str, Dialect] = {"/v1/chat/completions": OpenAi(), "/v1/messages": Anthropic()}


def _model(body: Json) -> str:
    return name if isinstance(name := body.get("model"), str) else MODEL


def _blocks(content: object) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return _objects(content, "content")


def _objects(value: object, name: str) -> list[Json]:
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ValueError(f"{name} must be a list of objects")
    return value
