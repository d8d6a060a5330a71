"""A group with its problem and its grades, and its rollouts as people read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from grail.envs.base import Grade
from grail.envs.grading import reward_of
from grail.envs.play import PlayedEpisode
from grail.envs.task import Prompt, Task
from grail.generate.transcript import Turn, transcript_lines, turns_of
from grail.model.messages import image_urls, in_openai_form, text_of
from grail.protocol.episode import Episode, Floats, Group
from grail.telemetry.logs import printable


def _is_unset(value: object) -> bool:
    return value is None


class Rollout(BaseModel, frozen=True):
    """An episode as it is shown, kept and exported. An agent's has its last call, and `turns`."""

    group: int
    slot: int
    env: str
    messages: list[dict[str, Any]]  # the chat as sent, without the completion
    reference: str
    completion: str
    reward: float
    success: bool
    parts: dict[str, float | None]  # JSON has null for a part that is not finite
    prompt: str  # under the chat template
    prompt_tokens: list[int]
    completion_tokens: list[int]
    # Of a rollout that was made for training:
    window: int | None = None
    hotkey: str | None = None
    checkpoint: str | None = None
    logprobs: list[float] | None = None  # at temperature 1
    # Of an episode that its environment has played:
    turns: list[Turn] | None = Field(None, exclude_if=_is_unset)
    tools: list[dict[str, Any]] | None = Field(None, exclude_if=_is_unset)
    ending: str | None = Field(None, exclude_if=_is_unset)

    @property
    def question(self) -> str:
        return text_of(self.messages[-1]["content"])

    @property
    def images(self) -> list[str]:
        """Those of a one-turn rollout's prompt, as data URLs. An agent's are in its turns."""
        return [] if self.turns else image_urls(self.messages)

    def with_logprobs(self, logprobs: Sequence[float]) -> "Rollout":
        """Add the logprobs of all its sampled tokens, call after call."""
        rest, turns = list(logprobs), []
        for turn in self.turns or ():
            length = len(turn.completion_tokens)
            turns.append(turn.model_copy(update={"logprobs": rest[:length]}))
            del rest[:length]
        last = list(logprobs[-len(self.completion_tokens) :])
        return self.model_copy(update={"logprobs": last, "turns": turns or None})

    @property
    def outcome(self) -> str:
        """The reward and its parts, in words."""
        parts = ", ".join(f"{name} {v:g}" for name, v in self.parts.items() if v is not None)
        verdict = f"{'success' if self.success else 'failure'}, reward {self.reward:g}"
        return f"{verdict} ({parts})" if parts else verdict

    def lines(self, shades: bool = False) -> list[str]:
        """Lay the rollout out for a terminal, which `shades` an agent's sampled tokens."""
        if self.turns:
            grade = printable(f"{'grade':<12}{self.outcome}")
            return [*transcript_lines(self.turns, self.ending, shades), grade]
        fields = {
            "question": self.question,
            "reference": self.reference,
            "completion": self.completion,
            "grade": self.outcome,
        }
        return [
            printable(f"{'' if number else label:<12}{line}")
            for label, text in fields.items()
            for number, line in enumerate(text.expandtabs(4).split("\n"))
        ]


@dataclass(frozen=True, eq=False)
class GradedGroup:
    """A group, the prompt that it answers, and a grade for each episode."""

    task: Task
    prompt: Prompt
    group: Group
    grades: Sequence[Grade]

    @classmethod
    def of(cls, task: Task, prompt: Prompt, group: Group) -> "GradedGroup":
        """Grade a group. Raises `OutageError` if the grader itself fails."""
        return cls(task, prompt, group, task.grade_all(prompt, group.episodes))

    @property
    def rewards(self) -> list[float]:
        return [grade.reward for grade in self.grades]

    def for_training(self, logprobs: Sequence[Floats] | None = None) -> Group:
        """Return the group with an episode for each slot and role, which has that role's reward.

        `logprobs` has each slot's, call after call.
        """
        episodes = []
        for slot, (episode, grade) in enumerate(zip(self.group.episodes, self.grades, strict=True)):
            calls = episode.calls
            if logprobs is not None:
                ends = np.cumsum([len(call.completion) for call in calls])
                parts = zip(calls, np.split(logprobs[slot], ends[:-1]), strict=True)
                calls = tuple(replace(call, logprobs=own) for call, own in parts)
            for role in dict.fromkeys(call.role for call in calls):
                own = tuple(call for call in calls if call.role == role)
                episodes.append(Episode(own, reward_of(grade, role)))
        return Group(self.group.number, tuple(episodes))

    def rollouts(self, **origin: int | str) -> list[Rollout]:
        """Spell out each episode. `origin` is any of `window`, `hotkey` and `checkpoint`."""
        tokenizer, problem = self.task.tokenizer, self.prompt.problem
        messages, prompt = self.prompt.messages, self.prompt.tokens.tolist()
        shared = origin | {
            "group": self.group.number,
            "env": self.prompt.env,
            "messages": [{"role": m["role"], "content": m["content"]} for m in messages],
            "reference": str(problem.answer),
            "prompt": tokenizer.spell(prompt),
            "prompt_tokens": prompt,
        }
        rollouts = []
        for slot, (episode, grade) in enumerate(zip(self.group.episodes, self.grades, strict=True)):
            tokens = episode.calls[-1].completion.tolist()
            own: dict[str, object] = {
                "slot": slot,
                "completion": tokenizer.decode(tokens),
                "completion_tokens": tokens,
                "reward": grade.reward,
                "success": bool(grade.success),
                "parts": grade.parts,
            }
            if isinstance(episode, PlayedEpisode):
                last = episode.replies[-1]
                own |= {
                    "messages": [*map(in_openai_form, last.chat.messages)],
                    "tools": list(last.chat.tools) or None,
                    "prompt": tokenizer.spell(last.call.prompt.tolist()),
                    "prompt_tokens": last.call.prompt.tolist(),
                    "turns": turns_of(episode, grade, self.task.template),
                    "ending": episode.ending,
                }
            rollouts.append(Rollout.model_validate(shared | own))
        return rollouts
