import hashlib
from collections import Counter
from dataclasses import replace

from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.seeds import Assignment, beacon_round


def test_fields_are_hashed_after_their_lengths():
    data = b"\0\0\0\x0agrail/v6/x" + b"\0\0\0\2ab" + b"\0\0\0\x08" + (258).to_bytes(8, "big")
    assert tagged_hash("x", "ab", 258) == hashlib.sha256(data).digest()
    assert tagged_hash("x", "a", "bc") != tagged_hash("x", "ab", "c")


def test_a_shuffle_is_a_fair_permutation():
    assert all(sorted(shuffled(size, b"seed")) == list(range(size)) for size in range(40))
    orders = Counter(tuple(shuffled(3, tagged_hash("test", n))) for n in range(6000))
    assert len(orders) == 6
    assert all(880 < count < 1120 for count in orders.values())


def test_every_slot_has_its_own_63_bit_seed():
    base = Assignment("a", 30, b"r", "c", "sglang")
    assignments = [base, replace(base, hotkey="b"), replace(base, randomness=b"s")]
    seeds = [
        derive(assignment, group, index)
        for derive in (Assignment.problem_seed, Assignment.episode_seed)
        for assignment in assignments
        for group in range(4)
        for index in range(16)
    ]
    assert len(set(seeds)) == len(seeds)
    assert min(seeds) >= 0 and max(seeds).bit_length() == 63


def test_the_beacon_round_is_the_latest_that_exists():
    assert [beacon_round(1692803367 + seconds) for seconds in (0, 2, 3, 30)] == [1, 1, 2, 11]
