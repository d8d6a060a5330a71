"""Verdicts are data, and keep a miner's fault apart from our own outage."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import (
    FailFast,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from grail.protocol.schema import Count, Record


class Outcome(StrEnum):
    """How the audit of one episode ended."""

    ACCEPTED = "accepted"
    REJECTED = "rejected"  # the miner's fault
    UNDECIDED = "undecided"  # our own outage, which costs the miner nothing


class Breach(Record):
    """One failed check."""

    check: Annotated[str, Field(pattern=r"^[a-z_]{1,32}$")]
    detail: Annotated[str, Field(max_length=400)]
    value: float | None = None
    limit: float | None = None
    position: Count | None = None  # index into the completion
    conclusive: bool = False  # honest drift cannot produce it, so it fails the miner

    def __str__(self) -> str:
        if self.value is None or self.limit is None:
            measured = "" if self.value is None else f" {self.value:.3g}"
            return f"{self.check}: {self.detail}{measured}"
        value, limit = _told_apart(self.value, self.limit)
        if self.check in ("reward", "timed_reward"):  # `limit` holds the grader's reward
            return f"{self.check}: claimed {value}, but the grader gives {limit}"
        if self.check == "rejections":
            span = self.detail.removeprefix("rejections and strained stops ").rstrip(":")
            return f"{self.check}: {value} {span}, strained stops included (limit {limit})"
        bound = "minimum" if self.value < self.limit else "limit"
        return f"{self.check}: {self.detail} {value} ({bound} {limit})"


def _told_apart(value: float, limit: float) -> tuple[str, str]:
    """Write two numbers with enough digits to show that they differ, and whole ones in full."""
    for digits in range(3, 18):
        first, second = (
            f"{n:.{max(digits, 12) if n % 1 == 0 else digits}g}" for n in (value, limit)
        )
        if first != second:
            break
    return first, second


# By check: its breach, or None if it passed. A check that did not run is absent.
Findings = dict[str, Breach | None]


class Verdict(Record):
    """What the audit found in one slot."""

    group: Count
    slot: Count
    outcome: Outcome
    breaches: Annotated[tuple[Breach, ...], FailFast()] = ()
    tokens: Count = 0
    margin_sum: float = 0  # of margins clipped at their limit, for the pooled test
    strained_stop: bool = False  # it ended early on a token that clearly lost the draw
    reward: float | None = None  # the verifier's own
    steered: Count = 0  # unpaid tokens under revision 2, in runs that were entered by an edit

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steered > self.tokens:
            raise ValueError("a verdict cannot have more steered tokens than tokens")
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out at zero what readers of format 1 refuse."""
        return {name: v for name, v in serialize(self).items() if v or name != "steered"}

    @classmethod
    def rejected(cls, group: int, slot: int, breach: Breach) -> "Verdict":
        """Return the verdict on a slot that has this breach, and was never scored."""
        return cls(group=group, slot=slot, outcome=Outcome.REJECTED, breaches=(breach,))
