"""Which of a table's rows a seed gives, when the checkpoint says that some of them rest."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grail.protocol.errors import MalformedError
from grail.protocol.hashing import tagged_int

_FROM_ALL_ROWS_ONE_IN = 10


def encode_resting(rests: NDArray[np.bool_]) -> bytes:
    """Return a checkpoint's file of resting rows: a bit for each row, the lowest first."""
    return np.packbits(rests, bitorder="little").tobytes()


def decode_resting(data: bytes, rows: int) -> NDArray[np.bool_]:
    """Return whether each row rests."""
    if len(data) != -(-rows // 8):
        raise MalformedError(
            f"the checkpoint's resting rows do not have a bit for each of {rows:,}"
        )
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=rows, bitorder="little")
    return bits.astype(np.bool_)


@dataclass(frozen=True, eq=False)
class RowDraw:
    """Draws nine problems in ten from the rows that do not rest, and the tenth from all."""

    rows: int
    awake: NDArray[np.int32]  # the numbers of those that do not rest

    @classmethod
    def decode(cls, data: bytes, rows: int) -> "RowDraw":
        """Read a checkpoint's file for a table of this many rows."""
        return cls(rows, np.flatnonzero(~decode_resting(data, rows)).astype(np.int32))

    def row(self, seed: int) -> int:
        """Return a seed's row. While none rests, it is the one that revision 1 gives."""
        if len(self.awake) and tagged_int("all-rows", seed) % _FROM_ALL_ROWS_ONE_IN:
            return int(self.awake[seed % len(self.awake)])
        return seed % self.rows
