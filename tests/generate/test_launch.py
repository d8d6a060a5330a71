import pytest

from grail.generate.config import EngineConfig
from grail.generate.launch import EnginePlan
from grail.model.device import DeviceConfig
from grail.protocol.errors import ConfigError


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr("grail.generate.launch._require_installed", lambda *_: None)

    def plan(gpus, capability=(9, 0), device="cuda", dtype="auto", **settings):
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
        named = {f"pipeline_{name}": value for name, value in settings.items()}
        return EnginePlan.of(EngineConfig(**named), DeviceConfig(device=device, dtype=dtype))

    return plan


@pytest.mark.parametrize(
    ("gpus", "settings", "servers", "provers"),
    [
        (8, {}, [(0, 1, 2, 3)], (4, 5, 6, 7)),
        (2, {}, [(0,)], (1,)),
        (3, {}, [(0, 1)], (2,)),
        (6, {}, [(0,), (1,), (2,)], (3, 4, 5)),
        (16, {}, [(0, 1, 2, 3), (4, 5, 6, 7)], tuple(range(8, 16))),
        (1, {"share_gpu": "true"}, [(0,)], (0,)),
        (4, {"share_gpu": "yes", "device": "cuda:2"}, [(2,)], (2,)),
        (8, {"engine_gpu": "2", "engine_tp": "2", "proof_gpu": "0"}, [(2, 3)], (0,)),
        (8, {"proof_gpu": "6, 7"}, [(0, 1), (2, 3), (4, 5)], (6, 7)),
        (3, {"url": "http://127.0.0.1:1"}, [], (0, 1, 2)),
        (4, {"backend": "Torch", "proof_gpu": 0}, [(1,)], (0,)),
    ],
)
def test_layouts(plan, gpus, settings, servers, provers):
    layout = plan(gpus, **settings).layout
    assert (list(layout.servers), layout.provers) == (servers, provers)


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        (0, {}, "no CUDA device.*--device cpu"),
        (1, {}, "GPU 0 would both generate and prove"),
        (4, {"engine_gpu": "0,1", "proof_gpu": "1"}, "GPU 1 would both"),
        (4, {"proof_gpu": "4"}, "GPU 4 is not among the 4 visible"),
        (4, {"engine_gpu": "2", "engine_tp": 4}, "GPU 4 is not among"),
        (4, {"proof_gpu": "3,3"}, "twice"),
        (4, {"engine_tp": 8}, "needs more than the 4 free"),
        (8, {"engine_gpu": "0,1,2", "engine_tp": 2}, "does not divide"),
        (4, {"backend": "torch", "engine_tp": 2}, "one GPU"),
        (4, {"backend": "torch", "url": "http://127.0.0.1:1"}, "no URL"),
        (2, {"capability": (7, 5)}, "FlashAttention 2"),
        (2, {"dtype": "float32"}, "FlashAttention 2"),
    ],
)
def test_bad_layouts_are_named(plan, gpus, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan(gpus, **settings)


def test_the_default_engine_is_sglang_on_gpus_and_must_be_installed(plan, monkeypatch):
    assert (plan(8).name, plan(0, device="cpu").name) == ("sglang", "torch")
    monkeypatch.undo()
    with pytest.raises(ConfigError, match=r"cannot import vllm.*GRAIL_PIPELINE_PYTHON"):
        EnginePlan.of(
            EngineConfig(pipeline_backend="vllm", pipeline_python="/bin/false"),
            DeviceConfig(device="cpu"),
        )
