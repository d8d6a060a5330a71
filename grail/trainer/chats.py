"""Chats to learn from, read from tables, as the episodes that a model would have played."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from grail.envs.data.columns import Columns, Fields, Numeral, Pairs, plain_name
from grail.envs.data.pictures import (
    MARK,
    SightedColumns,
    count_marks,
    read_images,
    require_places,
    with_images,
)
from grail.envs.data.tables import read_table, require_within_limits, structured
from grail.model.chat import ChatTemplate, Conversation
from grail.model.images import is_image_part
from grail.model.messages import Chat, text_of
from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import Call, Episode
from grail.protocol.errors import ConfigError
from grail.protocol.policy import ThinkingMode

_COLUMNS = Columns(
    required={"messages": ("messages", "conversations", "conversation", "prompt", "question")},
    optional={
        "completion": ("completion", "response", "answer"),
        "tools": ("tools",),
        "image": ("image", "images"),
        # Of `grail export`:
        "chat": ("chat",),
        "completion_tokens": ("completion_tokens",),
        "turns": ("turns",),
        "reward": ("reward",),
    },
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_LOG_EVERY = 20_000  # rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatReader:
    """Tokenizes chats as generation would: each reply is a call, and only replies carry loss."""

    tokenizer: Tokenizer
    mode: ThinkingMode
    context_length: int
    system_prompt: str = ""
    min_reward: float | None = None
    columns: str = ""  # as in `prompt=q,completion=a`

    def read(self, paths: Sequence[Path]) -> list[Episode]:
        """Return an episode for each row. One that is too long is left out, with a warning."""
        named = _renamed(self.columns)
        columns = SightedColumns(
            named.required, named.optional, lambda: bool(self.tokenizer.vision)
        )
        require_within_limits(paths)
        template, episodes = ChatTemplate(self.tokenizer, self.mode), []
        rows, too_long = 0, list[str]()
        for fields in (row for path in paths for row in read_table(path, columns)):
            if (rows := rows + 1) % _LOG_EVERY == 0:
                log.info("%d chats are read", rows)
            try:
                calls = self._calls(template, fields) if self._is_wanted(fields) else []
            except (ValueError, RecursionError, ConfigError) as error:
                raise ConfigError(
                    f"{fields.where}: {str(error)[:300]}: correct or remove that row"
                ) from None
            if any(len(c.prompt) + len(c.completion) > self.context_length for c in calls):
                too_long.append(fields.where)
            elif calls:
                episodes.append(Episode(_sharing_tokens(calls)))
        over = f"over {self.context_length:,} tokens (GRAIL_TRAINER_MAX_LENGTH, or the model's)"
        if not episodes:
            why = f"is {over}" if too_long else "has a reward under --min-reward"
            cause = f"each row {why}" if rows else "it has no row"
            raise ConfigError(f"there is no chat to learn from in {paths[0]}: {cause}")
        if too_long:
            log.warning("left out %d chats of %s, such as %s", len(too_long), over, too_long[0])
        return episodes

    def _is_wanted(self, fields: Fields) -> bool:
        return self.min_reward is None or float(fields.text("reward")) >= self.min_reward

    def _calls(self, template: ChatTemplate, fields: Fields) -> list[Call]:
        whole, first = _chat_of(fields)
        sampled = self._sampled_tokens(fields)
        is_exported = bool(fields.values.get("completion_tokens"))  # with its system prompt
        if not is_exported:
            longer = whole.with_system(self.system_prompt)
            whole, first = longer, first + len(longer.messages) - len(whole.messages)
        conversation, calls = Conversation(template), []
        for index, message in enumerate(whole.messages):
            if message["role"] != "assistant" or index < first:
                continue
            is_last = message is whole.messages[-1]
            if not (message["content"].strip() or "tool_calls" in message or (is_last and sampled)):
                if is_exported:  # a model may well have said nothing
                    continue
                raise ValueError("a reply of the assistant is empty")
            if not index:
                raise ValueError("its first message is the assistant's, which answers nothing")
            chat = Chat(whole.messages[:index], whole.tools)
            tokens = sampled if is_last and sampled else template.write(message, chat.tools)
            calls.append(replace(conversation.request(chat), completion=np.array(tokens, np.int32)))
            self.tokenizer.require_embedded([int(calls[-1].prompt.max()), *tokens])
            conversation.add(chat, calls[-1])
        if not (calls or is_exported):
            raise ValueError("it has no message of the assistant, and no completion")
        return calls

    def _sampled_tokens(self, fields: Fields) -> list[int] | None:
        """Return an export's own tokens, if they are our tokenizer's. They may lack a stop."""
        tokens = _plain(structured(fields.values.get("completion_tokens")))
        if not isinstance(tokens, list) or not all(
            type(token) is int and 0 <= token < self.tokenizer.embeddings for token in tokens
        ):
            return None
        return tokens if self.tokenizer.decode(tokens) == fields.values.get("completion") else None


def digest(episodes: Sequence[Episode]) -> str:
    """Hash all that is learned from these episodes, and their order."""
    total = hashlib.sha256()
    for episode in episodes:
        total.update(
            json.dumps([(len(c.prompt), len(c.completion)) for c in episode.calls]).encode()
        )
        for call in episode.calls:
            total.update(np.concatenate((call.prompt, call.completion)).astype("<i4").tobytes())
            total.update(b"".join(image.picture.digest for image in call.images))
    return total.hexdigest()


def _renamed(names: str) -> Columns:
    given = {}
    for part in filter(str.strip, names.split(",")):
        key, has_name, name = (text.strip() for text in part.partition("="))
        if not (has_name and (known := _COLUMNS.key_for(plain_name(key)))):
            raise ConfigError(
                f"--columns takes messages, prompt, completion or tools, =NAME, unlike {part!r}"
            )
        given[known] = name
    return _COLUMNS.renamed(given)


def _chat_of(fields: Fields) -> tuple[Chat, int]:
    """Return a row's whole chat, and the index from which its replies are learned."""
    values, first = fields.values, 0
    played = _plain(structured(values.get("chat")))
    if isinstance(played, dict):
        messages, tools = played.get("messages"), played.get("tools")
    else:
        messages, tools = (_plain(structured(values.get(key))) for key in ("messages", "tools"))
    completion = values.get("completion")
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        messages = [{"role": "user", "content": fields.text("messages")}]
    elif completion == "" and not values.get("completion_tokens"):  # a table's empty cell
        completion = None
    if completion is not None:
        # A prompt's own replies are examples, unless they are an agent's earlier turns.
        is_played = isinstance(played, dict) or bool(values.get("turns"))
        first = 0 if is_played else len(messages)
        if not isinstance(completion, list):
            text = fields.text("completion", may_be_empty=bool(values.get("completion_tokens")))
            completion = [{"role": "assistant", "content": text}]
        messages = [*messages, *_plain(completion)]
    messages = [*map(_in_openai_form, messages)]
    if urls := read_images(fields, values.get("image")):
        messages = _with_column(messages, urls)
    return Chat.of(messages, tools or None), first


def _with_column(messages: list[Any], urls: list[str]) -> list[Any]:
    """Put a column's images at their marks, or else at the start of the user's first message."""
    if not all(isinstance(message, Mapping) for message in messages):
        return messages  # which are refused next
    users = [dict(message) for message in messages if message.get("role") == "user"]
    for message in users:
        parts = content if isinstance(content := message.get("content"), list) else None
        marked = [{"text": MARK} if is_image_part(part) else part for part in parts or ()]
        message["content"] = text_of(marked or content)
    if users and not count_marks(message["content"] for message in users):
        users[0]["content"] = MARK * len(urls) + users[0]["content"]
    require_places((message["content"] for message in users), len(urls))
    return with_images([users.pop(0) if m.get("role") == "user" else m for m in messages], urls)


def _in_openai_form(message: object) -> object:
    if not (isinstance(message, Mapping) and "role" not in message and "from" in message):
        return message
    role = str(message["from"])
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}


def _plain(value: Any) -> Any:
    """Return a cell of a table in JSON's usual types."""
    if isinstance(value, Pairs | dict):
        return {key: _plain(item) for key, item in dict(value).items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return json.loads(value) if isinstance(value, Numeral) else value


def _sharing_tokens(calls: list[Call]) -> tuple[Call, ...]:
    """Make each prompt that begins the last a view of it, so that memory is linear in the turns."""
    last = calls[-1].prompt
    return tuple(
        replace(call, prompt=start) if np.array_equal(call.prompt, start) else call
        for call in calls
        for start in [last[: len(call.prompt)]]
    )
