"""Playing an environment without a model, on made-up replies that a call's seed fixes."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grail.envs.base import Environment, Problem
from grail.envs.play import Stage, opening_of
from grail.envs.tags import marked
from grail.model.chat import ChatTemplate, Reply
from grail.model.messages import Chat, Message, called, in_openai_form, pieces_of
from grail.model.tool_calls import ToolCall, write_in_tags
from grail.protocol.episode import Call, Images, Tokens
from grail.protocol.policy import EpisodeLimits, Policy, Sampling

_CONTEXT = 2**20  # of bytes, which stand for tokens
_BYTES_A_TOKEN = 4
_MOST_TOOL_TURNS = 3


class StandIn(ChatTemplate):
    """Stands for a template, a tokenizer and a model at once. A token is a byte.

    It answers with the reference, a word of the chat, a digit or a tool call.
    """

    def __init__(self, answer: str) -> None:
        self._answer = answer

    def spell(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def encode(self, chat: Chat) -> list[int]:
        names = ", ".join(tool["function"]["name"] for tool in chat.tools)
        return _bytes((f"tools: {names}\n" if names else "") + _lines(chat.messages))

    def images(self, messages: Sequence[Message], tokens: Sequence[int], offset: int = 0) -> Images:
        return ()  # its text names each by a digest

    def count_tokens(self, text: str) -> int:
        return len(text) // _BYTES_A_TOKEN

    def continuation(self, reply: Reply, following: Sequence[Message]) -> list[int]:
        return _bytes(_lines(following))

    def read(self, chat: Chat, call: Call) -> Reply:
        rng = random.Random(call.seed)
        words = re.findall(r"\[[^\]\n]{1,20}\]|\w+", str(chat.messages[-1]["content"])) or ["yes"]
        text = rng.choice(
            [self._answer, rng.choice(words), rng.choice(words), str(rng.randint(1, 3))]
        )
        message: Message = {"role": "assistant", "content": text}
        results = sum(each["role"] == "tool" for each in chat.messages)
        if chat.tools and results < rng.randint(1, _MOST_TOOL_TURNS):
            tool = rng.choice(chat.tools)["function"]
            made = ToolCall(
                tool["name"],
                _value({"type": "object", **(tool.get("parameters") or {})}, words, rng),
            )
            message |= {"content": "", "tool_calls": [called(f"c{rng.getrandbits(32):08x}", made)]}
            text = write_in_tags(made)
        completion = np.array(_bytes(text or " "), np.int32)
        return Reply(replace(call, completion=completion), chat, in_openai_form(message), False)


def rehearsal_stage(
    env: Environment, problem: Problem, limits: EpisodeLimits, system_prompt: str = ""
) -> Stage:
    """Return a problem's stage, on which a `StandIn` replies. Its tokens are not bounded."""
    sampling = Sampling(max_tokens=1, temperature=1, top_p=1, top_k=0, repetition_penalty=1)
    fields: dict[str, Any] = {"context_length": _CONTEXT, "system_prompt": system_prompt}
    policy = Policy.model_construct(sampling=sampling, **fields)
    template = StandIn(marked(env.thinking_mode, str(problem.answer)))
    return Stage(env, problem, policy, limits, template, opening_of(env, problem, system_prompt))


async def no_model(call: Call) -> Tokens:
    """Sample nothing of use, since a `StandIn` makes up its replies as it reads them."""
    return np.zeros(1, np.int32)


def _value(schema: object, words: Sequence[str], rng: random.Random) -> Any:
    """Make up a value for a JSON schema."""
    schema = schema if isinstance(schema, Mapping) else {}
    kind, number = schema.get("type"), rng.randint(1, 9)
    if isinstance(choices := schema.get("enum"), list) and choices:
        return rng.choice(choices)
    if kind == "object":
        return {k: _value(s, words, rng) for k, s in (schema.get("properties") or {}).items()}
    if kind == "array":
        return [_value(schema.get("items"), words, rng)]
    if kind in ("integer", "number", "boolean"):
        return number > 4 if kind == "boolean" else number
    return rng.choice([rng.choice(words), f"{number} + 1"])


def _lines(messages: Sequence[Message]) -> str:
    calls = ([call["function"] for call in message.get("tool_calls", ())] for message in messages)
    return "".join(
        f"{message['role']}: {''.join(map(str, pieces_of(message)))}"
        f"{json.dumps(own) if own else ''}\n"
        for message, own in zip(messages, calls, strict=True)
    )


def _bytes(text: str) -> list[int]:
    return list(text.encode(errors="replace"))
