"""What only a real chain does: fall silent, limit rates, prune, and hide weights for a while."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import pytest

from grail.network.chain import RateLimitedError
from grail.network.live.chain import LiveChain
from grail.network.live.rpc import Connection
from grail.protocol.errors import ConfigError, OutageError
from tests.support.live.node import SUBMIT, Fault, Node
from tests.support.live.subtensor import FIRST_BLOCK, NETUID, TEMPO, Subtensor


@contextmanager
def blocks_passing(live):
    """From when the faults have struck."""

    def make():
        while not done.is_set():
            live.make_blocks(0 if live.node.faults else 1)

    done = threading.Event()
    threading.Thread(target=make, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def commits(live, node):
    return [block for block, _ in live.chain.calls_of(node.hotkey.address, "set_commitment")]


@pytest.mark.parametrize("kind", ["silent", "drop"])
def test_a_read_outlives_a_bad_socket(live, kind):
    chain = live.join("a", 0, chain_timeout=2).chain
    chain.commit(b"x")
    live.node.faults.append(Fault("state_getStorageAt", kind))
    assert chain.own_commitment() == b"x"
    assert not live.node.faults


@pytest.mark.parametrize(
    ("kind", "lands_after"), [("silent", 0), ("silent", None), ("drop", None), ("drop", 8)]
)
def test_a_write_in_doubt_lands_exactly_once(live, kind, lands_after):
    node = live.join("a", 0, chain_timeout=2)
    node.chain.wait_for(live.chain.head)
    live.node.faults.append(Fault(SUBMIT, kind, lands_after=lands_after))
    with blocks_passing(live) if lands_after else nullcontext():
        block = node.chain.commit(b"x")
    assert not live.node.faults and not live.chain.pool
    assert [block, node.chain.commit(b"next")] == commits(live, node)


def test_a_write_that_raises_never_lands(live):
    node = live.join("a", 0)
    live.node.faults.append(Fault(SUBMIT, "drop", lands_after=40))
    with blocks_passing(live), pytest.raises(OutageError):
        node.chain.commit(b"x")
    live.make_blocks(50)
    assert not live.node.faults and node.chain.own_commitment() is None


def test_an_unchanged_commitment_is_never_sent_again(live):
    blocks = {live.join("a", 0).chain.commit(b"same") for _ in range(3)}
    assert len(blocks) == live.node.counts[SUBMIT] == 1


def test_records_of_any_length_come_back_and_foreign_ones_are_passed_over(live):
    node, other = live.join("a", 0), live.join("b", 1).hotkey.address
    for fields in ([{"BigRaw": b"0xzz"}], ["None", "Raw0"], []):
        record = {"deposit": 0, "block": 1, "info": {"fields": fields}}
        live.chain.put("Commitments", "CommitmentOf", [NETUID, other], record)
        data = b"0xff" + bytes(range(124 + 32 * len(fields)))
        assert node.chain.commitments(node.chain.commit(data)) == {node.hotkey.address: data}


def test_a_rate_limit_names_the_next_allowed_block(live):
    live.chain.set(WeightsSetRateLimit=100)
    live.chain.commit_budget = 100
    chain = live.join("v", 0, permit=True).chain
    block = chain.set_weights({0: 1}, version_key=1)
    with pytest.raises(RateLimitedError, match=f"block {block + 100}"):
        chain.set_weights({0: 1}, version_key=1)
    live.make_blocks(100)
    assert chain.set_weights({0: 1}, version_key=1) == block + 101

    chain.commit(b"1")
    with pytest.raises(RateLimitedError) as refusal:
        chain.commit(b"2")
    assert refusal.value.next_block == FIRST_BLOCK + TEMPO + 1


def test_under_commit_reveal_weights_are_hidden_and_due_later(live):
    live.chain.set(CommitRevealWeightsEnabled=True, WeightsVersionKey=2)
    node = live.join("v", 0, permit=True)
    with pytest.raises(ConfigError, match="version 2"):
        node.chain.set_weights({0: 1}, version_key=1)
    due = node.chain.set_weights({0: 1}, version_key=2)
    [(block, call)] = live.chain.calls_of(
        node.hotkey.address, "commit_timelocked_mechanism_weights"
    )
    assert call["reveal_round"] > 0 and due > block + TEMPO
    assert node.chain.weights(node.hotkey.address) == {}


def test_an_archive_serves_what_the_node_has_pruned(live):
    node = live.join("a", 0)
    block = node.chain.commit(b"old")
    live.make_blocks(5)
    live.node.pruned_below = block + 1
    with pytest.raises(OutageError, match="BT_ARCHIVE_ENDPOINTS"):
        node.chain.commitments(block)
    with closing(Node(live.chain)) as archive:
        chain = live.join("b", archive_endpoints=archive.url).chain
        assert chain.commitments(block) == {node.hotkey.address: b"old"}
        assert chain.wait_for(block).timestamp == live.chain.time_of(block)


@pytest.mark.parametrize("status", [429, 500])
def test_a_node_that_refuses_is_an_outage_until_it_is_back(live, status):
    chain = live.join("a", 0, chain_timeout=2).chain
    assert chain.head() == live.chain.head
    live.node.go_down(status)
    with pytest.raises(OutageError, match=str(status)) as outage:
        chain.own_commitment()
    assert not live.leaks(str(outage.value))
    threading.Timer(0.3, setattr, (live.node, "refusal", None)).start()
    live.make_blocks(1)
    assert chain.wait_for(live.chain.head).number == live.chain.head


def test_waiting_is_for_finality(live):
    chain = live.join("a", 0).chain
    live.make_blocks(5)
    live.chain.lag = 3
    assert (chain.head(), chain.finalized()) == (live.chain.head, live.chain.head - 3)
    with ThreadPoolExecutor(5) as threads:
        waiting = threads.submit(chain.wait_for, live.chain.head)
        assert set(threads.map(lambda _: chain.head(), range(2000))) == {live.chain.head}
        assert not waiting.done()
        live.make_blocks(3)
        assert waiting.result(60).number == live.chain.head - 3


def test_a_node_that_is_stuck_is_left_for_the_next(live, monkeypatch):
    monkeypatch.setattr("grail.network.live.chain._PATIENCE_TIMEOUTS", 1)
    hotkey = live.join("a", 0).hotkey
    with closing(Node(Subtensor())) as stuck:
        connection = Connection([stuck.url, live.node.url], [], timeout=3)
        with closing(LiveChain(connection, NETUID, hotkey, lambda: None)) as chain:
            assert chain.wait_for(live.chain.head).number > stuck.chain.head
        assert stuck.counts


def test_the_owner_sets_weights_without_a_permit(live):
    node = live.join("owner", 0)
    node.chain.set_weights({0: 1}, version_key=1)
    assert node.chain.weights(node.hotkey.address) == {0: 1}


def test_an_unknown_subnet_is_named(live):
    with pytest.raises(ConfigError, match="no subnet 8"):
        live.join("a", netuid=8).require_registration()
