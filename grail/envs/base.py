"""The interface of an environment: seed to problem, problem to outcome, outcome to reward."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from grail.envs.data.columns import Columns, Fields
from grail.envs.data.hub import Hub
from grail.envs.data.rows import Dataset, Row, Split, is_held_out
from grail.model.images import image_part
from grail.model.messages import Chat, has_images
from grail.protocol.episode import ASSISTANT
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_int
from grail.protocol.policy import ThinkingMode

__all__ = [
    "Agent",
    "Columns",
    "Environment",
    "EpisodeOverError",
    "Fields",
    "Grade",
    "Problem",
    "Row",
    "RowEnvironment",
    "Split",
    "image_part",
    "in_split",
]

_MAX_DRAWS = 512
_COMPARED_PROBLEMS = 6


@dataclass(frozen=True)
class Problem:
    """What the model is asked, and what the grader needs to judge its answer."""

    messages: Sequence[Mapping[str, Any]]  # a chat, each with "role" and "content"
    answer: str  # one right answer
    details: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for the grader


@dataclass(frozen=True)
class Grade:
    """A completion's reward, whether it is correct, and the reward's named parts."""

    reward: float
    success: bool
    parts: Mapping[str, float] = field(default_factory=dict)
    clock_share: float | None = None  # how much of a time limit it took, if one applied

    @classmethod
    def of(cls, success: bool, clock_share: float | None = None, **parts: float) -> "Grade":
        """Return the grade whose reward is the sum of these parts."""
        return cls(round(math.fsum(parts.values()), 9), success, parts, clock_share)


class EpisodeOverError(Exception):
    """A call was refused, since its episode has reached one of the policy's bounds."""


class Agent(ABC):
    """The model in one role of one episode. Sampling is the policy's, whatever a request asks."""

    @abstractmethod
    async def chat(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None
    ) -> dict[str, Any]:
        """Return the assistant's next message. Messages, tools and it are in OpenAI's form.

        Raises `EpisodeOverError` at a bound, which `play` may catch to return what it has.
        """

    @property
    @abstractmethod
    def base_url(self) -> str:
        """The loopback address for an OpenAI client, which ends in /v1."""

    @property
    @abstractmethod
    def anthropic_base_url(self) -> str:
        """The loopback address for an Anthropic client."""

    @property
    @abstractmethod
    def api_key(self) -> str:
        """The key for either client, which names this episode and role."""


class Environment(ABC):
    """A task: it makes a problem from a seed, plays it with the model, and grades the outcome.

    Each must give the same result on every machine, and threads may call them at once.
    """

    id: ClassVar[str]
    version: ClassVar[int]  # raised by any change to prompts or rewards
    # Those with the same prompts, whose grader this one corrects. Their policies still open.
    former_versions: ClassVar[tuple[int, ...]] = ()
    variants: ClassVar[tuple[str, ...]] = ()  # the first is the default
    roles: ClassVar[tuple[str, ...]] = (ASSISTANT,)  # which the model can play
    shows_images: ClassVar[bool] = False  # selects revision 2, which a model that takes them needs
    trainer_only: ClassVar[bool] = False  # if other nodes can make its prompts, and cannot grade
    # What only the grader needs of a `Row`: "answer", and keys of `details`. Under revision 2 they
    # are published empty, and an environment that names any is started only where it grades.
    private_columns: ClassVar[tuple[str, ...]] = ()
    uses_workers = False  # if grading waits for other processes, several are graded at once

    def __init__(
        self,
        thinking_mode: ThinkingMode = "instructed",
        variant: str | None = None,
        data: Dataset | None = None,
    ) -> None:
        self.thinking_mode, self.variant, self.data = thinking_mode, variant, data or Dataset()

    @abstractmethod
    def problem(self, seed: int, split: Split) -> Problem:
        """Return the problem that a seed has in a split."""

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> Any:
        """Play an episode with an agent for each role, and return its outcome.

        By default that is one turn, and its text. It must be a function of the problem and the
        replies, since validators run it again. It has a thread of its own, and may block.
        """
        return (await agents[self.roles[0]].chat(problem.messages))["content"]

    @abstractmethod
    def grade(self, problem: Problem, completion: Any) -> Grade | Mapping[str, Grade]:
        """Grade a completion, or the outcome of `play`, by role if there are several.

        Its text is whatever a stranger's machine wrote. An outcome is None if `play` did not
        return: at a bound, an error or its time limit.
        """

    def start(self) -> None:  # noqa: B027 (most have nothing to start)
        """Prepare to play and grade, each window. Raises `ConfigError` if this machine cannot."""

    def size(self, split: Split) -> int | None:
        """Return how many problems there are, if the seeds from 0 up give each once."""
        return None


class RowEnvironment(Environment):
    """An environment over a table of data.

    Only the trainer reads the table: it finds the `columns`, and turns each row's `Fields` into a
    `Row` with `read_row`. It publishes the training rows, and every node calls `problem_of`.
    """

    columns: ClassVar[Columns]  # of the table that `read_row` reads
    holds_out_rows: ClassVar[bool] = True  # else every row is in both splits

    @classmethod
    def default_data(cls, variant: str | None) -> Hub | Sequence[Row] | None:
        """Return the data to use without `--data`, or None if the operator must name some."""
        return None

    @classmethod
    @abstractmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        """Turn a row of the table into a `Row`. Raise `ValueError` if it cannot be graded."""

    @abstractmethod
    def problem_of(self, row: Row) -> Problem:
        """Return a row's problem."""

    def problem(self, seed: int, split: Split) -> Problem:
        if not (rows := self.data.rows(split)):
            raise ConfigError(
                f"{self.id} has no held-out rows here: they are never published, and a file "
                "needs two different prompts to have any"
            )
        return self.problem_of(rows[seed % len(rows)])

    def size(self, split: Split) -> int | None:
        return len(self.data.rows(split))


def defines_play(kind: type[Environment]) -> bool:
    """Return whether an environment plays its own episodes, which needs revision 2."""
    return kind.play is not Environment.play or tuple(kind.roles) != (ASSISTANT,)


def grade_text(env: Environment, problem: Problem, completion: str) -> Grade:
    """Grade one reply, for an environment that does not define `play`."""
    grade = env.grade(problem, completion)
    return grade[ASSISTANT] if isinstance(grade, Mapping) else grade


def in_split(generate: Callable[[int], Problem], seed: int, split: Split) -> Problem:
    """Generate problems until one falls in the split, which its question decides.

    That is its last message. Where different problems end alike, it is all of the messages, and
    where they all have the same messages, the answer and the details.
    """
    some = [generate(tagged_int("in-split-sample", n)) for n in range(_COMPARED_PROBLEMS)]
    last, chats, wholes = ({key(p) for p in some} for key in (last_message, _chat, _whole))
    if len(chats) == 1 < len(wholes):
        return first_in_split(generate, seed, split, _whole)
    return first_in_split(generate, seed, split, _chat if len(last) < len(chats) else last_message)


def last_message(problem: Problem) -> str:
    """Return the text of a problem's last message, or the whole problem's if that has none."""
    content = problem.messages[-1].get("content") if problem.messages else None
    return content if isinstance(content, str) else _whole(problem)


def first_in_split(
    generate: Callable[[int], Problem], seed: int, split: Split, key: Callable[[Problem], str]
) -> Problem:
    """Generate problems until the key of one falls in the split."""
    for draw in range(_MAX_DRAWS):
        problem = generate(tagged_int("in-split", seed, draw))
        if is_held_out(key(problem)) == (split == "held_out"):
            return problem
    raise ConfigError(f"{_MAX_DRAWS} generated problems held none of the split {split}")


def _chat(problem: Problem) -> str:
    if has_images(problem.messages):  # by their pixels, since encoders write different files
        return Chat.of(problem.messages).digests[-1].hex()
    return json.dumps([dict(message) for message in problem.messages], sort_keys=True, default=str)


def _whole(problem: Problem) -> str:
    details = json.dumps(dict(problem.details), sort_keys=True, default=str)
    return f"{_chat(problem)}\n{problem.answer}\n{details}"
