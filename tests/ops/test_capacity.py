"""What `grail doctor` says of a validator's speed, and of a miner's split of its GPUs."""

import json
from types import SimpleNamespace

import pytest

from grail.checkpoint.publish import Parent, Snapshot, publish_checkpoint
from grail.cli.settings import Settings
from grail.generate.launch import EnginePlan
from grail.generate.layout import Footprint
from grail.model.device import FreeMemory
from grail.model.varlen import VarlenAttention
from grail.ops.capacity import audit_advice, audit_rate, split_advice
from grail.ops.doctor import Doctor
from grail.protocol.constants import MAINNET
from tests.support.models import CPU
from tests.support.net import Net
from tests.support.records import MARKET, sampling


def shape(heads, key_heads, layers, gigabytes):
    config = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 128}
    return Footprint(config | {"num_hidden_layers": layers}, gigabytes * 10**9, 12_288, 16)


QWEN_05B, QWEN_7B, QWEN_32B = shape(14, 2, 24, 1), shape(28, 4, 28, 15), shape(40, 8, 64, 66)


def findings(net, role, **changes):
    given = {"local_dir": net.folder, "cache_dir": net.folder / "own", "device": "cpu"}
    s = Settings(**given | changes)
    doctor = Doctor(role, False, node=s, engine=s, validator=s, run=s, train=s)
    return {finding.check: finding for finding in doctor.findings()}


@pytest.fixture
def gpus(monkeypatch):
    """A machine whose number and size of GPUs the test may change."""
    machine = SimpleNamespace(count=8, total_memory=80e9)
    for name, stand_in in {
        "torch.cuda.device_count": lambda: machine.count,
        "torch.cuda.get_device_name": lambda _: "H100",
        "torch.cuda.get_device_capability": lambda _: (9, 0),
        "torch.cuda.get_device_properties": lambda _: machine,
        "grail.generate.launch._require_installed": lambda *_: None,
    }.items():
        monkeypatch.setattr(name, stand_in)
    return machine


@pytest.mark.parametrize(
    ("rate", "market", "max_tokens", "miners", "is_warning", "expected"),
    [
        (10_000, None, 1000, 256, False, "2,240,000 tokens takes 224 of its 324 s"),
        (10_000, None, 2048, 256, True, "at most 1,446 tokens, and the policy allows 2,048"),
        (10_000, None, 1000, 1024, True, "4,096 rollouts"),
        (10_000, MARKET, 1000, 10, False, "2,000,000 tokens takes 200 of its 324 s"),
        (5000, MARKET, 1000, 10, True, "2,000,000 tokens take 400 s, of 324"),
        (10_000, MARKET, 8192, 256, True, "GRAIL_VALIDATOR_DEVICES 5.2 times"),
    ],
)
def test_a_rate_is_held_against_the_policys_audit(
    rate, market, max_tokens, miners, is_warning, expected
):
    market = market and market.model_copy(update={"audit_tokens": 2_000_000})
    policy = SimpleNamespace(market=market, sampling=sampling(max_tokens=max_tokens))
    advice = audit_advice(rate, policy, MAINNET, miners)
    assert advice.is_warning == is_warning and expected in advice.text


def test_the_doctor_times_every_layer_of_the_policys_shape_without_its_weights(
    tmp_path, tiny, provers, monkeypatch
):
    net = Net(tmp_path, tiny, provers, revision=2, audit_tokens=1000)
    first = net.feed(net.owner).for_window(30)
    parent = Parent(first.link, first.manifest, first.folder)
    publish_checkpoint(net.owner, Snapshot(first.folder, first.manifest.policy, 1, None), parent)
    net.ledger.advance(40)
    assert not next(iter(net.feed(net.owner).as_of(net.ledger.head()))).manifest.is_anchor
    layers, attend = [], VarlenAttention.attend
    monkeypatch.setattr(VarlenAttention, "attend", lambda *a: layers.append(1) or attend(*a))
    monkeypatch.setattr("grail.ops.capacity._ENOUGH_SECONDS", 0)
    found = findings(net, "validator")["audit"]
    assert found.status == "ok" and "tokens a second" in found.detail
    assert len(layers) == 2 * json.loads((tiny / "config.json").read_text())["num_hidden_layers"]
    assert not list((net.folder / "own").rglob("*.safetensors"))

    [config] = net.folder.glob("store/*/checkpoints/*/config.json")
    config.write_bytes(config.read_bytes().replace(b"silu", b"relu"))
    found = findings(net, "validator")["audit"]
    assert found.status == "failed" and "hash" in found.detail


@pytest.mark.gpu
def test_the_doctor_times_a_gpu(net):
    found = findings(net, "validator", device="cuda")["audit"]
    assert found.status == "ok" and "tokens a second" in found.detail


def test_gpus_of_one_kind_are_timed_once_and_cpu_workers_count_once(gpus, monkeypatch):
    timed = []
    monkeypatch.setattr("grail.ops.capacity.scoring_rate", lambda d, *_: timed.append(d) or 10)
    devices = [CPU.on(name) for name in ("cuda:0", "cuda:1", "cuda:2", "cpu", "cpu")]
    assert (audit_rate(devices, {}, None), len(timed)) == (40, 2)


@pytest.mark.parametrize(
    ("count", "model", "given", "servers", "provers"),
    [
        (8, QWEN_7B, {}, [1] * 6, (6, 7)),
        (8, QWEN_32B, {}, [2] * 3, (6, 7)),
        (8, QWEN_05B, {"pipeline_engine_gpu": "0,1,2,3"}, [1] * 6, (6, 7)),
        (8, QWEN_7B, {"pipeline_proof_gpu": "7"}, [1] * 6, (6, 7)),
        (4, QWEN_7B, {}, [1] * 3, (3,)),
    ],
)
def test_the_proposed_settings_give_a_split_that_needs_no_more_advice(
    gpus, count, model, given, servers, provers
):
    def plan(settings):
        return EnginePlan.of(*[Settings(**settings)] * 2)

    gpus.count = count
    advice = split_advice(plan(given), model)
    assert advice.is_warning and ("cannot be split" in advice.text) == (model is QWEN_05B)
    words = (word.removeprefix("GRAIL_").lower() for word in advice.text.split() if "=" in word)
    proposed = plan(given | dict(word.split("=") for word in words))
    assert ([*map(len, proposed.layout.servers)], proposed.layout.provers) == (servers, provers)
    assert not split_advice(proposed, model).is_warning


@pytest.mark.parametrize(("count", "model"), [(2, QWEN_7B), (8, shape(64, 8, 80, 145))])
def test_the_default_split_stands_if_no_other_server_fits(gpus, count, model):
    gpus.count = count
    advice = split_advice(EnginePlan.of(*[Settings()] * 2), model)
    assert not advice.is_warning and "26% busy" in advice.text


@pytest.mark.parametrize("revision", [1, 2])
def test_the_doctor_proposes_a_split_only_where_there_are_proofs(
    tmp_path, tiny, provers, request, revision
):
    net = Net(tmp_path, tiny, provers, revision=revision)
    request.getfixturevalue("gpus")
    free = FreeMemory("cuda:0", 80 * 10**9, 80 * 10**9)
    request.getfixturevalue("monkeypatch").setattr(FreeMemory, "of", lambda _: free)
    found = findings(net, "miner", device="cuda")["split"]
    assert found.status == "ok"
    assert ("GRAIL_PIPELINE_PROOF_GPU=6,7" in found.detail) == (revision == 1)
