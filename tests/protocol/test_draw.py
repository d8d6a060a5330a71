import math
import random
import struct

import pytest
import torch

from grail.protocol.draw import (
    gumbel,
    gumbel_bound,
    noise_keys,
    row_states,
    token_noise,
    token_states,
)


def murmur3(data):
    """MurmurHash3_x86_32 with seed 0, word by word."""

    def rotate(x, bits):
        return (x << bits | x >> (32 - bits)) % 2**32

    h = 0
    for (word,) in struct.iter_unpack("<I", data):
        h ^= rotate(word * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32
        h = (rotate(h, 13) * 5 + 0xE6546B64) % 2**32
    h ^= len(data)
    h = (h ^ h >> 16) * 0x85EBCA6B % 2**32
    h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
    return h ^ h >> 16


def hashes(seed, position, vocabulary):
    rows = row_states(torch.tensor([seed]), torch.tensor([position]))
    keys = noise_keys(rows, token_states(vocabulary, rows.device), "sglang")
    return [key + 2**31 for key in keys.tolist()]


def test_the_engines_known_hashes():
    assert hashes(42, 7, 3) == [0x661EB28D, 0x860D65EC, 0x1F1CC266]


@pytest.mark.parametrize(
    ("noise", "expected"),
    [("sglang", [0.084437, 0.435491, -0.745537]), ("vllm", [0.675300, 0.298965, 2.043484])],
)
def test_the_engines_known_noise(noise, expected):
    values = token_noise(torch.tensor([42]), torch.tensor([7]), 3, noise)
    assert values[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_the_hash_is_murmur3_for_any_seed():
    rng = random.Random(0)
    for seed in [0, 2**31, 2**32 - 1, 2**63 - 1, *(rng.getrandbits(63) for _ in range(50))]:
        position = rng.randrange(2**20)
        expected = [murmur3(struct.pack("<qII", seed, position, j)) for j in range(40)]
        assert hashes(seed, position, 40) == expected


@pytest.mark.parametrize("noise", ["sglang", "vllm"])
def test_noise_is_bounded_and_ordered_as_its_keys(noise):
    keys = torch.tensor([-(2**31), -(2**31) + 1, -1, 0, 2**31 - 3, 2**31 - 1], dtype=torch.int32)
    values = gumbel(keys, noise).tolist()
    assert values == sorted(values)
    assert values[0] > -3.2 and values[-1] < 22.9


def test_the_draw_samples_the_softmax():
    probabilities = torch.tensor([0.6, 0.3, 0.09, 0.01])
    draws = 40_000
    noise = token_noise(torch.arange(draws), torch.zeros(draws, dtype=torch.int64), 4, "sglang")
    counts = (probabilities.log() + noise).argmax(dim=1).bincount()
    for count, p in zip(counts.tolist(), probabilities.tolist(), strict=True):
        assert abs(count - draws * p) < 4 * math.sqrt(draws * p * (1 - p))


@pytest.mark.parametrize("noise", ["sglang", "vllm"])
def test_the_bound_is_above_all_noise_and_close_to_the_large(noise):
    torch.manual_seed(0)
    ends = torch.arange(1000)
    keys = torch.cat((torch.randint(-(2**31), 2**31, (10**5,)), ends - 2**31, 2**31 - 1 - ends))
    exact, bound = gumbel(keys.int(), noise), gumbel_bound(keys.int())
    assert (bound >= exact).all()
    assert (bound - exact)[(exact > 3) & (exact < 18)].max() < 0.03
