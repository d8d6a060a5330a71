"""The plan against the allocator's own record of real work."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from grail.bench.memory import LEARNERS, ROLES, Rehearsal, measure_memory
from grail.memory.sizes import Work
from grail.model.device import FreeMemory
from grail.rl.config import TrainConfig
from grail.rl.workers import open_workers
from tests.support.models import CPU, CPU_BF16, write_tiny_model

SIZES = {
    "work": Work(8, 32, 96),
    "generated": Work(8, 64, 24),
    "engine_groups": 8,
    "config": TrainConfig(trainer_activation_checkpointing=True, trainer_micro_batch_tokens=416),
}
MODELS = {
    # Activations are much of the first's peak, and the head is most of the second's.
    "deep": {"family": "qwen3", "vocab_size": 4096, "num_hidden_layers": 4, "head_dim": 64},
    "tied": {"vocab_size": 16384, "head_dim": 32, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}
    for name, shape in MODELS.items():
        folder = folders[name] = tmp_path_factory.mktemp(name)
        write_tiny_model(folder, hidden_size=128, intermediate_size=384, **shape)
    return folders


@pytest.fixture(scope="module")
def pair():
    with open_workers(CPU, 2) as workers:
        yield workers


def confident(source, folder):
    """As in a trained model, few tokens contend for a draw. A CPU holds the noise of those."""
    path = shutil.copytree(source, folder) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.norm.weight"] *= 8
    save_file(weights, path, metadata={"format": "pt"})
    return folder


def assert_close(figures):
    assert figures["planned_bytes"] == pytest.approx(figures["peak_bytes"], rel=0.15)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(("model", "device"), [("deep", CPU_BF16), ("tied", CPU)])
def test_each_role_peaks_where_it_planned(models, tmp_path, model, device, role):
    folder = models[model] if role in LEARNERS else confident(models[model], tmp_path / "model")
    assert_close(measure_memory(folder, device, (role,), **SIZES)[role])


@pytest.mark.serial
@pytest.mark.parametrize(
    ("model", "strategy", "role"),
    [
        ("deep", "fsdp2", "learner"),
        ("tied", "fsdp2", "learner"),
        ("deep", "fsdp2", "learner_with_reference"),
        ("deep", "fsdp2", "learner_without_checkpointing"),
        ("deep", "fsdp2", "learner_offloaded"),
        ("deep", "ddp", "learner"),
        ("tied", "diloco", "diloco"),
        ("tied", "pulse_diloco", "pulse_diloco"),
    ],
)
def test_one_of_two_ranks_peaks_where_it_planned(models, pair, model, strategy, role):
    config = SIZES["config"].model_copy(update={"dist_strategy": strategy})
    assert_close(Rehearsal(models[model], pair, **SIZES | {"config": config}).measure(role))


def test_a_role_that_does_not_fit_is_not_run(models, monkeypatch):
    monkeypatch.setattr(FreeMemory, "of", lambda _: FreeMemory("cpu", 20_000_000, 20_000_000))
    found = measure_memory(models["deep"], CPU, ("prover", "learner"), **SIZES)
    assert found["prover"]["peak_bytes"] and found["learner"]["peak_bytes"] is None
