"""Models whose tensors differ between file and memory, from the trainer to a validator."""

import pytest
import torch
from safetensors.torch import load_file

from grail.model.experts import ExpertLoad
from grail.rl.workers import open_workers
from tests.support.families import write_family, write_with_vision
from tests.support.mesh import batches, degrees
from tests.support.models import CPU, loaded, reference_model
from tests.support.net import Net
from tests.support.training import learner

WRITERS = {"deepseek_v3": write_family, "qwen3_5": write_with_vision, "gemma3": write_with_vision}


@pytest.mark.parametrize("family", WRITERS)
def test_a_step_is_published_as_a_delta_under_the_origins_names(tmp_path, provers, family):
    origin = WRITERS[family](tmp_path / "origin", family)
    (tmp_path / "net").mkdir()
    net = Net(tmp_path / "net", origin, provers, revision=2, env_id="open_ended", group_size=8)
    miner, validator = net.miner("miner"), net.validator()
    miner.mine(30)
    net.train(30)
    net.ledger.advance(90)
    miner.mine(90)
    audit = net.audit_of(net.report(validator, 90), "miner")
    assert audit.credit == audit.work > 0

    newest = net.feed(net.owner).for_window(90)
    assert (newest.manifest.step, newest.manifest.is_anchor) == (1, False)
    before, after = (load_file(folder / "model.safetensors") for folder in (origin, newest.folder))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("experts.0" in name or "language_model" in name for name in changed)
    assert not any(word in name for name in changed for word in ("vis", "correction_bias"))
    theirs = reference_model(newest.folder).state_dict()
    torch.testing.assert_close(loaded(newest.folder).module.state_dict(), theirs, check_dtype=False)


def test_weight_decay_spares_a_tower_that_text_never_reaches(tmp_path):
    origin = write_with_vision(tmp_path, "gemma3")
    trained = learner(origin, trainer_lr=1e-2, trainer_warmup_steps=0)
    before = {name: master.clone() for name, master in trained.model.masters.items()}
    trained.step(*batches(origin)[0], 0, 0)
    kept = {name for name, master in trained.model.masters.items() if master.equal(before[name])}
    assert kept == {name for name in before if "vision" in name or "projector" in name} != set()


@pytest.mark.parametrize(
    ("family", "settings", "is_warned"),
    [("mixtral", {}, True), ("mixtral", {"tolerance_margin": 2.8}, False), ("llama", {}, False)],
)
def test_the_owner_of_a_mixture_is_told_to_calibrate(tmp_path, caplog, family, settings, is_warned):
    Net(tmp_path, write_family(tmp_path / "origin", family), None, **settings)
    assert ("grail calibrate" in caplog.text) == is_warned


@pytest.fixture(scope="module")
def pair():
    with open_workers(CPU, 2) as workers:
        yield workers


@pytest.mark.serial
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {}),
        ("qwen3_moe", degrees(ep=2)),
        ("gpt_oss", degrees(cp=2)),
        ("qwen3_5_text", {}),
    ],
)
@pytest.mark.slow
def test_shards_learn_and_write_what_one_process_does(pair, tmp_path, family, settings):
    origin, found = write_family(tmp_path / "origin", family), []
    (batch, _), shared = batches(origin), {"trainer_activation_checkpointing": True}
    for name, own in [("alone", {}), ("sharded", {"workers": pair, **settings})]:
        trained = learner(origin, **shared | own)
        metrics = trained.step(*batch, 0, 0).metrics
        trained.save_weights(tmp_path / name)
        found.append((metrics, load_file(tmp_path / name)))
    (expected, whole), (metrics, gathered) = found
    assert metrics["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=1e-4)
    assert ("expert_load" in metrics) == (family != "qwen3_5_text")
    assert metrics.get("expert_load", 1) == pytest.approx(expected.get("expert_load", 1), rel=0.1)
    assert gathered.keys() == load_file(origin / "model.safetensors").keys()
    torch.testing.assert_close(gathered, whole)


def test_the_load_is_the_busiest_experts_over_the_mean(tmp_path):
    module = loaded(write_family(tmp_path, "mixtral")).module
    load, inputs = ExpertLoad(module, torch.device("cpu")), torch.ones(3, 64)
    routes = [[0, 1], [0, 2], [0, 1]], [[0, 1], [2, 3], [1, 3]]
    for layer, chosen in zip(module.model.layers, routes, strict=True):
        layer.mlp.experts(inputs, torch.tensor(chosen), torch.ones(3, 2))
    assert load.metrics(load.counts) == {"expert_load": 2, "idle_experts": 1 / 8}
