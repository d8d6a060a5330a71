"""The embedded engine's batches, and v5's sampling against transformers' own processors."""

import asyncio
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model.scoring import score_calls
from grail.protocol.draw import token_noise
from grail.protocol.episode import Call
from grail.runtime.loop import run
from tests.support.generation import assert_seeded, draw_one_by_one, generate, params, requests
from tests.support.models import (
    STOPS,
    VOCABULARY,
    loaded,
    random_tokens,
    reference_logits,
    reference_model,
)
from tests.support.records import sampling


@pytest.mark.parametrize(("top_k", "top_p", "penalty"), [(5, 1, 1), (0, 0.6, 1), (1000, 0.9, 1.7)])
@torch.no_grad()
def test_sampling_and_its_replay(tiny, top_k, top_p, penalty):
    settings = sampling(
        max_tokens=40, temperature=0.8, top_k=top_k, top_p=top_p, repetition_penalty=penalty
    )
    replayed = hf.LogitsProcessorList(
        [hf.RepetitionPenaltyLogitsProcessor(float(penalty)), hf.TemperatureLogitsWarper(0.8)]
    )
    cut = hf.LogitsProcessorList(
        [hf.TopKLogitsWarper(top_k or VOCABULARY), hf.TopPLogitsWarper(top_p)]
    )
    model, reference = loaded(tiny), reference_model(tiny)
    prompt = random_tokens(np.random.default_rng(0), 30)
    [completions] = generate_tokens(
        TorchEngine(model, 1), [(prompt, range(16))], SamplingParams(settings, frozenset(STOPS))
    )
    results = score_calls(model, [Call(prompt, tokens) for tokens in completions], settings)

    for seed, (completion, scores) in enumerate(zip(completions, results, strict=True)):
        logits = reference_logits(reference, prompt, completion)
        for index, token in enumerate(completion.tolist()):
            before = torch.tensor([[*prompt, *completion[:index]]], dtype=torch.int64)
            tempered = replayed(before, logits[None, index])
            noise = token_noise(
                torch.tensor([seed]), torch.tensor([29 + index]), VOCABULARY, "sglang"
            )
            assert token == (cut(before, tempered) + noise).argmax()
            expected = tempered.log_softmax(1)[0, token].item()
            assert scores.penalized_logprobs[index] == pytest.approx(expected, abs=1e-3)


def test_a_group_joins_before_the_batch_has_ended(tiny, monkeypatch):
    monkeypatch.setattr("grail.generate.kv_cache.RESERVED_STEPS", 5)
    events, engine = [], TorchEngine(loaded(tiny), 2)
    asked = (events.append("start") or request for request in requests(3, 4, 5, 6))
    results = [events.append("end") or result for result in generate(engine, asked, 60)]
    assert events[:3] == ["start"] * 3
    assert_seeded(results, tiny, "sglang", 60)


def test_each_prompt_is_computed_once_and_no_ended_row_at_all(tiny):
    model, fed = loaded(tiny), []
    model.module.model.embed_tokens.register_forward_hook(lambda _, x, __: fed.append(x[0].numel()))
    results = list(generate(TorchEngine(model, 2), requests(3, 4, 5, 6, 7, 8), 40))
    needed = [len(r.prompt) + sum(len(c) - 1 for c in completions) for r, completions in results]
    assert sum(fed) == sum(needed)


def test_no_delay_changes_the_batches(tiny):
    def passes(delay):
        model, shapes = loaded(tiny), []
        forward = model.hidden_states
        model.hidden_states = lambda ids, *rest: shapes.append(len(ids)) or forward(ids, *rest)
        asked = (time.sleep(delay) or request for request in requests(3, 4, 5, 6, 7, 8))
        for _ in generate(TorchEngine(model, 2), asked, 40):
            time.sleep(delay)
        return shapes

    shapes = passes(0)
    assert shapes[:3] == [3, 4, 3 + 4] and passes(0.03) == shapes


def test_groups_with_an_equal_prompt_each_take_their_room(tiny):
    waiting = iter(requests(4) * 12)
    next(generate(TorchEngine(loaded(tiny), 2), waiting))
    assert len(list(waiting)) >= 6


def test_calls_in_one_batch_have_their_own_params_and_can_be_cancelled_alone(tiny):
    engine, [request] = TorchEngine(loaded(tiny), 1), requests(4)
    calls = [(request.prompt, 1, each) for each in (params(30), params(30, 2), params(3))]

    async def together():
        tasks = [asyncio.create_task(engine.generate(*call)) for call in (*calls, calls[0])]
        await asyncio.sleep(0.001)
        tasks[0].cancel()
        return await asyncio.gather(*tasks[1:])

    alone = [run(engine.generate(*call)).tolist() for call in (*calls[1:], calls[0])]
    assert [tokens.tolist() for tokens in run(together())] == alone


def test_a_failed_pass_fails_its_calls_and_not_the_engine(tiny, monkeypatch):
    model = loaded(tiny)
    engine = TorchEngine(model, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model, "hidden_states", lambda *_: 1 / 0)
        list(generate(engine, requests(3, 4, 5)))
    assert_seeded(generate(engine, requests(3)), tiny, "sglang")


def test_related_prompts_are_computed_as_one_tree(tiny, monkeypatch):
    model, [(_, start, _)] = loaded(tiny), requests(20)
    prompts = [np.append(start, np.int32(rest)) for rest in ([], [7], [7, 8], [9, 9, 9])]
    engine, fed, forward = TorchEngine(model, 4), [], model.hidden_states
    monkeypatch.setattr(model, "hidden_states", lambda i, *a: fed.append(len(i)) or forward(i, *a))
    related = replace(params(), affinity=frozenset([0]))

    async def together():
        return await asyncio.gather(*(engine.generate(prompt, 3, related) for prompt in prompts))

    reference = reference_model(tiny)
    for prompt, completion in zip(prompts, run(together()), strict=True):
        assert completion.tolist() == draw_one_by_one(reference, prompt, 3, 12, "sglang")
    assert fed[0] == 20 + 2 + 3
