"""Messages over a socket, each after its length. The other end may be hostile.

Python values go as JSON. Only plain data crosses, so no answer brings its own `==` along.
"""

import json
import socket
import sys
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

MAX_MESSAGE_BYTES = 8 << 20
_LENGTH_BYTES = 8

_COLLECTIONS: dict[str, type] = {t.__name__: t for t in (list, tuple, set, frozenset, deque)}
_TYPES = _COLLECTIONS | {t.__name__: t for t in (bool, int, float, complex, str, bytes, dict)}


class ChannelError(Exception):
    """The other end has gone, or sent something that is no message."""


class Channel:
    """One end of a connection between the host and a job, or between two jobs."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, message: object) -> None:
        """Send a message as JSON."""
        self.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        """Wait for the next JSON message."""
        try:
            return json.loads(self.receive_bytes(MAX_MESSAGE_BYTES))
        except (ValueError, RecursionError):
            raise ChannelError("not JSON") from None

    def send_bytes(self, data: bytes | memoryview) -> None:
        """Send raw bytes as one message."""
        try:
            self._connection.sendall(len(data).to_bytes(_LENGTH_BYTES))
            self._connection.sendall(data)
        except ConnectionError:
            raise ChannelError("closed") from None

    def receive_bytes(self, limit: int) -> bytearray:
        """Wait for the next message, which may have up to `limit` bytes."""
        length = int.from_bytes(self._read(_LENGTH_BYTES))
        if length > limit:
            raise ChannelError("too long")
        return self._read(length)

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        missing = memoryview(data)
        while missing:
            try:
                count = self._connection.recv_into(missing)
            except ConnectionError:
                count = 0
            if not count:
                raise ChannelError("closed")
            missing = missing[count:]
        return data


def encode(value: object, refer: Callable[[Any], int]) -> Any:
    """Turn a value into JSON data, and a subclass into its base.

    `refer` numbers an object that is not plain data.
    """
    match value:
        case None | bool() | float() | str():
            return value
        case int():
            return ["int", hex(value)]  # JSON's decimal digits are limited
        case complex():
            return ["complex", [value.real, value.imag]]
        case bytes() | bytearray():
            return ["bytes", value.hex()]
        case Fraction():
            return ["fraction", [hex(value.numerator), hex(value.denominator)]]
        case Decimal():
            return ["decimal", str(value)]
        case dict():
            return ["dict", [[encode(k, refer), encode(v, refer)] for k, v in value.items()]]
        case type() if value in _TYPES.values():
            return ["type", value.__name__]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        array = numpy.asarray(value)
        flat = [encode(item, refer) for item in array.ravel().tolist()]
        return ["array", array.dtype.str, array.shape, flat] if array.ndim else flat[0]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            items: Any = value
            return [name, [encode(item, refer) for item in items]]
    return ["object", refer(value)]


def decode(data: Any, resolve: Callable[[int], object]) -> Any:
    """Rebuild a value. `resolve` finds the object that has a number."""
    match data:
        case None | bool() | float() | str():
            return data
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["complex", [float(real), float(imaginary)]]:
            return complex(real, imaginary)
        case ["bytes", str(digits)]:
            return bytes.fromhex(digits)
        case ["fraction", [str(numerator), str(denominator)]]:
            return Fraction(int(numerator, 16), int(denominator, 16))
        case ["decimal", str(text)]:
            return Decimal(text)
        case ["dict", list(pairs)]:
            return {decode(key, resolve): decode(value, resolve) for key, value in pairs}
        case ["type", str(name)]:
            return _TYPES[name]
        case ["object", int(number)]:
            return resolve(number)
        case ["array", str(dtype), list(shape), list(items)]:
            import numpy  # slow, and seldom needed

            return numpy.array([decode(item, resolve) for item in items], dtype).reshape(shape)
        case [str(name), list(items)]:
            return _COLLECTIONS[name](decode(item, resolve) for item in items)
    raise ValueError("not an encoded value")
