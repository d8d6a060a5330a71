"""Chats as tokens, in a model's own template.

Sampled tokens are never tokenized again, and no text of a message becomes a control token.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from grail.model.batch import common_prefix
from grail.model.messages import (
    Chat,
    Message,
    as_plain_turns,
    called,
    common_start,
    in_openai_form,
    pictures_in,
    pieces_of,
    with_system_as_user,
)
from grail.model.tool_calls import PARSERS, Parser, ToolCall, Tools, json_in_tags
from grail.protocol.episode import Call, Images, Tokens
from grail.protocol.errors import ConfigError
from grail.protocol.policy import ThinkingMode

if TYPE_CHECKING:  # it imports transformers
    from grail.model.tokenizer import Tokenizer

# Plain letters, which every template and its JSON leave as they are.
_STUB = "GrailStubReply"
_ESCAPE = "GrailEscape"
_ESCAPED = re.compile(rf"{_ESCAPE}([0-9]+)x")
_THINKING_START, _THINKING_END = "<think>", "</think>"

_QUESTION: Message = {"role": "user", "content": "?"}
_PROBE_CALL = ToolCall("probe_tool", {"text": "a b", "count": 2})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_CALL.name,
        "description": "ProbeDescription",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "Any"},
                "count": {"type": "integer", "description": "Any"},
            },
            "required": ["text", "count"],
        },
    },
}


@dataclass(frozen=True, eq=False)
class Reply:
    """A call, and the assistant's message that its tokens spell."""

    call: Call
    chat: Chat  # that it answers
    message: Message  # in OpenAI's form
    is_cut_off: bool


class ChatTemplate:
    """Turns chats into tokens, and sampled tokens into messages. Any thread may use it."""

    def __init__(self, tokenizer: "Tokenizer", mode: ThinkingMode) -> None:
        self._tokenizer, self._thinks = tokenizer, mode == "native"
        self._spellings = [_ESCAPE, *sorted(tokenizer.control_tokens.values(), key=len)[::-1]]
        self._numbers = {spelling: number for number, spelling in enumerate(self._spellings)}
        self._control = re.compile("|".join(map(re.escape, self._spellings)))

    @property
    def has_tools(self) -> bool:
        """Whether the template writes tools, calls and results, in a form that we can read.

        If not, we describe them in plain turns.
        """
        return self._native_parser is not None

    def encode(self, chat: Chat) -> list[int]:
        """Return a whole chat's tokens, up to where the assistant starts to write."""
        return self._tokens(self._render(chat.messages, chat.tools, is_open=True))

    def spell(self, tokens: Sequence[int]) -> str:
        """Return the text of tokens, control tokens included."""
        return self._tokenizer.spell(tokens)

    def images(self, messages: Sequence[Message], tokens: Sequence[int], offset: int = 0) -> Images:
        """Return the images of messages that became these tokens, from `offset` of a prompt on."""
        pictures = pictures_in(messages)
        return self._tokenizer.images().placed(pictures, tokens, offset) if pictures else ()

    def count_tokens(self, text: str) -> int:
        """Return the tokens of a message's text."""
        return len(self._tokens(self._escaped(text)))

    def continuation(self, reply: Reply, following: Sequence[Message]) -> list[int]:
        """Return the tokens between a reply's own and the next reply, given the messages between.

        They are what the template writes after a stub of that reply. So a template that would
        rewrite earlier turns, such as by dropping their thinking, gets no chance to.
        """
        stub: Message = {"role": "assistant", "content": _STUB}
        if self.has_tools and (calls := reply.message.get("tool_calls")):
            last = ToolCall(calls[-1]["function"]["name"], {"text": _STUB})
            stub = {"role": "assistant", "content": "", "tool_calls": [called("a" * 9, last)]}
        closed, opened = (
            self._tokens(self._render(turns, reply.chat.tools, is_open, stub).partition(_STUB)[2])
            for turns, is_open in (
                ([_QUESTION, stub], False),
                ([_QUESTION, stub, *following], True),
            )
        )
        stops, last_token = self._tokenizer.stop_ids, int(reply.call.completion[-1])
        shared = common_prefix(np.array(closed, np.int32), np.array(opened, np.int32))
        end = next((n for n, token in enumerate(closed[: shared + 1]) if token in stops), None)
        if end is not None:  # a sampled stop of any kind stands for the template's
            return opened[end + (not reply.is_cut_off) :]
        rest = opened[shared if "tool_calls" in stub else 0 :]
        return rest[rest[:1] == [last_token] :]  # the model stops on the next turn's first token

    def read(self, chat: Chat, call: Call) -> Reply:
        """Read a call's tokens as a message.

        If it is cut off, or any tool call in it is broken, it is all text and calls nothing.
        """
        text = self._tokenizer.decode(call.completion.tolist())
        is_cut_off = int(call.completion[-1]) not in self._tokenizer.stop_ids
        message: Message = {"role": "assistant", "content": text}
        thinking, end, answer = text.rpartition(_THINKING_END)
        if chat.tools and not is_cut_off:
            with suppress(ValueError):
                rest, calls = (self._native_parser or json_in_tags)(answer, chat.tools)
                if calls:
                    # Of nine letters and digits, as Mistral's template demands.
                    ids = (f"c{((call.seed or 0) + n) % 16**8:08x}" for n in range(len(calls)))
                    parsed = {
                        "content": (thinking + end + rest).strip(),
                        "tool_calls": [*map(called, ids, calls)],
                    }
                    chat.digest_with(message | parsed)  # which raises unless it can be sent back
                    message |= parsed
        return Reply(call, chat, in_openai_form(message), is_cut_off)

    def write(self, message: Message, tools: Tools = ()) -> list[int]:
        """Return the tokens that a model would sample for a message, with a stop at their end.

        Raises `ValueError` if it thinks where the template has closed the thinking already.
        """
        thinking, end, answer = message["content"].rpartition(_THINKING_END)
        plain = message | {"content": answer.lstrip() if end else answer}
        opened = self._render([_QUESTION], tools, is_open=True)
        closed, stubbed = (
            self._render([_QUESTION, reply], tools, is_open=False)
            for reply in (plain, {"role": "assistant", "content": _STUB})
        )
        start = common_start(closed, stubbed.partition(_STUB)[0])
        text = closed[len(opened) if closed.startswith(opened) and not end else start :]
        if end:  # written here, since many templates drop it
            if opened.rstrip().endswith(_THINKING_END):
                raise ValueError("a reply thinks, which needs the thinking mode native")
            own, is_open = thinking.lstrip(), opened.rstrip().endswith(_THINKING_START)
            tag = _THINKING_START if own.startswith(_THINKING_START) else ""
            own = self._escaped(own.removeprefix(tag))
            gap = answer[: len(answer) - len(answer.lstrip())]
            text = (own.lstrip() if is_open else tag + own) + end + gap + text
        tokens, stops = self._tokens(text.rstrip()), self._tokenizer.stop_ids
        last = next((n for n, token in enumerate(tokens) if token in stops), None)
        return tokens + sorted(stops)[:1] if last is None else tokens[: last + 1]

    def _render(
        self, messages: Sequence[Message], tools: Tools, is_open: bool, stub: Message | None = None
    ) -> str:
        turns = [m if m is stub else self._turn(self._without_thinking(m)) for m in messages]
        tools = self._escaped(tools)
        if not self.has_tools:
            turns, tools = as_plain_turns(turns, tools), []
        if not self._has_system:
            turns = with_system_as_user(turns)
        text = self._tokenizer.render(turns, is_open, self._thinks, tools)
        return self._tokenizer.images().expanded(text) if pictures_in(messages) else text

    def _turn(self, message: Message) -> Message:
        """Escape a message, and then put one placeholder in its text for each image."""
        if "images" not in message:
            return dict(self._escaped(message))
        mark = self._tokenizer.images().mark
        pieces = (self._escaped(p) if isinstance(p, str) else mark for p in pieces_of(message))
        rest = {key: value for key, value in message.items() if key not in ("images", "content")}
        return {**self._escaped(rest), "content": "".join(pieces)}

    def _without_thinking(self, message: Message) -> Message:
        """Hand an earlier reply's thinking to the template apart, to keep or to drop."""
        thinking, end, answer = message["content"].rpartition(_THINKING_END)
        if not (end and message["role"] == "assistant"):
            return message
        thinking = thinking.strip().removeprefix("<think>").strip()
        return message | {"content": answer.lstrip("\n"), "reasoning_content": thinking}

    def _escaped(self, value: Any) -> Any:
        """Put a placeholder wherever a string in `value` spells a control token."""
        if isinstance(value, str):
            text = self._control.sub(lambda match: f"{_ESCAPE}{self._numbers[match[0]]}x", value)
            return text.encode(errors="replace").decode()  # a lone surrogate has no tokens
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        return [*map(self._escaped, value)] if isinstance(value, list | tuple) else value

    def _tokens(self, text: str) -> list[int]:
        """Encode rendered text. Where it has placeholders, their spellings become plain text."""
        tokenizer, tokens = self._tokenizer, list[int]()
        run: list[int] = []
        start, is_suspect = 0, False
        for token, (begin, end) in [*tokenizer.encode_with_offsets(text), (-1, (len(text),) * 2)]:
            spelling = tokenizer.control_tokens.get(token)
            if token >= 0 and (spelling is None or spelling not in text[begin:end]):
                is_suspect |= spelling is not None  # which a normalizer made of other characters
                run.append(token)
                continue
            if _ESCAPE in (between := text[start:begin]) or is_suspect:
                restored = _ESCAPED.sub(lambda match: self._spellings[int(match[1])], between)
                run = tokenizer.encode_as_text(restored)
            tokens += [*run, token]
            run, start, is_suspect = [], end, False
        return tokens[:-1]

    @cached_property
    def _native_parser(self) -> Parser | None:
        """Find the parser that reads back a call as the template writes it."""
        render, tools = self._tokenizer.render, [_PROBE_TOOL]
        call = {"role": "assistant", "content": "", "tool_calls": [called("a" * 9, _PROBE_CALL)]}
        result = {"role": "tool", "content": _STUB, "tool_call_id": "a" * 9, "name": "probe_tool"}
        try:
            asked = render([_QUESTION], True, self._thinks, tools)
            closed = render([_QUESTION, call], False, self._thinks, tools)
            answered = render([_QUESTION, call, result], True, self._thinks, tools)
        except ConfigError:
            return None
        if "ProbeDescription" not in asked or _STUB not in answered:
            return None
        written = closed[common_start(asked, closed) :]
        # What `asked` ends on may be the start of a tag that the call has too.
        texts = (written, closed[closed.rfind("<tool_call>") :])
        for parser in PARSERS:
            for text in texts:
                tokens = takewhile(
                    lambda token: token not in self._tokenizer.stop_ids,
                    self._tokenizer.encode(text),
                )
                with suppress(ValueError):
                    if parser(self._tokenizer.spell([*tokens]), tools)[1] == [_PROBE_CALL]:
                        return parser
        return None

    @cached_property
    def _has_system(self) -> bool:
        with suppress(ConfigError):
            turns = [{"role": "system", "content": _STUB}, _QUESTION]
            return _STUB in self._tokenizer.render(turns, True, self._thinks)
        return False


class Conversation:
    """One role's replies in an episode, to whose tokens its later prompts append."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._replies: dict[bytes, tuple[Reply, ...]] = {}  # by the chat that ends on them

    def prompt(self, chat: Chat) -> Tokens:
        """Return a chat's tokens. They extend the latest of our replies that it has unchanged."""
        return self.request(chat).prompt

    def request(self, chat: Chat) -> Call:
        """Return a chat as a call that has its `prompt` and images, and no completion yet."""
        known, images, following = np.empty(0, np.int32), Images(), chat.messages
        for index in reversed(range(len(chat.messages))):
            if equal := self._replies.get(chat.digests[index]):
                # Other tokens can spell the same message. The choice must not depend on timing.
                own = _spelling(chat.messages[index])
                reply = min(equal, key=lambda r: (_spelling(r.message) != own, r.call.seed or 0))
                known = np.concatenate((reply.call.prompt, reply.call.completion))
                images, following = reply.call.images, chat.messages[index + 1 :]
                new = self._template.continuation(reply, following)
                break
        else:
            new = self._template.encode(chat)
        images += self._template.images(following, new, len(known))
        return Call(np.concatenate((known, np.array(new, np.int32))), known[:0], images=images)

    def add(self, chat: Chat, call: Call) -> Reply:
        """Read a finished call, and remember it."""
        reply = self._template.read(chat, call)
        digest = chat.digest_with(reply.message)
        self._replies[digest] = (*self._replies.get(digest, ()), reply)
        return reply


def _spelling(message: Message) -> object:
    """Return what tells a reply from others of the same digest."""
    return [call["id"] for call in message.get("tool_calls", ())] or message["content"]
