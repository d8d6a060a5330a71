"""Shows that a server's tokens replay under our draw, and names the cause if they do not."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from grail.envs.task import Task
from grail.generate.engine import Engine, EngineError, SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.miner.prover import ProofJob, ProofResult
from grail.model.canary import SEED, Canary
from grail.proof.v6 import ProofV6
from grail.protocol.episode import Call, Noise, Tokens
from grail.protocol.errors import OutageError
from grail.protocol.hashing import tagged_int
from grail.protocol.policy import Sampling
from grail.protocol.seeds import Assignment

# Hot, so that the noise decides most tokens even for a model that is sure of itself.
_SAMPLING = Sampling(max_tokens=16, temperature=1.5, top_p=1, top_k=0, repetition_penalty=1)
_SEEDS = [tagged_int("probe", n) for n in range(8)]
_PROMPT_TOKENS = 128  # the replay may be on a CPU
_CLEAR_MISS = 0.25  # a margin that drift seldom reaches
_MOST_MISSES = 0.1
_CANARY_SAMPLING = _SAMPLING.model_copy(update={"max_tokens": 1, "temperature": 1.0})
_MOST_OTHER_DRAWS = 0.3  # of the canary's. Drift changes a few in a hundred


def probe(
    engine: Engine, replay: Callable[[ProofJob], list[ProofResult]], task: Task, folder: Path
) -> None:
    """Raise `EngineError` unless a few of the engine's completions are the seeded draw."""
    first = task.prompt(lambda attempt: attempt, "train")
    prompt, images = first.tokens if first.images else first.tokens[-_PROMPT_TOKENS:], first.images
    length = min(_SAMPLING.max_tokens, task.policy.sampling.max_tokens)
    sampling = _SAMPLING.model_copy(update={"max_tokens": length})
    params = SamplingParams(sampling, task.tokenizer.stop_ids, images=images)
    proof = ProofV6(sampling)  # for its replay of the draw, whichever proof the policy has

    def generate() -> list[Tokens]:
        return generate_tokens(engine, [(prompt, _SEEDS)], params)[0]

    def misses(completions: list[Tokens], noise: Noise) -> float:
        pairs = zip(completions, _SEEDS, strict=True)
        calls = [Call(prompt, *drawn, images=images) for drawn in pairs]
        job = ProofJob(folder, proof, calls, Assignment("probe", 0, b"", "", noise))
        margins = [p.margins for p in replay(job) if p.margins is not None]
        return float(np.mean(np.concatenate(margins) > _CLEAR_MISS))

    completions = generate()
    if (missed := misses(completions, engine.noise)) <= _MOST_MISSES:
        return

    other: Noise = "vllm" if engine.noise == "sglang" else "sglang"
    pairs = zip(completions, generate(), strict=True)
    repeated = sum(np.array_equal(first[:4], again[:4]) for first, again in pairs)
    if misses(completions, other) <= _MOST_MISSES:
        cause = f"they have {other}'s noise. Pass --engine {other}"
    elif repeated <= len(_SEEDS) / 2:
        cause = (
            "the server ignores seeds, as speculative decoding and old releases of SGLang do. "
            "Turn speculative decoding off, and use SGLang 1.0 or newer"
        )
    else:
        cause = (
            "the server follows seeds, but runs another tokenizer or other weights, speculates, or "
            "seeds in an old way. Turn speculative decoding off, start a current release on the "
            "checkpoint, unquantised, and let no other client send it greedy or top-k requests"
        )
    raise EngineError(f"{missed:.0%} of the engine's tokens are not the seeded draw: {cause}")


def require_trainers_draws(engine: Engine, folder: Path) -> None:
    """Raise `OutageError` unless a server draws as the trainer did, along a checkpoint's canary."""
    if not (canary := Canary.read(folder)):
        return
    tokens, expected = np.array(canary.tokens, np.int32), canary.draws(engine.noise)[::2]
    asked = [(tokens[:end], [SEED]) for end in range(1, len(tokens), 2)]
    drawn = generate_tokens(engine, asked, SamplingParams(_CANARY_SAMPLING, frozenset()))
    others = sum(int(own[0]) != token for [own], token in zip(drawn, expected, strict=True))
    if others > _MOST_OTHER_DRAWS * len(expected):
        raise OutageError(
            f"{others} of the engine's {len(expected)} draws on a fixed text are not the "
            "trainer's: restart the server, unquantised, and check that it supports this model"
        )
