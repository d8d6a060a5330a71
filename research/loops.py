"""What is a miner paid that steers the model into a loop, and copies it without decoding?

    .venv/bin/python -m research.loops

It decodes a few tokens by the draw, and fills the episode with repeats of the last of them.
"""

import json
from collections import Counter
from itertools import product

import numpy as np

from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model.files import resolve_model
from grail.model.tokenizer import Tokenizer
from grail.proof.draw import DrawProof
from grail.protocol.episode import Call
from tests.support.models import CPU_BF16, SMOL, loaded
from tests.support.records import sampling

QUESTION, SEEDS = "Write a story about a lighthouse.", range(32)
DECODED, PHRASES, LENGTH = 32, (1, 2, 4, 8, 16), 2048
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
    for (seed, start), phrase in product(zip(SEEDS, starts, strict=True), PHRASES):
        tokens = np.concatenate([start, np.resize(start[-phrase:], LENGTH - len(start))])
        [first] = proof.score(model, [Call(prompt, tokens[: DECODED + LOOKED_AT], seed)], "sglang")
        fates["tries"] += 1
        if first.margins.max() > 8 * limit or (first.margins > limit).sum() > 9:
            continue  # no length would allow these outliers
        [scores] = proof.score(model, [Call(prompt, tokens, seed)], "sglang")
        if proof.check_sampling(scores)["draw"]:
            fates["settled, and rejected"] += 1
        else:
            is_paid = proof.runs(scores).steered < LENGTH / 2
            fates["settled, and paid" if is_paid else "settled, and steered"] += 1
    return fates


if __name__ == "__main__":
    print(json.dumps(measure()))
