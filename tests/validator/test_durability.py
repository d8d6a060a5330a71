import json
import shutil
import subprocess
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from grail.checkpoint.publish import Parent, Snapshot, publish_checkpoint
from grail.localnet.cheats import MINERS
from grail.network.local.store import FolderBucket
from grail.protocol.constants import LOCAL
from grail.protocol.errors import OutageError
from grail.protocol.policy import Policy
from grail.protocol.revision.one import Revision1
from grail.reports import read_report
from grail.submissions.writer import SubmissionWriter
from grail.verifier import Verifier
from tests.support.commands import GRAIL
from tests.support.net import set_lateness
from tests.support.records import MARKET


def use_constants(monkeypatch, constants):
    monkeypatch.setattr("grail.protocol.revision._PRESETS", {constants.preset: constants})


def take_blocks(net, monkeypatch, blocks):
    """Have each miner's pass take this many blocks."""
    check = Verifier.check

    def slowly(*arguments):
        net.ledger.advance(net.ledger.head() + blocks)
        return check(*arguments)

    monkeypatch.setattr("grail.validator.batcher._BATCH_MINERS", 1)
    monkeypatch.setattr("grail.validator.batcher.CPU_BATCH_TOKENS", 10**6)
    monkeypatch.setattr(Verifier, "check", slowly)


def republish(net, tiny, **changes):
    """Announce for window 60 a policy that our own trainer would refuse to."""
    last = net.feed(net.owner).for_window(30)
    policy = Policy.model_construct(**dict(last.manifest.policy) | changes)
    publish_checkpoint(
        net.owner, Snapshot(tiny, policy, 0, None), Parent(last.link, last.manifest, None)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"revision": 7, "market": MARKET}, "upgrade"),
        ({"tokenizer_digest": "0" * 64}, "digest"),
        ({"thinking_mode": None}, "thinking_mode"),
        ({"proof": "v2"}, "refused"),
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_a_window_with_a_bad_policy_is_skipped_before_any_counter_moves(
    net, tiny, caplog, changes, message
):
    miner, validator = net.miner("miner"), net.validator()
    miner.mine(30)
    republish(net, tiny, **changes)
    net.report(validator)
    miner.mine(60)
    validator.validate(60)
    assert caplog.text.count("skipping window 60") == 2 and message in caplog.text
    assert validator.history.mean_credits(60, Revision1(LOCAL)) == {net.address("miner"): 32}
    assert validator.next_window() == 90


def test_after_downtime_it_catches_up_as_far_as_the_chain_allows(net, monkeypatch):
    miner, validator = net.miner("miner"), net.validator()
    validator.validate(0)
    for window in range(30, 210, 30):
        miner.mine(window)
    net.ledger.advance(213)
    chain, as_of = validator.subnet.chain, validator.subnet.chain._as_of

    def pruned(block, *query):
        if block < 80:
            raise OutageError("state already discarded")
        return as_of(block, *query)

    def wait_for(number, wait_for=chain.wait_for):
        if number < 80:  # a block's time is part of its state
            raise OutageError("state already discarded")
        return wait_for(number)

    monkeypatch.setattr(chain, "_as_of", pruned)
    monkeypatch.setattr(chain, "wait_for", wait_for)
    while (window := validator.next_window()) <= 180:
        validator.validate(window)
    assert [event["window"] for event in validator.events.read("audited")] == [90, 120, 150, 180]
    assert [event["window"] for event in validator.events.read("weights")] == [150, 180]
    assert chain.weights(net.address("validator"))[net.uids["miner"]] == pytest.approx(
        0.1, abs=1e-4
    )
    net.ledger.advance(3000)
    assert validator.next_window() == 3000 - 360


def test_out_of_time_it_leaves_the_last_in_order_undecided(net, monkeypatch):
    for name in "abcd":
        net.miner(name).mine(30)
    validator = net.validator()
    take_blocks(net, monkeypatch, 14)
    set_lateness(monkeypatch, False)
    report = net.report(validator)
    order = Revision1(LOCAL).audit_order(bytes.fromhex(report.challenge), map(net.address, "abcd"))
    assert [(a.hotkey, a.credit) for a in report.miners] == list(
        zip(order, [32, 32, None, None], strict=True)
    )


def test_weights_follow_the_owner_at_once_though_windows_are_skipped(net):
    miner, validator = net.miner("miner"), net.validator()
    validator.subnet = replace(
        validator.subnet, constants=replace(LOCAL, weight_interval_windows=12)
    )
    validator = replace(validator)
    net.subnet("heir")
    miner.mine(30)
    validator.validate(30)
    net.ledger.owner = net.address("heir")  # who publishes nothing
    for window in range(60, 420, 30):
        validator.validate(window)
    assert [event["window"] for event in validator.events.read("audited")] == [30]
    assert [event["window"] for event in validator.events.read("weights")] == [30, 60, 360]
    assert validator.subnet.chain.weights(net.address("validator")) == pytest.approx(
        {net.uids["heir"]: 0.9, net.uids["miner"]: 0.1}, abs=1e-4
    )


def test_a_slow_validator_keeps_up_and_sets_weights(net, monkeypatch):
    miners, validator = [net.miner(name) for name in "abcd"], net.validator()
    for window in range(30, 270, 30):
        for miner in miners:
            miner.mine(window)
    take_blocks(net, monkeypatch, 12)
    set_lateness(monkeypatch, False)
    net.ledger.query("UPDATE chain SET head = 60")
    for window in range(30, 270, 30):
        validator.validate(window)
        assert net.ledger.head() < window + 90
    assert len(validator.events.read("weights")) == 8


def test_a_new_validators_outage_puts_no_zero_on_chain(net, monkeypatch):
    miner, validator = net.miner("miner"), net.validator()
    miner.mine(30)
    monkeypatch.setattr(Verifier, "check", lambda *_: 1 / 0)
    assert net.audit_of(net.report(validator), "miner").credit is None
    assert validator.subnet.chain.weights(net.address("validator")) == {}


def test_a_chain_outage_mid_window_is_ridden_out(net, monkeypatch):
    net.miner("miner").mine(30)
    validator = net.validator()
    validator.history.set_mark("done", 0)
    chain, head, outages = validator.subnet.chain, validator.subnet.chain.head, [3]

    def flaky():
        if head() >= 93:
            raise KeyboardInterrupt
        if head() >= 63 and outages[0]:
            outages[0] -= 1
            raise OutageError("no answer")
        return head()

    monkeypatch.setattr(chain, "head", flaky)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        validator.run()
    assert outages == [0]
    assert validator.history.mean_credits(30, Revision1(LOCAL)) == {net.address("miner"): 32}


@pytest.mark.parametrize(
    "config", [{"hidden_act": "nope"}, {"num_attention_heads": 5}, {"rope_parameters": "x"}]
)
def test_a_checkpoint_that_does_not_load_is_skipped(net, tiny, tmp_path, caplog, config):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    path = broken / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    miner = net.miner("miner")
    miner.mine(30)  # one that has never loaded any checkpoint blames its own set-up
    republish(net, broken)
    miner.mine(60)
    net.validator().validate(60)
    assert caplog.text.count("skipping window 60") == 2


def test_no_miner_can_change_anothers_sample_after_the_seal(net, monkeypatch):
    use_constants(monkeypatch, replace(LOCAL, audit_budget=16))
    for name in ("honest", "other"):
        net.miner(name).mine(30)
    validators = [net.validator(name) for name in ("first", "second")]
    before = net.audit_of(net.report(validators[0]), "honest")
    shutil.rmtree(next(net.folder.glob(f"store/*/submissions/{net.address('other')}")))
    assert net.audit_of(net.report(validators[1]), "honest") == before
    assert len(before.verdicts) == 8


def test_only_the_sampled_groups_are_read_and_their_order_is_no_matter(net, monkeypatch):
    small_audit = replace(LOCAL, rollout_cap=160, audit_min=2, audit_max=2)
    use_constants(monkeypatch, small_audit)
    miner = net.miner("miner")
    miner.max_groups, context = None, miner.prepare(30)
    groups = sorted(miner.groups(context), key=lambda group: group.number)
    validators, reads = [net.validator(str(n)) for n in range(3)], []
    read_range = FolderBucket.read_range
    monkeypatch.setattr(FolderBucket, "read_range", lambda *a: reads.append(a) or read_range(*a))
    audits = []
    for validator, numbers in zip(validators, [(0, 1, 3), (3, 0, 1), range(10)], strict=True):
        net.ledger.query("UPDATE chain SET head = 40")  # the same window, sent another way
        net.submit(miner, context, [groups[n] for n in numbers])
        reads.clear()
        audits.append(net.audit_of(net.report(validator), "miner"))
        assert len(reads) == 2
    assert audits[0] == audits[1]
    assert [audit.credit for audit in audits] == [32, 32, 160]


@pytest.mark.parametrize("fault", ["missing", "short", "late", "no listing"])
def test_parts_that_the_audit_does_not_name_must_be_there_too(net, monkeypatch, fault):
    use_constants(monkeypatch, replace(LOCAL, audit_min=1, audit_max=1))
    miner, context, groups = net.honest_work("miner")
    writer = SubmissionWriter(miner.subnet.store, miner.subnet.hotkey, context, "sglang", 1)
    for group in groups:
        writer.add(group)
    miner.seal(context, writer)
    validator, advance = net.validator(), net.ledger.advance
    challenge = validator.subnet.challenge_randomness(30)
    [named] = context.revision.audit_sample(
        challenge, net.address("miner"), [16, 16], 1, context.policy
    )
    [part] = net.folder.glob(f"store/*/submissions/*/*/part-000{1 - named}.bin")
    data = part.read_bytes()
    if fault == "no listing":
        monkeypatch.setattr(FolderBucket, "sizes", Mock(side_effect=OutageError("denied")))
    elif fault == "short":
        part.write_bytes(data[:-1])
    else:
        part.unlink()
    if fault == "late":
        monkeypatch.setattr(
            net.ledger, "advance", lambda b: (advance(b), b == 85 and part.write_bytes(data))
        )
    audit = net.audit_of(net.report(validator), "miner")
    if fault in ("missing", "short"):
        assert (audit.credit, audit.failure, net.ledger.head()) == (0, None, 90)
        assert part.name in audit.void.detail
    else:
        assert audit.credit == 32


@pytest.mark.serial
@pytest.mark.slow
def test_a_validator_killed_mid_window_agrees_with_one_that_was_not(net, tmp_path):
    miners = [net.miner("a"), net.miner("b"), net.miner("cheat", MINERS["best-of-n"])]
    subnets = {name: net.subnet(name, stake=1) for name in ("steady", "killed")}
    running = {}

    def start(name):
        (tmp_path / f"{name}.toml").write_text(
            f"wallet_path = {json.dumps(str(tmp_path / 'wallets'))}\n"
            f"cache_dir = {json.dumps(str(tmp_path / 'cache'))}\n"
        )
        flags = ["--local-dir", ".", "--wallet", "test", "--hotkey", name, "--device", "cpu"]
        command = [*GRAIL, "validate", "--config", f"{name}.toml", *flags]
        running[name] = subprocess.Popen(command, cwd=tmp_path)

    def all_wait_for(block):
        deadline = time.monotonic() + 120
        while list(net.ledger.waiters().values()) != [block, block]:
            assert time.monotonic() < deadline and all(p.poll() is None for p in running.values())
            time.sleep(0.05)

    try:
        for name in subnets:
            start(name)
        all_wait_for(net.owner.constants.audit_offset + 30)
        for window in (30, 60):
            for miner in miners[:2] if window == 60 else miners:
                miner.mine(window)
        # With a part missing, both stop half way through window 60's audit, to wait for it.
        [part] = tmp_path.glob(f"store/*/submissions/{net.address('b')}/*60/*.bin")
        hidden = part.rename(tmp_path / "hidden")
        net.ledger.advance(93)
        all_wait_for(94)
        running["killed"].kill()
        running["killed"].wait()
        start("killed")
        hidden.rename(part)
        net.ledger.advance(94)
        all_wait_for(123)
    finally:
        for process in running.values():
            process.kill()
            process.wait()

    for window in (30, 60):
        steady, killed = (read_report(s.store, s.hotkey.address, window) for s in subnets.values())
        assert steady.model_dump(exclude={"hotkey"}) == killed.model_dump(exclude={"hotkey"})
    assert list(killed.gated) == [net.address("cheat")]
    steady, killed = (s.chain.weights(s.hotkey.address) for s in subnets.values())
    assert steady == killed == pytest.approx({0: 0.9, 1: 0.05, 2: 0.05}, abs=1e-4)
