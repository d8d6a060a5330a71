"""The trainer's logprobs in a checkpoint: whoever disagrees has an outage, and judges nobody."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from grail.model.canary import Canary
from grail.model.files import CANARY_FILE
from grail.model.stored import StoredWeights
from grail.model.varlen import VarlenAttention
from grail.protocol.errors import MissingObjectError, OutageError
from tests.support.engine_server import EngineServer, attached
from tests.support.models import CPU_BF16, loaded, write_tiny_model
from tests.support.net import Net


@pytest.fixture
def net(tmp_path, tiny, provers):
    return Net(tmp_path, tiny, provers, revision=2, group_size=4)


@pytest.fixture
def folder(net):
    return net.feed(net.owner).for_window(30).folder


def use_a_wrong_kernel(patch):
    causal = VarlenAttention.causal
    patch.setattr(VarlenAttention, "causal", lambda *given: causal(*given[:-1], 1))


def test_drift_passes_and_a_stale_tensor_does_not(folder, tmp_path, monkeypatch):
    canary = Canary.read(folder)
    assert canary.difference(loaded(folder)) < 1e-4
    assert 0 < canary.difference(loaded(folder, CPU_BF16)) < canary.limit / 4

    earlier = shutil.copytree(folder, tmp_path / "earlier")
    (earlier / CANARY_FILE).unlink()
    shutil.copy(write_tiny_model(tmp_path / "other", seed=1) / "model.safetensors", earlier)
    model, read, stale = loaded(earlier), StoredWeights.read, "model.layers.1.mlp.up_proj.weight"
    kept = model.module.get_parameter(stale).data
    with monkeypatch.context() as patch, pytest.raises(OutageError, match="from the trainer's"):
        patch.setattr(StoredWeights, "read", lambda s, n: kept if n == stale else read(s, n))
        model.load(folder)
    model.load(folder)  # which starts afresh
    assert model.holds(folder)


@pytest.mark.parametrize("change", [{"logprobs": [0.0]}, {"format": 2}, {"limit": "wide"}, None])
def test_a_damaged_one_is_an_outage(folder, tmp_path, change):
    path = shutil.copytree(folder, tmp_path / "copy") / CANARY_FILE
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | (change or {"tokens": [999] * len(stored["tokens"])})))
    with pytest.raises(OutageError, match="trainer's logprobs"):
        loaded(path.parent)


def test_a_node_with_a_wrong_kernel_neither_mines_nor_judges(net, monkeypatch):
    net.miner("honest").mine(30)
    broken, sound = net.validator("broken"), net.validator("sound")
    with monkeypatch.context() as patch:
        use_a_wrong_kernel(patch)
        with pytest.raises(OutageError, match="from the trainer's"):
            net.miner("unlucky").prepare(30)
        with pytest.raises(MissingObjectError):
            net.report(broken)
    audit = net.audit_of(net.report(sound), "honest")
    assert audit.credit > 0 and audit.failure is None


def test_a_server_that_kept_other_weights_does_not_mine(net, tiny, tmp_path):
    with closing(EngineServer("vllm", tiny)) as server, closing(attached(server)) as engine:
        miner = replace(net.miner("miner"), engine=engine)
        miner.prepare(30)
        server.model.load = lambda folder: None
        net.new_trainer(gen_temperature=0.9)
        net.ledger.advance(60)
        server.model.module = loaded(write_tiny_model(tmp_path / "other", seed=1)).module
        with pytest.raises(OutageError, match="draws on a fixed text are not the trainer's"):
            miner.prepare(60)


def test_revision_1_has_none_since_released_nodes_refuse_the_file(tmp_path, tiny, provers):
    net = Net(tmp_path, tiny, provers)
    assert CANARY_FILE not in net.feed(net.owner).for_window(30).manifest.files
