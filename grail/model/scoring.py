"""The scoring pass, which prover, verifier and learner share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import embedding

from grail.model.attention import Kernel, KVCache, causal_attention, tree_attention
from grail.model.batch import PackedBatch, runs_within
from grail.model.head import Draws, HeadOutput, logprobs_and_entropy, row_chunks
from grail.model.language_model import LanguageModel
from grail.protocol.draw import draw_position
from grail.protocol.episode import Call, Noise
from grail.protocol.errors import OutageError
from grail.protocol.policy import Sampling

PASS_TOKENS = 4096  # in one forward pass without gradients, unless one segment is longer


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


def score_batch(
    model: LanguageModel,
    batch: PackedBatch,
    temperatures: Sequence[float],
    kernel: Kernel = causal_attention,
) -> Scores:
    """Score a batch in one pass with gradients, for training. Each call has its temperature."""
    device = model.device
    input_ids, position_ids = (_indices([v], device) for v in (batch.input_ids, batch.position_ids))
    hidden = model.hidden_states(input_ids, position_ids, tree_attention(batch.segments, kernel))[0]
    logprobs, entropy = logprobs_and_entropy(
        # Indexing would add up a shared state's gradients in no fixed order.
        embedding(_indices(batch.logits_indices, device), hidden),
        model.head,
        _indices(batch.targets, device),
        torch.tensor(np.repeat(temperatures, batch.lengths), dtype=torch.float32, device=device),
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
    hidden = _hidden_states(model, batch)
    places, targets = _indices(batch.logits_indices, device), _indices(batch.targets, device)
    draws = _draws(batch, sampling.temperature, noise, device) if sampling and noise else None
    chunks = []
    for rows in row_chunks(len(targets)):
        output, tokens = HeadOutput(model.head, hidden[places[rows]]), targets[rows]
        raw = output.logprobs(tokens, 1)
        columns = {"raw_logprobs": raw, "logprobs": raw}
        if sampling:
            temperature, penalty = sampling.temperature, sampling.repetition_penalty
            if temperature != 1:
                columns["logprobs"] = output.logprobs(tokens, temperature)
            columns["penalized_logprobs"] = columns["logprobs"]
            if penalty != 1:
                seen = _seen(calls, rows, len(model.head)).to(device)
                columns["penalized_logprobs"] = output.logprobs(tokens, temperature, seen, penalty)
        if draws is not None:
            drawn, columns["margins"] = output.replay(tokens, draws[rows])
            columns["drawn"] = drawn.float()
        chunks.append(torch.stack(list(columns.values())))
    results = torch.cat(chunks, dim=1).cpu()
    if not results.isfinite().all():
        raise OutageError("the model's scores are not finite: its weights or device are broken")
    return [
        Scores(batch.only(index), hidden, **dict(zip(columns, own, strict=True)))
        for index, own in enumerate(results.split(batch.lengths, dim=1))
    ]


def _hidden_states(model: LanguageModel, batch: PackedBatch) -> Tensor:
    """Feed the row in passes, each of which hands the next the keys and values that it shares."""
    cache: KVCache = {}
    passes, start = [], 0
    for run in runs_within([segment.length for segment in batch.segments], PASS_TOKENS):
        segments, following = batch.segments[run], batch.segments[run.stop :]
        fed = slice(start, start := start + sum(segment.length for segment in segments))
        attend = tree_attention(
            segments, cache=cache, keep=following[0].position if following else 0
        )
        ids, positions = (
            _indices([v[fed]], model.device) for v in (batch.input_ids, batch.position_ids)
        )
        passes.append(model.hidden_states(ids, positions, attend)[0])
    return torch.cat(passes)


def _seen(calls: Sequence[Call], rows: slice, vocabulary: int) -> Tensor:
    """For these of the sampled tokens, mark the ids that came before each."""
    places = ((call, index) for call in calls for index in range(len(call.completion)))
    wanted = list(islice(places, rows.start, rows.stop))
    seen = np.zeros((len(wanted), vocabulary), dtype=bool)
    for row, (call, index) in enumerate(wanted):
        seen[row, call.prompt] = seen[row, call.completion[:index]] = True
    return torch.from_numpy(seen)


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
    return torch.from_numpy(np.array(values, np.int64)).to(device)
