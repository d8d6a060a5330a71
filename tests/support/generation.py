"""Requests, and what the draw's definition makes of them."""

import asyncio
from collections import namedtuple
from dataclasses import replace

import numpy as np
import torch

from grail.generate.engine import Affinity, SamplingParams
from grail.generate.rollouts import schedule
from grail.protocol.draw import token_noise
from tests.support.models import STOPS, VOCABULARY, random_tokens, reference_logits, reference_model
from tests.support.records import sampling

Request = namedtuple("Request", "number prompt seeds")


def requests(*prompt_lengths):
    rng = np.random.default_rng(0)
    return [
        Request(n, random_tokens(rng, length), rng.integers(2**63, size=3 + n).tolist())
        for n, length in enumerate(prompt_lengths)
    ]


@torch.no_grad()
def draw_one_by_one(model, prompt, seed, max_tokens, noise):
    tokens = []
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in STOPS):
        logits = reference_logits(model, prompt, np.array([*tokens, 0]))[-1]
        position = torch.tensor([len(prompt) + len(tokens) - 1])
        noised = logits / 0.8 + token_noise(torch.tensor([seed]), position, VOCABULARY, noise)[0]
        tokens.append(int(noised.argmax()))
    return tokens


def params(max_tokens=12, temperature=0.8):
    return SamplingParams(
        sampling(max_tokens=max_tokens, temperature=temperature), frozenset(STOPS)
    )


def generate(engine, asked, max_tokens=12, is_over=lambda: False):
    """Yields each request with its completions."""

    def start(request):
        together = replace(params(max_tokens), affinity=Affinity())
        return [engine.generate(request.prompt, seed, together) for seed in request.seeds]

    async def finish(request, calls):
        return request, await asyncio.gather(*calls)

    return schedule(engine, asked, start, finish, is_over)


def assert_seeded(results, folder, noise, max_tokens=12):
    """Returns the lengths."""
    reference, lengths = reference_model(folder), []
    for request, completions in results:
        for seed, completion in zip(request.seeds, completions, strict=True):
            expected = draw_one_by_one(reference, request.prompt, seed, max_tokens, noise)
            assert completion.tolist() == expected
            lengths.append(len(completion))
    assert lengths
    return lengths
