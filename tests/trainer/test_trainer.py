import errno
import shutil
import threading
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from grail.verify.window import open_window

from grail.checkpoint.publish import prune_checkpoints
from grail.checkpoint.weights import Weights
from grail.envs.base import Grade
from grail.envs.last_word import LastWord
from grail.localnet.cheats.sampling import BestOfN
from grail.model.language_model import LanguageModel
from grail.ops.checkpoints import rollback
from grail.protocol import constants
from grail.protocol.errors import ConfigError
from grail.reports import failed_miners
from grail.telemetry.events import Events
from grail.trainer.batch import collect_batch
from grail.trainer.limits import Limits
from tests.support.models import CPU, write_tiny_model
from tests.support.net import with_rollout
from tests.support.records import sampling


@pytest.fixture(autouse=True)
def varied_rewards(monkeypatch):
    """A random model seldom scores on the real task, and flat groups are dropped."""
    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))


def batch(net, window=30, size=8):
    terms, [verifier] = open_window(net.owner, net.feed(net.owner), [LanguageModel(CPU)], window)
    return collect_batch(net.owner, terms, verifier, 0, size, failed_miners(net.owner, window))


def prompts(groups):
    return sorted(list(map(int, group.prompt)) for group in groups)


def newest(net):
    return next(iter(net.feed(net.owner).own())).manifest


def test_only_verified_groups_are_used_with_our_own_logprobs(net):
    net.miner("cheat", BestOfN).mine(30)
    miner, shift, (first, second) = net.honest_work("miner")
    true_logprobs = first.rollouts[0].logprobs
    skewed = with_rollout(first, 0, logprobs=true_logprobs - 0.05)  # within the tolerance
    net.submit(miner, shift, [skewed, with_rollout(second, 5, reward=9)])

    [group] = batch(net)
    assert prompts([group]) == prompts([first])
    np.testing.assert_allclose(group.sampling_logprobs[0], true_logprobs, atol=1e-4)


def test_miners_take_turns(net):
    work = [net.honest_work(name) for name in ("a", "b")]
    for miner, shift, groups in work:
        net.submit(miner, shift, groups)
    taken = prompts(batch(net, size=2))
    assert [sum(prompt in taken for prompt in prompts(groups)) for *_, groups in work] == [1, 1]


def test_flat_groups_are_dropped(net, monkeypatch):
    monkeypatch.setattr(LastWord, "grade", lambda *_: Grade(1.0, True))
    net.miner("miner").mine(30)
    assert batch(net) == []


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

    net.new_trainer(sampling=sampling(temperature=0.5))
    assert (newest(net).step, newest(net).weights_hash) == (1, trained.weights_hash)
    assert newest(net).policy.sampling.temperature == 0.5

    net.new_trainer(origin=str(write_tiny_model(tmp_path / "other", "qwen3")))
    assert newest(net).step == 0 and newest(net).policy.run_id != trained.policy.run_id


def test_a_policy_that_miners_cannot_work_under_is_never_published(net):
    with pytest.raises(ConfigError, match="v5"):
        net.new_trainer(sampling=sampling(top_k=50))
    with pytest.raises(ConfigError, match="lower max_tokens"):
        net.new_trainer(sampling=sampling(max_tokens=510))


def test_a_model_that_we_cannot_score_is_never_published(net, tmp_path):
    first = newest(net)
    with pytest.raises(ConfigError, match="cannot score"):
        net.new_trainer(origin=str(write_tiny_model(tmp_path / "other", "gemma2")))
    assert newest(net) == first


def test_a_grader_that_crashes_does_not_stop_the_trainer(net, monkeypatch):
    net.miner("miner").mine(30)
    monkeypatch.setattr(LastWord, "grade", lambda *_: 1 / 0)
    assert batch(net) == []


def test_false_claims_of_unequal_rewards_waste_little_of_our_time(net, monkeypatch):
    graded = []
    monkeypatch.setattr(constants, "_REVISIONS", (replace(constants.LOCAL, rollout_cap=160),))
    monkeypatch.setattr(LastWord, "grade", lambda *_: graded.append(1) or Grade(0.0, False))
    miner, shift, groups = net.honest_work("miner")
    net.submit(miner, shift, [with_rollout(group, 0, reward=1e-9) for group in groups])
    graded.clear()
    assert batch(net) == []
    assert len(graded) == 2 * 16


def test_a_run_starts_from_a_published_window(net):
    miner = net.miner("miner")
    for window in (30, 60):
        miner.mine(window)
        net.train(window)
    _, first_step, _ = (published.manifest for published in net.feed(net.owner).own())
    net.new_trainer(origin=first_step.window)
    restarted = newest(net)
    assert (restarted.weights_hash, restarted.step) == (first_step.weights_hash, 0)
    assert restarted.is_anchor and restarted.policy.run_id != first_step.policy.run_id
    net.new_trainer(origin=None)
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
    assert len(list((net.state("trainer") / "outgoing").iterdir())) == 1


@pytest.mark.parametrize(
    "target", ["grail.trainer.learning.learner.save_file", "shutil.copyfileobj"]
)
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
    step = net.trainer.training.take_due_steps

    def noting(subnet, terms, *rest):
        groups = collect_batch(subnet, terms, *rest)
        if terms.window == 60:
            assert not verified.is_set()
            verified.set()
        return groups

    monkeypatch.setattr("grail.trainer.collector.collect_batch", noting)
    monkeypatch.setattr(
        net.trainer.training, "take_due_steps", lambda: verified.wait(60) and step()
    )
    net.trainer.train(30, overlap=True)
    assert verified.is_set()
    net.train(60)
    assert newest(net).step == 2


def test_a_stopped_trainer_resumes_exactly_and_a_killed_one_keeps_its_optimizer(net):
    saving = {"save_steps": 99, "eval_windows": 1, "eval_problems": 2}
    net.miner("miner").mine(30)
    stopped = net.new_trainer(saving, Limits(max_steps=1))
    stopped.run()
    assert newest(net).step == 1

    net.trainer = net.new_trainer(saving)
    states = [t.training._ranks.learner.state() for t in (stopped, net.trainer)]
    assert all(tensor.equal(states[1][name]) for name, tensor in states[0].items())
    net.miner("miner").mine(60)
    net.trainer.train(60, overlap=True)
    net.trainer._collector.settle()
    net.trainer.publisher.wait()
    assert Events(net.state("trainer")).read("evaluated")[-1]["step"] == 0

    restarted = net.new_trainer(saving).training
    learner = restarted._ranks.learner
    assert (restarted.progress.steps, learner.state()["steps"]) == (2, 1)
    learner.save_weights(net.folder / "weights")
    assert Weights.open(net.folder / "weights").hash() == newest(net).weights_hash

    rollback(net.owner, net.feed(net.owner), 30)
    assert net.new_trainer(saving).training._ranks.learner.state()["steps"] == 0


def test_a_save_that_is_ahead_of_a_slow_upload_is_resumed(net, monkeypatch):
    net.trainer, miner = net.new_trainer({"save_steps": 99}), net.miner("miner")
    for window in (30, 60):
        miner.mine(window)
    before = net.feed(net.owner).own().newest.digest
    net.train(30)
    monkeypatch.setattr(net.trainer, "publish", lambda: None)
    net.train(60)
    net.trainer.training.progress.announced = before  # step 1 was still on its way then
    net.trainer.training.save()
    assert net.new_trainer().training.progress.steps == newest(net).step == 2


def test_a_moved_model_is_the_same_run_and_foreign_keys_stop_no_pruning(net, tiny, tmp_path):
    assert (
        replace(net.recipe, origin=f"{shutil.copytree(tiny, tmp_path / 'moved')}/").run_id
        == net.recipe.run_id
    )
    net.owner.store.write("checkpoints/notes.txt", b"")
    prune_checkpoints(net.owner.store, net.feed(net.owner).own(), 1)
    assert "checkpoints/notes.txt" in net.owner.store.keys("checkpoints/")


def test_under_diloco_only_outer_steps_are_published(net):
    net.trainer, miner = (
        net.new_trainer({"strategy": "diloco", "inner_steps": 2}),
        net.miner("miner"),
    )
    for window in (30, 60, 90):
        miner.mine(window)
        net.train(window)
    assert [published.manifest.step for published in net.feed(net.owner).own()] == [2, 0]


def test_a_non_finite_step_is_reported_and_never_published(net, monkeypatch):
    monkeypatch.setattr(
        "grail.trainer.training.estimate", lambda _, b, __: [[np.nan] * 16] * len(b)
    )
    net.miner("miner").mine(30)
    net.train(30)
    assert newest(net).step == 0 and Events(net.state("trainer")).read("discarded")
