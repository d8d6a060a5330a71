from dataclasses import replace
from types import SimpleNamespace

import pytest

from grail.generate.config import EngineConfig
from grail.generate.launch import EnginePlan
from grail.generate.layout import Footprint, Layout
from grail.model.device import DeviceConfig
from grail.protocol.errors import ConfigError


def qwen(gb, hidden, layers, heads, key_heads):
    shape = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return Footprint(shape | {"num_key_value_heads": key_heads}, int(gb * 1e9), 12288, 16)


SMALL, MEDIUM, LARGE = (
    qwen(15.2, 3584, 28, 28, 4),
    qwen(65.5, 5120, 64, 40, 8),
    qwen(145, 8192, 80, 64, 8),
)
ONES = [(gpu,) for gpu in range(8)]
PAIRS = [(0, 1), (2, 3), (4, 5), (6, 7)]


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr("grail.generate.launch._require_installed", lambda *_: None)

    def plan(gpus, capability=(9, 0), device="cuda", dtype="auto", gb=80, **settings):
        memory = SimpleNamespace(total_memory=gb * 1e9)
        monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: memory)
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
        plan(gpus, **settings).require_provable()


def test_the_default_engine_is_sglang_on_gpus_and_must_be_installed(plan, monkeypatch):
    assert (plan(8).name, plan(0, device="cpu").name) == ("sglang", "torch")
    monkeypatch.undo()
    with pytest.raises(ConfigError, match=r"cannot import vllm.*GRAIL_PIPELINE_PYTHON"):
        EnginePlan.of(
            EngineConfig(pipeline_backend="vllm", pipeline_python="/bin/false"),
            DeviceConfig(device="cpu"),
        )


@pytest.mark.parametrize(
    ("gpus", "settings", "model", "servers"),
    [
        (8, {}, SMALL, ONES),
        (1, {}, SMALL, ONES[:1]),
        (1, {"gb": 24, "capability": (7, 5)}, SMALL, ONES[:1]),  # under a group, with no choice
        (8, {"gb": 24}, SMALL, PAIRS),
        (8, {}, replace(SMALL, context_length=131_072), PAIRS),
        (8, {}, MEDIUM, PAIRS),
        (8, {}, LARGE, [(0, 1, 2, 3), (4, 5, 6, 7)]),
        (6, {}, LARGE, [(0, 1, 2, 3)]),
        (8, {"engine_tp": 2}, SMALL, PAIRS),
        (8, {"proof_gpu": "6,7"}, SMALL, ONES),
        (8, {"engine_gpu": "0,1", "proof_gpu": "2"}, SMALL, ONES[:3]),
        (8, {"engine_gpu": "0,1"}, SMALL, ONES[:2]),
        (4, {"device": "cuda:2"}, SMALL, [(2,)]),
        (4, {"backend": "torch"}, SMALL, [(0,)]),
        (4, {"url": "http://127.0.0.1:1"}, LARGE, []),
    ],
)
def test_without_proofs_the_servers_are_the_smallest_that_hold_the_model(
    plan, gpus, settings, model, servers
):
    assert plan(gpus, **settings).without_proofs(model) == Layout(tuple(servers), ())


def test_a_model_that_no_server_holds_is_named(plan):
    assert SMALL.sequences(1, 15.2e9 + 57_344 * 12288) == pytest.approx(1)  # bytes a token
    with pytest.raises(ConfigError, match=r"2 GPUs with 70 GB.*145 GB of weights"):
        plan(2).without_proofs(LARGE)


def test_a_dry_run_keeps_a_gpu_for_its_audit_or_shares_one(plan):
    assert plan(8).audit_device.device == "cuda:7"
    assert plan(8).without_proofs(SMALL, (7,)) == Layout(tuple(ONES[:7]), (7,))
    assert plan(1).without_proofs(SMALL, (0,)).shared == [0]


def test_a_server_goes_on_until_one_of_the_new_layout_is_ready():
    four = (0, 1, 2, 3)
    split, alone = Layout((four,), (4, 5, 6, 7)), Layout(tuple(ONES), ())
    between = split.towards(alone, [four])
    assert between == Layout((four, *ONES[4:]), ())
    assert between.towards(alone, [four]) == between
    assert between.towards(alone, [four, (5,)]) == split.towards(alone, []) == alone
    back = alone.towards(split, ONES)
    assert back == back.towards(split, ONES[:4]) == Layout(tuple(ONES[:4]), split.provers)
    # A server that fills its GPU must make room for a prover.
    assert Layout(((0,),), ()).towards(shared := Layout(((0,),), (0,)), [(0,)]) is shared
