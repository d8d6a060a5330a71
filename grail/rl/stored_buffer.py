"""The replay buffer as a save holds it."""

from collections.abc import Iterator
from operator import not_
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from grail.model.batch import common_prefix, distinct_pictures
from grail.model.images import data_url, read_url
from grail.protocol.episode import ASSISTANT, Call, Episode, Group, PlacedImage, Tokens
from grail.protocol.schema import Count, Record
from grail.rl.buffer import BufferedGroup, ReplayBuffer, sampling_logprobs

STORED_ROLES = {ASSISTANT: "solver", "solver": ASSISTANT}  # format 1's name for the assistant
ROLES = {stored: role for role, stored in STORED_ROLES.items()}


class _Origin(Record):
    window: int
    hotkey: str
    number: int
    sampled_at: int
    env: str


class _OneTurnGroup(_Origin):
    """Format 1 holds one-turn episodes that share their prompt and role."""

    role: str = "solver"
    temperature: float
    max_tokens: int
    prompt: list[int]
    completions: list[list[int]]
    rewards: list[float]
    sampling_logprobs: list[list[float]]

    @classmethod
    def of(cls, group: Group, origin: dict[str, Any]) -> "_OneTurnGroup":
        calls = group.calls
        return cls(
            **origin,
            role=STORED_ROLES.get(calls[0].role, calls[0].role),
            prompt=calls[0].prompt.tolist(),
            completions=[call.completion.tolist() for call in calls],
            rewards=group.rewards,
            sampling_logprobs=[sampling_logprobs(call).tolist() for call in calls],
        )

    def decoded(self) -> Iterator[Episode]:
        prompt, role = _tokens(self.prompt), ROLES.get(self.role, self.role)
        for tokens, logprobs, reward in zip(
            self.completions, self.sampling_logprobs, self.rewards, strict=True
        ):
            call = Call(prompt, _tokens(tokens), None, role, np.array(logprobs, np.float32))
            yield Episode((call,), reward)


class _Call(Record):
    role: str
    shared: Count  # tokens that its prompt has from the call before, which `prompt` goes on from
    prompt: list[int]
    completion: list[int]
    sampling_logprobs: list[float]
    # Each one's number among its group's pictures, its start and its length.
    images: list[tuple[Count, Count, Count]] = Field([], exclude_if=not_)


class _AgentGroup(_Origin):
    """Format 2 also holds any calls, and images."""

    temperature: float
    max_tokens: int
    episodes: list[list[_Call]]
    rewards: list[float]
    pictures: list[str] = Field([], exclude_if=not_)  # as data URLs

    @classmethod
    def of(cls, group: Group, origin: dict[str, Any]) -> "_AgentGroup":
        pictures = distinct_pictures([image for call in group.calls for image in call.images])
        before, episodes = _tokens([]), [list[_Call]() for _ in group.episodes]
        for stored, episode in zip(episodes, group.episodes, strict=True):
            for call in episode.calls:
                shared = common_prefix(before, call.prompt)
                stored.append(
                    _Call(
                        role=call.role,
                        shared=shared,
                        prompt=call.prompt[shared:].tolist(),
                        completion=call.completion.tolist(),
                        sampling_logprobs=sampling_logprobs(call).tolist(),
                        images=[
                            (pictures.index(i.picture), i.start, i.length) for i in call.images
                        ],
                    )
                )
                before = np.concatenate((call.prompt, call.completion))
        urls = [*map(data_url, pictures)]
        return cls(**origin, episodes=episodes, rewards=group.rewards, pictures=urls)

    def decoded(self) -> Iterator[Episode]:
        before: list[int] = []
        pictures = [*map(read_url, self.pictures)]
        for stored, reward in zip(self.episodes, self.rewards, strict=True):
            calls = []
            for call in stored:
                prompt = before[: call.shared] + call.prompt
                logprobs = np.array(call.sampling_logprobs, np.float32)
                images = tuple(PlacedImage(pictures[n], at, size) for n, at, size in call.images)
                tokens = _tokens(prompt), _tokens(call.completion)
                calls.append(Call(*tokens, None, call.role, logprobs, images=images))
                before = prompt + call.completion
            yield Episode(tuple(calls), reward)


class _Entry(BaseModel):
    group: _OneTurnGroup | _AgentGroup
    uses: int = 0


class StoredBuffer(BaseModel):
    """Each group in the oldest format that can hold it."""

    entries: list[_Entry] = []

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> "StoredBuffer":
        """Encode a buffer, all of whose groups are scored."""
        entries = []
        for entry in buffer.entries:
            origin = {
                "window": entry.window,
                "hotkey": entry.hotkey,
                "number": entry.group.number,
                "sampled_at": entry.step,
                "env": entry.env,
                "temperature": entry.temperature,
                "max_tokens": entry.max_tokens,
            }
            kind = _OneTurnGroup if is_one_turn(entry) else _AgentGroup
            entries.append(_Entry(group=kind.of(entry.group, origin), uses=entry.uses))
        return cls(entries=entries)

    def decoded(self) -> ReplayBuffer:
        """Return the buffer."""
        return ReplayBuffer(
            BufferedGroup(
                Group(entry.group.number, tuple(entry.group.decoded())),
                window=entry.group.window,
                hotkey=entry.group.hotkey,
                step=entry.group.sampled_at,
                env=entry.group.env,
                temperature=entry.group.temperature,
                max_tokens=entry.group.max_tokens,
                uses=entry.uses,
            )
            for entry in self.entries
        )


def is_one_turn(entry: BufferedGroup) -> bool:
    """Return whether format 1 can hold a group."""
    first, *rest = calls = entry.group.calls
    if any(call.images for call in calls):
        return False
    return len(calls) == len(entry.group.episodes) and all(
        call.role == first.role and np.array_equal(call.prompt, first.prompt) for call in rest
    )


def _tokens(ids: list[int]) -> Tokens:
    return np.array(ids, np.int32)
