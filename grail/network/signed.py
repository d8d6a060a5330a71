"""Signed documents: manifests and reports.

A file is `{"signature":"<128 hex>","body":<JSON>}`. The signature covers the body's exact bytes,
so no reader has to reproduce our way of writing JSON, and `jq` still reads the file.
"""

import re
from dataclasses import dataclass
from typing import ClassVar, Self, get_args

from pydantic import BaseModel

from grail.network.wallet import Hotkey, is_signed_by
from grail.protocol.errors import MalformedError, UnknownRevisionError
from grail.protocol.hashing import sha256_hex, tagged_hash
from grail.protocol.schema import Address, Count, Record, parse_json

_ENVELOPE = re.compile(rb'\{"signature":"([0-9a-f]{128})","body":(.*)\}\s*', re.DOTALL)


@dataclass(frozen=True)
class Envelope:
    """A document's exact bytes, and the signature on them."""

    signature: bytes
    body: bytes

    @property
    def digest(self) -> str:
        """The document's id, as sealed on chain."""
        return sha256_hex(self.body)

    def encode(self) -> bytes:
        """Return the bytes of the file."""
        return b'{"signature":"%s","body":%s}\n' % (self.signature.hex().encode(), self.body)

    @classmethod
    def decode(cls, data: bytes, name: str = "the file") -> "Envelope":
        """Split a file into signature and body, checking neither. An error calls it `name`."""
        match = _ENVELOPE.fullmatch(data)
        if not match:
            raise MalformedError(f"{name} is not a signed grail document")
        return cls(bytes.fromhex(match[1].decode()), match[2])


class _Versioned(BaseModel):
    """The one field that a document has in every format."""

    format: Count


class Document(Record):
    """A signed record of one hotkey and window. Each kind declares the formats that it reads."""

    KIND: ClassVar[str]
    MAX_BYTES: ClassVar[int]

    format: int  # each kind narrows it to a `Literal`
    hotkey: Address
    window: Count

    def sign(self, hotkey: Hotkey) -> Envelope:
        """Serialize the document and sign it, for this kind only."""
        body = self.model_dump_json().encode()
        return Envelope(hotkey.sign(tagged_hash(self.KIND, body)), body)

    @classmethod
    def open(cls, data: bytes, signer: str, window: int, digest: str | None = None) -> Self:
        """Parse a document only if `signer` signed it for this window, and sealed it if asked."""
        document = cls.parse(cls.signed_body(data, signer, window, digest))
        if (document.hotkey, document.window) != (signer, window):
            raise MalformedError(
                f"the {cls.KIND} is that of {document.hotkey} for window {document.window}"
            )
        return document

    @classmethod
    def signed_body(cls, data: bytes, signer: str, window: int, digest: str | None = None) -> bytes:
        """Return a file's body, unparsed, if `signer` signed it, and sealed it if asked."""
        envelope = Envelope.decode(data, f"the {cls.KIND} of {signer} for window {window}")
        if digest is not None and envelope.digest != digest:
            raise MalformedError(f"the {cls.KIND} is not the one whose hash is on chain")
        if not is_signed_by(signer, tagged_hash(cls.KIND, envelope.body), envelope.signature):
            raise MalformedError(f"the {cls.KIND} is not signed by {signer}")
        return envelope.body

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Parse a body, without checking who signed it."""
        cls.require_format(body)
        return parse_json(cls, body, f"the {cls.KIND}", cls.MAX_BYTES)

    @classmethod
    def format_of(cls, body: bytes) -> int:
        """Return the format that a body states."""
        return parse_json(_Versioned, body, f"the {cls.KIND}", cls.MAX_BYTES).format

    @classmethod
    def require_format(cls, body: bytes) -> None:
        """Refuse a format that this kind does not have, before reading any other field."""
        version = cls.format_of(body)
        if version not in get_args(cls.model_fields["format"].annotation):
            raise UnknownRevisionError(f"{cls.KIND} format {version} is unknown: upgrade grail")
