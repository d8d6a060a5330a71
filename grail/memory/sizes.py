"""The sizes that memory depends on: a model's shape, and that of its work."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grail.model.files import CONFIG_FILE, read_json, require_scorable
from grail.model.language_model import BUILDING
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Policy

_PROMPT_TOKENS = 1024  # no policy says how long its prompts are


@dataclass(frozen=True)
class Shape:
    """A model's counts of parameters, and the widths of a token's activations."""

    layers: int
    in_layer: int  # parameters
    outside_layers: int  # a tied head counts once
    largest_tensor: int
    is_tied: bool
    vocabulary: int
    hidden: int
    mlp: int
    queries: int  # of all heads
    keys: int
    has_head_norms: bool  # on queries and keys

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        """Count the model that a `config.json` describes. Nothing is allocated."""
        require_scorable(dict(config))
        try:
            return _count(json.dumps(config))
        except Exception as error:  # a bad config raises anything at all
            raise ConfigError(f"cannot build a model of this config: {error!r:.300}") from error

    @classmethod
    def of_folder(cls, folder: Path) -> "Shape":
        """Count the model in a folder."""
        return cls.of(read_json(folder / CONFIG_FILE))

    @property
    def parameters(self) -> int:
        return self.layers * self.in_layer + self.outside_layers


@dataclass(frozen=True)
class Work:
    """A group at its largest."""

    episodes: int
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, policy: Policy) -> "Work":
        """Return a policy's group, with every completion at the limit."""
        size = policy.market.group_size if policy.market else MAINNET.group_size
        return cls.within(size, policy.context_length, policy.sampling.max_tokens)

    @classmethod
    def within(cls, episodes: int, context_length: int, max_tokens: int) -> "Work":
        """Return a group under these limits."""
        return cls(episodes, max(1, min(_PROMPT_TOKENS, context_length - max_tokens)), max_tokens)

    @property
    def sampled_tokens(self) -> int:
        return self.episodes * self.completion_tokens

    @property
    def fed_tokens(self) -> int:
        return self.prompt_tokens + self.sampled_tokens

    @property
    def key_tokens(self) -> int:
        """Attention copies the prompt for each episode."""
        return self.episodes * self.prompt_tokens + self.sampled_tokens

    @property
    def begun(self) -> "Work":
        """The group at its first sampled token."""
        return replace(self, completion_tokens=1)

    def cut_to(self, tokens: int) -> "Work":
        """Return as many episodes as go in a pass of this size. A longer one goes alone."""
        fitting = (tokens - self.prompt_tokens) // self.completion_tokens
        return replace(self, episodes=max(1, min(self.episodes, fitting)))


@cache
def _count(text: str) -> Shape:
    config = json.loads(text)
    whole = AutoConfig.for_model(config.pop("model_type"), **config)
    layers, whole.num_hidden_layers = whole.num_hidden_layers, 1  # all are alike
    with BUILDING, torch.device("meta"):
        module: Any = AutoModelForCausalLM.from_config(whole)
    [layer], head = module.base_model.layers, module.get_output_embeddings().weight
    in_layer, attention = sum(p.numel() for p in layer.parameters()), layer.self_attn
    return Shape(
        layers=layers,
        in_layer=in_layer,
        outside_layers=sum(p.numel() for p in module.parameters()) - in_layer,
        largest_tensor=max(p.numel() for p in module.parameters()),
        is_tied=head is module.get_input_embeddings().weight,
        vocabulary=len(head),
        hidden=head.shape[1],
        mlp=whole.intermediate_size,
        queries=whole.num_attention_heads * attention.head_dim,
        keys=whole.num_key_value_heads * attention.head_dim,
        has_head_norms=any("norm" in name for name, _ in attention.named_children()),
    )
