"""Verdicts are data, and keep a miner's fault apart from our own outage."""

from enum import StrEnum
from typing import Annotated

from pydantic import FailFast, Field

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
        measured = "" if self.value is None else f" {self.value:.3g}"
        limit = "" if self.limit is None else f" (limit {self.limit:.3g})"
        return f"{self.check}: {self.detail}{measured}{limit}"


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

    @classmethod
    def rejected(cls, group: int, slot: int, breach: Breach) -> "Verdict":
        """Return the verdict on a slot that has this breach, and was never scored."""
        return cls(group=group, slot=slot, outcome=Outcome.REJECTED, breaches=(breach,))
