from concurrent.futures import ThreadPoolExecutor

import pytest

from grail.protocol.errors import ConfigError, OutageError, ProtocolViolationError
from grail.protocol.seeds import beacon_round


def test_waiting_ends_when_the_block_exists(world):
    chain = world.join("a", 0).chain
    target = chain.head() + 3
    with ThreadPoolExecutor() as thread:
        waiting = thread.submit(chain.wait_for, target)
        world.make_blocks(2)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        world.make_blocks(1)
        block = waiting.result(30)
    before = chain.wait_for(target - 1)
    assert block == world.join("b").chain.wait_for(target)
    assert (block.number, block.timestamp - before.timestamp) == (target, 12)
    assert len(block.hash) == 32 and block.hash != before.hash


def test_a_blocks_commitments_never_change(world):
    node = world.join("a", 0)
    chain, start = node.chain, node.chain.head()
    first = chain.commit(b"first")
    assert first > start
    assert chain.own_commitment() == b"first"
    world.make_blocks(5)
    second = chain.commit(b"\xff\x01")
    world.make_blocks(5)
    us, blocks = node.hotkey.address, (start, first, second - 1, second)
    seen = [chain.commitments(block).get(us) for block in blocks]
    assert seen == [None, b"first", b"first", b"\xff\x01"]
    assert seen == [chain.commitment(us, block) for block in blocks]


def test_nodes_agree_on_which_chain_and_subnet_this_is(world):
    genesis, _ = (identity := world.join("a").chain.identity()).split("/")
    assert len(bytes.fromhex(genesis)) == 32 and identity == world.join("b").chain.identity()


def test_the_future_cannot_be_read(world):
    node = world.join("a", 0)
    head = node.chain.head()
    now = beacon_round(node.chain.wait_for(head).timestamp)
    assert len({node.beacon.randomness(n) for n in (now, now, now - 1)}) == 2
    for read, argument in [
        (node.chain.commitments, head + 1),
        (node.chain.metagraph, head + 1),
        (node.beacon.randomness, now + 1),
    ]:
        with pytest.raises(OutageError):
            read(argument)


def test_a_uid_changes_hands(world):
    old = world.join("old", 0)
    then = old.commit(None)
    world.make_blocks(1)
    new = world.join("new", 0)
    for block, holder in (then, old), (new.chain.head(), new):
        assert list(new.chain.metagraph(block).neurons) == [holder.hotkey.address]
    us, now = old.hotkey.address, new.chain.head()
    assert new.commitments(then) == {us: new.commitment(us, then)}
    assert new.commitments(now) == {} and new.commitment(us, now) is None
    with pytest.raises(ConfigError, match="not registered"):
        old.chain.commit(b"x")


def test_weights_are_rounded_to_16_bits(world):
    node = world.join("v", 0, permit=True)
    due = node.chain.set_weights({1: 0.1, 2: 0.7, 3: 1e-9}, version_key=1)
    world.make_blocks(1)
    assert due <= node.chain.head()
    assert node.chain.weights(node.hotkey.address) == {1: 9362 / 74897, 2: 65535 / 74897}
    for bad in ({}, {1: 0}, {1: 1, 2: float("nan")}):
        with pytest.raises(ProtocolViolationError):
            node.chain.set_weights(bad, version_key=1)
    with pytest.raises(ConfigError, match="permit"):
        world.join("m", 1).chain.set_weights({1: 1}, version_key=1)


def test_a_malformed_commitment_hurts_nobody_else(world):
    good, bad = world.join("good", 0), world.join("bad", 1)
    good.commit(None)
    bad.chain.commit(b"GR\x01" + b"\xff" * 60)
    world.make_blocks(1)
    assert list(good.commitments(good.chain.head())) == [good.hotkey.address]
