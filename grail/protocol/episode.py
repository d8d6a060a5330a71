"""Calls, episodes and groups: the one form of a rollout, from the engine to the loss."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grail.protocol.errors import ProtocolViolationError
from grail.protocol.hashing import tagged_hash

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]
Noise = Literal["sglang", "vllm"]
ProofVersion = Literal["v5", "v6"]

ASSISTANT = "assistant"
MAX_ROLES = 16


@dataclass(frozen=True)
class Picture:
    """An image's pixels: red, green and blue, a byte each, row after row."""

    width: int
    height: int
    rgb: bytes

    @cached_property
    def digest(self) -> bytes:
        return tagged_hash("image", self.width, self.height, self.rgb)

    def __repr__(self) -> str:
        return f"<image of {self.width} by {self.height}, {self.digest.hex()[:16]}>"


class PlacedImage(NamedTuple):
    """A picture, and the run of a prompt's placeholders that its features replace."""

    picture: Picture
    start: int
    length: int
    frame: tuple[int, int] = (0, 0)  # the tokens before and after the run that belong to it


Images = tuple[PlacedImage, ...]  # in the prompt's order


class PromptDigest(NamedTuple):
    """What a submission of tokens holds of a prompt, which every reader can make itself."""

    length: int
    hash: bytes

    @classmethod
    def of(cls, prompt: Tokens, images: Images = ()) -> "PromptDigest":
        """Digest a prompt, with the pixels and the place of each of its images."""
        shown = (part for image in images for part in (image.start, image.picture.digest))
        return cls(len(prompt), tagged_hash("prompt", prompt.astype("<i4").tobytes(), *shown)[:16])


@dataclass(frozen=True, eq=False)
class Call:
    """One request to the policy, and the tokens that it sampled."""

    prompt: Tokens
    completion: Tokens  # with its stop token
    seed: int | None = None  # never stored: a verifier derives its own
    role: str = ASSISTANT
    # For training, from our own scoring pass at the sampling temperature. Never a miner's.
    logprobs: Floats | None = None
    prompt_digest: PromptDigest | None = None  # if only this was stored, and `prompt` is empty
    role_index: int = 0  # among its environment's roles. A submission has this, and not the name
    images: Images = ()  # in its prompt

    @property
    def digest(self) -> PromptDigest:
        return self.prompt_digest or PromptDigest.of(self.prompt, self.images)

    @property
    def prompt_length(self) -> int:
        return self.prompt_digest.length if self.prompt_digest else len(self.prompt)

    def has_prompt(self, prompt: Tokens, images: Images = ()) -> bool:
        """Return whether this is a call of the first role with that prompt."""
        if self.prompt_digest:
            return not self.role_index and self.prompt_digest == PromptDigest.of(prompt, images)
        return np.array_equal(self.prompt, prompt)

    def with_prompt(self, prompt: Tokens, images: Images = ()) -> "Call":
        """Return the call with the prompt that its digest stands for."""
        return replace(self, prompt=prompt, prompt_digest=None, images=images)


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a miner's proof pass attaches to an episode, to show which model ran."""

    logprobs: Floats  # one per sampled token, at temperature 1
    sketch: bytes


@dataclass(frozen=True, eq=False)
class Episode:
    """One rollout: the calls of one slot. Grading, proving and signing each fill in a field."""

    calls: tuple[Call, ...]
    reward: float | None = None
    evidence: Evidence | None = None
    signature: bytes = b""

    @property
    def call(self) -> Call:
        """The only call of a one-turn episode."""
        [call] = self.calls
        return call

    @property
    def sampled_tokens(self) -> int:
        return sum(len(call.completion) for call in self.calls)

    @property
    def completions(self) -> Tokens:
        """Its sampled tokens, call after call."""
        return np.concatenate([call.completion for call in self.calls])


@dataclass(frozen=True, eq=False)
class Group:
    """The episodes of one problem. An episode's slot is its index."""

    number: int
    episodes: tuple[Episode, ...]

    @property
    def calls(self) -> list[Call]:
        return [call for episode in self.episodes for call in episode.calls]

    @property
    def rewards(self) -> list[float]:
        """Each episode's reward. Raises `ValueError` if one has not been graded."""
        rewards = [episode.reward for episode in self.episodes if episode.reward is not None]
        if len(rewards) < len(self.episodes):
            raise ValueError(f"group {self.number} has not been graded")
        return rewards

    @property
    def rewards_by_role(self) -> dict[str, list[float]]:
        """The rewards of a group in training, each of whose episodes is of one role."""
        by_role: dict[str, list[float]] = {}
        for episode, reward in zip(self.episodes, self.rewards, strict=True):
            by_role.setdefault(episode.calls[0].role, []).append(reward)
        return by_role


def evidence_of(episode: Episode) -> Evidence:
    """Return an episode's evidence, which it must have."""
    if episode.evidence is None:
        raise ProtocolViolationError("the episode has not been proved")
    return episode.evidence
