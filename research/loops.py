"""What is a miner paid that steers the model into a loop, and copies it without decoding?

    .venv/bin/python -m research.loops

It decodes up to a full stop or a comma, and fills the episode with repeats of that last clause.
And what does the rule against that cost an honest miner whose text is often predictable?
"""

import json
import math
from collections import Counter
from itertools import pairwise, product

import numpy as np

from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model.files import resolve_model
from grail.model.tokenizer import Tokenizer
from grail.proof.draw import DrawProof
from grail.proof.runs import count_steered
from grail.protocol.episode import Call
from grail.protocol.policy import DEFAULT_TOLERANCES
from research.workload import DRIFT_SPREAD, MEASURED
from tests.support.models import CPU_BF16, SMOL, loaded
from tests.support.records import sampling

QUESTION, SEEDS = "Write a story about a lighthouse.", range(24)
DECODED, LENGTH = 48, 2048
LOOKED_AT = 64  # repeats that the miner scores, to drop the tries that do not settle


def measure() -> Counter[str]:
    """Count the tries by their fate."""
    folder = resolve_model(SMOL)
    model, tokenizer = loaded(folder, CPU_BF16), Tokenizer(folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = np.array(tokenizer.encode_chat(chat, "instructed"), np.int32)
    params = SamplingParams(sampling(max_tokens=DECODED, temperature=0.7), tokenizer.stop_ids)
    [starts] = generate_tokens(TorchEngine(model, 2), [(prompt, SEEDS)], params)
    proof = DrawProof(sampling(max_tokens=LENGTH, temperature=0.7), tokenizer.stop_ids)
    limit, fates = proof.tolerances.margin_limit(proof.sampling), Counter[str]()
    marks = [tokenizer.encode(mark)[0] for mark in ".,"]
    tries = [
        (seed, np.concatenate([start[:end], np.resize(start[begin:end], LENGTH - end)]))
        for seed, start in zip(SEEDS, starts, strict=True)
        for begin, end in pairwise([0, *np.flatnonzero(np.isin(start, marks)) + 1])
    ]
    for seed, tokens in tries:
        [first] = proof.score(model, [Call(prompt, tokens[: DECODED + LOOKED_AT], seed)], "sglang")
        fates["tries"] += 1
        if first.margins.max() > 8 * limit or (first.margins > limit).sum() > 9:
            continue  # no length would allow these outliers
        [scores] = proof.score(model, [Call(prompt, tokens, seed)], "sglang")
        if proof.check_sampling(scores)["draw"]:
            fates["settled, and rejected"] += 1
        else:
            is_paid = proof.steered_tokens(scores) < LENGTH / 2
            fates["settled, and paid" if is_paid else "settled, and steered"] += 1
    return fates


def honest_loss(drift: float, stretch: int, length: int = 4000, episodes: int = 2000) -> float:
    """Return the share of tokens that count as steered, if doubtful and certain text take turns.

    Only the doubtful text drifts, with a mean margin of `drift`.
    """
    rng, limits = np.random.default_rng(0), DEFAULT_TOLERANCES
    in_doubt, steered = np.arange(length) // stretch % 2 == 0, 0
    for _ in range(episodes):
        own = MEASURED.at(drift * rng.lognormal(-(DRIFT_SPREAD**2) / 2, DRIFT_SPREAD))
        flips = in_doubt & (rng.random(length) < own.share)
        margins = np.where(flips, rng.weibull(own.shape, length) * own.scale, 0)
        logprobs = np.where(in_doubt, math.log(0.7), 0)
        steered += count_steered(logprobs, margins, limits.margin, limits.mean_margin)
    return steered / (episodes * length)


if __name__ == "__main__":
    tolerance = DEFAULT_TOLERANCES.mean_margin
    for drift, stretch in product((MEASURED.mean, tolerance, 3 * tolerance), (200, 2000)):
        print(f"drift {drift:.4f}, stretches of {stretch}: {honest_loss(drift, stretch):.2%}")
    print(json.dumps(measure()))
