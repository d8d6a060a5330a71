"""A group with its problem and its grades, and its rollouts as people read them."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from grail.envs.base import Grade
from grail.envs.task import Prompt, Task
from grail.protocol.episode import Group
from grail.telemetry.logs import printable


class Rollout(BaseModel, frozen=True):
    """An episode as it is shown, kept and exported."""

    group: int
    slot: int
    env: str
    messages: list[dict[str, str]]  # the chat as sent, without the completion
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

    @property
    def question(self) -> str:
        return self.messages[-1]["content"]

    @property
    def outcome(self) -> str:
        """The reward and its parts, in words."""
        parts = ", ".join(f"{name} {v:g}" for name, v in self.parts.items() if v is not None)
        verdict = f"{'success' if self.success else 'failure'}, reward {self.reward:g}"
        return f"{verdict} ({parts})" if parts else verdict

    def lines(self) -> list[str]:
        """Lay the rollout out for a terminal."""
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
            tokens = episode.call.completion.tolist()
            own = {
                "slot": slot,
                "completion": tokenizer.decode(tokens),
                "completion_tokens": tokens,
                "reward": grade.reward,
                "success": bool(grade.success),
                "parts": grade.parts,
            }
            rollouts.append(Rollout.model_validate(shared | own))
        return rollouts
