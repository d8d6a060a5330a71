"""A hotkey's one on-chain record: how to read its bucket, and which manifest it has sealed."""

import re
import struct
from dataclasses import dataclass, field
from enum import IntEnum

from grail.protocol.errors import MalformedError, ProtocolViolationError, UnknownRevisionError

MAX_COMMITMENT_BYTES = 200

_MAGIC = b"GR"
_FORMAT = 1
_HEADER = struct.Struct(">2sBBIH32s")  # magic, format, kind, window, groups, manifest hash
_ACCOUNT = re.compile(r"[0-9a-f]{32}")
_KEY = re.compile(r"[!-~]{0,64}")


@dataclass(frozen=True)
class ReadCredentials:
    """Opens a bucket for reading. The endpoint is the reader's own setting, never part of this."""

    account: str
    key_id: str
    secret: str = field(repr=False)

    def __post_init__(self) -> None:
        # The account becomes part of a host name or a path.
        if not _ACCOUNT.fullmatch(self.account):
            raise MalformedError("a bucket's account id must be 32 lower-case hex digits")
        if not (_KEY.fullmatch(self.key_id) and _KEY.fullmatch(self.secret)):
            raise MalformedError("a bucket's keys must be at most 64 printable ASCII characters")


class SealKind(IntEnum):
    """Which kind of manifest a seal fixes."""

    SUBMISSION = 1
    CHECKPOINT = 2


@dataclass(frozen=True)
class Seal:
    """Fixes a manifest by its hash: a miner's for a window, or the trainer's from a window on."""

    kind: SealKind
    window: int
    digest: str
    groups: int = 0  # of a submission: the length of its unbroken run from 0


@dataclass(frozen=True)
class Commitment:
    """A bucket's read credentials, and the seal of a manifest in that bucket."""

    credentials: ReadCredentials
    seal: Seal | None = None  # a validator publishes credentials alone

    @property
    def sealed_groups(self) -> int:
        return self.seal.groups if self.seal else 0

    def encode(self) -> bytes:
        """Return the bytes that go on chain."""
        seal, keys = self.seal, self.credentials
        sealed = (
            (seal.kind, seal.window, seal.groups, bytes.fromhex(seal.digest))
            if seal
            else (0, 0, 0, b"")
        )
        text = f"{keys.account} {keys.key_id} {keys.secret}"
        data = _HEADER.pack(_MAGIC, _FORMAT, *sealed) + text.encode()
        if len(data) > MAX_COMMITMENT_BYTES:
            raise ProtocolViolationError(
                f"a commitment of {len(data)} bytes is over {MAX_COMMITMENT_BYTES}"
            )
        return data

    @classmethod
    def decode(cls, data: bytes) -> "Commitment":
        """Parse any hotkey's bytes. Raises `MalformedError` or `UnknownRevisionError`."""
        if len(data) < 3 or data[:2] != _MAGIC:
            raise MalformedError("not a grail commitment")
        if data[2] != _FORMAT:
            raise UnknownRevisionError(f"commitment format {data[2]} is unknown: upgrade grail")
        if not _HEADER.size < len(data) <= MAX_COMMITMENT_BYTES:
            raise MalformedError(f"a commitment cannot have {len(data)} bytes")
        _, _, kind, window, groups, digest = _HEADER.unpack_from(data)
        try:
            account, key_id, secret = data[_HEADER.size :].decode("ascii").split(" ")
            seal = Seal(SealKind(kind), window, digest.hex(), groups) if kind else None
        except ValueError:
            raise MalformedError("a commitment has a bad kind or bad credentials") from None
        return cls(ReadCredentials(account, key_id, secret), seal)
