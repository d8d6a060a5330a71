"""The grades that the trainer stores beside its copy of a window's submissions."""

from typing import Annotated, ClassVar, Literal

from pydantic import FailFast, Field

from grail.network.signed import Document
from grail.network.store import Bucket
from grail.protocol.schema import Address, Count, Record
from grail.submissions.manifest import copies_prefix

MAX_GRADED_EPISODES = 2**19  # in one window, which keeps its file within the limit


class GroupGrades(Record):
    """One group's grades, by slot."""

    number: Count
    env: str
    work: Count
    rewards: tuple[float, ...]
    successes: tuple[bool, ...]
    role_rewards: tuple[dict[str, float], ...] = Field((), exclude_if=lambda rewards: not rewards)
    trained: bool  # it joined its window's batch, with every slot verified. Otherwise one was


class Grades(Document):
    """What the trainer graded of one window. A group that it had no time for is absent."""

    KIND: ClassVar[str] = "file of grades"
    MAX_BYTES: ClassVar[int] = 128 << 20

    format: Literal[1] = 1
    miners: dict[Address, Annotated[tuple[GroupGrades, ...], FailFast()]]


def grades_key(window: int) -> str:
    """Return where a window's grades lie in the trainer's bucket."""
    return f"{copies_prefix(window)}grades.json"


def read_grades(bucket: Bucket, trainer: str, window: int) -> Grades:
    """Read the trainer's grades of a window, and check its signature."""
    return Grades.open(bucket.read(grades_key(window), Grades.MAX_BYTES), trainer, window)
