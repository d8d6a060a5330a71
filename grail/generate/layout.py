"""Which GPUs generate, in which servers, and which prove. Nothing here touches a GPU."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from grail.generate.engine import EngineError
from grail.model.files import text_config
from grail.protocol.errors import ConfigError

_USUAL_PARALLELISM = 4  # divides the attention heads of nearly every model
_CACHE_VALUE_BYTES = 2
_STATE_VALUES = 512  # for each hidden channel: about 256 in fp32

Gpus = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Which GPUs generate and which prove, numbered among the visible ones."""

    servers: tuple[Gpus, ...]  # each server's GPUs
    provers: Gpus

    @property
    def generating(self) -> list[int]:
        return [gpu for server in self.servers for gpu in server]

    @property
    def shared(self) -> list[int]:
        return [gpu for gpu in self.generating if gpu in self.provers]

    def towards(self, target: "Layout", ready: Collection[Gpus]) -> "Layout":
        """Return the next layout on the way to `target`, given which of our servers are ready.

        A server takes minutes to start. So ours go on until one of the target's is ready, and
        stay for good if they already use just its GPUs.
        """
        wanted = set(target.generating)
        kept = [server for server in self.servers if wanted.issuperset(server)]
        working = [server for server in kept if server in ready]
        if not working or set(working) & set(target.servers) or self.shared != target.shared:
            return target
        taken = {gpu for server in kept for gpu in server}
        added = [server for server in target.servers if taken.isdisjoint(server)]
        return Layout((*kept, *added), target.provers) if added or taken == wanted else target


@dataclass(frozen=True)
class Footprint:
    """The memory that serving a model takes."""

    config: Mapping[str, Any]
    weight_bytes: int
    context_length: int
    group_size: int

    def sequences(self, gpus: int, gpu_bytes: float) -> float:
        """Return how many sequences of the whole context fit beside the weights in one server."""
        _, key_heads = attention_heads(self.config)
        # GPUs beyond the key heads hold copies of them, and each holds all of a latent cache.
        copies = gpus if text_config(self.config).get("kv_lora_rank") else max(1, gpus / key_heads)
        values = cached_values(self.config, self.context_length) * copies / gpus
        free = gpu_bytes - self.weight_bytes / gpus
        return free / (values * _CACHE_VALUE_BYTES)

    def server_size(self, gpus: int, gpu_bytes: float) -> int:
        """Return the fewest GPUs that hold a group at full length, or else the most that help.

        A size that leaves a GPU over is the last resort.
        """
        sizes = [n for n in range(1, gpus + 1) if is_divisible(self.config, n)]
        for choice in ([n for n in sizes if gpus % n == 0], sizes):
            held = {n: self.sequences(n, gpu_bytes) for n in choice}
            if possible := [n for n in choice if held[n] >= 1]:
                return next((n for n in possible if held[n] >= self.group_size), possible[-1])
        raise EngineError(
            f"no server on {gpus} GPUs with {gpu_bytes / 1e9:.0f} GB to use holds "
            f"{self.weight_bytes / 1e9:.0f} GB of weights and a context of {self.context_length}: "
            "use more GPUs, or larger ones"
        )


def attention_heads(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return the numbers of a model's heads of queries and of keys."""
    text = text_config(config)
    heads = text["num_attention_heads"]
    return heads, text.get("num_key_value_heads") or heads


def cached_values(config: Mapping[str, Any], tokens: int) -> int:
    """Count what a server caches of a sequence, in all layers. A recurrent state is estimated."""
    text, (heads, key_heads) = text_config(config), attention_heads(config)
    width = 2 * key_heads * (text.get("head_dim") or text["hidden_size"] // heads)
    if latent := text.get("kv_lora_rank"):
        width = latent + text.get("qk_rope_head_dim", 0)
    window = min(tokens, text.get("sliding_window") or tokens)
    kinds = text.get("layer_types") or ["full_attention"] * text["num_hidden_layers"]
    sizes = {"sliding_attention": width * window, "conv": 0, "mlp": 0, "moe": 0}
    if "linear_attention" in kinds:
        sizes["linear_attention"] = _STATE_VALUES * text["hidden_size"]
    return max(1, sum(sizes.get(kind, width * tokens) for kind in kinds))


def is_divisible(config: Mapping[str, Any], parts: int) -> bool:
    """Return whether a model's attention can be split over this many GPUs."""
    heads, key_heads = attention_heads(config)
    return not (heads % parts or (key_heads % parts and parts % key_heads))


def servers_of(gpus: Sequence[int], size: int) -> tuple[Gpus, ...]:
    """Cut GPUs into servers of one size. Those that are over are left out."""
    return tuple(tuple(gpus[n : n + size]) for n in range(0, len(gpus) - size + 1, size))


def run_of(gpus: Collection[int], length: int | None) -> range:
    """Return consecutive GPUs from the lowest of these: `length`, or else as far as they go."""
    first = min(gpus)
    end = first + length if length else next(gpu for gpu in count(first) if gpu not in gpus)
    return range(first, end)


def split_layout(
    visible: int, generating: Sequence[int] | None, parallelism: int | None, proving: Sequence[int]
) -> Layout:
    """Split the GPUs between engine and provers, who share one if there is no other.

    An empty list asks for the default. `generating` is None if the servers are not ours.
    """
    if not visible:
        raise ConfigError("no CUDA device is visible: check the driver, or pass --device cpu")
    everything = range(visible)
    servers: tuple[Gpus, ...] = ()
    if generating is not None:
        free = [gpu for gpu in everything if gpu not in proving] or [*everything]
        servers = _servers(generating, parallelism, free, takes_all=bool(proving))
    used = [gpu for server in servers for gpu in server]
    proving = proving or [gpu for gpu in everything if gpu not in used] or used[:1]

    for role, gpus in (("ENGINE", used), ("PROOF", proving)):
        if len(set(gpus)) != len(gpus):
            raise ConfigError(f"GRAIL_PIPELINE_{role}_GPU names a GPU twice: name each once")
        if missing := [gpu for gpu in gpus if gpu not in everything]:
            raise ConfigError(
                f"GPU {missing[0]} is not among the {visible} visible: "
                f"change GRAIL_PIPELINE_{role}_GPU or CUDA_VISIBLE_DEVICES"
            )
    return Layout(servers, tuple(proving))


def _servers(
    named: Sequence[int], parallelism: int | None, free: list[int], takes_all: bool
) -> tuple[Gpus, ...]:
    gpus = list(named)
    if len(named) == 1 and parallelism:  # the first of a consecutive run
        gpus = list(range(named[0], named[0] + parallelism))
    elif not named:
        share = len(free) if takes_all else -(-len(free) // 2)
        parallelism = parallelism or math.gcd(_USUAL_PARALLELISM, share)
        if parallelism > len(free):
            raise ConfigError(
                f"tensor parallelism of {parallelism} needs more than the {len(free)} free GPUs: "
                "lower GRAIL_PIPELINE_ENGINE_TP"
            )
        gpus = free[: max(parallelism, share - share % parallelism)]
    parallelism = parallelism or len(gpus)
    if len(gpus) % parallelism:
        raise ConfigError(
            f"tensor parallelism of {parallelism} does not divide the engine's {len(gpus)} GPUs: "
            "change GRAIL_PIPELINE_ENGINE_TP or GRAIL_PIPELINE_ENGINE_GPU"
        )
    return servers_of(gpus, parallelism)
