"""The trainer heals what is lost from its bucket and its state folder."""

import errno
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.weights import Weights
from grail.network.local.store import FolderBucket
from grail.ops.checkpoints import rollback
from grail.protocol.commitment import Seal, SealKind
from grail.protocol.episode import Episode
from grail.protocol.errors import OutageError
from grail.rl.trainer import Trainer
from grail.trainer.recovery import kept_copy
from tests.support.net import Net
from tests.support.training import buffered, call
from tests.support.weights import flip_a_bit, write_step, zero_a_block


@pytest.fixture
def net(tmp_path, tiny):
    """Its trainer has published steps 0 and 1."""
    net = Net(tmp_path, tiny, None)
    step(net)
    return net


def step(net):
    """Take a step in the next window, and publish it."""
    trainer, window = net.trainer.trainer, net.owner.current_window()
    episodes = [Episode((call([1, 2], [3 + n, 4]),), n) for n in range(2)]
    trainer.add_groups(window, [buffered(episodes, window=window, step=trainer.progress.steps)])
    trainer.progress.announced = net.feed(net.owner).own().newest.digest
    trainer.take_due_steps()
    net.ledger.advance(window + 30)
    publish(net)


def publish(net):
    net.trainer.publish()
    net.trainer.await_publisher()


def held(net):
    """The trainer's step, and its weights' hash."""
    net.trainer.trainer.learner.save_weights(net.folder / "held")
    return net.trainer.trainer.progress.steps, Weights.open(net.folder / "held").hash()


def joined(net):
    """The manifest of what a node with an empty cache fetches, which must be what is held."""
    shutil.rmtree(net.folder / "newcomer", ignore_errors=True)
    feed = CheckpointFeed(net.owner, CheckpointCache(net.folder / "newcomer"))
    checkpoint = feed.fetch(feed.own())
    assert (checkpoint.manifest.step, Weights.open(checkpoint.folder).hash()) == held(net)
    return checkpoint.manifest


def stored(net, name):
    """The newest object of this name."""
    return max(net.folder.glob(f"store/*/checkpoints/*/{name}"))


def lose(net, *patterns):
    for pattern in patterns:
        [folder] = net.folder.glob(pattern)
        shutil.rmtree(folder)


def optimizer_steps(net):
    return net.trainer.trainer.learner.state()["steps"]


def test_whatever_a_newcomer_needs_is_replaced_by_an_anchor_with_no_step(net):
    for name in ("delta.bin", "manifest.json", "model.safetensors"):
        for damage in (lambda path: path.unlink(), flip_a_bit, lambda path: path.write_text("")):
            assert not joined(net).is_anchor
            before = held(net)
            damage(stored(net, name))
            net.ledger.advance(net.ledger.head() + 30)
            publish(net)
            assert joined(net).is_anchor and held(net) == before
            step(net)


def test_a_restart_with_new_read_keys_announces_them(net):
    record = net.owner.own_commitment()
    revoked = replace(record.credentials, secret="revoked")
    net.owner.chain.commit(replace(record, credentials=revoked).encode())
    net.new_trainer()
    assert net.owner.own_commitment() == record


def test_an_outage_is_not_taken_for_a_loss(net, monkeypatch):
    announced = joined(net)
    with monkeypatch.context() as patch:
        patch.setattr(FolderBucket, "read_range", Mock(side_effect=OutageError("down")))
        publish(net)
    publish(net)
    assert joined(net) == announced


def test_damage_to_outgoing_costs_one_anchor(net):
    outgoing = net.state("trainer") / "outgoing"
    for damage in (
        lambda: flip_a_bit(*outgoing.glob("*/model.safetensors")),
        lambda: flip_a_bit(*outgoing.glob("*/tokenizer.json")),
        lambda: shutil.rmtree(outgoing),
    ):
        damage()
        step(net)
        assert (joined(net).is_anchor, joined(net).delta) == (True, None)
        step(net)
        assert not joined(net).is_anchor


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_snapshot_that_is_damaged_while_it_waits_is_written_again(net, monkeypatch, is_deleted):
    outgoing = net.state("trainer") / "outgoing"
    before = set(outgoing.glob("*/"))
    with monkeypatch.context() as patch:
        patch.setattr(net.owner.store, "upload", Mock(side_effect=OSError(errno.EIO, "down")))
        step(net)
    [waiting] = set(outgoing.glob("*/")) - before
    shutil.rmtree(outgoing) if is_deleted else flip_a_bit(waiting / "model.safetensors")
    publish(net)
    assert joined(net).step == 2


@pytest.mark.parametrize(
    ("saves", "lost", "left"),
    [
        (False, [], 1),  # our own copy
        (False, ["store/*/checkpoints"], 1),
        (True, ["trainer/outgoing"], 1),  # the save
        (True, ["trainer/outgoing", "store/*/checkpoints"], 1),
        (False, ["trainer/outgoing"], 0),  # the checkpoint before
    ],
)
def test_a_restart_after_a_loss_goes_on_from_the_best_that_is_left(net, saves, lost, left):
    before = held(net)
    if saves:
        net.trainer.trainer.save()
    stored(net, "delta.bin").unlink()
    lose(net, *lost)
    net.trainer = net.new_trainer()
    net.trainer.await_publisher()
    assert joined(net).is_anchor and held(net)[0] == left
    assert (held(net) == before) == (left == 1)


def test_a_checkpoint_that_was_rolled_back_is_never_the_best_left(net):
    first = rollback(net.owner, net.feed(net.owner), 30)
    stored(net, "model.safetensors").unlink()
    lose(net, "cache")
    net.trainer = net.new_trainer()
    assert joined(net).weights_hash == first.weights_hash


def test_a_checkpoint_that_is_damaged_while_it_loads_is_loaded_again(net, monkeypatch):
    before, start, sources = held(net), Trainer.start, []

    def damaging(trainer, run_id, source, *rest):
        if not sources:
            zero_a_block(source / "model.safetensors")
        sources.append(source)
        start(trainer, run_id, source, *rest)

    monkeypatch.setattr(Trainer, "start", damaging)
    net.trainer = net.new_trainer()
    assert held(net) == before and len(set(sources)) == len(sources) == 2


def test_damaged_saves_cost_the_optimizer_and_never_the_weights(net, caplog):
    first = net.trainer.trainer.save()
    step(net)
    before, second = held(net), net.trainer.trainer.save()
    for damaged, steps in ((second, 1), (first, 0)):
        zero_a_block(*damaged.glob("*.distcp"))
        net.trainer = net.new_trainer()
        assert (held(net), optimizer_steps(net)) == (before, steps)
        assert f"{damaged} is damaged" in caplog.text


def test_a_save_without_checksums_is_resumed_unless_it_fails_to_load(net):
    before, save = held(net), net.trainer.trainer.save()
    (save / "checksums.json").unlink()
    (save / "has-checksums").unlink()
    net.trainer = net.new_trainer()
    assert (held(net), optimizer_steps(net)) == (before, 1)
    for name in ("*.distcp", ".metadata"):
        [path] = save.glob(name)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        net.trainer = net.new_trainer()
        assert (held(net), optimizer_steps(net)) == (before, 0)


def test_a_save_from_a_longer_chain_does_not_wait_for_its_window(net, tiny, caplog):
    net.trainer.trainer.progress.window = 9_000_000
    net.trainer.trainer.save()
    net.trainer = net.new_trainer()
    assert net.trainer.trainer.progress.window is None and optimizer_steps(net) == 1
    assert "trained through window 9000000" in caplog.text

    shutil.copytree(net.state("trainer"), net.folder / "reset" / "trainer")
    reset = Net(net.folder / "reset", tiny, None)
    assert (reset.trainer.trainer.progress.window, joined(reset).step) == (None, 0)
    assert reset.new_trainer().trainer.progress.window is None


def test_the_trainer_prunes_by_its_settings(net, monkeypatch):
    monkeypatch.setattr("grail.checkpoint.publish.ANCHOR_INTERVAL", 1)
    net.trainer = net.new_trainer(trainer_keep_checkpoints=4, trainer_keep_manifests=5)
    for _ in range(6):
        step(net)
    assert [each.manifest.step for each in net.feed(net.owner).own()] == [7, 6, 5, 4, 3, 0]


def test_the_kept_reference_model_is_fetched_once_and_again_if_damaged(tmp_path):
    origin = write_step(tmp_path / "origin", 0)
    fetch, kept = Mock(return_value=origin), tmp_path / "reference"
    assert kept_copy(kept, fetch) == kept_copy(kept, fetch) == kept and fetch.call_count == 1
    zero_a_block(kept / "model.safetensors")
    assert Weights.open(kept_copy(kept, fetch)).hash() == Weights.open(origin).hash()


def test_the_replacement_does_not_wait_while_a_window_of_the_lost_checkpoint_is_retried(net):
    window = joined(net).window
    net.ledger.advance(window)
    miner = net.subnet("miner")
    miner.commit(Seal(SealKind.SUBMISSION, window, "0" * 64, 1))
    stored(net, "manifest.json").unlink()
    net.train(window)
    assert joined(net).is_anchor and joined(net).window == window + 60
