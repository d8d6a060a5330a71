"""LoRA and teachers in whole runs, offline and on the network."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from grail.checkpoint.weights import Weights
from grail.cli.checkpoint import app
from grail.envs.base import Grade
from grail.envs.last_word import LastWord
from grail.envs.open_ended import OpenEnded
from grail.ops.checkpoints import rollback
from grail.protocol.errors import ConfigError, SetUpError
from grail.protocol.verdict import Outcome
from grail.rl.limits import Limits
from grail.telemetry.events import Events
from grail.trainer.folder import require_free
from tests.support.models import write_tiny_model
from tests.support.net import Net
from tests.support.training import learner, offline

LORA = {"lora_rank": 2, "trainer_lr": 1e-2, "trainer_save_steps": 2}


@pytest.fixture
def net(tmp_path, tiny, provers, monkeypatch):
    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))
    return Net(tmp_path, tiny, provers, **LORA)


def export(*flags):
    return CliRunner().invoke(app, ["export", *map(str, flags)], catch_exceptions=False).stdout


def model_hash(folder):
    return Weights.open(folder / "model").hash()


def train(net, *windows):
    for window in windows:
        net.miner("miner").mine(window)
        net.train(window)


def masters(net):
    return {name: t.clone() for name, t in net.trainer.trainer.learner.model.masters.items()}


def merged_hash(net, folder):
    net.trainer.trainer.write_model({}, folder)
    return Weights.open(folder / "model.safetensors").hash()


def test_an_offline_run_resumes_and_its_adapter_starts_another(tiny, tmp_path):
    whole, cut, adapter = (tmp_path / name for name in ("whole", "cut", "adapter"))
    offline(tiny, whole, Limits(2), **LORA)
    for steps in (1, 2):
        offline(tiny, cut, Limits(steps), **LORA)
    assert model_hash(cut) == model_hash(whole) != Weights.open(tiny).hash()
    for other in ({"lora_alpha": 1}, {"lora_rank": 0}, {"lora_targets": "q_proj"}):
        with pytest.raises(ConfigError, match="go back to its GRAIL_LORA"):
            offline(tiny, cut, Limits(3), **LORA | other)

    assert export("--adapter", "--local-dir", whole, "-o", adapter).strip() == model_hash(whole)
    offline(adapter, tmp_path / "next", Limits(0))
    assert model_hash(tmp_path / "next") == model_hash(whole)
    [step] = offline(adapter, tmp_path / "next", Limits(1), trainer_kl_coef=0.1).read("trained")
    assert step["kl"] > 0.01  # to the base, and not to where it began
    with pytest.raises(ConfigError, match="replace its own model"):
        offline(whole / "adapter", whole, Limits(3))


def test_a_folder_named_adapter_is_in_the_way_of_lora_alone(tiny, tmp_path):
    own = shutil.copytree(tiny, tmp_path / "adapter")
    with pytest.raises(ConfigError, match="adapter that no run wrote"):
        require_free(tmp_path, has_adapter=True)
    require_free(tmp_path, has_adapter=False)
    offline(own, tmp_path, Limits(1))
    assert Weights.open(own).hash() == Weights.open(tiny).hash() != model_hash(tmp_path)


def test_a_run_from_a_checkpoint_has_its_base_for_a_reference(net):
    train(net, 30)
    node = net.new_trainer(
        train_model_mode="window", train_checkpoint_window=30, trainer_kl_coef=0.1
    )
    assert node.trainer.learner._reference is node.trainer.learner.model


def test_validators_accept_its_checkpoints_and_each_has_its_adapter(net, tmp_path, monkeypatch):
    train(net, 30, 60)
    validator = net.validator()
    net.miner("miner").mine(90)
    assert net.feed(net.owner).for_window(90).manifest.step == 1
    audit = net.audit_of(net.report(validator, 90), "miner")
    assert audit.count(Outcome.ACCEPTED) and not audit.count(Outcome.REJECTED)

    monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path / "cache"))
    flags = ("--local-dir", tmp_path, "--window", 90, "-o")
    with pytest.raises(ConfigError, match="GRAIL_STATE_DIR"):
        export("--adapter", *flags, tmp_path / "adapter")
    monkeypatch.setenv("GRAIL_STATE_DIR", str(net.state("trainer")))
    assert export("--adapter", *flags, tmp_path / "adapter") == export(*flags, tmp_path / "merged")
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    merged = {name: t.bfloat16() for name, t in theirs.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(merged, load_file(tmp_path / "merged" / "model.safetensors"))


def test_a_restart_goes_on_from_the_checkpoints_adapter_whatever_the_save_has(net):
    train(net, 30)
    first = masters(net)
    train(net, 60, 90)  # the save is of step 2
    third = masters(net)
    net.trainer = net.new_trainer()
    torch.testing.assert_close(masters(net), third, atol=0, rtol=0)
    assert net.trainer.trainer.learner.state()["steps"] == 2

    rollback(net.owner, net.feed(net.owner), 90)
    net.trainer = net.new_trainer()
    torch.testing.assert_close(masters(net), first, atol=0, rtol=0)


@pytest.mark.parametrize("change", ["lost", "damaged", {"lora_rank": 3}, {"lora_rank": 0}])
def test_without_its_adapter_the_checkpoint_is_the_new_base(net, tmp_path, change):
    train(net, 30, 60)
    announced, kept = merged_hash(net, tmp_path), net.state("trainer") / "adapters"
    if change == "lost":
        shutil.rmtree(kept)
    elif change == "damaged":
        (kept / announced / "adapter_model.safetensors").write_bytes(b"half")
    settings = change if isinstance(change, dict) else {}
    net.trainer = net.new_trainer(**settings)
    assert (merged_hash(net, tmp_path), net.trainer.trainer.progress.steps) == (announced, 2)

    train(net, 90)
    trained = merged_hash(net, tmp_path)
    shutil.rmtree(tmp_path / "cache")
    net.trainer = net.new_trainer(**settings)
    assert merged_hash(net, tmp_path) == trained != announced


def test_a_teacher_teaches_where_rewards_are_flat(tiny, tmp_path, provers, monkeypatch):
    for env in (LastWord, OpenEnded):
        monkeypatch.setattr(env, "grade", lambda *_: Grade(0.0, False))
    monkeypatch.setattr("grail.trainer.offline._FLAT_ROUNDS", 2)
    teacher = str(write_tiny_model(tmp_path / "teacher", seed=1))
    settings = {"trainer_objective": "distill", "teacher_model_id": teacher}
    steps = offline(tiny, tmp_path / "run", Limits(8), **settings).read("trained")
    assert steps[-1]["teacher_kl"] < 0.8 * steps[0]["teacher_kl"]

    net = Net(tmp_path, tiny, provers, **settings)
    train(net, 30)
    [step] = Events(net.state("trainer")).read("trained")
    assert step["reward"] == 0 < step["teacher_kl"] and step["gradient_norm"] > 0


def test_a_base_that_is_away_stops_a_restart_and_costs_no_adapter(tmp_path, tiny):
    base = shutil.copytree(tiny, tmp_path / "base")
    net = Net(tmp_path, base, None, lora_rank=2)
    base.rename(tmp_path / "away")
    with pytest.raises(SetUpError, match="To go on without it"):
        net.new_trainer(train_model_mode="latest")


def test_a_tied_head_that_the_base_stores_too_is_not_published(tmp_path):
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    tensors = load_file(base / "model.safetensors")
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    save_file(tensors | head, base / "model.safetensors", {"format": "pt"})
    learner(base, lora_rank=2).save_weights(tmp_path / "merged")
    assert load_file(tmp_path / "merged").keys() == tensors.keys()
