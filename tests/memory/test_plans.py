"""Plans for Qwen3-8B on GPUs that only say how much they have free."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch

from grail.cli.settings import Settings
from grail.memory.roles import Training, engine_need, groups_that_fit, require_scorer
from grail.memory.sizes import Shape, Work
from grail.model.device import DeviceConfig, FreeMemory, _free_on_host
from grail.model.files import read_json
from grail.ops.memory import check_memory
from grail.protocol.errors import ConfigError
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.limits import Limits
from grail.rl.trainer import rank_count
from tests.support.models import CPU, reference_model, write_tiny_model
from tests.support.training import offline

GB = 10**9
GPU = DeviceConfig(device="cuda")
H100 = FreeMemory("cuda:0", 84 * GB, 2000 * GB)
WORK = Work.within(16, 12288, 2048)
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}


@pytest.fixture
def machine(monkeypatch):
    def have(gpus=1, free=H100.on_device, host=H100.on_host):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free - GB, free))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GB)
        monkeypatch.setattr("grail.model.device._free_on_host", lambda: host)

    have()
    return have


@pytest.fixture
def large(tmp_path):
    """A folder whose weights cannot be read, so a refusal must come before any load."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).touch()
    return tmp_path


def training(ranks=1, **settings):
    shape = Shape.of(QWEN3_8B)
    return Training(shape, GPU, TrainConfig(**settings), WORK, ranks, evaluated_samples=4)


def doctor(role, announced=None, **settings):
    return check_memory(role, *[Settings(**settings)] * 5, announced)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_shape_has_the_loaded_model_s_parameters(tmp_path, family, is_tied):
    folder = write_tiny_model(tmp_path, family, tie_word_embeddings=is_tied)
    shape = Shape.of_folder(folder)
    assert shape.parameters == reference_model(folder).num_parameters()
    assert (shape.is_tied, shape.has_head_norms) == (is_tied, family == "qwen3")


def test_a_config_that_makes_no_model_is_an_error():
    assert Shape.of(QWEN3_8B).parameters == 8_190_735_360
    with pytest.raises(ConfigError, match="cannot build a model"):
        Shape.of(QWEN3_8B | {"hidden_size": "wide"})


@pytest.mark.parametrize(
    ("gpus", "free", "settings", "named"),
    [
        (1, 84, {}, "GRAIL_TRAINER_CPU_OFFLOAD=true"),
        (8, 84, {"dist_nproc": 1}, "GRAIL_DIST_NPROC=3, or GRAIL_TRAINER_CPU_OFFLOAD=true"),
        (8, 84, {"dist_strategy": "ddp"}, "GRAIL_DIST_STRATEGY=fsdp2"),
        (8, 84, {"dist_strategy": "pulse_diloco"}, "GRAIL_TRAINER_CPU_OFFLOAD=true"),
        (8, 84, {"trainer_activation_checkpointing": False}, "CHECKPOINTING=true"),
        (1, 40, {}, "GRAIL_TRAINER_MICRO_BATCH_TOKENS=2048 and GRAIL_TRAINER_CPU_OFFLOAD=true"),
    ],
)
def test_each_remedy_of_a_refusal_passes(machine, large, gpus, free, settings, named):
    machine(gpus, free * GB)
    settings = settings | {"train_model_id": str(large)}
    with pytest.raises(ConfigError, match=rf"needs [\d.]+ GB on cuda:0 .* {free}.0 GB free") as no:
        doctor("trainer", **settings)
    assert named in str(no.value)
    for remedy in re.search(r": set (.*)\. GRAIL_CHECK", str(no.value))[1].split(", or "):
        changes = {n.lower(): json.loads(v) if v != "fsdp2" else v for n, v in _pairs(remedy)}
        assert doctor("trainer", **settings | changes).startswith("the trainer")
    assert doctor("trainer", check_memory=False, **settings).startswith("warning: ")


def _pairs(remedy):
    return re.findall(r"GRAIL_(\w+)=(\w+)", remedy)


def test_offloading_is_no_remedy_where_the_host_lacks_the_room(machine):
    need = training(8, dist_strategy="pulse_diloco").need
    assert {"trainer_cpu_offload": True} in need.remedies(H100)
    assert need.remedies(replace(H100, on_host=1000 * GB)) == [{"dist_strategy": "fsdp2"}]
    assert need.describe(FreeMemory("cuda:0", 16 * GB, 16 * GB)).endswith("or a smaller model")


@pytest.mark.parametrize("strategy", ["diloco", "pulse_diloco"])
def test_diloco_takes_no_more_of_a_gpu_than_ddp(strategy):
    for offloads in (False, True):
        plans = (
            training(8, dist_strategy=name, trainer_cpu_offload=offloads).plan()
            for name in (strategy, "ddp")
        )
        [peak] = {plan.peak("cuda") for plan in plans}
        assert (peak < 50 * GB) == offloads


def test_the_engine_is_told_the_most_groups_that_fit(machine, caplog):
    shape, long = Shape.of(QWEN3_8B), Work.within(16, 12288, 8192)
    assert engine_need(shape, GPU, long, 4).remedies(H100) == [{"miner_batch_groups": 3}]
    assert engine_need(shape, GPU, long, 4, True).remedies(H100) == [{"miner_batch_groups": 2}]
    assert groups_that_fit(shape, GPU, long, 16) == 3
    machine(free=24 * GB)  # most completions end long before the limit
    assert groups_that_fit(shape, GPU, long, 16) == 1
    assert "use a larger device" in caplog.text
    machine(free=16 * GB)
    with pytest.raises(ConfigError, match=r"KV cache .* use a larger device"):
        groups_that_fit(shape, GPU, long, 16)


def test_evaluation_leaves_the_step_its_room(machine):
    job = training(8)
    sizes = []
    for free in (48, 56, 84):
        machine(8, free * GB)
        sizes.append(job.evaluation_groups(16))
    assert 1 <= sizes[0] < sizes[1] < sizes[2] == 16


def test_a_scorer_is_refused_on_a_gpu_and_warned_on_a_cpu(machine, large, caplog):
    machine(free=16 * GB, host=GB // 10)
    with pytest.raises(ConfigError, match=r"weights 16\.4 GB.* 16\.0 GB free"):
        require_scorer("the validator", GPU, large, None)
    require_scorer("the validator", CPU, large, None)
    [warning] = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert "on the host" in warning and "weights" not in warning  # they are mapped


def test_a_trainer_that_starts_over_is_not_refused_for_what_it_holds(machine):
    workers, job = WorkerGroup(GPU), training(trainer_cpu_offload=True)
    passed = job.require(workers)
    machine(host=GB)
    assert job.require(workers, passed) == passed
    with pytest.raises(ConfigError, match="on the host"):
        replace(job, reference=job.shape).require(workers, passed)


def test_the_trainer_is_refused_before_it_loads(net, monkeypatch):
    monkeypatch.setattr(FreeMemory, "of", lambda _: FreeMemory("cuda:0", 1000, GB))
    monkeypatch.setattr("grail.rl.trainer.Learner", None)
    with pytest.raises(ConfigError, match=r"the trainer \(fsdp2, 1 rank\) needs"):
        net.new_trainer()


def test_doctor_plans_for_the_announced_model(net, tiny, machine):
    def announced():
        lineage = net.feed(net.owner).own()
        return read_json(tiny / "config.json"), lineage.read(lineage.newest).manifest.policy

    assert doctor("validator", announced, device="cpu").startswith("the validator needs")
    assert re.match("the torch engine .*; a prover", doctor("miner", announced, device="cpu"))
    assert doctor("trainer", announced, train_model_mode="latest").startswith("the trainer")
    machine(free=100_000)
    with pytest.raises(ConfigError, match=r"the validator needs .* on cuda:0"):
        doctor("validator", announced)


def test_a_container_s_limit_bounds_what_the_host_has_free(tmp_path):
    for name, text in {
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable:  500 kB\nSwapFree: 100 kB\n",
        "proc/self/status": "RssAnon:\t 24 kB\nRssFile:\t 300 kB\n",
        "sys/fs/cgroup/memory.max": "max\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _free_on_host(tmp_path) == 624 * 1024
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("4096\n")
    assert _free_on_host(tmp_path) == 4096


def test_every_gpu_trains_unless_a_setting_or_a_diloco_save_says_otherwise(machine, tiny, tmp_path):
    machine(8)
    assert rank_count(TrainConfig(), GPU, tmp_path) == 8
    assert rank_count(TrainConfig(dist_nproc=1), GPU, tmp_path) == 1
    assert rank_count(TrainConfig(), GPU.on("cuda:2")) == rank_count(TrainConfig(), CPU) == 1
    machine(0)
    offline(tiny, tmp_path, Limits(1), dist_strategy="diloco", trainer_save_steps=1)
    machine(8)
    assert rank_count(TrainConfig(dist_strategy="diloco"), GPU, tmp_path) == 1
    assert rank_count(TrainConfig(), GPU, tmp_path) == 8
