"""The trainer under revision 2: its intake on a coin, and the whole node on a tiny model."""

import random
import threading
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest

from grail.envs.base import Grade
from grail.envs.last_word import LastWord
from grail.protocol.errors import OutageError
from grail.protocol.verdict import Outcome
from grail.rl.limits import Limits
from grail.submissions.tokens import TokenManifest
from grail.trainer.grades import read_grades
from grail.trainer.intake import Intake
from grail.trainer.rounds import Rounds
from tests.support.coin import (
    LENGTH,
    OTHER,
    WORD,
    World,
    first_word_wins,
    honest,
    sampled,
    worst_fork,
)
from tests.support.net import Net, changed
from tests.support.training import offline

TWO = {"revision": 2, "cost_length": 2048}  # a coin has no shape to give that


@pytest.fixture
def graded(monkeypatch):
    """The texts that the grader has seen."""
    texts = []
    monkeypatch.setattr(LastWord, "grade", lambda *a: texts.append(a[2]) or first_word_wins(*a))
    return texts


def finish(world):
    """Grade the surplus, and return the stored grades by miner's number, and the event."""
    world.collector.finish()
    world.collector._pruning.result(60)
    subnet = world.subnet
    grades = read_grades(subnet.store, subnet.hotkey.address, world.context.window)
    return {world.numbers[h]: g for h, g in grades.miners.items()}, world.events.read("market")[-1]


def copied(world, miner):
    hotkey = world.miners[miner].hotkey.address
    return [key for key in world.subnet.store.keys("copies/") if hotkey in key]


def flat_junk(lead):
    return lead > np.inf


def test_it_copies_and_grades_all_and_says_how_much_it_used(tmp_path, graded):
    world = World(tmp_path, 2, size=4, trainer_keep_copies=3, **TWO)
    for miner in range(2):
        world.seal(miner, 8)
    assert world.collect() == {0: 2, 1: 2}
    grades, market = finish(world)

    assert len(graded) == 16 * 16  # once each
    assert [[group.number for group in grades[miner]] for miner in range(2)] == [[*range(8)]] * 2
    for entry in world.collected.groups:
        stored = grades[world.numbers[entry.hotkey]][entry.group.number]
        assert stored.trained and list(stored.rewards) == entry.group.rewards
        assert [float(call.completion[0] == WORD) for call in entry.group.calls] == [
            *stored.rewards
        ]
        assert all(len(call.prompt) for call in entry.group.calls)
    work = sum(group.work for own in grades.values() for group in own)
    assert (market["supply"], market["graded"], market["flat_share"]) == (work, work, 0)
    assert market["trained"] == world.events.read("collected")[0]["work"]
    assert market["used_share"] == pytest.approx(0.25, abs=0.02)

    for window, is_kept in ((90, True), (120, False)):
        world.begin(window)
        world.collect()
        finish(world)
        assert bool(copied(world, 0)) == is_kept


def test_a_flood_of_flat_junk_costs_a_slot_and_never_reaches_the_grader(tmp_path, graded):
    world = World(tmp_path, 3, **TWO)
    world.seal(0, 200, flat_junk)
    world.seal(1, 8)
    other = sampled(world.context, world.context.assignment("other", "sglang"), 0, flat_junk)
    world.seal(2, 4000, junk=TokenManifest.encode_group(other))
    assert world.collect() == {1: 8}
    grades, market = finish(world)
    assert (grades.keys(), len(graded), market["used_share"]) == ({1}, 8 * 16, 1)
    assert world.model.passes <= 8 + 4


@pytest.mark.parametrize("is_large", [False, True])
def test_junk_that_fails_nobody_is_no_supply_and_cannot_fill_our_bucket(
    tmp_path, graded, monkeypatch, is_large
):
    def wrong_prompt(group):
        prompt = np.zeros(5000, np.int32)
        return replace(group, episodes=tuple(changed(e, prompt=prompt) for e in group.episodes))

    monkeypatch.setattr("grail.trainer.copier.UNVERIFIED_BYTES", 0 if is_large else 2**20)
    world = World(tmp_path, 2, **TWO)
    world.seal(0, 8, change=wrong_prompt)
    world.seal(1, 8)
    assert world.collect() == {1: 8} and not world.collected.failed
    [intake] = world.collector._overdue
    assert intake.copier.rests_within(60)
    intake.copier.on_block(60)
    assert finish(world)[1]["used_share"] == 1
    assert copied(world, 1) and bool(copied(world, 0)) != is_large


def test_the_next_window_does_not_wait_for_old_copies_to_go(tmp_path, graded, monkeypatch):
    world, released, calls = World(tmp_path, 1, **TWO), threading.Event(), []
    monkeypatch.setattr(
        type(world.subnet), "prune", lambda *_, before: calls.append(released.wait(20))
    )
    for window in (30, 60):
        world.begin(window)
        world.collect()
        world.collector.finish()
    released.set()
    world.collector._pruning.result(60)
    assert calls == [True]


def test_a_miner_that_uploads_only_some_groups_leaves_the_batch_full(tmp_path, graded):
    world = World(tmp_path, 2, **TWO)
    world.seal(0, 64)
    world.seal(1, 8)
    store = world.miners[0].store
    [key] = [key for key in store.keys("submissions/") if "part" in key]
    whole = store.read(key, 2**30)
    store.write(key, whole[: len(whole) // 8])
    taken = world.collect()
    assert taken.total() == 8 and taken[0] <= 1
    assert finish(world)[1]["supply"] < 17 * world.collected.works[0] * 1.1


def test_what_is_uploaded_late_is_copied_and_trained_on(tmp_path, graded):
    world = World(tmp_path, 1, **TWO)
    world.seal(0, 2)
    upload = world.hide(0)
    assert world.collect() == {} and finish(world)[1]["supply"] == 0
    upload()
    world.begin(60)
    assert world.collect() == {0: 2}
    [intake, _] = world.collector._overdue
    assert intake.copier.rests_within(60) and intake.copier.work
    assert any("part" in key for key in copied(world, 0))


def test_shares_follow_credit_in_work(tmp_path, graded):
    world = World(tmp_path, 2, size=16, **TWO)
    world.seal(0, 16)
    world.collect()
    work = fmean(works := world.collected.works)
    world.collector._appetite.record(world.context.policy, works, is_full=True, seconds=1)
    world.begin(60)
    for miner in range(2):
        world.seal(miner, 30)
    world.credit({0: 30, 1: 8}, work)
    assert world.collect() == {0: 12, 1: 4}


def test_a_miner_that_picks_the_worst_fork_is_found_by_our_own_grades(tmp_path, graded):
    world = World(tmp_path, 3, size=3, temperature=0.25, **TWO)
    for window in (30, 60):
        world.begin(window)
        for miner, choose in enumerate((honest, honest, worst_fork)):
            world.seal(miner, 48 if window == 30 else 2, choose)
        world.credit(dict.fromkeys(range(3), 48), 600)
        assert (2 in world.collect()) == (window == 30)
        grades, _ = finish(world)
    [event] = world.events.read("left_out")
    assert world.numbers[event["hotkey"]] == 2 and "below the others'" in event["why"]
    assert {world.numbers[result.hotkey] for result in world.collected.results} == {0, 1}
    assert len(grades[2]) == 2 and copied(world, 2)  # it is still paid, and can come back


def test_a_miner_that_edits_answers_has_no_say_on_rows(tmp_path, graded):
    def never_solved(group):
        edited = (np.array([OTHER, *e.call.completion[1:]], np.int32) for e in group.episodes)
        episodes = (changed(e, completion=c) for e, c in zip(group.episodes, edited, strict=True))
        return replace(group, episodes=tuple(episodes))

    world = World(tmp_path, 2, size=2, **TWO)
    world.seal(0, 24, change=never_solved)
    world.seal(1, 4)
    assert world.collect() == {1: 2}
    finish(world)
    world.begin(60)
    world.collect()
    assert [world.numbers[result.hotkey] for result in world.collected.results] == [1] * 4


def test_text_that_stalls_the_grader_uses_only_its_miners_time(tmp_path, monkeypatch):
    world, clock = World(tmp_path, 2, **TWO), [0.0]
    world.seal(0, 40)
    world.seal(1, 40)
    task, staller = (
        world.context.task,
        world.context.assignment(world.miners[0].hotkey.address, "sglang"),
    )
    grade_all, slow = type(task).grade_all, set()
    for number in range(40):
        slow.add(sampled(world.context, staller, number, honest).calls[0].completion.tobytes())

    def grading(task, prompt, episodes):
        clock[0] += 100 * (episodes[0].call.completion.tobytes() in slow)
        return grade_all(task, prompt, episodes)

    monkeypatch.setattr(LastWord, "grade", first_word_wins)
    monkeypatch.setattr(type(task), "grade_all", grading)
    monkeypatch.setattr("grail.trainer.intake.time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert world.collect() == {0: 2, 1: 6}
    grades, _ = finish(world)
    assert len(grades[1]) == 40 and clock[0] == 300


def test_a_grader_that_is_down_fails_nobody_and_the_work_is_copied(tmp_path, monkeypatch):
    def down(*_):
        raise OutageError("the judge is down")

    monkeypatch.setattr(LastWord, "grade", down)
    world = World(tmp_path, 1, **TWO)
    world.seal(0, 8)
    assert world.collect() == {} and not world.collected.failed
    grades, market = finish(world)
    assert (grades, market["flat_share"]) == ({}, None) and market["supply"] > 8 * 16 * LENGTH


def newest(net):
    return next(iter(net.feed(net.owner).own())).manifest


def test_a_run_crosses_by_one_restart_and_trains_on_every_window(net, monkeypatch, caplog):
    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))
    miner, revisions = net.miner("miner"), []
    two = {"revision": 2, "group_size": 4, "trainer_groups_per_step": 2}
    for window in range(30, 180, 30):
        if window == 60:
            net.trainer = net.new_trainer(**two)
        revisions.append(miner.prepare(window).policy.revision)
        miner.mine(window)
        net.train(window)
    events = net.trainer.trainer.events
    assert revisions == [1, 1, 2, 2, 2]
    assert [event["step"] for event in events.read("trained")] == [1, 2, 3, 4, 5]
    announced = newest(net)
    consumed = fmean(event["trained"] for event in events.read("market"))
    assert announced.policy.market.demand == pytest.approx(consumed, rel=0.25)

    caplog.clear()
    net.new_trainer(**two)
    assert newest(net) == announced and "the policy changes" not in caplog.text
    net.new_trainer(demand=77, **two)
    net.new_trainer(**two)
    market = newest(net).policy.market
    assert (market.demand, market.fixed_demand) == (77, True)
    net.new_trainer(demand=0, **two)
    assert not newest(net).policy.market.fixed_demand


def test_a_noisy_grader_fails_nobody_and_the_model_learns(tmp_path, tiny, provers, monkeypatch):
    noise = random.Random(0)

    def true_reward(text):
        return sum(word.isalpha() for word in text.split()) / 4

    monkeypatch.setattr(
        LastWord, "grade", lambda *a: Grade(true_reward(a[2]) + noise.gauss(0, 0.2), False)
    )
    net = Net(tmp_path, tiny, provers, revision=2, gen_max_tokens=4, trainer_lr=3e-3)
    miner, validator, rewards = net.miner("miner"), net.validator(), []
    for window in range(30, 270, 30):
        context = miner.prepare(window)
        groups = sorted(miner.groups(context), key=lambda group: group.number)
        net.submit(miner, context, groups)
        texts = (
            context.task.tokenizer.decode(c.completion.tolist()) for g in groups for c in g.calls
        )
        rewards.append(fmean(map(true_reward, texts)))
        net.train(window)
        audit = net.audit_of(net.report(validator, window), "miner")
        assert {verdict.outcome for verdict in audit.verdicts} == {Outcome.ACCEPTED}
        assert audit.credit == net.trainer.trainer.events.read("market")[-1]["trained"]
    assert rewards[-1] > rewards[0] + 0.15


def test_the_surplus_is_graded_on_a_thread_before_a_local_chain_moves(
    tmp_path, tiny, provers, monkeypatch
):
    net = Net(tmp_path, tiny, provers, revision=2, group_size=4, trainer_groups_per_step=1)
    stepping, grade_surplus, heads = threading.Event(), Intake.grade_surplus, []

    def grading(*arguments):
        assert stepping.wait(60)
        grade_surplus(*arguments)
        heads.append(net.ledger.head())

    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))
    monkeypatch.setattr(Intake, "grade_surplus", grading)
    net.miner("miner").mine(30)
    net.trainer.train(30, overlap=True)
    stepping.set()
    net.train(60)
    first = net.trainer.trainer.events.read("market")[0]
    assert heads == [59, 89] and 0 < first["trained"] < first["graded"] == first["supply"]


def test_offline_groups_have_the_policys_size(tiny, tmp_path):
    offline(tiny, tmp_path, Limits(1), revision=2, group_size=3)
    [first] = Rounds(tmp_path).read([1])
    assert [rollout.slot for rollout in first.rollouts] == [0, 1, 2] * 2
