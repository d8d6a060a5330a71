"""Random weights in the shape of a real model, for benchmarks that can download nothing."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grail.model.language_model import BUILDING

QWEN_7B: dict[str, Any] = {
    "model_type": "qwen2",
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_LOUDEST = {"q_proj": 69, "k_proj": 175}  # in Qwen2.5


def write_random_model(folder: Path, shape: dict[str, Any], device: torch.device) -> Path:
    """Write a seeded model of Qwen2.5's family, with its sizes of queries and keys."""
    torch.manual_seed(0)
    with BUILDING, device:
        config = AutoConfig.for_model(**shape)
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    add_loud_channels(model)
    model.save_pretrained(folder, max_shard_size="2GB")
    return folder


@torch.no_grad()
def add_loud_channels(model: Any) -> None:
    """Give each head a large constant in the channel that RoPE turns least, as Qwen2.5 has.

    That adds a thousand to all attention scores, which changes nothing until they are rounded.
    """
    for layer in model.base_model.layers:
        half = layer.self_attn.head_dim // 2
        for name, size in _LOUDEST.items():
            projection = getattr(layer.self_attn, name)
            projection.weight[half - 1 :: half] = projection.bias[half - 1 :: half] = 0
            projection.bias[half - 1 :: 2 * half] = size
