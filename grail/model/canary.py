"""The canary: a trainer's logprobs on a fixed text, with which a node compares its own.

It travels in each checkpoint of revision 2. A node that disagrees has a wrong kernel or a wrong
tensor, so its results must not count for or against anybody.
"""

from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from grail.model.attention import tree_attention
from grail.model.batch import PackedBatch
from grail.model.device import to_device
from grail.model.files import CANARY_FILE
from grail.model.head import Draws, HeadOutput, broken_model, head_output
from grail.protocol.draw import draw_position
from grail.protocol.episode import Call, Noise, Picture
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.policy import Policy
from grail.protocol.schema import Record, parse_json
from grail.runtime.files import read_limited

if TYPE_CHECKING:
    from grail.model.language_model import LanguageModel

TEXT = (
    "What is the last word in this list: river, 17, candle, zebra? The ferry left at 6:40, so "
    "Marta counted her coins (three copper, one silver) and walked. def area(r): return 3.14 * r "
    "** 2. If 12x + 5 = 41, then x is small; la mer est calme ce soir, and nobody knows why."
)
SEED = 1
PICTURE = Picture(8, 8, bytes(n * n % 251 for n in range(3 * 8 * 8)))

_MOST_TOKENS = 96
_SHARE_OF_MARGIN = 0.25
_LEAST_LIMIT = 0.15  # a margin that is too tight must not stop every node
_FEATURES, _STRIDE = 512, 1_000_003
_FEATURE_LIMIT = 0.25  # on their median difference, over their median size
_MAX_BYTES = 1 << 16

_Ids = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(min_length=1, max_length=_MOST_TOKENS)
]


class Canary(Record):
    """A text's ids, and the trainer's results for each but the first, at temperature 1."""

    format: Literal[1] = 1
    tokens: _Ids
    logprobs: tuple[float, ...]
    # The draws under `SEED`, for a server, of which only tokens are asked.
    sglang: _Ids
    vllm: _Ids
    limit: float = Field(gt=0)  # on the median difference, which a flipped expert does not move
    # Of a model that takes images: some of its features of `PICTURE`.
    features: tuple[float, ...] = Field((), max_length=_FEATURES, exclude_if=not_)

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if {len(self.logprobs), len(self.sglang), len(self.vllm)} != {len(self.tokens) - 1}:
            raise ValueError("it needs one result for each token but the first")
        return self

    @classmethod
    @torch.inference_mode()
    def of(cls, model: "LanguageModel", tokens: list[int], policy: Policy) -> "Canary":
        """Score the ids of `TEXT` on a model that is on the CPU."""
        ids = np.array(tokens[: min(_MOST_TOKENS, policy.context_length)], np.int32)
        output = HeadOutput(model.head, _hidden_states(model, ids), model.logit_transform)
        targets = torch.from_numpy(ids[1:]).long()
        logprobs = output.score(targets, 1, None)["logprobs"]
        if not logprobs.isfinite().all():
            raise broken_model()
        seeds, positions = (
            torch.full_like(targets, SEED),
            draw_position(1, 0) + torch.arange(len(targets)),
        )
        return cls(
            tokens=tuple(ids.tolist()),
            logprobs=tuple(round(logprob, 4) for logprob in logprobs.tolist()),
            sglang=tuple(output.sample(Draws(seeds, positions, 1, "sglang")).tolist()),
            vllm=tuple(output.sample(Draws(seeds, positions, 1, "vllm")).tolist()),
            limit=max(_LEAST_LIMIT, _SHARE_OF_MARGIN * policy.tolerances.margin),
            features=tuple(float(f"{value:.4g}") for value in _features(model).tolist()),
        )

    @classmethod
    def read(cls, folder: Path) -> "Canary | None":
        """Return a checkpoint's canary, if it has one. A damaged one is an `OutageError`."""
        if not (path := folder / CANARY_FILE).exists():
            return None
        try:
            return parse_json(cls, read_limited(path, _MAX_BYTES), str(path), _MAX_BYTES)
        except (MalformedError, OSError) as error:
            raise OutageError(f"the trainer's logprobs cannot be read: {error}") from None

    def draws(self, noise: Noise) -> tuple[int, ...]:
        """Return the token that the trainer drew after each beginning of the text."""
        return self.sglang if noise == "sglang" else self.vllm

    @torch.inference_mode()
    def difference(self, model: "LanguageModel") -> float:
        """Return the median difference between a model's logprobs and the trainer's."""
        if max(self.tokens) >= len(model.head) or len(self.tokens) > model.context_length:
            raise OutageError("the trainer's logprobs are of a text that this model cannot take")
        ids = np.array(self.tokens, np.int32)
        output = head_output(model.head, _hidden_states(model, ids), model.logit_transform)
        own = output.score(to_device(ids[1:].astype(np.int64), model.device), 1, None)["logprobs"]
        return float((own.cpu() - torch.tensor(self.logprobs)).abs().median())

    def require(self, model: "LanguageModel") -> None:
        """Raise `OutageError` unless a model gives the trainer's logprobs, but for drift."""
        if not (difference := self.difference(model)) <= self.limit:
            raise OutageError(
                f"our logprobs on {model.device} differ from the trainer's by {difference:.2g}, "
                f"and drift explains {self.limit:.2g}: check this node's GPU, its precision, and "
                "its versions of torch, transformers and their kernels"
            )
        if self.features and not (error := self.feature_error(model)) <= _FEATURE_LIMIT:
            raise OutageError(
                f"our features of an image on {model.device} differ from the trainer's by "
                f"{error:.0%}, and drift explains {_FEATURE_LIMIT:.0%}: check this node's GPU, and "
                "its versions of torch, transformers and Pillow"
            )

    @torch.inference_mode()
    def feature_error(self, model: "LanguageModel") -> float:
        """Return the relative difference between a vision tower's features and the trainer's."""
        own, expected = _features(model), torch.tensor(self.features)
        if own.shape != expected.shape:
            raise OutageError("the trainer's features of an image are not of this model")
        return float((own - expected).abs().median() / expected.abs().median().clamp(min=1e-9))


def _features(model: "LanguageModel") -> torch.Tensor:
    """Return entries from all over the picture's features, or none if the model takes no images."""
    features = model.image_features([PICTURE] if model.images else [])
    if features is None:
        return torch.empty(0)
    places = torch.arange(_FEATURES) * _STRIDE % features.numel()
    return features.flatten().float().cpu()[places]


def _hidden_states(model: "LanguageModel", ids: np.ndarray) -> torch.Tensor:
    """Feed all but the last token. A branch parts the row, as in a group."""
    middle = max(1, len(ids) // 2)
    calls = [Call(ids[:1], ids[1:]), Call(ids[:middle], np.zeros(2, np.int32))]
    batch = PackedBatch.pack(calls)
    tokens, positions, path = (
        to_device(values.astype(np.int64), model.device)
        for values in (batch.input_ids, batch.position_ids, batch.paths[0])
    )
    attend = tree_attention(model.attention, batch.segments)
    return model.hidden_states(tokens, positions, attend)[path]
