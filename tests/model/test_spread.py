"""A model over several GPUs. Fake tensors stand in for those: they refuse to mix two devices."""

from collections import Counter

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from grail.model.attention import Route
from grail.model.device import DeviceConfig
from grail.model.language_model import decoder_layers
from grail.model.scoring import score_calls
from grail.model.spread import assign_layers, spread
from grail.protocol.errors import ConfigError
from grail.rl.workers import open_workers
from grail.validator.config import ValidatorConfig
from tests.support.families import write_family
from tests.support.models import loaded
from tests.support.training import call

GPUS = [torch.device("meta", n) for n in range(3)]
PAIRS = DeviceConfig(gpus_per_model=2)


def test_each_device_gets_about_as_many_weights():
    assert assign_layers([1] * 8, 0, 4) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert assign_layers([1] * 6, 2, 2) == [0, 0, 1, 1, 1, 1]
    assert assign_layers([1] * 2, 9, 2) == [1, 1]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2"])
def test_no_operation_mixes_two_devices(tmp_path, family):
    kinds = {"layer_types": ["sliding_attention"] * 6} if family == "gemma3_text" else {}
    model, seen = loaded(write_family(tmp_path, family, num_hidden_layers=6, **kinds)), []

    def attend(layer, query, key, value, params):
        seen.append({query.device, key.device, value.device})
        return query

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        spread(model.module, layers := decoder_layers(model.module), GPUS)
        ids = torch.zeros(5, dtype=torch.long, device=GPUS[0])
        hidden = model.hidden_states(ids, ids, Route(attend, None))
    assert hidden.device == model.head.device == GPUS[0] and seen == [{GPUS[0]}] * 6
    held = Counter(next(layer.parameters()).device for layer in layers)
    assert set(held) == set(GPUS) and max(held.values()) <= 3


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_spreading_changes_no_score(tmp_path, monkeypatch, family):
    """torch tells `cpu:0` from `cpu:1` by name, so every layer that would travel gets its hooks."""
    calls = [call([7, 8, 9], [10] * 20), call([7, 8, 9], [11, 12])]
    expected = score_calls(loaded(write_family(tmp_path, family)), calls)
    monkeypatch.setattr(DeviceConfig, "spread", ["cpu:0", "cpu:1"])
    model = loaded(tmp_path)
    assert decoder_layers(model.module)[-1]._forward_pre_hooks and model.holds(tmp_path)
    for found, own in zip(score_calls(model, calls), expected, strict=True):
        assert torch.equal(found.logprobs, own.logprobs)


@pytest.mark.parametrize(
    ("gpus", "listed", "outcome"),
    [
        (4, (), ["cuda:0", "cuda:2"]),
        (5, ("cuda:1", "cuda:3"), ["cuda:1", "cuda:3"]),
        (3, (), "GPUS_PER_MODEL=2 does not divide the 3 GPUs"),
        (4, ("cuda:0", "cuda:1"), "would share a GPU"),
        (4, ("cuda:3",), "cuda:4 is not available"),
        (4, ("cpu",), "GPUS_PER_MODEL=2 needs GPUs"),
    ],
)
def test_a_validators_copies_each_get_a_run_of_gpus(monkeypatch, gpus, listed, outcome):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    config = ValidatorConfig(validator_devices=listed)
    if isinstance(outcome, str):
        with pytest.raises(ConfigError, match=outcome):
            config.devices(PAIRS)
    else:
        assert [device.device for device in config.devices(PAIRS)] == outcome


def test_a_trainer_spreads_only_over_its_own_ranks_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(ConfigError, match="GPUS_PER_MODEL=2 does not divide the 3 ranks"):
        open_workers(PAIRS, 3)
