"""The scoring pass, which prover, verifier and learner share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import embedding

from grail.model.attention import Prefix, tree_attention
from grail.model.batch import PackedBatch, runs_within
from grail.model.device import to_device
from grail.model.head import Draws, broken_model, head_output, row_chunks
from grail.model.language_model import LanguageModel
from grail.protocol.draw import draw_position
from grail.protocol.episode import Call, Noise
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Sampling

_KEYS_PER_TOKEN = 8  # a shared token's copied keys and values take at most this part of its room


@dataclass(frozen=True, eq=False)
class Scores:
    """A model's results on a batch, with one entry for each sampled token."""

    batch: PackedBatch
    hidden_states: Tensor  # of the whole row, on the model's device
    logprobs: Tensor  # at the sampling temperature, or at 1 if that is not known
    # From `score_batch`:
    entropy: Tensor | None = None
    # From `score_calls`:
    raw_logprobs: Tensor | None = None  # at temperature 1, as evidence has them
    penalized_logprobs: Tensor | None = None  # with the repetition penalty too
    margins: Tensor | None = None
    drawn: Tensor | None = None  # the ids that won the draw, as floats like the other columns

    @property
    def predicting_states(self) -> Tensor:
        """The hidden states from which the sampled tokens were drawn."""
        return self.hidden_states[_indices(self.batch.logits_indices, self.hidden_states.device)]

    @property
    def sequence_states(self) -> Tensor:
        """The hidden states at all tokens of the calls that were fed, prompts included."""
        places = _indices(np.concatenate(self.batch.paths), self.hidden_states.device)
        return self.hidden_states[places]


def pass_tokens(device: torch.device) -> int:
    """Return the most tokens in a forward pass without gradients, unless one segment is longer."""
    return 4096 if device.type == "cpu" else 16384


def batch_hidden_states(model: LanguageModel, batch: PackedBatch) -> Tensor:
    """Feed a batch's whole row in one pass."""
    ids, positions = (_indices(v, model.device) for v in (batch.input_ids, batch.position_ids))
    attend = tree_attention(model.attention, batch.segments)
    return model.hidden_states(ids, positions, attend, _features(model, batch))


def score_batch(model: LanguageModel, batch: PackedBatch, temperatures: Sequence[float]) -> Scores:
    """Score a batch in one pass with gradients, for training. Each call has its temperature."""
    device, hidden = model.device, batch_hidden_states(model, batch)
    logprobs, entropy = model.logprobs_and_entropy(
        # Indexing would add up a shared state's gradients in no fixed order.
        embedding(_indices(batch.logits_indices, device), hidden),
        _indices(batch.targets, device),
        to_device(np.repeat(temperatures, batch.lengths).astype(np.float32), device),
    )
    return Scores(batch, hidden, logprobs, entropy)


@torch.inference_mode()
def score_calls(
    model: LanguageModel,
    calls: Sequence[Call],
    sampling: Sampling | None = None,
    noise: Noise | None = None,
    feed_last: bool = False,
) -> list[Scores]:
    """Score each call without gradients, in bounded memory. Per-token results are on the CPU.

    Ids must be inside the vocabulary. Given `sampling` and `noise`, each call's seeded draw is
    replayed for its margins.
    """
    batch, device = PackedBatch.pack(calls, feed_last), model.device
    hidden = hidden_states_in_passes(model, batch, pass_tokens(device))
    places, targets = _indices(batch.logits_indices, device), _indices(batch.targets, device)
    draws = _draws(batch, sampling.temperature, noise, device) if sampling and noise else None
    temperature, chunks = sampling.temperature if sampling else 1, []
    transform = model.logit_transform
    for rows in row_chunks(targets):
        output, tokens = head_output(model.head, hidden[places[rows]], transform), targets[rows]
        columns = output.score(tokens, temperature, draws[rows] if draws else None)
        if sampling:
            columns["penalized_logprobs"] = columns["logprobs"]
            if (penalty := sampling.repetition_penalty) != 1:
                seen = to_device(_seen(calls, rows, len(model.head)), device)
                columns["penalized_logprobs"] = output.penalized(tokens, temperature, seen, penalty)
        chunks.append(torch.stack(list(columns.values())))
        del output  # before the next logits are made
    results = torch.cat(chunks, dim=1).cpu()
    if not results.isfinite().all():
        raise broken_model()
    return [
        Scores(batch.only(index), hidden, **dict(zip(columns, own, strict=True)))
        for index, own in enumerate(results.split(batch.lengths, dim=1))
    ]


def hidden_states_in_passes(model: LanguageModel, batch: PackedBatch, tokens: int) -> Tensor:
    """Feed the row in passes of about this size, each of which hands the next what it shares."""
    prefix, features = Prefix(), _features(model, batch)
    ids, positions = (_indices(v, model.device) for v in (batch.input_ids, batch.position_ids))
    sizes = [s.length + s.position // _KEYS_PER_TOKEN for s in batch.segments]
    passes, start = [], 0
    for run in runs_within(sizes, tokens):
        segments, following = batch.segments[run], batch.segments[run.stop :]
        fed = slice(start, start := start + sum(segment.length for segment in segments))
        attend = tree_attention(model.attention, segments, prefix, [s.position for s in following])
        passes.append(model.hidden_states(ids[fed], positions[fed], attend, features))
    return torch.cat(passes)


def _features(model: LanguageModel, batch: PackedBatch) -> Tensor | None:
    """Encode a batch's images. A teacher or a reference may have another tower than the policy."""
    image = next((image for call in batch.calls for image in call.images), None)
    if image and model.images and (own := model.images.vision.length) != image.length:
        raise ConfigError(
            f"a prompt gives an image {image.length} tokens, and a model that scores it makes "
            f"{own}: use a teacher and a reference with the policy's image size"
        )
    return model.image_features(batch.pictures)


def _seen(calls: Sequence[Call], rows: slice, vocabulary: int) -> np.ndarray:
    """For these of the sampled tokens, mark the ids that came before each."""
    places = ((call, index) for call in calls for index in range(len(call.completion)))
    wanted = list(islice(places, rows.start, rows.stop))
    seen = np.zeros((len(wanted), vocabulary), dtype=bool)
    for row, (call, index) in enumerate(wanted):
        seen[row, call.prompt] = seen[row, call.completion[:index]] = True
    return seen


def _draws(batch: PackedBatch, temperature: float, noise: Noise, device: torch.device) -> Draws:
    seeds = np.array([call.seed for call in batch.calls], dtype=np.int64)
    positions = [
        draw_position(len(c.prompt), 0) + np.arange(len(c.completion)) for c in batch.calls
    ]
    return Draws(
        _indices(np.repeat(seeds, batch.lengths), device),
        _indices(np.concatenate(positions), device),
        temperature,
        noise,
    )


def _indices(values: ArrayLike, device: torch.device) -> Tensor:
    return to_device(np.asarray(values, np.int64), device)
