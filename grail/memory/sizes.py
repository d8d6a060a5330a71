"""The sizes that memory depends on: a model's shape, and that of its work."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from grail.model.experts import expert_layers, experts_per_token
from grail.model.files import CONFIG_FILE, read_json, require_scorable
from grail.model.language_model import decoder_layers, empty_module
from grail.model.recurrence import State, recurrent_layers
from grail.model.upcasting import can_upcast
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Policy

_PROMPT_TOKENS = 1024  # no policy says how long its prompts are
_TRACED_TOKENS = 256


@dataclass(frozen=True)
class Shape:
    """A model's counts of parameters, and the widths of a token's activations."""

    layers: int
    parameters: int
    in_layer: int  # the parameters of the largest
    outside_layers: int  # a tied head counts once
    largest_tensor: int
    is_tied: bool
    vocabulary: int
    hidden: int
    mlp: int  # with the experts that a token goes through
    queries: int  # of all heads
    keys: int
    has_head_norms: bool  # on queries and keys
    attention_layers: int
    norms: int  # in a layer
    heads: int
    window: int  # 0 if no layer has one
    has_kernel: bool  # whether FlashAttention can train it: it has neither caps nor sinks
    routed: int  # experts of a layer that a token goes through
    in_experts: int  # parameters
    largest_experts: int  # of them, in one tensor
    recurrent_bytes: int  # that such a layer keeps of a token, for its gradient
    state_bytes: int  # of all recurrent layers, for one sequence
    can_upcast: bool  # whether a CPU can compute in fp32 from the mapped bf16 file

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
    def longest_run(self) -> int:
        """The most tokens of the row that follow each other without a fork."""
        return max(self.prompt_tokens, self.completion_tokens)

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
    module = empty_module(json.loads(text))
    config, head = module.config.get_text_config(), module.get_output_embeddings().weight
    layers, hidden = decoder_layers(module), head.shape[1]
    sizes = [sum(p.numel() for p in layer.parameters()) for layer in layers]
    mixers = list(recurrent_layers(module))
    attentions = [p for layer in layers for p in layer.modules() if hasattr(p, "is_causal")]
    widths = [_attention_widths(part, config, hidden) for part in attentions]
    recurrent, state = _recurrent_bytes(mixers[0], hidden) if mixers else (0, 0)
    experts, used = expert_layers(module), experts_per_token(module)
    return Shape(
        layers=len(layers),
        parameters=sum(p.numel() for p in module.parameters()),
        in_layer=max(sizes),
        outside_layers=sum(p.numel() for p in module.parameters()) - sum(sizes),
        largest_tensor=max(p.numel() for p in module.parameters()),
        is_tied=head is module.get_input_embeddings().weight,
        vocabulary=len(head),
        hidden=hidden,
        mlp=max(_mlp_width(layer, config, used) for layer in layers),
        queries=max((queries for queries, _ in widths), default=0),
        keys=max((keys for _, keys in widths), default=0),
        has_head_norms=any("norm" in n for part in attentions for n, _ in part.named_children()),
        attention_layers=len(attentions),
        norms=max(sum("norm" in n or "ln" in n for n, _ in p.named_children()) for p in layers),
        heads=getattr(config, "num_attention_heads", 0),
        window=getattr(config, "sliding_window", None) or 0,
        has_kernel=not any(
            hasattr(p, "sinks") or getattr(p, "attn_logit_softcapping", None) for p in attentions
        ),
        routed=used if experts else 0,
        in_experts=sum(p.numel() for part in experts for p in part.parameters()),
        largest_experts=max((p.numel() for part in experts for p in part.parameters()), default=0),
        recurrent_bytes=recurrent,
        state_bytes=state * len(mixers),
        can_upcast=can_upcast(module),
    )


def _attention_widths(part: Any, config: Any, hidden: int) -> tuple[int, int]:
    """Return the widths of a token's queries and keys, as our attention gets them."""
    heads = config.num_attention_heads
    size = max(getattr(part, name, 0) for name in ("head_dim", "qk_head_dim", "v_head_dim"))
    queries = heads * (size or hidden // heads)
    return queries, queries // getattr(part, "num_key_value_groups", 1)


def _mlp_width(layer: Any, config: Any, used: int) -> int:
    """Return the width of all MLPs and experts that a token goes through in a layer."""
    width = sum(p.in_features for n, p in layer.named_modules() if n.endswith("down_proj"))
    for part in expert_layers(layer):
        width += used * part.down_proj.shape[1 if part.is_transposed else 2]
    return int(width or getattr(config, "intermediate_size", None) or 4 * config.hidden_size)


def _recurrent_bytes(part: Any, hidden: int) -> tuple[int, int]:
    """Trace a recurrent layer in fp32. Returns what it saves for a token, and a row's state."""
    saved: dict[int, Any] = {}

    def save(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage
        return tensor

    inputs = torch.empty((1, _TRACED_TOKENS, hidden), device="meta", requires_grad=True)
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(save, lambda t: t):
        type(part).forward(part.requires_grad_(True), inputs, cache=(state := State()))
    weights = {id(weight.untyped_storage()) for weight in part.parameters()}
    kept = sum(storage.nbytes() for key, storage in saved.items() if key not in weights)
    return kept // _TRACED_TOKENS, sum(tensor.nbytes for tensor in state.tensors.values())
