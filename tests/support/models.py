"""Tiny random models of the real architectures, with a real tokenizer."""

import string

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grail.bench.random_model import add_loud_channels
from grail.envs.last_word import _NOUNS
from grail.model.device import DeviceConfig
from grail.model.language_model import BUILDING, LanguageModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = DeviceConfig(device="cpu", dtype="float32", threads=1)
CPU_BF16 = DeviceConfig(device="cpu", dtype="bfloat16", threads=1)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

STOPS = [0, 1, 2, 3, 4, 5]
WORDS = [
    *(f"<stop{n}>" for n in STOPS),
    *("<unk>", "user", "assistant", "What", "is", "the", "last", "word", "in", "this", "list"),
    *_NOUNS,
    *string.punctuation,
    *(mark * 2 for mark in string.punctuation),
]
VOCABULARY = 150  # padded beyond the tokenizer's, and no multiple of the head's block
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant :{% endif %}"
)


def write_tiny_model(folder, family="llama", seed=0, template=TEMPLATE, edit=None, **overrides):
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=WORDS[0], chat_template=template
    ).save_pretrained(folder)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": STOPS,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **settings | overrides)
    with BUILDING:
        model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("bias", "norm.weight")):  # constant at first, which hides mistakes
                weight.add_(0.1 * torch.randn_like(weight))
        if edit:
            edit(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def write_loud_model(folder):
    """A tiny model whose queries and keys are as large as Qwen2.5's."""
    shape = {"head_dim": 128, "rope_theta": 1e6, "initializer_range": 0.1}
    return write_tiny_model(folder, "qwen2", edit=add_loud_channels, **shape)


def loaded(folder, device=CPU):
    model = LanguageModel(device)
    model.load(folder)
    return model


def reference_model(folder, dtype=torch.float32, attention="eager"):
    with BUILDING:
        return AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation=attention
        )


def reference_logits(model, prompt, completion):
    """The logits that predict each completion token, from transformers' own forward pass."""
    tokens = torch.from_numpy(np.concatenate([prompt, completion])).long().to(model.device)
    return model(tokens[None]).logits[0, len(prompt) - 1 : -1].float()


def random_tokens(rng, length):
    return rng.integers(len(STOPS), VOCABULARY, length).astype(np.int32)
