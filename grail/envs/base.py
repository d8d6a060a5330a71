"""The interface of an environment: seed to problem, completion to reward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from grail.envs.data.columns import Columns, Fields
from grail.envs.data.hub import Hub
from grail.envs.data.rows import Dataset, Row, Split, is_held_out
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_int
from grail.protocol.policy import ThinkingMode

__all__ = [
    "Columns",
    "Environment",
    "Fields",
    "Grade",
    "Problem",
    "Row",
    "RowEnvironment",
    "Split",
    "in_split",
]

_MAX_DRAWS = 512


@dataclass(frozen=True)
class Problem:
    """What the model is asked, and what the grader needs to judge its answer."""

    messages: Sequence[Mapping[str, str]]  # a chat, each with "role" and "content"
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


class Environment(ABC):
    """A task: it makes a problem from a seed, and grades a completion.

    Both must give the same result on every machine, and threads may call them at once.
    """

    id: ClassVar[str]
    version: ClassVar[int]  # raised by any change to prompts or rewards
    # Those with the same prompts, whose grader this one corrects. Their policies still open.
    former_versions: ClassVar[tuple[int, ...]] = ()
    variants: ClassVar[tuple[str, ...]] = ()  # the first is the default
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

    @abstractmethod
    def grade(self, problem: Problem, completion: str) -> Grade:
        """Grade a completion, which is any text that a stranger's machine wrote."""

    def start(self) -> None:  # noqa: B027 (most have nothing to start)
        """Prepare to grade, every window. Raises `ConfigError` if this machine cannot."""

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


def in_split(generate: Callable[[int], Problem], seed: int, split: Split) -> Problem:
    """Generate problems until one falls in the split, which its question decides."""
    for draw in range(_MAX_DRAWS):
        problem = generate(tagged_int("in-split", seed, draw))
        if is_held_out(problem.messages[-1]["content"]) == (split == "held_out"):
            return problem
    raise ConfigError(f"{_MAX_DRAWS} generated problems held none of the split {split}")
