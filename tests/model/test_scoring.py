import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from grail.model import scoring
from grail.model.scoring import score_calls
from grail.protocol.draw import token_noise
from grail.protocol.episode import Call
from tests.support.models import (
    CPU,
    DEVICES,
    VOCABULARY,
    loaded,
    random_tokens,
    reference_logits,
    reference_model,
    write_tiny_model,
)
from tests.support.records import sampling

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "qwen2.5": {"family": "qwen2"},
    "qwen2.5 tied": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "llama 3.2": {"family": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pass_tokens", [4096, 20])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_scores_equal_transformers_own(tmp_path, monkeypatch, family, pass_tokens, device):
    monkeypatch.setattr(scoring, "pass_tokens", lambda device: pass_tokens)
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    rng = np.random.default_rng(0)
    prompt = random_tokens(rng, 9)
    completions = [random_tokens(rng, length) for length in (1, 300, 2, 17, 1, 5)]
    # A copy, a beginning, a branch, and a branch of that.
    branch = np.concatenate([completions[-1][:2], random_tokens(rng, 4)])
    completions += [completions[-1], completions[-1][:3], branch, np.append(branch[:4], [7, 8])]
    calls = [Call(prompt, tokens, seed) for seed, tokens in enumerate(completions, 2**62)]
    model = loaded(folder, CPU.on(device))

    reference = reference_model(folder)
    results = score_calls(model, calls, sampling(temperature=0.7), "sglang")
    for call, scores in zip(calls, results, strict=True):
        seed, completion = call.seed, call.completion
        logits = reference_logits(reference, prompt, completion)
        chosen = (torch.arange(len(completion)), torch.from_numpy(completion).long())
        positions = chosen[0] + len(prompt) - 1
        noise = token_noise(torch.full_like(positions, seed), positions, VOCABULARY, "sglang")
        noised = logits / 0.7 + noise
        for ours, theirs in [
            (scores.raw_logprobs, logits.log_softmax(1)[chosen]),
            (scores.logprobs, (logits / 0.7).log_softmax(1)[chosen]),
            (scores.margins, noised.amax(1) - noised[chosen]),
        ]:
            np.testing.assert_allclose(ours, theirs.numpy(), atol=5e-4)


def test_the_prompt_is_computed_once(tiny, monkeypatch):
    monkeypatch.setattr(scoring, "pass_tokens", lambda device: 30)
    model, fed, rng = loaded(tiny), [], np.random.default_rng(0)
    embeddings = model.module.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    completions = [np.append(slot, random_tokens(rng, 10)) for slot in range(16)]
    prompt = random_tokens(rng, 50)
    score_calls(model, [Call(prompt, tokens) for tokens in completions])
    assert len(fed) > 1
    assert sum(fed) == 50 + 16 * 10

    fed.clear()
    score_calls(model, [Call(prompt, completions[0])] * 16)
    assert fed == [50 + 10]


@torch.no_grad()
def test_the_repetition_penalty_covers_each_calls_own_tokens(tiny):
    rng, reference = np.random.default_rng(0), reference_model(tiny)
    calls = [Call(random_tokens(rng, 9), random_tokens(rng, length)) for length in (200, 100)]
    results = score_calls(loaded(tiny), calls, sampling(temperature=0.7, repetition_penalty=1.3))
    for call, scores in zip(calls, results, strict=True):
        tokens = torch.from_numpy(np.concatenate((call.prompt, call.completion))).long()
        logits = reference_logits(reference, call.prompt, call.completion)
        for end, (row, ours) in enumerate(zip(logits, scores.penalized_logprobs, strict=True), 9):
            row = RepetitionPenaltyLogitsProcessor(1.3)(tokens[None, :end], row[None])[0]
            assert abs(ours - (row / 0.7).log_softmax(0)[tokens[end]]) < 5e-4
