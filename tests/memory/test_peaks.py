"""The plan against the allocator's own record of real work."""

import pytest

from grail.bench.memory import ROLES, Rehearsal, measure_memory
from grail.memory.sizes import Work
from grail.model.device import FreeMemory
from grail.rl.config import TrainConfig
from grail.rl.workers import open_workers
from tests.support.families import write_family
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


def assert_close(figures):
    assert figures["planned_bytes"] == pytest.approx(figures["peak_bytes"], rel=0.15)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(("model", "device"), [("deep", CPU_BF16), ("tied", CPU)])
@pytest.mark.slow
def test_each_role_peaks_where_it_planned(models, model, device, role):
    assert_close(measure_memory(models[model], device, (role,), **SIZES)[role])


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
@pytest.mark.slow
def test_one_of_two_ranks_peaks_where_it_planned(models, pair, model, strategy, role):
    config = SIZES["config"].model_copy(update={"dist_strategy": strategy})
    rehearsal = Rehearsal(models[model], pair, **SIZES | {"config": config})
    # Now and then gloo frees a buffer on its own thread, where the profiler does not see it.
    assert_close(min((rehearsal.measure(role) for _ in range(3)), key=lambda f: f["peak_bytes"]))


@pytest.mark.parametrize("role", ["validator", "learner_without_checkpointing"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_text"])
def test_experts_sinks_and_recurrent_layers_are_planned_for(tmp_path, family, role):
    folder = write_family(tmp_path, family, hidden_size=256, intermediate_size=256)
    assert_close(measure_memory(folder, CPU_BF16, (role,), **SIZES)[role])


def test_a_role_that_does_not_fit_is_not_run(models, monkeypatch):
    monkeypatch.setattr(FreeMemory, "of", lambda _: FreeMemory("cpu", 20_000_000, 20_000_000))
    found = measure_memory(models["deep"], CPU, ("prover", "learner"), **SIZES)
    assert found["prover"]["peak_bytes"] and found["learner"]["peak_bytes"] is None
