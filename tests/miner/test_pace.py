from types import SimpleNamespace
from unittest.mock import Mock

from grail.miner.pace import ChainClock, Pace
from grail.protocol.errors import OutageError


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
