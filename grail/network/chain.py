"""The interfaces of the chain and of the randomness beacon."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from grail.protocol.errors import OutageError, ProtocolViolationError


class RateLimitedError(OutageError):
    """The chain takes no such write until `next_block`, as may happen after a restart."""

    def __init__(self, what: str, next_block: int) -> None:
        super().__init__(f"the chain's rate limit allows {what} again at block {next_block}")
        self.next_block = next_block


@dataclass(frozen=True)
class Block:
    """A finalized block."""

    number: int
    hash: bytes
    timestamp: int  # Unix seconds


@dataclass(frozen=True)
class Neuron:
    """A hotkey that is registered on the subnet."""

    uid: int
    hotkey: str
    stake: int
    validator_permit: bool


@dataclass(frozen=True)
class Metagraph:
    """The subnet's neurons and its owner, as of one block."""

    neurons: Mapping[str, Neuron]  # by hotkey, since a UID can change hands
    owner_hotkey: str


class Chain(Protocol):
    """One subnet, seen by one hotkey. Any call may raise `OutageError`.

    What is read at a finalized block never changes. Reading beyond the head is an outage.
    A write that raises has not landed, and never will.
    """

    @property
    def block_seconds(self) -> float:
        """How long to pause for a block when none can be waited for. This never fails."""

    def identity(self) -> str:
        """Return which chain and subnet this is: the genesis hash, a slash and the netuid."""

    def head(self) -> int:
        """Return the newest block. A write made now lands after it."""

    def finalized(self) -> int:
        """Return the newest finalized block."""

    def wait_for(self, number: int) -> Block:
        """Wait until a block is finalized, and return it."""

    def metagraph(self, block: int) -> Metagraph:
        """Return who is registered as of a block."""

    def commitments(self, block: int) -> dict[str, bytes]:
        """Return the records of the hotkeys that are registered as of a block."""

    def commitment(self, hotkey: str, block: int) -> bytes | None:
        """Return one hotkey's record as of a block. A record outlives deregistration."""

    def own_commitment(self) -> bytes | None:
        """Return the record that we wrote last, finalized or not."""

    def commit(self, data: bytes) -> int:
        """Replace our record, and return the block that it lands in. A repeat is harmless."""

    def set_weights(self, weights: Mapping[int, float], version_key: int) -> int:
        """Set relative weights by UID, and return the block by which `weights` should show them.

        The chain keeps 16 bits of each.
        """

    def weights(self, validator: str) -> dict[int, float]:
        """Return a validator's weights as the chain holds them, scaled to sum to 1."""


def require_valid_weights(weights: Mapping[int, float]) -> None:
    """Raise unless the weights are finite, not negative and not all zero."""
    if not any(weights.values()) or not all(math.isfinite(w) and w >= 0 for w in weights.values()):
        raise ProtocolViolationError(f"the chain refuses the weights {dict(weights)}")


class Beacon(Protocol):
    """A source of public randomness, in numbered rounds."""

    def randomness(self, round_number: int) -> bytes:
        """Return the 32 bytes of exactly this round, never another's, or raise `OutageError`."""
