"""The intake under revision 1, with a coin for a model."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest

from grail.envs.base import Grade
from grail.envs.last_word import LastWord
from grail.localnet.cheats.tokens import BestOfN
from grail.model.language_model import LanguageModel
from grail.network.local.store import FolderBucket
from grail.protocol.constants import MAINNET
from grail.protocol.errors import OutageError
from grail.protocol.verdict import Outcome
from grail.reports import read_report
from grail.rl.buffer import ReplayBuffer
from grail.trainer.collector import Collector
from grail.trainer.run import Run
from grail.validator.history import History
from grail.validator.validator import Validator
from tests.support.coin import (
    CAP,
    Coin,
    World,
    first_word_wins,
    honest,
    one_token,
    strained,
    worst_fork,
)
from tests.support.models import CPU


@pytest.fixture(autouse=True)
def graded_by_first_word(monkeypatch):
    monkeypatch.setattr(LastWord, "grade", first_word_wins)


def ungraded(group):
    """What an honest miner sends while its grader is down."""
    return replace(group, episodes=tuple(replace(e, reward=0.0) for e in group.episodes))


@pytest.fixture
def reads(monkeypatch):
    """Counts the groups that are read, by the hotkey in their key."""
    counts, read = [], FolderBucket.read_range
    monkeypatch.setattr(
        FolderBucket,
        "read_range",
        lambda bucket, key, *rest: counts.append(key.split("/")[1]) or read(bucket, key, *rest),
    )
    return lambda miner: counts.count(miner.hotkey.address)


def test_flat_unsigned_groups_cost_one_read_and_no_forward_pass(tmp_path, reads):
    world = World(tmp_path, 3)
    world.flood(0)
    world.flood(1)
    assert (world.collect(), world.model.passes) == ({}, 0)
    assert [reads(miner) for miner in world.miners] == [1, 1, 0]
    world.begin(60)
    world.flood(0)
    world.flood(1)
    world.seal(2, 8)
    assert world.collect() == {2: 8}


def test_signed_flat_junk_is_found_by_a_slot(tmp_path, reads):
    world = World(tmp_path, 1)
    world.seal(0, 40, change=lambda group: one_token(group.calls[0].prompt, group.number))
    assert (world.collect(), reads(world.miners[0]), world.model.passes) == ({}, 8, 1)


def test_miners_whose_grader_is_down_use_up_only_their_own_reads(tmp_path, reads):
    world = World(tmp_path, 3, size=2)
    for miner in (0, 1):
        world.seal(miner, 140, change=ungraded)
    world.seal(2, 2)
    world.credit({0: 140, 1: 140})
    assert world.collect() == {2: 2} and not world.collected.failed
    assert all(64 <= reads(miner) <= 128 for miner in world.miners[:2])


def test_a_task_on_which_most_groups_are_flat_fills_the_batch(tmp_path):
    world = World(tmp_path, 1)
    world.seal(0, 160, change=lambda group: ungraded(group) if group.number % 20 else group)
    assert world.collect() == {0: 8}


def test_four_hotkeys_with_one_group_each_get_no_more_than_their_work(tmp_path):
    world = World(tmp_path, 5)
    for miner in range(4):
        world.seal(miner, 1)
    world.seal(4, 64)
    world.credit({4: 64})
    assert world.collect() == {4: 8}


def test_margins_of_six_times_the_limit_fail_the_pooled_test(tmp_path, caplog):
    world = World(tmp_path, 5)
    for miner in range(4):
        world.seal(miner, 1, strained)
    world.seal(4, 7)
    with caplog.at_level("INFO"):
        assert world.collect() == {4: 7}
    assert {world.numbers[hotkey] for hotkey in world.collected.failed} == {0, 1, 2, 3}
    assert caplog.text.count("mean margin") == 4


def test_one_made_up_group_takes_the_miners_others_with_it(tmp_path):
    def padded(group):
        made_up = one_token(group.calls[0].prompt).episodes[:1] + group.episodes[1:]
        return group if group.number else replace(group, episodes=made_up)

    world = World(tmp_path, 4, size=16)
    for miner in range(4):
        world.seal(miner, 4, change=padded)
    assert world.collect() == {} and world.model.passes > 4


def test_the_seed_fixes_the_groups_and_their_order(tmp_path):
    def keys(folder):
        folder.mkdir()
        world = World(folder, 6)
        for miner in range(6):
            world.seal(miner, 1 + miner)
        world.collect()
        return [entry.key for entry in world.collected.groups]

    first = keys(tmp_path / "a")
    assert len(first) == 8 and first == keys(tmp_path / "b")


def test_with_26_of_256_flat_or_flooding_batches_are_full_and_follow_credit(tmp_path):
    world, size = World(tmp_path, 256, size=160), 160
    groups = dict.fromkeys(range(200), 1) | dict.fromkeys(range(200, 230), 6)
    for miner, count in groups.items():
        world.seal(miner, count)
    for miner in range(230, 243):
        world.seal(miner, 6, change=ungraded)
        world.flood(miner + 13)
    world.credit(groups | dict.fromkeys(range(230, 243), 6))

    taken, total = world.collect(), sum(groups.values())
    assert taken.keys() <= groups.keys()
    assert all(abs(taken[miner] - size * count / total) < 1 for miner, count in groups.items())
    large = sum(taken[miner] for miner in range(200, 230))
    assert large / size == pytest.approx(180 / total, abs=0.06)
    buffer = ReplayBuffer(world.collected.groups)
    assert [len(buffer.take(8, 0, 0, 1)) for _ in range(20)] == [8] * 20


def test_a_miner_that_picks_the_worst_fork_passes_audits_and_is_left_out_and_named(tmp_path):
    world, batches = World(tmp_path, 3, temperature=0.25), []
    forker = world.miners[2].hotkey.address
    with closing(History(tmp_path / "history.sqlite", MAINNET)) as history:
        validator = Validator(world.validator, world.feed, [Coin(CPU)], history, world.events)
        for window in range(30, 180, 30):
            for miner, choose in enumerate((honest, honest, worst_fork)):
                world.seal(miner, 64, choose)
            batches.append(world.collect())
            if 2 not in batches[-1]:
                break
            validator.validate(window)
            report = read_report(world.validator.store, world.validator.hotkey.address, window)
            assert {(m.count(Outcome.ACCEPTED), m.credit) for m in report.miners} == {(64, 1024)}
            world.begin(window + 30)
    assert batches[0][2] and batches[-1] == {0: 4, 1: 4} and world.collected.failed == {forker}
    [event] = world.events.read("left_out")
    assert event["hotkey"] == forker and "below the others'" in event["why"]


@pytest.mark.parametrize("uploaded", [60, 90])
def test_a_late_upload_holds_up_no_step_and_gets_its_share_of_a_later_one(tmp_path, uploaded):
    world, late = World(tmp_path, 3), []
    for miner in range(3):
        world.seal(miner, 16 if miner else 8)
    upload = world.hide(0)
    assert world.collect() == {1: 4, 2: 4}
    for window in (60, 90, 120):
        world.begin(window)
        if window == uploaded:
            upload()
        world.seal(1, 8)
        late.append(world.collect()[0])
        assert len(world.collected.groups) == 8
    assert late.pop(uploaded // 30 - 2) == 2 and late == [0, 0]


def test_what_is_there_only_while_validators_look_is_fetched_then(tmp_path):
    world = World(tmp_path, 1)
    world.seal(0, 1)
    upload = world.hide(0)
    assert world.collect() == {}
    world.begin(60)
    upload()
    world.collector.prefetch(60)
    [intake] = world.collector._overdue
    while not intake._turns.miners[0].has_arrived:
        assert not world.collector._job.done()
        threading.Event().wait(0.05)
    world.hide(0)
    assert world.collect() == {0: 1}


def test_a_miner_cannot_pick_our_groups_by_uploading_only_some(tmp_path, reads):
    world = World(tmp_path, 2)
    world.seal(0, 64)
    world.seal(1, 8)
    world.hide(0)
    assert (world.collect(), reads(world.miners[0])) == ({1: 8}, 1)


@pytest.mark.parametrize("sealed", [8, 5])
def test_hanging_buckets_hold_up_nobody(tmp_path, monkeypatch, sealed):
    world, released, read = World(tmp_path, 41), threading.Event(), FolderBucket.read
    for miner in range(40):
        world.flood(miner)
    world.seal(40, sealed)

    def reading(bucket, key, limit):
        if world.numbers.get(key.split("/")[1], 40) < 40:
            released.wait()
        return read(bucket, key, limit)

    monkeypatch.setattr(FolderBucket, "read", reading)
    monkeypatch.setattr("grail.trainer.turns._SLOW_READ_SECONDS", 0.05)
    monkeypatch.setattr("grail.trainer.intake._WAIT_SECONDS", 1.5)
    taken = world.collect()
    released.set()
    assert taken == {40: sealed}


def test_a_hanging_hotkey_does_not_give_the_batch_to_the_fastest_bucket(tmp_path, monkeypatch):
    world, released, read = World(tmp_path, 3), threading.Event(), FolderBucket.read_range
    world.flood(0)
    world.seal(1, 4)
    world.seal(2, 32, change=lambda group: ungraded(group) if group.number % 2 else group)
    world.credit({0: CAP, 2: 32})

    def reading(bucket, key, *rest):
        released.wait((None, 0, 0.02)[world.numbers[key.split("/")[1]]])
        return read(bucket, key, *rest)

    monkeypatch.setattr(FolderBucket, "read_range", reading)
    monkeypatch.setattr("grail.trainer.intake._WAIT_SECONDS", 6)
    taken = world.collect()
    released.set()
    assert taken[1] <= 1 and taken.total() == 8


def test_a_miner_cannot_veto_a_group_by_serving_other_bytes(tmp_path, monkeypatch):
    world, read, served = World(tmp_path, 1), FolderBucket.read_range, []
    world.seal(0, 8)

    def reading(bucket, key, offset, length):
        served.append(key)
        return bytes(length) if len(served) == 3 else read(bucket, key, offset, length)

    monkeypatch.setattr(FolderBucket, "read_range", reading)
    assert (world.collect(), len(served)) == ({0: 2}, 3)


def test_after_a_window_of_blocks_the_intake_ends_with_what_it_has(tmp_path, monkeypatch):
    world, grade = World(tmp_path, 1), LastWord.grade
    world.seal(0, 8)
    monkeypatch.setattr(
        LastWord, "grade", lambda *a: world.ledger.advance(world.ledger.head() + 1) or grade(*a)
    )
    assert world.collect() == {0: 2}


@pytest.mark.parametrize("damaged", ["file", "memory"])
def test_our_own_damaged_weights_convict_nobody(net, monkeypatch, damaged):
    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))
    net.miner("miner").mine(30)
    net.miner("cheat", BestOfN).mine(30)
    net.ledger.advance(59)
    feed = net.feed(net.owner)
    collector = Collector(net.owner, feed, Run.of(net.settings), net.trainer.trainer)
    model, load = collector._sampler, LanguageModel.load

    def loading(folder):
        load(model, folder)
        model.head.data = -model.head
        if damaged == "file":
            (folder / "tokenizer.json").unlink()

    with monkeypatch.context() as patch:
        patch.setattr(model, "load", loading)
        with pytest.raises(OutageError, match="damaged"):
            collector.collect(30)
    collected = collector.collect(30)
    assert (len(collected.groups), collected.failed) == (2, {net.address("cheat")})
