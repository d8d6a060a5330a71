import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from grail.model.device import DeviceConfig
from grail.model.files import require_scorable, resolve_model
from grail.model.scoring import score_calls
from grail.model.stored import read_config
from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import Call
from grail.protocol.errors import ConfigError
from tests.support.models import (
    CPU,
    CPU_BF16,
    STOPS,
    VOCABULARY,
    WORDS,
    loaded,
    reference_logits,
    reference_model,
    write_tiny_model,
)

CHAT = [{"role": "user", "content": "What is the last word: 1, 22, naïve?"}]


def test_new_weights_go_into_the_same_module(tmp_path):
    first, second = (
        write_tiny_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True)
        for seed in (1, 2)
    )
    model = loaded(first)
    module = model.module
    model.load(second)
    assert model.module is module
    torch.testing.assert_close(module.state_dict(), loaded(second).module.state_dict())


def test_loads_on_several_threads_leave_torch_and_transformers_as_they_were(tmp_path):
    tied = write_tiny_model(tmp_path, tie_word_embeddings=True)
    with ThreadPoolExecutor(8) as pool:
        models = list(pool.map(loaded, [tied] * 32, [CPU_BF16] * 32))
    assert torch.get_default_dtype() == torch.float32
    for model in (*models, loaded(tied)):
        assert model.head is model.module.get_input_embeddings().weight


@pytest.fixture
def heads(tmp_path):
    """A tied model, and two with its `config.json` whose weights include a head."""
    folders = {"tied": write_tiny_model(tmp_path / "tied", tie_word_embeddings=True)}
    tensors = load_file(folders["tied"] / "model.safetensors")
    embeddings = tensors["model.embed_tokens.weight"]
    for name, head in [("own", embeddings.flip(0)), ("equal", embeddings.clone())]:
        folders[name] = shutil.copytree(folders["tied"], tmp_path / name)
        path = folders[name] / "model.safetensors"
        save_file(tensors | {"lm_head.weight": head}, path, metadata={"format": "pt"})
    return folders


@pytest.mark.parametrize("device", [CPU, CPU_BF16], ids=["fp32", "bf16"])
def test_a_running_model_gains_and_loses_a_head_as_a_fresh_one_does(heads, device):
    call = Call(np.arange(10, 20, dtype=np.int32), np.arange(30, 40, dtype=np.int32))

    def logprobs(model):
        return score_calls(model, [call])[0].logprobs

    fresh = {name: logprobs(loaded(folder, device)) for name, folder in heads.items()}
    assert torch.equal(fresh["tied"], fresh["equal"])
    assert (fresh["tied"] - fresh["own"]).abs().mean() > 0.5
    logits = reference_logits(reference_model(heads["own"]), call.prompt, call.completion)
    expected = logits.log_softmax(1)[range(10), call.completion]
    torch.testing.assert_close(fresh["own"], expected, atol=1e-4 if device == CPU else 0.2, rtol=0)

    running = loaded(heads["tied"], device)
    for name in ("own", "tied", "equal", "own", "equal", "tied"):
        running.load(heads[name])
        assert torch.equal(logprobs(running), fresh[name]), name


def test_a_config_is_read_as_untied_only_if_the_head_differs(heads, tiny):
    stored = json.loads((heads["tied"] / "config.json").read_text())
    assert read_config(heads["tied"]) == read_config(heads["equal"]) == stored
    assert read_config(heads["own"]) == stored | {"tie_word_embeddings": False}
    assert read_config(tiny) == json.loads((tiny / "config.json").read_text())


def test_another_architecture_rebuilds_the_module(tmp_path, tiny):
    model = loaded(tiny)
    model.load(write_tiny_model(tmp_path, "qwen3"))
    assert model.module.config.model_type == "qwen3"


@pytest.mark.parametrize("replacement", [{}, {"model.norm.weight": torch.ones(3)}])
def test_weights_that_do_not_fit_are_refused_and_leave_no_trace(tmp_path, tiny, replacement):
    other = write_tiny_model(tmp_path, seed=1)
    tensors = {k: v.clone() for k, v in load_file(other / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors | replacement, other / "model.safetensors")
    model = loaded(tiny)
    for _ in ("swapping", "building"):
        with pytest.raises(ConfigError, match=r"model\.norm\.weight"):
            model.load(other)
    model.load(tiny)
    torch.testing.assert_close(model.module.state_dict(), loaded(tiny).module.state_dict())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "'t5', is no causal"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "code is never run"),
        (
            {
                "model_type": "gemma3",
                "text_config": {"rope_parameters": {"a": {"rope_type": "longrope"}}},
            },
            "RoPE",
        ),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic"}}, "RoPE"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_what_we_cannot_score_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        require_scorable(config)


def test_a_folder_without_weights_is_named(tmp_path, tiny):
    shutil.copytree(tiny, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ConfigError, match=r"no model\.safetensors"):
        resolve_model(str(tmp_path / "m"))


def test_a_missing_gpu_is_an_error():
    with pytest.raises(ConfigError, match="--device cpu"):
        DeviceConfig(device="cuda:99").activate()


def test_prompts_equal_transformers_own(smol):
    expected = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        CHAT, add_generation_prompt=True
    )
    assert Tokenizer(smol).encode_chat(CHAT, "instructed") == expected["input_ids"]


def test_decoding_drops_the_stop_token_and_padding_ids(tiny):
    tokenizer = Tokenizer(tiny)
    assert tokenizer.stop_ids == set(STOPS)
    assert tokenizer.decode([WORDS.index("dog"), VOCABULARY - 1, STOPS[3]]) == "dog"


def test_a_prompt_does_not_depend_on_the_date(tmp_path):
    template = "{{ 'dog' if strftime_now('%d %b %Y') == '01 Jan 2026' else 'king' }}"
    tokenizer = Tokenizer(write_tiny_model(tmp_path, template=template))
    assert tokenizer.encode_chat(CHAT, "native") == [WORDS.index("dog")]


def test_the_digest_covers_template_and_stop_ids(tmp_path, tiny):
    templated = write_tiny_model(tmp_path / "a", template="user")
    stopped = shutil.copytree(tiny, tmp_path / "b")
    (stopped / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    reweighted = write_tiny_model(tmp_path / "c", seed=5)
    assert len({Tokenizer(folder).digest for folder in (tiny, templated, stopped)}) == 3
    assert Tokenizer(reweighted).digest == Tokenizer(tiny).digest
