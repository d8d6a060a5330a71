import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from grail.model.device import choose_placement
from grail.model.files import require_scorable, resolve_model
from grail.model.tokenizer import Tokenizer
from grail.protocol.errors import ConfigError
from tests.support.models import STOPS, VOCABULARY, WORDS, loaded, write_tiny_model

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
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding"),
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
        choose_placement("cuda:99", "auto", None)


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
