import hashlib
import json
import math
import struct

import pytest

from tests.support.records import vectors
from tools import v6_vectors

KNOWN = vectors("v6.json")
SECOND = vectors("revision-2.json")


def test_the_protocol_has_not_moved():
    assert json.loads(json.dumps(v6_vectors.vectors())) == KNOWN
    assert json.loads(json.dumps(v6_vectors.revision_two_vectors())) == SECOND


def h(domain, *fields):
    raw = [f.to_bytes(8) if type(f) is int else f for f in (f"grail/v6/{domain}", *fields)]
    raw = [f.encode() if type(f) is str else f for f in raw]
    return hashlib.sha256(b"".join(len(f).to_bytes(4) + f for f in raw)).digest()


def n(*fields):
    return int.from_bytes(h(*fields)[:8]) >> 1


def test_the_specification_alone_gives_the_vectors():
    """Written from docs/protocol.md, with nothing from the package."""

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


def test_the_specification_alone_gives_revision_two():
    given, market = SECOND["inputs"], SECOND["inputs"]["market"]
    prompt, completions, size = given["prompt"], given["completions of group 0"], 3
    tokens = [token for completion in completions for token in completion]
    bits, digest = max(tokens).bit_length(), h("prompt", struct.pack("<3i", *prompt))[:16]
    blob = struct.pack("<BH3H", bits, size, 1, 1, 1)
    blob += b"".join(struct.pack("<BI16sI", 0, len(prompt), digest, len(c)) for c in completions)
    packed = sum(token << i * bits for i, token in enumerate(tokens))
    blob += packed.to_bytes(math.ceil(len(tokens) * bits / 8), "little")
    assert blob.hex() == SECOND["group 0"]

    scale = market["cost_length"]
    costs = [sum(scale + len(prompt) + i for i in range(len(c))) for c in completions]
    work = [sum(costs) // scale, *given["work of groups 1 to 3"]]
    assert work[0] == SECOND["work of group 0"]
    by_work = [sum(sum(costs[:k]) <= p * scale for k in (1, 2)) for p in range(work[0])]
    assert [*by_work, 0, 1, 2] == SECOND["slot at each point of group 0"]

    budget, slots = market["audit_tokens"] * 4 // given["groups of all miners"], size * 4
    draws = min(max(budget * size * sum(work) // (2 * sum(w * w for w in work)), 4), 32, slots)
    points, source = {}, (bytes.fromhex(given["challenge"]), given["hotkey"])
    for domain, sizes, first in (
        ("audit-work", work, [0] * 4),
        ("audit-episodes", [size] * 4, work),
    ):
        units = [(g, first[g] + unit) for g in range(4) for unit in range(sizes[g])]
        for i in range(draws):
            group, point = units[(i * len(units) + n(domain, *source, i) % len(units)) // draws]
            points.setdefault(group, []).append(point)
    assert [[group, points[group]] for group in sorted(points)] == SECOND["points by group"]

    def tail(trials, k, rate=market["outlier_rate"]):
        terms = (math.comb(trials, i) * rate**i * (1 - rate) ** (trials - i) for i in range(k + 1))
        return 1 - sum(terms)

    allowed = [next(k for k in range(99) if tail(t, k) < 1e-4) for t in (10, 1000, 32_768)]
    assert allowed == SECOND["outliers allowed in 10, 1000 and 32768 tokens"]

    most, mean = given["tolerances"]["margin"], given["tolerances"]["mean_margin"]
    stretches = given["an episode, as (tokens, logprob, margin)"]
    episode = [(1 - math.exp(p), margin) for count, p, margin in stretches for _ in range(count)]
    starts = [i for i in range(len(episode) - 63) if sum(d for d, _ in episode[i : i + 64]) < 4]
    excess = steered = 0
    for i, (doubt, margin) in enumerate(episode):
        in_run = any(start <= i < start + 64 for start in starts)
        excess = max(0, excess + margin - 4 * mean * (16 * doubt if in_run else 1))
        steered += in_run and excess > 2 * most
    assert steered == SECOND["steered tokens of that episode"] > 0

    audits = given["audits, as (accepted, tokens, sum of clipped margins)"]
    for audit, credit in zip(audits, SECOND["credit of each audit"], strict=True):
        accepted, lengths, margins = map(sum, zip(*audit, strict=True))
        drift = sum(min(1, mean * length / margin) for _, length, margin in audit) / 8
        drift = 1 if margins <= mean * lengths + 4 * most else drift
        assert sum(work) * (1 - 4 * (8 - accepted) / 8) * drift == pytest.approx(credit)
    for credits, shares in zip(given["credits"], SECOND["shares"], strict=True):
        price = (1 - market["burn"]) / max(market["demand"], sum(credits.values()))
        assert {hotkey: price * credit for hotkey, credit in credits.items()} == pytest.approx(
            shares
        )
