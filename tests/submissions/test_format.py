import random

import numpy as np
import pytest
from safetensors.numpy import load, save

from grail.proof.v6 import ProofV6, sketch_size
from grail.protocol.episode import Call, Episode, Evidence, Group
from grail.protocol.errors import MalformedError
from grail.protocol.seeds import Assignment
from grail.submissions.proved import ProvedManifest

ASSIGNMENT = Assignment("hotkey", 30, b"r", "c", "sglang")


def random_group(seed, lengths=None):
    rng = np.random.default_rng(seed)
    prompt = rng.integers(2**31, size=rng.integers(1, 30), dtype=np.int32)
    episodes = tuple(
        Episode(
            (Call(prompt, rng.integers(2**31, size=length, dtype=np.int32)),),
            rng.random(),
            Evidence(-rng.random(length, dtype=np.float32), rng.bytes(sketch_size(length))),
            rng.bytes(64),
        )
        for length in lengths or rng.integers(1, 40, 16).tolist()
    )
    return Group(7, episodes)


def content(group):
    return [
        (ProofV6().binding(ASSIGNMENT, group.number, slot, episode), episode.signature)
        for slot, episode in enumerate(group.episodes)
    ]


def test_groups_round_trip():
    for seed in range(50):
        group = random_group(seed)
        assert content(
            ProvedManifest.decode_group(7, ProvedManifest.encode_group(group), 16)
        ) == content(group)


def test_the_largest_honest_group_is_within_the_limit():
    assert len(
        ProvedManifest.encode_group(random_group(0, [511] * 16))
    ) < ProvedManifest.max_group_bytes(512, 16)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("tokens", lambda c: c.astype(np.int64), "tokens is not a vector of I32"),
        ("tokens", lambda c: c[None], "tokens is not a vector"),
        ("logprobs", lambda c: c[:-1], "logprobs does not have"),
        ("rewards", lambda c: c[:15], "15 slots"),
        ("lengths", lambda c: np.array([0, c[0] + c[1], *c[2:]], np.int32), "stated lengths"),
        ("lengths", lambda c: np.full(16, 2**31 - 1, np.int32), "stated lengths"),
        ("extra", lambda c: np.zeros(1), "columns"),
    ],
)
def test_a_wrong_column_is_named(column, change, message):
    columns = load(ProvedManifest.encode_group(random_group(0)))
    with pytest.raises(MalformedError, match=message):
        ProvedManifest.decode_group(7, save(columns | {column: change(columns.get(column))}), 16)


def test_damage_is_refused_or_decodes_but_never_crashes():
    rng, whole, refused = random.Random(0), ProvedManifest.encode_group(random_group(0)), 0
    for _ in range(3000):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 1200))] = rng.randrange(256)
        try:
            assert len(ProvedManifest.decode_group(7, bytes(data), 16).episodes) == 16
        except MalformedError:
            refused += 1
    assert 1500 < refused < 3000
