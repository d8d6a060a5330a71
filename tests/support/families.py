"""Tiny random models of each family, with what sets it apart switched on."""

import json

from transformers import AutoConfig, AutoModelForImageTextToText

from grail.model.language_model import BUILDING
from tests.support.models import write_tiny_model

WINDOW = 12
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16}


def _bias_routers(model):
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)


# Those that a local network runs too.
MAIN = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": WINDOW},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": WINDOW},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 16, "final_logit_softcapping": 5.0},
    "qwen3_moe": {**_EXPERTS, "num_experts": 12},
    "gpt_oss": {
        **_MIXED,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
    },
    "deepseek_v3": {
        **_EXPERTS,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "num_key_value_heads": 4,
        "v_head_dim": 12,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "head_dim": 8,
        "edit": _bias_routers,
    },
    "qwen3_5_text": _DELTA_NET,
}
OTHERS = {
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "gpt2": {"tie_word_embeddings": True},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": _MAMBA,
    "qwen3_next": {
        **_DELTA_NET,
        **_EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
    },
}
FAMILIES = MAIN | OTHERS


def write_family(folder, family, seed=0, **overrides):
    settings = {"pad_token_id": None} | FAMILIES[family] | overrides
    return write_tiny_model(folder, family, seed, **settings)


def write_with_vision(folder, family):
    """A model as Qwen3.5 and Gemma 3 are published: its text part beside a vision tower."""
    text = json.loads((write_family(folder, f"{family}_text") / "config.json").read_text())
    shape = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "image_size": 8}
    shape |= {"depth": 1, "num_heads": 2, "num_hidden_layers": 1, "num_attention_heads": 2}
    text.pop("final_logit_softcapping", None)  # which only Gemma's text model applies
    config = AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=shape | {"out_hidden_size": 64, "num_position_embeddings": 4},
        mm_tokens_per_image=1,
        eos_token_id=text["eos_token_id"],
        tie_word_embeddings=False,
    )
    with BUILDING:
        AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    return folder
