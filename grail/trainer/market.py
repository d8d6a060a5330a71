"""The market of a policy of revision 2, from the owner's settings and the model's shape."""

from collections.abc import Mapping
from typing import Any

from grail.generate.layout import attention_heads, cached_values
from grail.model.files import text_config
from grail.protocol.policy import Market
from grail.protocol.revision.two import total_work
from grail.rl.config import TrainConfig
from grail.trainer.config import PolicyConfig

# What a GPU multiplies in the time that it takes to read one byte of keys and values.
_FLOPS_PER_BYTE = 140
_FAR = 2**20  # a position past every window


def market_of(
    config: PolicyConfig, model: Mapping[str, Any], earlier_demand: int | None = None
) -> Market:
    """Return the market for a model with this `config.json`.

    Unless the owner has set it, the demand is the run's earlier one or else a default batch's,
    until an `Appetite` knows better.
    """
    cost_length = config.cost_length or default_cost_length(model)
    typical = typical_group_work(config.group_size, config.gen_max_tokens, cost_length)
    return Market(
        burn=config.burn,
        demand=config.demand or earlier_demand or TrainConfig().groups_per_window * typical,
        fixed_demand=bool(config.demand),
        group_size=config.group_size,
        cost_length=cost_length,
        audit_tokens=config.audit_tokens,
        outlier_rate=config.tolerance_outlier_rate,
    )


def typical_group_work(group_size: int, max_tokens: int, cost_length: int) -> int:
    """Return a first guess at a group's work: completions of half the longest."""
    return total_work([(0, -(-max_tokens // 2))] * group_size, cost_length)


def default_cost_length(model: Mapping[str, Any]) -> int:
    """Return the position at which reading the cache costs a token as much as its products.

    Only the experts that a token goes through count, and only the layers whose cache keeps growing.
    """
    text, (heads, key_heads) = text_config(model), attention_heads(model)
    hidden = text["hidden_size"]
    attention = 2 * (heads + key_heads) * (text.get("head_dim") or hidden // heads)
    mlp = text.get("intermediate_size") or 4 * hidden
    if isinstance(used := text.get("num_experts_per_tok"), int):
        shared = text.get("n_shared_experts") or "shared_expert_intermediate_size" in text
        mlp = (used + shared) * (text.get("moe_intermediate_size") or mlp)
    weights = hidden * (text["num_hidden_layers"] * (attention + 3 * mlp) + text["vocab_size"])
    growth = cached_values(model, _FAR + 1) - cached_values(model, _FAR)
    return int(min(max(weights // (growth * _FLOPS_PER_BYTE), 64), 2**20)) if growth else 2**20
