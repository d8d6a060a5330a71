from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from grail.bench.simulated_engine import Batcher, length_of
from grail.miner.pace import ChainClock, Pace
from grail.protocol.errors import OutageError
from grail.protocol.hashing import tagged_int
from grail.protocol.revision import unbroken_run


def test_no_group_starts_that_the_measured_drain_would_make_late():
    clock = SimpleNamespace(tick=lambda: None, now=lambda: clock.block, block=30)
    pace = Pace(clock)

    def admits(block, group):
        clock.block = block
        return pace.admit(group)

    pace.begin(57)
    assert admits(30, 0)
    clock.block = 42
    pace.finish(0)
    assert admits(49, 1) and not admits(50.5, 2)  # half of the latency, until a drain is known
    clock.block = 53
    pace.finish(1)
    pace.end()

    pace.begin(87)
    assert admits(81, 1) and not admits(82.5, 2)  # the 4 blocks that were measured
    clock.block = 86.9
    assert not pace.is_over()
    clock.block = 87
    assert pace.is_over()
    pace.end()  # with group 1 cut short

    pace.begin(117)
    assert admits(110.5, 1) and not admits(110.7, 2) and admits(116, 0)  # between 4 and 7.8


def test_the_clock_waits_for_a_late_block_and_runs_on_through_an_outage():
    chain = SimpleNamespace(head=lambda: 7)
    clock = ChainClock(chain, block_seconds=1e-9)
    clock.tick()
    assert 7.9 < clock.now() < 8
    chain.head = Mock(side_effect=OutageError("down"))
    clock.tick()
    assert clock.now() > 9


def simulate(servers, rate, stretch, windows):
    """Each window's credited and started groups, on servers of one GPU."""
    clock = SimpleNamespace(tick=lambda: None, now=lambda: clock.block)
    pace = Pace(clock)
    for window in range(windows):
        engines = [Batcher(rate, 1, lambda seed: stretch * length_of(seed)) for _ in range(servers)]
        loads, left, group_of, is_admitting = [0] * servers, Counter(), {}, True
        clock.block = -2
        pace.begin(27, servers, stretch * 4096)
        while not pace.is_over() and (is_admitting or sum(loads)):
            while (
                is_admitting and min(loads) < 576 and (not sum(loads) or pace.has_room(sum(loads)))
            ):
                if is_admitting := pace.admit(group := len(left)):
                    least, left[group] = loads.index(min(loads)), 16
                    loads[least] += 16
                    for slot in range(16):
                        group_of[seed := tagged_int("test", window, group, slot)] = group
                        engines[least].add(seed)
            clock.block += 0.05
            for n, engine in enumerate(engines):
                for seed, _ in engine.advance(12 * (clock.block + 2)):
                    loads[n] -= 1
                    left[group_of[seed]] -= 1
                    if not left[group_of[seed]]:
                        pace.finish(group_of[seed])
        pace.end()
        yield unbroken_run(group for group in left if not left[group]), len(left)


@pytest.mark.parametrize(
    ("rate", "stretch", "least"),
    [(12.44, 1, 400), (30, 8, 30)],  # A100s up to 4,096 tokens, and H100s up to 32,768
)
def test_slow_completions_leave_no_early_gap_even_in_the_first_window(rate, stretch, least):
    windows = list(simulate(8, rate, stretch, 5))
    assert all(credited >= max(least, 0.8 * started) for credited, started in windows), windows


def test_a_limit_that_completions_never_reach_stops_holding_the_engine_back():
    clock = SimpleNamespace(tick=lambda: None, now=lambda: clock.block, block=0)
    pace = Pace(clock)
    pace.begin(27, 1, 32_768)
    assert pace.admit(0) and pace.has_room(32) and not pace.has_room(64)
    clock.block = 2
    pace.finish(0)
    pace.admit(1)
    pace.finish(1)
    pace.end()
    pace.begin(57, 1, 32_768)
    assert pace.has_room(160)
