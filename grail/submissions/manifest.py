"""What every format of a submission has: a signed manifest, and where its groups lie."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from grail.network.signed import Document
from grail.protocol.episode import Group, Noise
from grail.protocol.errors import MalformedError
from grail.protocol.policy import Policy, ProofName
from grail.protocol.schema import Count, Digest, Record
from grail.protocol.seeds import Assignment

MANIFEST_FILE = "manifest.json"
# A copy of the checkpoint's manifest, so that a submission can be checked offline.
CHECKPOINT_FILE = "checkpoint.json"
COPIES = "copies/"  # in the trainer's bucket


class GroupEntry(Record):
    """Says where a group lies, so that it can be fetched and checked alone."""

    number: Count
    part: Annotated[int, Field(ge=0, le=9999)]
    offset: Count
    length: Annotated[int, Field(ge=1, lt=2**31)]
    sha256: Digest


class Manifest(Document):
    """Lists a miner's groups for one window. Its hash is the seal, and its class is the format."""

    KIND: ClassVar[str] = "submission manifest"
    HAS_PROMPTS: ClassVar[bool] = True

    checkpoint: Digest
    randomness: Digest
    noise: Noise
    proof: ProofName
    groups: Sequence[GroupEntry]

    @field_validator("groups")
    @classmethod
    def _have_distinct_numbers(cls, groups: tuple[GroupEntry, ...]) -> tuple[GroupEntry, ...]:
        if len({entry.number for entry in groups}) != len(groups):
            raise ValueError("a group number is listed twice")
        return groups

    @property
    def assignment(self) -> Assignment:
        randomness = bytes.fromhex(self.randomness)
        return Assignment(self.hotkey, self.window, randomness, self.checkpoint, self.noise)

    @abstractmethod
    def work(self, entry: GroupEntry, group_size: int) -> int:
        """Return the work that one of its groups claims to be."""

    @staticmethod
    @abstractmethod
    def entry(place: GroupEntry, work: int) -> GroupEntry:
        """Return a group's entry in this format."""

    @staticmethod
    @abstractmethod
    def max_group_bytes(tokens: int, group_size: int, calls: int = 1) -> int:
        """Return a size above any honest group's, whose slots have at most these of each."""

    @classmethod
    def require_size(cls, length: int, calls: int, tokens: int, group_size: int) -> None:
        """Raise `MalformedError` for a group that is too large to be read."""
        if length > (limit := cls.max_group_bytes(tokens, group_size, calls)):
            raise MalformedError(f"the group has {length:,} bytes, over {limit:,}")

    @staticmethod
    def require_work(data: bytes, work: int, policy: Policy) -> None:
        """Raise `MalformedError` unless an encoded group is this work, if the format lists work."""

    @staticmethod
    @abstractmethod
    def encode_group(group: Group) -> bytes:
        """Encode a group."""

    @staticmethod
    @abstractmethod
    def decode_group(number: int, data: bytes, group_size: int) -> Group:
        """Decode a group, checking its structure alone. The verifier checks its values."""


def miner_prefix(hotkey: str) -> str:
    """Return the prefix of all of a miner's submissions in its bucket."""
    return f"submissions/{hotkey}/"


def submission_prefix(hotkey: str, window: int) -> str:
    """Return the prefix of one window's objects."""
    return f"{miner_prefix(hotkey)}{window:010}/"


def copies_prefix(window: int) -> str:
    """Return the prefix of all that the trainer keeps of a window."""
    return f"{COPIES}{window:010}/"


def copy_prefix(hotkey: str, window: int) -> str:
    """Return the prefix of the trainer's copy of one submission."""
    return f"{copies_prefix(window)}{hotkey}/"


def part_name(part: int) -> str:
    """Return the name of a file of groups."""
    return f"part-{part:04}.bin"
