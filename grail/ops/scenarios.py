"""The ways in which a calibration mines and verifies: honest numerics, and cheats."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from grail.generate.engine import Engine
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.model.quantization import is_layer_matrix, rounded, rounded_to_fp8
from grail.model.varlen import AttentionParams, VarlenAttention

_SHORT_LENGTHS = (1, 2, 3, 8, 16, 32, 64, 128)
_CHEAT_TOKENS = 64
_BRIEF_TOKENS = 16  # the longest of the other rollouts, beside those that are made long
_QUANTISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "int8": partial(rounded, bits=8),
    "fp8": rounded_to_fp8,
    "int4": partial(rounded, bits=4),
}


@dataclass(frozen=True)
class Numerics:
    """A way to compute a model, such as other people's software or a shortcut has."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    eager: bool = False  # attention
    weights: str | None = None  # their quantiser

    def __str__(self) -> str:
        if self.weights:
            return self.weights
        precision = "bf16" if self.dtype == "bfloat16" else "fp32"
        return f"{precision} {'eager' if self.eager else 'sdpa'}"

    def load(self, folder: Path, device: DeviceConfig) -> LanguageModel:
        """Load a model that computes in this way."""
        config = device.model_copy(update={"dtype": self.dtype})
        model = LanguageModel(config, may_upcast=not self.weights)
        if self.eager:
            model.attention = _EagerAttention(model.device, model.dtype)
        model.load(folder)
        for name, weight in model.module.named_parameters():
            if self.weights and is_layer_matrix(name, weight):
                weight.data = _QUANTISERS[self.weights](weight.data)
        return model


@dataclass(frozen=True)
class Batch:
    """Groups that are generated together, under one limit of tokens."""

    groups: int
    size: int
    max_tokens: int
    stops: bool = True  # otherwise every rollout runs to the limit


@dataclass(frozen=True)
class Scenario:
    """How a miner and its verifier compute, and how the miner cheats, if it does."""

    miner: Numerics
    verifier: Numerics
    batch_groups: int
    cheat: str | None = None
    temperature_scale: float = 1
    swaps_seeds: bool = False
    server: Engine | None = None  # generates in the miner's place
    long_rollouts: int | None = None

    def __str__(self) -> str:
        return self.cheat or f"{self.server.noise if self.server else self.miner} / {self.verifier}"

    def batches(self, groups: int, size: int, max_tokens: int) -> list[Batch]:
        """Plan one group at the longest limit, one at a quarter of it, and the rest short.

        If rollouts are made long, those take the place of the two, and the rest are brief.
        """
        if self.cheat:
            return [Batch(min(groups, self.batch_groups), size, min(_CHEAT_TOKENS, max_tokens))]
        is_brief = self.long_rollouts is not None
        longest = min(_BRIEF_TOKENS, max_tokens) if is_brief else max_tokens
        short = [length for length in reversed(_SHORT_LENGTHS) if length <= longest]
        long = [] if is_brief else [max_tokens, max(1, max_tokens // 4)]
        limits = Counter([*long, *islice(cycle(short), groups)][:groups])
        whole, rest = divmod(self.long_rollouts or 0, size)
        made_long = (
            Batch(n, each, max_tokens, stops=False) for n, each in ((whole, size), (1, rest))
        )
        return [
            *(batch for batch in made_long if batch.groups and batch.size),
            *(Batch(number, size, limit) for limit, number in limits.items()),
        ]


BF16, FP32 = Numerics(), Numerics("float32")
HONEST = (
    Scenario(BF16, BF16, 4),
    Scenario(BF16, FP32, 3),
    Scenario(FP32, BF16, 2),
    Scenario(Numerics(eager=True), BF16, 1),
    Scenario(Numerics(eager=True), Numerics("float32", eager=True), 4),
    Scenario(BF16, Numerics(eager=True), 2),
)
CHEATING = (
    *(Scenario(Numerics(weights=name), BF16, 4, name) for name in _QUANTISERS),
    Scenario(BF16, BF16, 4, "0.7 of the temperature", temperature_scale=0.7),
    Scenario(BF16, BF16, 4, "another seed", swaps_seeds=True),
)


class _EagerAttention(VarlenAttention):
    """`transformers`' eager steps, which round the scores to the model's precision."""

    def causal_one(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        scores = query @ key.mT * scale
        rows, columns = scores.shape[2:]
        visible = scores.new_ones((rows, columns), dtype=torch.bool).tril_(columns - rows)
        scores.masked_fill_(~visible, -torch.inf)
        return scores.softmax(dim=3, dtype=torch.float32).to(self.dtype) @ value

    def unmasked_batch(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        scores = self.scores(query, key, params)
        return scores.softmax(dim=3).to(self.dtype) @ value, scores.logsumexp(dim=3)

    def scores(self, query: Tensor, key: Tensor, params: AttentionParams) -> Tensor:
        return params.scores(query, key).float()
