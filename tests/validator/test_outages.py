"""Slow buckets, a chain that is down, and weights that do not arrive."""

import threading
import time
from dataclasses import replace

import pytest

from grail.network.local.store import FolderBucket
from grail.protocol.constants import LOCAL
from grail.protocol.errors import OutageError
from grail.protocol.revision.one import Revision1
from grail.verifier import Verifier


def test_a_slow_bucket_holds_up_nobody_and_buys_no_undecided_window(net, monkeypatch):
    for name in "abc":
        net.miner(name).mine(30)
    validator = net.validator()
    order = Revision1(LOCAL).audit_order(
        validator.subnet.challenge_randomness(30), map(net.address, "abc")
    )
    others_done, verified = threading.Event(), []
    read_range, check = FolderBucket.read_range, Verifier.check

    def trickle(bucket, key, *span):
        assert order[0] not in key or others_done.wait(60)
        return read_range(bucket, key, *span)

    def use_up_the_time(verifier, claims):
        verified.extend(claim.assignment.hotkey for claim in claims)
        if set(order[1:]) <= set(verified):
            net.ledger.advance(200)
            others_done.set()
        return check(verifier, claims)

    monkeypatch.setattr("grail.validator.audit.SLOW_FETCH_SECONDS", 0.5)
    monkeypatch.setattr(FolderBucket, "read_range", trickle)
    monkeypatch.setattr(Verifier, "check", use_up_the_time)
    assert [audit.credit for audit in net.report(validator).miners] == [32, 32, 32]
    assert verified[-1] == order[0]


def test_an_attempt_that_runs_out_of_time_keeps_what_it_fetched(net, monkeypatch):
    net.miner("miner").mine(30)
    validator, read_range, reads = net.validator(), FolderBucket.read_range, []

    def slowly(*arguments):
        reads.append(net.ledger.head())
        time.sleep(0.3)
        return read_range(*arguments)

    monkeypatch.setattr("grail.validator.sample.FETCH_SECONDS", 0.2)
    monkeypatch.setattr(FolderBucket, "read_range", slowly)
    assert net.audit_of(net.report(validator), "miner").credit == 32
    assert len(reads) == len(set(reads)) == 2


def test_a_chain_that_is_down_as_the_audit_opens_costs_no_window(net, monkeypatch):
    net.miner("miner").mine(30)
    validator = net.validator()
    chain = validator.subnet.chain

    def down(*_):
        raise OutageError("no answer")

    with monkeypatch.context() as outage:

        def go_down(block):
            outage.setattr(chain, "head", down)
            down()

        outage.setattr(chain, "commitments", go_down)
        monkeypatch.setattr(time, "sleep", lambda _: (outage.undo(), net.ledger.advance(100)))
        assert net.audit_of(net.report(validator), "miner").credit == 32


@pytest.mark.parametrize("dropped", [False, True])
def test_weights_are_read_back(net, dropped):
    validator = net.validator()
    net.miner("miner").mine(30)
    validator.validate(30)
    if dropped:
        net.ledger.query("DELETE FROM weights")
    validator.validate(60)
    events = (validator.events.read(name) for name in ("weights_confirmed", "weights_lost"))
    assert list(map(len, events)) == [not dropped, dropped]


def test_a_lost_permit_stops_no_audit(net, caplog):
    validator = net.validator()
    net.ledger.register(net.uids["validator"], net.address("validator"), permit=False)
    net.miner("miner").mine(30)
    assert net.audit_of(net.report(validator), "miner").credit == 32
    assert "no validator permit" in caplog.text
    assert "no validator permit" in validator.events.read("weights_refused")[0]["why"]


def test_in_test_mode_only_one_miner_is_seen(net):
    for name in "ab":
        net.miner(name).mine(30)
    subnet = replace(net.owner, only_miner=net.address("b"))
    assert list(subnet.sealed_miners(30)) == [net.address("b")]
