import random
from collections import Counter

import pytest
from grail.protocol.audit import audit_sample, audit_sizes, unbroken_run

from grail.protocol.constants import MAINNET


@pytest.mark.parametrize(
    ("numbers", "credited"),
    [([], 0), ([1, 2], 0), ([0, 1, 3], 2), ([3, 0, 1], 2), (range(400), 400)],
)
def test_credit_covers_the_unbroken_run(numbers, credited):
    assert unbroken_run(numbers) == credited


def test_the_budget_is_shared_by_claim_within_its_bounds():
    assert audit_sizes({"big": 60_000, "one": 1, "none": 0}, MAINNET) == {
        "big": 64,
        "one": 7,
        "none": 0,
    }
    sizes = audit_sizes({str(n): 313 for n in range(255)} | {"small": 1}, MAINNET)
    assert (sizes["0"], sizes["small"]) == (8, 4)


def test_a_sample_has_its_size_and_is_spread_over_groups():
    rng = random.Random(0)
    for _ in range(200):
        groups = rng.randint(1, 100)
        size = rng.randint(1, min(64, 16 * groups))
        sample = audit_sample(rng.randbytes(32), "miner", groups, size, MAINNET)
        counts = [len(set(slots)) for slots in sample.values()]
        assert sum(counts) == size
        assert len(sample) == min(size, groups)
        assert max(counts) - min(counts) <= 1


def test_no_slot_is_safe_from_the_audit():
    hits = Counter(
        (group, slot)
        for n in range(4000)
        for group, slots in audit_sample(n.to_bytes(2), "miner", 8, 4, MAINNET).items()
        for slot in slots
    )
    assert len(hits) == 8 * 16
    assert min(hits.values()) > 80 and max(hits.values()) < 175
