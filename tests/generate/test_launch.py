import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from grail.cli.app import app
from grail.generate.config import EngineConfig
from grail.generate.launch import EnginePlan
from grail.generate.layout import Footprint, Layout, cached_values
from grail.generate.server import ServerProcess
from grail.model.device import DeviceConfig
from grail.ops.scenarios import Numerics
from grail.protocol.errors import ConfigError
from tests.support.families import write_family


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


@pytest.mark.parametrize(
    ("gpus", "settings", "ranks", "servers", "own"),
    [
        (8, {}, None, [(0, 1, 2, 3)], (4, 5, 6, 7)),
        (2, {}, None, [(0,)], (1,)),
        (2, {}, 1, [(1,)], (0,)),
        (8, {}, 2, PAIRS[1:], (0, 1)),
        (8, {"engine_gpu": "4,5,6,7"}, 4, [(4, 5, 6, 7)], (0, 1, 2, 3)),
        (8, {"engine_gpu": "0,1"}, None, [(0, 1)], (2, 3, 4, 5, 6, 7)),
        (4, {"engine_gpu": "2"}, None, [(2,)], (0, 1)),
        (8, {"proof_gpu": "6,7"}, None, PAIRS[:3], (6, 7)),
        (4, {"engine_gpu": "0", "device": "cuda:2"}, 2, [(0,)], (2, 3)),
        (1, {"share_gpu": True}, None, ONES[:1], (0,)),
        (2, {"share_gpu": True}, 2, ONES[:2], (0, 1)),
        (4, {"share_gpu": True, "device": "cuda:2"}, None, [(2,)], (2,)),
    ],
)
def test_a_launched_server_leaves_our_own_models_their_gpus(
    plan, gpus, settings, ranks, servers, own
):
    placed = plan(gpus, **settings).beside(ranks)
    assert placed.layout == Layout(tuple(servers), own)
    assert (placed.device.device, placed.own_gpus) == (f"cuda:{own[0]}", len(own))


@pytest.mark.parametrize("settings", [{"backend": "torch"}, {"url": "http://127.0.0.1:1"}])
def test_without_a_launched_server_our_models_stay_where_they_are(plan, settings):
    placed = plan(1, **settings).beside()
    assert (placed.device.device, placed.own_gpus) == ("cuda", None)


@pytest.mark.parametrize(
    ("gpus", "settings", "arguments", "message"),
    [
        (1, {}, (), "GPU 0 would hold both sglang and our own models: pass --engine torch.*SHARE"),
        (8, {}, (8,), "GPU 0 would hold both.*GRAIL_PIPELINE_ENGINE_GPU.*GRAIL_DIST_NPROC"),
        (4, {"device": "cuda:2"}, (), "GPU 2 would hold both"),
        (4, {"engine_gpu": "1"}, (2,), "GPU 1 would hold both"),
        (4, {"engine_gpu": "0,1"}, (2, False), "GPU 0 would hold both"),
        (4, {"engine_gpu": "0,1"}, (3,), "3 ranks need a GPU each, from cuda:2 of the 4"),
        (2, {"dtype": "float32"}, (), "FlashAttention 2"),
    ],
)
def test_too_few_gpus_for_a_server_and_our_models_are_named(
    plan, gpus, settings, arguments, message
):
    with pytest.raises(ConfigError, match=message):
        plan(gpus, **settings).beside(*arguments)


class Placed(Exception):
    pass


@pytest.mark.parametrize(
    ("command", "variables", "ours", "servers"),
    [
        ("calibrate", {"GRAIL_PIPELINE_ENGINE_GPU": "0"}, ("cuda:1",), "0"),
        ("calibrate", {}, ("cuda:2",), "0,1"),
        ("train --offline", {}, ("cuda:2", 2), "0,1"),
        ("train --offline --engine torch", {}, ("cuda", 4), ""),
        ("train --offline", {"GRAIL_DIST_NPROC": "2"}, ("cuda:0", 2), "2,3"),
        ("train --offline", {"GRAIL_PIPELINE_ENGINE_GPU": "0,1,2"}, ("cuda:3", 1), "0,1,2"),
        ("train --offline", {"LOCAL_WORLD_SIZE": "3"}, ("cuda:0", 3), "3"),
    ],
)
def test_the_commands_keep_their_models_off_the_servers_gpus(
    plan, tiny, tmp_path, monkeypatch, command, variables, ours, servers
):
    def stop(*place):
        raise Placed(*place)

    plan(4)
    launched = Mock(wraps=ServerProcess)
    monkeypatch.setattr("grail.generate.launch.ServerProcess", launched)
    monkeypatch.setattr(Numerics, "load", lambda _, __, device: stop(device.device))
    monkeypatch.setattr("grail.trainer.offline.open_workers", lambda d, n: stop(d.device, n))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    for name, value in (variables | {"GRAIL_CACHE_DIR": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    flags = [*command.split(), "--model", str(tiny), "--device", "cuda"]
    result = CliRunner().invoke(app, flags, env={"GRAIL_GEN_MAX_TOKENS": "8"})
    assert isinstance(result.exception, Placed), result.exception
    assert result.exception.args == ours
    assert " ".join(",".join(call.args[0].gpus) for call in launched.call_args_list) == servers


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


@pytest.mark.parametrize(
    ("family", "growth"),
    [
        ("llama", 2 * 64),
        ("gemma3_text", 64),
        ("qwen3_5_text", 64),
        ("deepseek_v3", 2 * 24),
    ],
)
def test_a_servers_cache_grows_only_in_full_attention(tmp_path, family, growth):
    config = json.loads((write_family(tmp_path, family) / "config.json").read_text())
    assert cached_values(config, 101) - cached_values(config, 100) == growth
