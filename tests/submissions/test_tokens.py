import random

import numpy as np
import pytest

from grail.protocol.episode import Call, Episode, Group, PromptDigest
from grail.protocol.errors import MalformedError
from grail.submissions.tokens import TokenManifest, call_lengths


def random_group(seed, vocabulary, slots=4, longest=40, most_calls=3):
    rng = np.random.default_rng(seed)

    def tokens():
        return rng.integers(vocabulary, size=rng.integers(1, longest + 1), dtype=np.int32)

    def episode():
        return Episode(tuple(Call(tokens(), tokens()) for _ in range(rng.integers(most_calls) + 1)))

    return Group(7, tuple(episode() for _ in range(slots)))


@pytest.mark.parametrize("vocabulary", [1, 2, 255, 257, 49_152, 151_936, 2**24])
def test_a_group_comes_back_with_digests_for_its_prompts(vocabulary):
    for seed in range(20):
        group = random_group(seed, vocabulary)
        data = TokenManifest.encode_group(group)
        decoded = TokenManifest.decode_group(7, data, 4)
        assert [len(e.calls) for e in decoded.episodes] == [len(e.calls) for e in group.episodes]
        for call, back in zip(group.calls, decoded.calls, strict=True):
            assert back.completion.tolist() == call.completion.tolist()
            assert back.prompt_digest == PromptDigest.of(call.prompt)
        assert call_lengths(data, 4) == [(len(c.prompt), len(c.completion)) for c in group.calls]
        assert TokenManifest.encode_group(decoded) == data


def test_a_thousand_tokens_of_a_large_vocabulary_take_under_2300_bytes():
    call = Call(np.arange(200, dtype=np.int32), np.full(1000, 151_935, np.int32))
    assert len(TokenManifest.encode_group(Group(0, (Episode((call,)),) * 16))) < 16 * 2300


def test_damaged_bytes_give_a_group_or_a_named_error():
    rng, whole, refused = random.Random(0), TokenManifest.encode_group(random_group(0, 999)), 0
    for _ in range(2000):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 120))] = rng.randrange(256)
        try:
            assert len(TokenManifest.decode_group(7, bytes(data), 4).episodes) == 4
        except MalformedError:
            refused += 1
    assert 1000 < refused < 2000
