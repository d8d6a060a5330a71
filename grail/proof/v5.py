"""Proof v5, as the public grail network computes it, flaws included."""

import hashlib
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grail.model.batch import Indices
from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores, score_calls
from grail.proof.base import (
    CHALLENGES,
    LOGPROB_LIMIT,
    SHARED_CHECKS,
    Claim,
    Proof,
    check_logprobs,
    raw_logprobs,
)
from grail.protocol.episode import Call, Episode, Floats, Noise, Tokens, evidence_of
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings

MODULUS = 2**31 - 1
TOP_K = 16
LAYER = -1
MIN_STOP_PROBABILITY = 0.02

_MIN_DISTRIBUTION_STEPS = 30
_OPENING_STEPS = 50


class ProofV5(Proof):
    """The public network's proof. It has no seeded draw, and tests tokens by their likelihood."""

    version = "v5"
    checks = (*SHARED_CHECKS, "distribution")
    honest_rejection_rate = 0.1  # its logprob limit allows nothing for short completions
    reward_tolerance = 0.02
    unreliable_checks = ("termination", "distribution")
    rejects_copies = True

    def score(self, model: LanguageModel, calls: Sequence[Call], noise: Noise) -> list[Scores]:
        return score_calls(model, calls, self.sampling, feed_last=True)

    def sketch(self, scores: Scores, randomness: bytes) -> bytes:
        return make_sketch(scores.sequence_states, randomness)

    def binding(self, assignment: Assignment, group: int, slot: int, episode: Episode) -> bytes:
        sketch = evidence_of(episode).sketch
        sketches = np.frombuffer(sketch, "<i4", count=len(sketch) // 4)
        tokens = np.concatenate((episode.call.prompt, episode.call.completion))
        return commit_binding(tokens, assignment.randomness, assignment.checkpoint, sketches)

    def check_ending(self, call: Call) -> Findings:
        """Require an end at a stop token or at the limit. An earlier stop is not looked for.

        The check passes only once the model has found that stop likely enough.
        """
        if self.sampling is None or self.stop_ids is None:
            return {}
        length, limit = len(call.completion), self.sampling.max_tokens
        if length == limit or (length < limit and int(call.completion[-1]) in self.stop_ids):
            return {}
        breach = Breach(
            check="termination",
            detail="ends at neither a stop token nor the limit, length",
            value=length,
            limit=limit,
            position=length - 1,
            conclusive=True,
        )
        return {"termination": breach}

    def checked_places(self, claim: Claim, scores: Scores) -> Indices:
        return scores.batch.paths[0][_challenged(claim)]

    def check_evidence(self, claim: Claim, scores: Scores, states: Tensor) -> Findings:
        evidence, own = evidence_of(claim.episode), raw_logprobs(scores)
        start, indices = len(claim.call.prompt), _challenged(claim)
        positions = [index - start for index in indices]
        findings = {
            "sketch": _check_sketch(
                evidence.sketch,
                start + len(own),
                states,
                claim.assignment.randomness,
                indices,
                start,
            ),
            "logprobs": check_logprobs(evidence.logprobs, own, positions, LOGPROB_LIMIT),
        }
        if self.sampling and self.stop_ids is not None:
            findings["termination"] = _check_stop_probability(own, self.sampling.max_tokens)
        return findings | self.check_sampling(scores)

    def check_sampling(self, scores: Scores) -> Findings:
        """Require the tokens' probabilities to be above each floor."""
        if scores.penalized_logprobs is None:
            return {}
        logprobs = scores.penalized_logprobs.numpy()
        if not (floors := distribution_floors(np.exp(logprobs))):
            return {}
        breaches = (
            Breach(
                check="distribution",
                detail=f"unlikely tokens, {floor.name}",
                value=floor.value,
                limit=floor.limit,
                position=int(logprobs.argmin()),
            )
            for floor in floors
            if not floor.value > floor.limit
        )
        return {"distribution": next(breaches, None)}


def prf(label: bytes, parts: Sequence[bytes], size: int) -> bytes:
    """Derive `size` pseudo-random bytes from labelled parts."""
    return hashlib.shake_256(label + b"||" + b"||".join(parts)).digest(size)


def coefficients(randomness: bytes) -> NDArray[np.int64]:
    """Derive the sketch's coefficients from the window's randomness."""
    words = np.frombuffer(prf(b"sketch", [randomness], 2 * TOP_K), ">i2").astype(np.int64)
    # The network takes |x| in 16 bits, where that of -32768 stays negative.
    return np.where(words == -32768, 0, np.abs(words) % 255 - 127)


def buckets(values: NDArray[np.floating]) -> NDArray[np.int64]:
    """Quantise activations to signed, logarithmic levels."""
    wide = np.nan_to_num(values.astype(np.float64))
    levels = np.minimum(7, np.floor(0.8 * np.log2(np.abs(wide) + 1)))
    return np.asarray(np.sign(wide) * levels, dtype=np.int64)


def sketch_values(largest: Floats, randomness: bytes) -> Tokens:
    """Reduce [positions, 16] largest activations, in order of dimension, to [positions]."""
    return (buckets(largest) @ coefficients(randomness) % MODULUS).astype(np.int32)


def make_sketch(hidden_states: Tensor, randomness: bytes) -> bytes:
    """Sketch each row of [tokens, hidden] as one int32."""
    indices = hidden_states.abs().topk(TOP_K).indices.sort().values
    largest = hidden_states.gather(1, indices).float().cpu().numpy()
    return sketch_values(largest, randomness).astype("<i4").tobytes()


def sketch_distance(claimed: int, own: int) -> int:
    """Return the distance between two sketch values, around the field."""
    distance = abs(claimed - own)
    return min(distance, MODULUS - distance)


def sketch_tolerance(position: int) -> int:
    """Return the limit on that distance, at a position counted from the prompt's start."""
    return math.floor(6000 + 5 * math.sqrt(position))


def token_hash(tokens: Tokens) -> bytes:
    """Hash a sequence's tokens."""
    return hashlib.sha256(tokens.astype(">u4").tobytes()).digest()


def completion_digest(completion: Tokens) -> str:
    """Hash a completion, for finding copies."""
    return hashlib.sha256(_compact_json(completion.tolist())).hexdigest()


def challenge_indices(tokens: Tokens, prompt_length: int, challenge: bytes) -> list[int]:
    """Draw the challenged positions of a completion, as indices into the whole sequence."""
    length = len(tokens) - prompt_length
    count = min(CHALLENGES, length)
    generator = random.Random(prf(b"open", [token_hash(tokens), challenge], 32))
    if count < 0.1 * length:
        chosen = generator.sample(range(length), count)
    else:
        chosen = list(range(length))
        generator.shuffle(chosen)
    return sorted(prompt_length + index for index in chosen[:count])


def commit_binding(
    tokens: Tokens, randomness: bytes, model_name: str, sketches: Tokens, layer: int = LAYER
) -> bytes:
    """Return what a v5 signature signs. It covers no reward, logprob or length."""
    commitments = _compact_json([{"sketch": sketch} for sketch in sketches.tolist()])
    fields = (
        token_hash(tokens),
        randomness,
        model_name.encode(),
        layer.to_bytes(4, "big", signed=True),
        hashlib.sha256(commitments).digest(),
    )
    framed = b"".join(len(field).to_bytes(4, "big") + field for field in fields)
    return hashlib.sha256(b"grail-commit-v1" + framed).digest()


def _compact_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Floor:
    """A statistic of the chosen tokens' probabilities, and the least that it may be."""

    name: str
    value: float
    limit: float  # the value must be above it


def distribution_floors(probabilities: Floats) -> list[Floor]:
    """Return the tests of the chosen tokens' probabilities. A short completion has none."""
    if len(probabilities) < _MIN_DISTRIBUTION_STEPS:
        return []
    opening = probabilities[:_OPENING_STEPS]
    return [
        Floor("median probability", float(np.median(probabilities)), 0.30),
        Floor("lowest probability", float(probabilities.min()), 1e-5),
        Floor("10th percentile", float(np.percentile(probabilities, 10)), 0.025),
        Floor("10th percentile of the opening", float(np.percentile(opening, 10)), 0.025),
    ]


def _check_stop_probability(logprobs: Floats, max_tokens: int) -> Breach | None:
    probability = math.exp(logprobs[-1])
    if len(logprobs) == max_tokens or probability >= MIN_STOP_PROBABILITY:
        return None
    return Breach(
        check="termination",
        detail="an unlikely stop, probability",
        value=probability,
        limit=MIN_STOP_PROBABILITY,
        position=len(logprobs) - 1,
    )


def _challenged(claim: Claim) -> list[int]:
    prompt, completion = claim.call.prompt, claim.call.completion
    return challenge_indices(np.concatenate((prompt, completion)), len(prompt), claim.challenge)


def _check_sketch(
    sketch: bytes,
    length: int,
    states: Tensor,
    randomness: bytes,
    indices: list[int],
    prompt_length: int,
) -> Breach | None:
    """`states` are those at `indices`, which count from the start of a sequence of `length`."""
    if len(sketch) != 4 * length:
        return Breach(check="sketch", detail="not one value for each token", conclusive=True)
    claims = np.frombuffer(sketch, "<i4")
    if claims.min() < 0 or claims.max() >= MODULUS:
        return Breach(check="sketch", detail="a value is outside the field", conclusive=True)
    own = np.frombuffer(make_sketch(states, randomness), "<i4")
    for index, value in zip(indices, own.tolist(), strict=True):
        distance, limit = sketch_distance(int(claims[index]), value), sketch_tolerance(index)
        if distance > limit:
            return Breach(
                check="sketch",
                detail="not this model's activations, distance",
                value=distance,
                limit=limit,
                position=index - prompt_length,
            )
    return None
