import json
import shutil

import pytest
import torch
from transformers import GptOssModel, MistralForCausalLM
from transformers.models.mistral.modeling_mistral import MistralAttention, MistralMLP

from grail.generate import admission
from grail.generate.admission import admit
from grail.model.stored import stored_tensors
from grail.protocol.errors import ConfigError
from tests.support.families import FAMILIES, write_family
from tests.support.models import loaded, write_tiny_model


@pytest.mark.parametrize("family", [*FAMILIES, "olmo3", "phi3", "starcoder2"])
def test_a_family_is_admitted_whether_or_not_we_have_met_it(tmp_path, family):
    if family in FAMILIES:
        write_family(tmp_path, family)
    else:
        write_tiny_model(tmp_path, family, pad_token_id=None)
    assert admit(tmp_path) < 1e-4


def test_a_family_whose_files_fuse_its_projections_is_admitted(tmp_path):
    folder = write_tiny_model(tmp_path, "sarvam_moe", pad_token_id=None, first_k_dense_replace=2)
    assert any("query_key_value" in name for name, _ in stored_tensors(folder))
    assert admit(folder) < 1e-4


def scale_logits(forward, self, **given):
    output = forward(self, **given)
    output.logits = 1.01 * output.logits
    return output


def hide_the_window(forward, self, *args, **given):
    window, self.config.sliding_window = self.config.sliding_window, None  # its mask has it
    try:
        return forward(self, *args, **given)
    finally:
        self.config.sliding_window = window


def mix_neighbours(forward, self, inputs):
    return forward(self, inputs + 0.1 * torch.nn.functional.pad(inputs, (0, 0, 1, -1)))


def look_ahead(forward, self, inputs):
    return forward(self, inputs + 0.1 * inputs.mean(1, keepdim=True))


@pytest.mark.parametrize(
    ("kind", "altered", "where"),
    [
        (MistralForCausalLM, scale_logits, "in its head"),
        (MistralMLP, look_ahead, "on a sequence's first tokens"),
        (MistralAttention, hide_the_window, "past its attention window"),
        (MistralMLP, mix_neighbours, "where sequences share a row"),
    ],
)
def test_an_altered_forward_pass_is_refused_for_what_differs(
    tmp_path, monkeypatch, kind, altered, where
):
    folder, forward = write_family(tmp_path, "mistral", sliding_window=400), kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **given: altered(forward, *args, **given))
    with pytest.raises(
        ConfigError, match=f"cannot score this model: {where}, a logprob differs by"
    ):
        admit(folder)


def test_a_family_whose_layers_we_cannot_reach_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match="pass no arguments on to MambaMixer"):
        admit(write_tiny_model(tmp_path, "mamba"))


def test_a_fault_of_the_engines_cache_is_found(tmp_path, monkeypatch):
    step = admission.KVCache.step

    def forgetful(self, entries):
        for state in entries[0].states.values():
            state.tensors["recurrent", 0] = torch.zeros_like(state.tensors["recurrent", 0])
        return step(self, entries)

    monkeypatch.setattr(admission.KVCache, "step", forgetful)
    with pytest.raises(ConfigError, match="in generation"):
        admit(write_family(tmp_path, "qwen3_5_text"))


def test_a_config_cannot_ask_for_code(tmp_path):
    path = write_family(tmp_path, "gpt_oss") / "config.json"
    (tmp_path / "mine.py").write_text("raise SystemExit('this was run')")
    asked = {
        "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"},
        "attn_implementation": "kernels-community/vllm-flash-attn3",
        "experts_implementation": "sonicmoe",
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | asked))
    assert admit(tmp_path) < 1e-4
    module = loaded(tmp_path).module
    assert type(module.model) is GptOssModel and not module.use_kernels
    assert (module.config._attn_implementation, module.config._experts_implementation) == (
        "grail",
        "auto",
    )


def test_a_vision_models_config_cannot_ask_for_a_kernel(tmp_path, monkeypatch, tiny_vlm):
    def fetch(name, **_):
        pytest.fail(f"{name} is asked of the hub")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", fetch)
    path = shutil.copytree(tiny_vlm, tmp_path / "model") / "config.json"
    asked = {"attn_implementation": "kernels-community/vllm-flash-attn3"}
    path.write_text(json.dumps(json.loads(path.read_text()) | asked))
    assert admit(path.parent) < 1e-4
    assert loaded(path.parent).module.config._attn_implementation == "eager"
