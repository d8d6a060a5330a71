"""An endpoint that limits its callers, and how little a node asks of it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import pytest

from grail.network.live.backoff import BackOff, ThrottledError, parse_retry_after
from grail.network.live.chain import LiveChain
from grail.network.live.rpc import Connection
from tests.support.live.node import SUBMIT, Limiter, Node
from tests.support.live.subtensor import NETUID


def refuse_for(live, seconds, per_second=100):
    live.node.limiter = Limiter(per_second, burst=20)
    live.node.limiter.closed_until = time.monotonic() + seconds


def methods(live, since=0):
    return [seen.method for seen in live.node.seen[since:]]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_refused_dial_is_not_repeated_early_nor_taken_to_another_endpoint(live):
    hotkey = live.join("a", 0).hotkey
    refuse_for(live, 600)
    with closing(Node(live.chain)) as other:
        connection = Connection([live.node.url, other.url], [], timeout=15)
        with closing(LiveChain(connection, NETUID, hotkey, lambda: None)) as chain:
            for call in (chain.head, chain.own_commitment, lambda: chain.commit(b"x")):
                with pytest.raises(ThrottledError, match=r"\(429\).*BT_CHAIN_ENDPOINT") as refusal:
                    call()
                assert 500 < refusal.value.retry_after <= 600
        assert methods(live) == ["dial"] and not other.seen


def test_the_socket_and_its_heads_outlive_a_refusal_and_a_drop_waits_for_its_end(live):
    chain = live.join("a", 0).chain
    chain.head()
    refuse_for(live, 600)
    with pytest.raises(ThrottledError, match="-32005"):
        chain.own_commitment()
    live.make_blocks(2)
    assert chain.finalized() == live.chain.head
    live.node.go_down(None)
    time.sleep(0.6)  # the SDK would dial after 0.25 s
    assert methods(live).count("dial") == 1


def test_an_archives_refusal_holds_up_only_the_calls_that_need_it(live):
    with closing(Node(live.chain)) as archive:
        chain = live.join("a", 0, archive_endpoints=archive.url).chain
        old = chain.commit(b"old")
        live.make_blocks(2)
        live.node.pruned_below = old + 1
        archive.limiter = Limiter(100, burst=20)
        archive.limiter.closed_until = time.monotonic() + 600
        for _ in range(2):
            with pytest.raises(ThrottledError, match="429") as refusal:
                chain.commitments(old)
            assert 500 < refusal.value.retry_after <= 600
        chain.commit(b"seal")
        assert chain.own_commitment() == b"seal"
        assert len(archive.seen) == methods(live).count("dial") == 1


def test_a_call_of_many_requests_ends_though_the_burst_is_spent(live):
    node = live.join("v", 0, permit=True)
    live.node.limiter = Limiter(per_second=50, burst=1)
    node.chain.set_weights({0: 1}, version_key=1)
    assert node.chain.weights(node.hotkey.address) == {0: 1}
    assert any(seen.retry_after for seen in live.node.seen)
    assert methods(live).count("dial") == 1


def test_a_seal_goes_before_the_reads_that_waited_longer(live):
    chain = live.join("a", 0).chain
    chain.commit(b"first")
    refuse_for(live, 0.7)
    with ThreadPoolExecutor() as threads:
        read = threads.submit(chain.metagraph, live.chain.head)
        until(lambda: live.node.seen[-1].retry_after)
        since = len(live.node.seen)
        chain.commit(b"seal")
        assert read.result(60).neurons
    assert methods(live, since).index(SUBMIT) < methods(live, since).index("state_call")


def test_a_policy_close_and_a_403_pause_for_longer_each_time(live):
    chain = live.join("a", 0, chain_timeout=2).chain
    chain.head()
    live.node.refusal = 403
    live.node.hang_up(1008)
    with pytest.raises(ThrottledError, match="403") as refusal:
        chain.own_commitment()
    assert refusal.value.retry_after is None and methods(live).count("dial") <= 8


def test_heads_cost_no_request_and_a_lost_subscription_is_renewed(live):
    chain = live.join("a", 0, chain_timeout=2).chain
    chain.head()
    since = len(live.node.seen)
    for _ in range(3):
        live.make_blocks(1)
        assert chain.head() == chain.finalized() == live.chain.head
    assert not methods(live, since)
    chain.wait_for(live.chain.head)
    assert methods(live, since) == ["chain_getBlockHash", "state_getStorageAt"]
    live.node.forget_subscriptions()
    live.make_blocks(1)
    assert chain.wait_for(live.chain.head).timestamp == live.chain.time_of(live.chain.head)
    assert methods(live).count("dial") == 1


def test_all_commitments_are_one_request_and_so_is_the_trainers(live):
    node = live.join("a", 255)
    block, us = node.chain.commit(b"x"), node.hotkey.address
    assert len(node.chain.metagraph(node.chain.wait_for(block).number).neurons) == 256
    since = len(live.node.seen)
    for _ in range(2):
        assert node.chain.commitments(block) == {us: node.chain.commitment(us, block)} == {us: b"x"}
    assert methods(live, since) == ["state_queryStorageAt", "state_getStorageAt"]


def test_refusals_that_arrive_together_are_one():
    back_off = BackOff(first_pause=100)
    for _ in range(5):
        back_off.refused("no", None)
    assert 50 < back_off.take_turn(is_urgent=True) <= 100


def test_retry_after_in_each_form():
    later = time.time() + 1000
    for text in ("1000", str(later), formatdate(later, usegmt=True)):
        assert parse_retry_after(text) == pytest.approx(1000, abs=60)
    assert parse_retry_after("inf") == parse_retry_after("99999") == 3600
    assert {parse_retry_after(text) for text in (None, "", "0", "-1", "nan", "soon")} == {None}
