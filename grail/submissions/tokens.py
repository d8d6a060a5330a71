"""Format 2 of a submission: each group as its sampled tokens, packed, and little else."""

import struct
from itertools import accumulate
from typing import Annotated, ClassVar, Literal, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import FailFast, Field

from grail.protocol.episode import MAX_ROLES, Call, Episode, Group, PromptDigest, Tokens
from grail.protocol.errors import MalformedError
from grail.protocol.policy import Policy
from grail.protocol.revision.two import total_work
from grail.submissions.manifest import GroupEntry, Manifest

_HEADER = struct.Struct("<BH")  # bits a token, slots
_CALL = struct.Struct("<BI16sI")  # role, prompt length, prompt hash, sampled tokens
_MAX_BITS = 24
_MAX_LENGTH = 2**20  # of any context
_NO_TOKENS = np.empty(0, np.int32)

_Calls = list[tuple[int, int, bytes, int]]


class WorkEntry(GroupEntry):
    """Says where a group lies, and how much work it is."""

    work: Annotated[int, Field(ge=1, lt=2**38)]


class TokenManifest(Manifest):
    """A manifest of format 2."""

    MAX_BYTES: ClassVar[int] = 4 << 20
    HAS_PROMPTS: ClassVar[bool] = False

    format: Literal[2] = 2
    groups: Annotated[tuple[WorkEntry, ...], FailFast()]

    def work(self, entry: GroupEntry, group_size: int) -> int:
        return cast(WorkEntry, entry).work

    @staticmethod
    def entry(place: GroupEntry, work: int) -> GroupEntry:
        return WorkEntry(**dict(place), work=work)

    @staticmethod
    def max_group_bytes(tokens: int, group_size: int, calls: int = 1) -> int:
        return _HEADER.size + group_size * (2 + calls * _CALL.size + tokens * _MAX_BITS // 8)

    @staticmethod
    def require_work(data: bytes, work: int, policy: Policy) -> None:
        """It unpacks nothing: tokens of one bit would take hundreds of times their bytes."""
        market = policy.require_market()
        lengths = call_lengths(data, market.group_size)
        if sum(tokens for _, tokens in lengths) > market.group_size * policy.episode_size[1]:
            raise MalformedError("the group has more tokens than its slots' contexts hold")
        if (found := total_work(lengths, market.cost_length)) != work:
            raise MalformedError(f"its work is {found:,}, and {work:,} was sealed")

    @staticmethod
    def encode_group(group: Group) -> bytes:
        calls = b"".join(
            _CALL.pack(call.role_index, *call.digest, len(call.completion)) for call in group.calls
        )
        tokens = np.concatenate([call.completion for call in group.calls]).astype("<u4")
        bits = max(1, int(tokens.max()).bit_length())
        unpacked = np.unpackbits(tokens.view(np.uint8).reshape(-1, 4), 1, bits, "little")
        counts = np.array([len(episode.calls) for episode in group.episodes], "<u2")
        packed = np.packbits(unpacked, bitorder="little")
        return _HEADER.pack(bits, len(counts)) + counts.tobytes() + calls + packed.tobytes()

    @staticmethod
    def decode_group(number: int, data: bytes, group_size: int) -> Group:
        counts, calls, start = _read_sections(data, group_size)
        ends = list(accumulate(call[-1] for call in calls))
        tokens = _unpack(data[start:], data[0], ends[-1])
        decoded = (
            Call(_NO_TOKENS, sampled, prompt_digest=PromptDigest(length, digest), role_index=role)
            for (role, length, digest, _), sampled in zip(
                calls, np.split(tokens, ends[:-1]), strict=True
            )
        )
        episodes = (Episode(tuple(next(decoded) for _ in range(count))) for count in counts)
        return Group(number, tuple(episodes))


def call_lengths(data: bytes, group_size: int) -> list[tuple[int, int]]:
    """Return each call's prompt length and sampled tokens, without unpacking a group."""
    return [(prompt, tokens) for _, prompt, _, tokens in _read_sections(data, group_size)[1]]


def _read_sections(data: bytes, group_size: int) -> tuple[tuple[int, ...], _Calls, int]:
    """Return each slot's number of calls, the calls, and where the packed tokens start.

    This runs on every group of a subnet, and at their sizes plain Python is faster than numpy.
    """
    start = _HEADER.size + 2 * group_size
    if len(data) < start:
        raise MalformedError("the group ends in its header")
    bits, slots = _HEADER.unpack_from(data)
    if not 1 <= bits <= _MAX_BITS or slots != group_size:
        raise MalformedError(f"the group has {slots} slots, not {group_size}, or {bits}-bit tokens")
    counts = struct.unpack_from(f"<{slots}H", data, _HEADER.size)
    end = start + sum(counts) * _CALL.size
    if not min(counts) or len(data) < end:
        raise MalformedError("the group does not have the stated calls, one or more in each slot")
    calls: _Calls = list(_CALL.iter_unpack(data[start:end]))
    roles, prompts, _, tokens = zip(*calls, strict=True)
    for name, lengths in (("prompt", prompts), ("tokens", tokens)):
        if not 1 <= min(lengths) <= max(lengths) <= _MAX_LENGTH:
            raise MalformedError(f"a call's length of {name} is not from 1 to {_MAX_LENGTH:,}")
    if max(roles) >= MAX_ROLES:
        raise MalformedError(f"a call has a role beyond the {MAX_ROLES} that a task can have")
    if len(data) - end != -(-sum(tokens) * bits // 8):
        raise MalformedError("the group does not have the stated number of tokens")
    return counts, calls, end


def _unpack(packed: bytes, bits: int, count: int) -> Tokens:
    """Each token lies within the four bytes from its first."""
    words: NDArray[np.uint32] = np.ndarray(len(packed), "<u4", packed + bytes(3), strides=(1,))
    starts = np.arange(count) * bits
    tokens: Tokens = (words[starts >> 3] >> (starts & 7) & (1 << bits) - 1).astype(np.int32)
    return tokens
