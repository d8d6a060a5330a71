"""Proof v6: the seeded draw, a sketch of the largest activations, and logprobs."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from grail.model.batch import Indices
from grail.model.scoring import Scores
from grail.proof.base import (
    CHALLENGES,
    LOGPROB_LIMIT,
    SHARED_CHECKS,
    Claim,
    check_logprobs,
    raw_logprobs,
)
from grail.proof.draw import DrawProof
from grail.protocol.episode import Episode, evidence_of
from grail.protocol.errors import MalformedError
from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.policy import FABRICATED_MEAN_MARGIN
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings

TOP_K = 16
STRIDE = 16
# Near-ties around rank K move a few indices, and never this many past rank 2K.
MIN_OVERLAP = 0.75
_ENTRY = np.dtype([("index", "<u2"), ("value", "<f2")])
_LARGEST_VALUE = float(np.finfo(np.float16).max)
_STEADY_POSITIONS = 8
# A stop's margin of this share of the limit is rare drift, and the mark of a nudged stop.
_STRAINED_STOP = 0.15
# How far past its limit a value must be before one episode is proof of fabrication.
_FABRICATED_STOP_MARGIN = 4
_FABRICATED_SKETCH_ERROR = 0.75


class ProofV6(DrawProof):
    """The default proof. Each slot has one right answer, so equal episodes are honest."""

    checks = (*SHARED_CHECKS, "draw")
    honest_rejection_rate = 0.01
    has_claims = True
    fabricated_drift = FABRICATED_MEAN_MARGIN

    def steered_tokens(self, scores: Scores) -> int:
        return 0  # revision 1 pays by the rollout, and allows no outlier

    def sketch(self, scores: Scores, randomness: bytes) -> bytes:
        return make_sketch(scores.predicting_states)

    def binding(self, assignment: Assignment, group: int, slot: int, episode: Episode) -> bytes:
        """Bind every claim in the episode, and whose slot it fills."""
        call, evidence = episode.call, evidence_of(episode)
        return tagged_hash(
            "rollout",
            assignment.hotkey,
            assignment.window,
            assignment.randomness,
            assignment.checkpoint,
            assignment.noise,
            group,
            slot,
            call.prompt.astype("<i4").tobytes(),
            call.completion.astype("<i4").tobytes(),
            evidence.logprobs.astype("<f4").tobytes(),
            evidence.sketch,
            struct.pack("<d", episode.reward),
        )

    def checked_places(self, claim: Claim, scores: Scores) -> Indices:
        return scores.batch.logits_indices[sketch_positions(len(claim.call.completion))]

    def check_evidence(self, claim: Claim, scores: Scores, states: Tensor) -> Findings:
        evidence, own = evidence_of(claim.episode), raw_logprobs(scores)
        positions = challenged_positions(len(own), claim.challenge, claim.binding)
        limit = logprob_limit(len(positions))
        return self.check_sampling(scores) | {
            "sketch": self._check_sketch(evidence.sketch, states.float(), len(own)),
            "logprobs": check_logprobs(evidence.logprobs, own, positions, limit),
        }

    def check_sampling(self, scores: Scores, lengths: Sequence[int] = ()) -> Findings:
        """Require every token to be the seeded draw, up to the margin that drift explains."""
        if self.sampling is None or scores.margins is None:
            return {}
        margins, limit = scores.margins.numpy(), self.tolerances.margin_limit(self.sampling)
        worst = int(margins.argmax())
        if margins[worst] <= limit:
            return {"draw": None}
        breach = Breach(
            check="draw",
            detail="not the seeded draw, margin",
            value=float(margins[worst]),
            limit=limit,
            position=worst,
            conclusive=self._is_fabricated(scores, _FABRICATED_STOP_MARGIN),
        )
        return {"draw": breach}

    def is_strained_stop(self, scores: Scores) -> bool:
        """Spot a stop that is accepted, though a habit of them would save a miner tokens."""
        return self._stop_exceeds(scores, _STRAINED_STOP)

    def _check_sketch(self, sketch: bytes, rows: Tensor, length: int) -> Breach | None:
        try:
            match = _compare_rows(sketch, rows, length)
        except MalformedError as error:
            return Breach(check="sketch", detail=str(error), conclusive=True)
        if match.error > self.tolerances.sketch_error:
            detail, value, limit = "relative error", match.error, self.tolerances.sketch_error
        elif match.overlap < MIN_OVERLAP:
            detail, value, limit = "share of indices among the largest", match.overlap, MIN_OVERLAP
        else:
            return None
        return Breach(
            check="sketch",
            detail=f"not this model's activations, {detail}",
            value=value,
            limit=limit,
            position=match.worst_position,
            conclusive=match.error > _FABRICATED_SKETCH_ERROR,
        )


def challenged_positions(length: int, challenge: bytes, binding: bytes) -> list[int]:
    """Draw the positions of a completion whose logprobs are compared."""
    return sorted(islice(shuffled(length, tagged_hash("logprobs", challenge, binding)), CHALLENGES))


def logprob_limit(positions: int) -> float:
    """Return the median's limit. One honest bf16 logprob can be off by 0.5, so few get room."""
    return LOGPROB_LIMIT * max(1, _STEADY_POSITIONS / positions)


def sketch_positions(length: int) -> range:
    """Return the indices of a completion that are sketched. The last depends on all before it."""
    return range((length - 1) % STRIDE, length, STRIDE)


def sketch_size(length: int) -> int:
    """Return the bytes in the sketch of a completion of this length."""
    return len(sketch_positions(length)) * TOP_K * _ENTRY.itemsize


def make_sketch(hidden_states: Tensor) -> bytes:
    """Sketch a completion from the head's inputs, [length, hidden]."""
    rows = _sketched_rows(hidden_states)
    indices = rows.abs().topk(TOP_K).indices.sort().values
    entries = np.empty(indices.shape, _ENTRY)
    entries["index"] = indices.cpu().numpy()
    entries["value"] = rows.gather(1, indices).clamp(-_LARGEST_VALUE, _LARGEST_VALUE).cpu().numpy()
    return entries.tobytes()


@dataclass(frozen=True)
class SketchMatch:
    """How closely a claimed sketch matches our own activations."""

    error: float  # median over positions of |claimed - own| / |own|
    overlap: float  # median share of the claimed indices that are in our own top 2K
    worst_position: int


def compare_sketch(sketch: bytes, hidden_states: Tensor) -> SketchMatch:
    """Compare a sketch with the head's inputs for its completion, [length, hidden]."""
    return _compare_rows(sketch, _sketched_rows(hidden_states).cpu(), len(hidden_states))


def _compare_rows(sketch: bytes, rows: Tensor, length: int) -> SketchMatch:
    """Read our own activations at the claimed indices, so that their order does not matter."""
    hidden = rows.shape[1]
    if len(sketch) != sketch_size(length):
        raise MalformedError(f"the sketch has {len(sketch)} bytes, not {sketch_size(length)}")
    entries = np.frombuffer(sketch, _ENTRY).reshape(-1, TOP_K)
    if entries["index"].max() >= hidden or not np.diff(np.sort(entries["index"])).all():
        raise MalformedError("the sketch's indices are repeated or out of range")
    if not np.isfinite(entries["value"]).all():
        raise MalformedError("the sketch's values are not finite")

    claimed = torch.from_numpy(entries["value"].astype(np.float32))
    own = rows.gather(1, torch.from_numpy(entries["index"].astype(np.int64)))
    errors = ((claimed - own).norm(dim=1) / own.norm(dim=1).clamp(min=1e-6)).numpy()
    rank = max(0, hidden - 2 * TOP_K)
    cutoff = np.partition(rows.abs().numpy(), rank)[:, rank, None]  # faster than `topk` on a CPU
    overlaps = (own.abs().numpy() >= cutoff).mean(axis=1, dtype=np.float32)
    return SketchMatch(
        error=float(np.median(errors)),
        overlap=float(np.median(overlaps)),
        worst_position=sketch_positions(length)[int(errors.argmax())],
    )


def _sketched_rows(hidden_states: Tensor) -> Tensor:
    return hidden_states[sketch_positions(len(hidden_states)).start :: STRIDE].float()
