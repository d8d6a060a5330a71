"""The learner in bf16 on a GPU, against itself in fp32 on the CPU."""

import importlib.util

import pytest
import torch

from grail.model.batch import PackedBatch
from grail.model.scoring import score_calls
from grail.rl.distributed import WorkerGroup, local
from grail.rl.mesh import Mesh
from grail.rl.mesh_shape import MeshShape
from grail.rl.models import DDPModel, FSDPModel
from grail.rl.workers import _process_group
from tests.support.models import CPU_BF16, loaded, write_loud_model, write_tiny_model
from tests.support.training import STRATEGIES, learner, scored_group, train_config

pytestmark = pytest.mark.gpu

GPU = CPU_BF16.on("cuda")
ADVANTAGES = [[1, -1], [0.5, -2, 1]]
NEEDS_LIGER = pytest.mark.skipif(
    not importlib.util.find_spec("liger_kernel"), reason="needs the liger extra"
)


def batch_of(folder):
    return [scored_group(folder, (1, 30), 0), scored_group(folder, (300, 1, 9), 1)]


def gradient(learner, batch):
    learner.accumulate(batch, ADVANTAGES, 0)
    return torch.cat([g.flatten().cpu() for g in learner.optimizer.gradients().values()])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trainer_activation_checkpointing": False, "trainer_micro_batch_tokens": 4096},
        {"trainer_cpu_offload": True},
        {"trainer_compile": True},
        pytest.param({"trainer_liger": True}, marks=NEEDS_LIGER),
    ],
    ids=lambda settings: next(iter(settings), "defaults"),
)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_gradient_is_the_cpus(tmp_path, family, settings):
    folder = write_tiny_model(tmp_path, family, tie_word_embeddings=family == "qwen3")
    batch = batch_of(folder)
    found = gradient(learner(folder, GPU, trainer_entropy_coef=0.1, **settings), batch)
    expected = gradient(learner(folder, trainer_entropy_coef=0.1), batch)
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_qwens_scores_leave_the_ratio_at_one(tmp_path):
    folder = write_loud_model(tmp_path)
    metrics, _ = learner(folder, GPU).accumulate(batch_of(folder), ADVANTAGES, 0)
    assert metrics["mismatch"] < 0.03


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_steps_lower_the_loss_and_a_save_brings_all_back(tiny, tmp_path, strategy, offload):
    settings = {"dist_strategy": strategy, "dist_diloco_inner_steps": 2, "trainer_lr": 1e-3}
    settings |= {"trainer_cpu_offload": offload, "trainer_objective": "dapo"}
    first, second = (learner(tiny, GPU, reference=tiny, **settings) for _ in range(2))
    steps = [first.step(batch_of(tiny), ADVANTAGES, n, 0.01).metrics for n in range(4)]
    assert steps[-1]["loss"] < steps[0]["loss"] and steps[-1]["kl"] > steps[0]["kl"] == 0
    first.save(tmp_path / "save")
    second.load(tmp_path / "save")
    torch.testing.assert_close(second.state(), first.state(), atol=0, rtol=0)
    first.save_weights(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    assert not torch.equal(loaded(tmp_path, GPU).head, loaded(tiny, GPU).head)


@NEEDS_LIGER
def test_liger_does_not_reach_a_verifier(tiny):
    calls = batch_of(tiny)[1].group.calls
    before = score_calls(loaded(tiny, GPU), calls)[0].logprobs
    learner(tiny, GPU, trainer_liger=True)
    verifier = loaded(tiny, GPU)
    assert torch.equal(score_calls(verifier, calls)[0].logprobs, before)
    assert not [m for m in verifier.module.modules() if "liger" in m.forward.__module__]


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp_on_nccl_gives_the_whole_models_gradient(tiny, tmp_path, monkeypatch, offload):
    """With one rank, since NCCL refuses two on one GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    config, workers = train_config(trainer_cpu_offload=offload), WorkerGroup(GPU.on("cuda:0"))
    batch, gradients = PackedBatch.pack(batch_of(tiny)[1].group.calls), []
    with _process_group(workers, f"file://{tmp_path}/rendezvous", 0, 1):
        sharded = FSDPModel(tiny, workers.device, config, True, Mesh(workers.world, MeshShape()))
        for model in (sharded, DDPModel(tiny, GPU, config, True)):
            model(batch, [0.6] * 3)[0].sum().backward()
            torch.cuda.synchronize()
            gradients.append(torch.cat([local(m.grad).flatten() for m in model.masters.values()]))
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()
