import asyncio
import errno
import json
import shutil
import threading
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from grail.checkpoint.publish import prune_checkpoints
from grail.checkpoint.weights import Weights
from grail.envs.base import Grade
from grail.envs.last_word import LastWord
from grail.localnet.cheats.tokens import BestOfN
from grail.ops.checkpoints import rollback
from grail.protocol.constants import LOCAL
from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits
from grail.telemetry.events import Events
from grail.trainer.collector import Collector
from grail.trainer.intake import Intake
from grail.trainer.run import Run
from tests.support.envs import write_answering_model
from tests.support.models import write_tiny_model
from tests.support.net import Net, with_episode
from tests.support.training import with_own_head, write_custom_data


@pytest.fixture(autouse=True)
def varied_rewards(monkeypatch):
    """A random model seldom scores on the real task, and flat groups are dropped."""
    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))


def batch(net, window=30, size=8):
    trainer = net.trainer.trainer
    trainer.config = trainer.config.model_copy(update={"trainer_groups_per_step": size})
    net.ledger.advance(window + LOCAL.seal_offset)
    collector = Collector(net.owner, net.feed(net.owner), Run.of(net.settings), trainer)
    return [entry.group for entry in collector.collect(window).groups]


def prompts(groups):
    return sorted(group.calls[0].prompt.tolist() for group in groups)


def newest(net):
    return next(iter(net.feed(net.owner).own())).manifest


def test_only_verified_groups_are_used_with_our_own_logprobs(net):
    net.miner("cheat", BestOfN).mine(30)
    miner, context, (first, second) = net.honest_work("miner")
    true_logprobs = first.episodes[0].evidence.logprobs
    skewed = with_episode(first, 0, logprobs=true_logprobs - 0.05)  # within the tolerance
    net.submit(miner, context, [skewed, with_episode(second, 5, reward=9)])

    [group] = batch(net)
    assert prompts([group]) == prompts([first])
    np.testing.assert_allclose(group.calls[0].logprobs, true_logprobs, atol=1e-4)


def test_miners_take_turns(net):
    work = [net.honest_work(name) for name in ("a", "b")]
    for miner, context, groups in work:
        net.submit(miner, context, groups)
    taken = prompts(batch(net, size=2))
    assert [sum(prompt in taken for prompt in prompts(groups)) for *_, groups in work] == [1, 1]


def test_flat_groups_are_dropped_except_under_rae(net, monkeypatch):
    monkeypatch.setattr(LastWord, "grade", lambda *_: Grade(1.0, True))
    net.miner("miner").mine(30)
    assert batch(net) == []
    net.trainer = net.new_trainer(adv_estimator="rae")
    net.train(30)
    [step] = Events(net.state("trainer")).read("trained")
    assert (step["groups"], step["reward"], newest(net).step) == (2, 1, 1)
    assert net.trainer.trainer.progress.baselines == {"last_word/assistant": pytest.approx(0.05)}


def test_a_failed_miner_is_left_out_even_when_it_turns_honest(net):
    validator = net.validator()
    net.miner("miner", BestOfN).mine(30)
    net.report(validator)
    for name in ("miner", "other"):
        net.miner(name).mine(60)
    assert len(batch(net, 60)) == 2


def test_miners_move_to_the_new_checkpoint_and_stale_groups_still_verify(net):
    miner, validator, first = net.miner("miner"), net.validator(), newest(net)
    workers, used = net.provers.pids, []
    for window in (30, 60, 90):
        miner.mine(window)
        net.train(window)
        report = net.report(validator, window)
        assert net.audit_of(report, "miner").credit == 32
        used.append(report.checkpoint)
    assert used[0] == used[1] != used[2]
    assert newest(net).step == 3 and newest(net).weights_hash != first.weights_hash
    assert net.provers.pids == workers


def test_a_window_with_no_data_publishes_nothing(net):
    first = newest(net)
    net.train(30)
    assert newest(net) == first


def test_a_restart_continues_the_run_and_another_model_begins_one(net, tmp_path):
    net.miner("miner").mine(30)
    net.train(30)
    trained = newest(net)
    net.new_trainer()
    assert newest(net) == trained

    net.new_trainer(gen_temperature=0.5)
    assert (newest(net).step, newest(net).weights_hash) == (1, trained.weights_hash)
    assert newest(net).policy.sampling.temperature == 0.5

    net.new_trainer(train_model_id=str(write_tiny_model(tmp_path / "other", "qwen3")))
    assert newest(net).step == 0 and newest(net).policy.run_id != trained.policy.run_id


def test_a_policy_that_miners_cannot_work_under_is_never_published(net):
    with pytest.raises(ConfigError, match="v5"):
        net.new_trainer(gen_top_k=50)
    with pytest.raises(ConfigError, match="lower max_tokens"):
        net.new_trainer(gen_max_tokens=510)


def test_a_model_that_we_cannot_score_is_never_published(net, tmp_path):
    first = newest(net)
    with pytest.raises(ConfigError, match="cannot score"):
        net.new_trainer(train_model_id=str(write_tiny_model(tmp_path / "other", "bloom")))
    assert newest(net) == first


def test_a_grader_that_crashes_does_not_stop_the_trainer(net, monkeypatch):
    net.miner("miner").mine(30)
    monkeypatch.setattr(LastWord, "grade", lambda *_: 1 / 0)
    assert batch(net) == []


def test_false_claims_of_unequal_rewards_waste_little_of_our_time(net, monkeypatch):
    graded = []
    larger = {"local": replace(LOCAL, rollout_cap=160)}
    monkeypatch.setattr("grail.protocol.revision._PRESETS", larger)
    monkeypatch.setattr(LastWord, "grade", lambda *_: graded.append(1) or Grade(0.0, False))
    miner, context, groups = net.honest_work("miner")
    net.submit(miner, context, [with_episode(group, 0, reward=1e-9) for group in groups])
    graded.clear()
    assert batch(net) == []
    assert len(graded) == 2 * 16


def test_a_run_starts_from_a_published_window(net):
    miner = net.miner("miner")
    for window in (30, 60):
        miner.mine(window)
        net.train(window)
    _, first_step, _ = (published.manifest for published in net.feed(net.owner).own())
    net.new_trainer(train_checkpoint_window=first_step.window)
    restarted = newest(net)
    assert (restarted.weights_hash, restarted.step) == (first_step.weights_hash, 0)
    assert restarted.is_anchor and restarted.policy.run_id != first_step.policy.run_id
    net.new_trainer(train_model_mode="latest")
    assert newest(net) == restarted


def test_training_goes_on_during_an_upload_and_only_the_newest_snapshot_waits(net, monkeypatch):
    miner, upload, released = net.miner("miner"), net.owner.store.upload, threading.Event()
    for window in (30, 60, 90):
        miner.mine(window)
    net.ledger.advance(120)
    monkeypatch.setattr(net.owner.store, "upload", lambda *a: released.wait(60) and upload(*a))
    for window in (30, 60, 90):
        net.trainer.train(window)
    assert newest(net).step == 0
    released.set()
    net.trainer.publisher.wait()
    assert [published.manifest.step for published in net.feed(net.owner).own()] == [3, 1, 0]
    assert len(list((net.state("trainer") / "outgoing").glob("*/"))) == 1


@pytest.mark.parametrize("target", ["grail.rl.lora.save_file", "shutil.copyfileobj"])
def test_a_full_disk_delays_a_checkpoint_and_loses_no_step(net, monkeypatch, target):
    net.miner("miner").mine(30)
    with monkeypatch.context() as patch:
        patch.setattr(target, Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        net.train(30)
    assert newest(net).step == 0
    net.train(60)
    assert newest(net).step == 1


def test_the_next_window_is_verified_during_a_step(net, monkeypatch):
    miner, verified = net.miner("miner"), threading.Event()
    for window in (30, 60):
        miner.mine(window)
    net.ledger.advance(89)
    step, take = net.trainer.trainer.take_due_steps, Intake.take

    def noting(intake, *rest):
        groups = take(intake, *rest)
        if intake.context.window == 60:
            assert not verified.is_set()
            verified.set()
        return groups

    monkeypatch.setattr(Intake, "take", noting)
    monkeypatch.setattr(net.trainer.trainer, "take_due_steps", lambda: verified.wait(60) and step())
    net.trainer.train(30, overlap=True)
    assert verified.is_set()
    net.train(60)
    assert newest(net).step == 2


def test_a_stopped_trainer_resumes_exactly_and_a_killed_one_keeps_its_optimizer(net):
    saving = {"trainer_save_steps": 99, "trainer_eval_windows": 1, "trainer_eval_problems": 2}
    net.miner("miner").mine(30)
    stopped = net.new_trainer(Limits(max_steps=1), **saving)
    stopped.run()
    assert newest(net).step == 1

    net.trainer = net.new_trainer(**saving)
    states = [t.trainer.learner.state() for t in (stopped, net.trainer)]
    assert all(tensor.equal(states[1][name]) for name, tensor in states[0].items())
    net.miner("miner").mine(60)
    net.trainer.train(60, overlap=True)
    assert net.trainer._collector.finishes_within(300)
    net.trainer._collector.join()
    net.trainer.publisher.wait()
    assert Events(net.state("trainer")).read("evaluated")[-1]["step"] == 0

    restarted = net.new_trainer(**saving).trainer
    learner = restarted.learner
    assert (restarted.progress.steps, learner.state()["steps"]) == (2, 1)
    learner.save_weights(net.folder / "weights")
    assert Weights.open(net.folder / "weights").hash() == newest(net).weights_hash

    rollback(net.owner, net.feed(net.owner), 30)
    assert net.new_trainer(**saving).trainer.learner.state()["steps"] == 0


def test_a_save_that_is_ahead_of_a_slow_upload_is_resumed(net, monkeypatch):
    net.trainer, miner = net.new_trainer(trainer_save_steps=99), net.miner("miner")
    for window in (30, 60):
        miner.mine(window)
    before = net.feed(net.owner).own().newest.digest
    net.train(30)
    monkeypatch.setattr(net.trainer, "publish", lambda: None)
    net.train(60)
    net.trainer.trainer.progress.announced = before  # step 1 was still on its way then
    net.trainer.trainer.save()
    assert net.new_trainer().trainer.progress.steps == newest(net).step == 2


def test_a_moved_model_is_the_same_run_and_foreign_keys_stop_no_pruning(net, tiny, tmp_path):
    run = Run.of(net.settings)
    assert replace(run, origin=f"{shutil.copytree(tiny, tmp_path / 'moved')}/").id == run.id
    net.owner.store.write("checkpoints/notes.txt", b"")
    prune_checkpoints(net.owner.store, net.feed(net.owner).own(), 1, 1)
    assert "checkpoints/notes.txt" in net.owner.store.keys("checkpoints/")


def test_under_diloco_only_outer_steps_are_published(net):
    net.trainer, miner = (
        net.new_trainer(dist_strategy="diloco", dist_diloco_inner_steps=2),
        net.miner("miner"),
    )
    for window in (30, 60, 90):
        miner.mine(window)
        net.train(window)
    assert [published.manifest.step for published in net.feed(net.owner).own()] == [2, 0]


def test_a_non_finite_step_is_reported_and_never_published(net, monkeypatch):
    monkeypatch.setattr("grail.rl.trainer.estimate", lambda _, b, __: [[np.nan] * 16] * len(b))
    net.miner("miner").mine(30)
    net.train(30)
    assert newest(net).step == 0 and Events(net.state("trainer")).read("discarded")


def test_it_evaluates_on_the_held_out_rows_of_custom_data(tmp_path, provers):
    model, data = write_answering_model(tmp_path / "model"), write_custom_data(tmp_path)
    net = Net(tmp_path, model, provers, env_id="custom", env_data=str(data), trainer_eval_windows=1)
    net.trainer.train(30, overlap=True)
    assert net.trainer._collector.finishes_within(300)
    net.trainer._collector.join()
    assert [event["step"] for event in Events(net.state("trainer")).read("evaluated")] == [0]


@pytest.mark.parametrize("cause", ["the seal", "a step"])
def test_an_evaluation_gives_way_to(net, monkeypatch, caplog, cause):
    began = threading.Event()

    async def never_ends(*_):
        began.set()
        await asyncio.Event().wait()

    net.miner("miner").mine(30)
    net.trainer = net.new_trainer(trainer_eval_windows=1)
    monkeypatch.setattr("grail.trainer.collector.TorchEngine.generate", never_ends)
    net.trainer.train(30, overlap=True)
    collector = net.trainer._collector
    assert began.wait(60) and not collector.finishes_within(0.7)
    if cause == "the seal":
        net.owner.chain.wait_for(collector.ahead + net.owner.constants.seal_offset)
        assert collector.finishes_within(60)
    assert collector.ends_within(60)
    events = Events(net.state("trainer"))
    assert events.read("trained") and not events.read("evaluated")
    assert "after 0 of 64 problems: lower GRAIL_TRAINER_EVAL_PROBLEMS" in caplog.text


def test_running_nodes_follow_from_a_tied_model_to_one_with_a_head_of_its_own(tmp_path, provers):
    tied = write_tiny_model(tmp_path / "tied", tie_word_embeddings=True)
    net = Net(tmp_path, tied, provers)
    miner, running = net.miner("miner"), net.validator()
    miner.mine(30)
    assert net.audit_of(net.report(running), "miner").credit == 32

    source = with_own_head(tied, tmp_path / "own")
    net.trainer = net.new_trainer(train_model_id=str(source))
    fresh, window = net.validator("fresh"), newest(net).window
    checkpoint = net.feed(net.owner).for_window(window)
    assert checkpoint.manifest.weights_hash == Weights.open(source).hash()
    assert not json.loads((checkpoint.folder / "config.json").read_text())["tie_word_embeddings"]
    miner.mine(window)
    for validator in (running, fresh):
        assert net.audit_of(net.report(validator, window), "miner").credit == 32
    net.train(window)
    assert Events(net.state("trainer")).read("trained")[-1]["mismatch"] < 1e-4
