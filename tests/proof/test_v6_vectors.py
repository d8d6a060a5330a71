import hashlib
import json
import struct

from tests.support.records import vectors
from tools import v6_vectors

KNOWN = vectors("v6.json")


def test_the_protocol_has_not_moved():
    assert json.loads(json.dumps(v6_vectors.vectors())) == KNOWN


def test_the_specification_alone_gives_the_vectors():
    """Written from docs/protocol.md, with nothing from the package."""

    def h(domain, *fields):
        raw = [f.to_bytes(8) if type(f) is int else f for f in (f"grail/v6/{domain}", *fields)]
        raw = [f.encode() if type(f) is str else f for f in raw]
        return hashlib.sha256(b"".join(len(f).to_bytes(4) + f for f in raw)).digest()

    def n(*fields):
        return int.from_bytes(h(*fields)[:8]) >> 1

    def shuffle(size, seed):
        items = list(range(size))
        for i in range(size):
            j = i + n("shuffle", seed, i) % (size - i)
            items[i], items[j] = items[j], items[i]
        return items

    given = KNOWN["inputs"]
    source = bytes.fromhex(given["block_hash"]), bytes.fromhex(given["beacon"])
    randomness, challenge, hotkey = h("window", *source), h("challenge", *source), given["hotkey"]
    assert n("seed", randomness, hotkey, 3, 0) == KNOWN["rollout seed"]
    assert n("problem", randomness, hotkey, 3, 1) == KNOWN["problem seeds of attempts 0 and 1"][1]

    sketch = b""
    for i in (7, 23, 39):
        state = [((37 * j + 11 * i) % 127 - 63.25) / 4 for j in range(64)]
        largest = sorted(sorted(range(64), key=lambda j: -abs(state[j]))[:16])
        sketch += b"".join(struct.pack("<He", j, state[j]) for j in largest)
    assert sketch.hex() == KNOWN["sketch"]

    signed = h(
        *("rollout", hotkey, given["window"], randomness, given["checkpoint"], "sglang", 3, 0),
        struct.pack("<3i", *given["prompt"]),
        struct.pack("<40i", *KNOWN["tokens"]),
        struct.pack("<f", -0.5) * 40,
        sketch,
        struct.pack("<d", 0.25),
    )
    assert signed.hex() == KNOWN["binding"]
    positions = shuffle(40, h("logprobs", challenge, signed))[:32]
    assert sorted(positions) == KNOWN["challenged positions"]
    groups = shuffle(3, h("audit-groups", challenge, hotkey))
    assert KNOWN["audit of 8 among 3 groups"] == [
        [group, shuffle(16, h("audit-slots", challenge, hotkey, group))[:count]]
        for group, count in zip(groups, (3, 3, 2), strict=True)
    ]
