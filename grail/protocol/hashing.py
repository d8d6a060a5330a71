"""Domain-separated SHA-256, the source of every seed and binding."""

import hashlib
from collections.abc import Iterator
from itertools import count


def tagged_hash(domain: str, *fields: bytes | str | int) -> bytes:
    """Return the SHA-256 of `grail/v6/<domain>` and the fields, each after its 4-byte length."""
    digest = hashlib.sha256()
    for field in (f"grail/v6/{domain}", *fields):
        if isinstance(field, int):
            field = field.to_bytes(8, "big")
        elif isinstance(field, str):
            field = field.encode()
        digest.update(len(field).to_bytes(4, "big"))
        digest.update(field)
    return digest.digest()


def tagged_int(domain: str, *fields: bytes | str | int) -> int:
    """Hash to a 63-bit number, which fits the signed 64-bit seed of an inference engine."""
    return int.from_bytes(tagged_hash(domain, *fields)[:8], "big") >> 1


def shuffled(size: int, seed: bytes) -> Iterator[int]:
    """Yield 0..size-1 in a lazy Fisher-Yates order that depends on no library's generator."""
    moved: dict[int, int] = {}
    for step, remaining in zip(count(), range(size, 0, -1)):
        pick = step + tagged_int("shuffle", seed, step) % remaining
        yield moved.get(pick, pick)
        moved[pick] = moved.get(step, step)


def sha256_hex(data: bytes) -> str:
    """Return the plain SHA-256 of some bytes, in hex."""
    return hashlib.sha256(data).hexdigest()
