"""Each family against stock `transformers`: scores, gradients, generation and new weights."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model import scoring
from grail.model.batch import PackedBatch
from grail.model.language_model import LanguageModel, StreamedModel
from grail.model.scoring import score_batch, score_calls
from grail.model.stored import StoredWeights
from grail.protocol.episode import Call
from tests.support.families import FAMILIES, WINDOW, write_family
from tests.support.models import (
    CPU,
    CPU_BF16,
    DEVICES,
    STOPS,
    loaded,
    random_tokens,
    reference_logits,
    reference_model,
)
from tests.support.records import sampling


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp(request.param), request.param)


def tree(seed, size=7):
    """Calls that each leave an earlier one anywhere, or go on from its end, as later turns do."""
    rng = np.random.default_rng(seed)
    calls = [Call(random_tokens(rng, 2 * WINDOW), random_tokens(rng, 2 * WINDOW))]
    calls += [Call(calls[0].prompt, np.append(calls[0].completion[:n], [n, 7])) for n in (0, 1, 2)]
    while len(calls) < size:
        earlier = calls[rng.integers(len(calls))]
        tokens = np.concatenate((earlier.prompt, earlier.completion))
        shared = tokens[: rng.choice([0, len(tokens), *rng.integers(len(tokens), size=3)])]
        prompt = np.concatenate((shared, random_tokens(rng, rng.integers(1, 20))))
        calls.append(Call(prompt, random_tokens(rng, rng.integers(1, 30))))
    return calls


def stock_logprobs(model, calls):
    rows = [reference_logits(model, call.prompt, call.completion) for call in calls]
    targets = np.concatenate([call.completion for call in calls])
    return torch.cat(rows).log_softmax(1)[range(len(targets)), targets]


def logprobs(model, calls):
    return torch.cat([scores.logprobs for scores in score_calls(model, calls)])


@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_and_gradients_equal_transformers_own(folder, device, monkeypatch):
    calls, stock = tree(seed=1), reference_model(folder)
    expected = stock_logprobs(stock, calls)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (weights * expected).mean().backward()

    model = LanguageModel(CPU.on(device), may_upcast=False)
    model.load(folder)
    model.module.requires_grad_(True)
    ours = score_batch(model, PackedBatch.pack(calls), [1] * len(calls)).logprobs.cpu()
    (weights * ours).mean().backward()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    for name, parameter in stock.named_parameters():
        found, right = model.module.get_parameter(name).grad.cpu(), parameter.grad
        assert (found - right).norm() <= 1e-4 * right.norm() + 1e-8, name

    monkeypatch.setattr(scoring, "pass_tokens", lambda device: 20)
    in_passes = logprobs(loaded(folder, CPU.on(device)), calls)
    torch.testing.assert_close(in_passes, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_the_engine_draws_what_the_verifier_replays(folder, device):
    model, rng = loaded(folder, CPU.on(device)), np.random.default_rng(0)
    settings = sampling(max_tokens=2 * WINDOW, temperature=1.5)
    prompts = [random_tokens(rng, length) for length in (1, 5, 2 * WINDOW)]
    params = SamplingParams(settings, frozenset(STOPS))
    groups = generate_tokens(TorchEngine(model, 2), [(p, range(4)) for p in prompts], params)
    pairs = zip(prompts, groups, strict=True)
    calls = [Call(p, tokens, n) for p, group in pairs for n, tokens in enumerate(group)]
    assert (
        min(len(c.completion) for c in calls) < 2 * WINDOW == max(len(c.completion) for c in calls)
    )
    assert max(s.margins.max() for s in score_calls(model, calls, settings, "sglang")) < 1e-4


def test_a_residual_stream_in_fp32_trains_with_a_bf16_head(tmp_path):
    folder, calls = write_family(tmp_path, "mamba2"), tree(seed=1, size=4)
    stock, model = reference_model(folder), LanguageModel(CPU_BF16, may_upcast=False)
    stock_logprobs(stock, calls).mean().backward()
    model.load(folder)
    model.module.requires_grad_(True)
    score_batch(model, PackedBatch.pack(calls), [1] * len(calls)).logprobs.mean().backward()
    right = stock.lm_head.weight.grad
    assert (model.head.grad - right).norm() < 0.1 * right.norm()


def test_new_weights_are_swapped_in_streamed_and_stored_as_they_were(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: tensor.roll(1, 0) for name, tensor in tensors.items()}
    other = shutil.copytree(folder, tmp_path / "other")
    save_file(changed, other / "model.safetensors", metadata={"format": "pt"})

    model, fresh = loaded(folder, CPU_BF16), loaded(other, CPU_BF16)
    module, stored = model.module, StoredWeights(folder, model.module)
    assert model.holds(folder) and not model.holds(other)
    model.load(other)
    assert model.module is module
    torch.testing.assert_close(module.state_dict(), fresh.module.state_dict(), atol=0, rtol=0)

    written = stored.layout().stored({name: p.bfloat16() for name, p in module.named_parameters()})
    untrained = {name: t for name, t in tensors.items() if "correction_bias" in name}
    torch.testing.assert_close(written, changed | untrained, atol=0, rtol=0)

    streamed, calls = StreamedModel(), tree(seed=2, size=5)
    streamed.load(other)
    expected = logprobs(loaded(other), calls)
    torch.testing.assert_close(logprobs(streamed, calls), expected, atol=1e-4, rtol=0)
    assert (logprobs(model, calls) - expected).abs().median() < 0.1
