"""An agent's episode as people read it: turn by turn, with what was sampled set apart."""

from collections.abc import Iterator, Sequence
from operator import not_
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from grail.envs.base import Grade
from grail.envs.grading import reward_of
from grail.envs.play import PlayedEpisode
from grail.model.chat import ChatTemplate
from grail.model.images import data_url
from grail.protocol.episode import Call
from grail.telemetry.logs import printable

ENDINGS = {
    "bound": "it reached a bound",
    "error": "its environment raised an error",
    "timeout": "its environment ran out of time",
}
_SHADED = "\x1b[7m{}\x1b[0m"


class Turn(BaseModel, frozen=True):
    """One call. Its prompt is only what it adds to the turn that it extends."""

    role: str
    extends: int | None  # that turn's index, or None if it starts a branch
    prompt: str
    prompt_tokens: list[int]
    completion: str
    completion_tokens: list[int]
    tool_calls: list[dict[str, Any]]  # in OpenAI's form
    logprobs: list[float] | None = None  # at temperature 1
    reward: float | None = None  # of its role
    images: list[str] = Field([], exclude_if=not_)  # in its prompt, as data URLs

    def heading(self, index: int) -> str:
        """Say which turn it is, and whose."""
        after = "" if self.extends is None else f", after turn {self.extends + 1}"
        reward = "" if self.reward is None else f", reward {self.reward:g}"
        return f"turn {index + 1}: {self.role}{after}{reward}"

    @property
    def called(self) -> list[str]:
        """Its tool calls, in words."""
        return ["calls {name}({arguments})".format(**call["function"]) for call in self.tool_calls]


def turns_of(episode: PlayedEpisode, grade: Grade | None, template: ChatTemplate) -> list[Turn]:
    """Spell out the calls that an episode's environment has made."""
    calls, turns = [reply.call for reply in episode.replies], []
    for reply in episode.replies:
        call = reply.call
        known, parent = max(
            ((_shared(c, call), n) for n, c in enumerate(calls)), key=lambda p: p[0]
        )
        new, sampled = call.prompt[known:].tolist(), call.completion.tolist()
        turn = Turn(
            role=call.role,
            extends=parent if known else None,
            prompt=template.spell(new),
            prompt_tokens=new,
            completion=template.spell(sampled),
            completion_tokens=sampled,
            tool_calls=reply.message.get("tool_calls", []),
            reward=reward_of(grade, call.role) if grade else None,
            images=[data_url(image.picture) for image in call.images if image.start >= known],
        )
        turns.append(turn)
    return turns


def transcript_lines(turns: Sequence[Turn], ending: str | None, shades: bool) -> Iterator[str]:
    """Lay turns out for a terminal. Sampled lines begin with `>`, and are shaded if it `shades`."""
    for index, turn in enumerate(turns):
        yield printable(f"[{turn.heading(index)}]")
        for line in turn.prompt.strip("\n").expandtabs(4).split("\n"):
            yield f"  {printable(line)}"
        for line in turn.completion.expandtabs(4).split("\n"):
            yield f"> {(_SHADED if shades else '{}').format(printable(line))}"
        yield from map(printable, turn.called)
    if ending in ENDINGS:
        yield f"[the episode ended, since {ENDINGS[ending]}]"


def _shared(earlier: Call, call: Call) -> int:
    """Return the length of a call's prompt and completion, if another's prompt starts with both."""
    tokens = np.concatenate((earlier.prompt, earlier.completion))
    is_prefix = earlier.role == call.role and np.array_equal(tokens, call.prompt[: len(tokens)])
    sees_the_same = call.images[: len(earlier.images)] == earlier.images
    return len(tokens) if is_prefix and sees_the_same else 0
