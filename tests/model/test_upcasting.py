import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from grail.model import upcasting
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_calls
from grail.protocol.episode import Call
from tests.support.models import (
    CPU,
    CPU_BF16,
    loaded,
    random_tokens,
    reference_logits,
    reference_model,
    write_tiny_model,
)


@pytest.mark.parametrize("rows", [1, 128, 129])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_in_blocks_is_the_fp32_product(monkeypatch, rows, dtype):
    monkeypatch.setattr(upcasting, "_BLOCK_WEIGHTS", 1000)
    monkeypatch.setattr(upcasting, "emulates_bfloat16", lambda device: True)
    torch.manual_seed(0)
    states, weight = torch.randn(rows, 24).to(dtype), torch.randn(150, 24).bfloat16()
    expected = (states.float() @ weight.float().T).to(dtype)
    torch.testing.assert_close(upcasting.product(states, weight), expected)


def test_bf16_scores_are_alike_whether_or_not_the_cpu_has_bf16(tmp_path, monkeypatch):
    folder, rng = write_tiny_model(tmp_path, "qwen2"), np.random.default_rng(0)
    prompt, completion, scores = random_tokens(rng, 9), random_tokens(rng, 30), []
    for emulates in (False, True):
        monkeypatch.setattr(upcasting, "emulates_bfloat16", lambda device, e=emulates: e)
        scores += score_calls(loaded(folder, CPU_BF16), [Call(prompt, completion)])
    assert scores[1].hidden_states.dtype == torch.bfloat16
    np.testing.assert_allclose(scores[0].logprobs, scores[1].logprobs, atol=0.15)


@pytest.mark.parametrize("family", ["starcoder2", "apertus"])
def test_norms_and_activations_with_weights_compute_in_fp32_too(tmp_path, family):
    model, rng = LanguageModel(CPU), np.random.default_rng(0)
    call = Call(random_tokens(rng, 9), random_tokens(rng, 30))
    for seed in (0, 1):  # built, and then swapped
        folder = write_tiny_model(tmp_path / str(seed), family, seed, pad_token_id=None)
        model.load(folder)
        assert model.head.dtype == torch.bfloat16 and model.holds(folder)
        logits = reference_logits(reference_model(folder), call.prompt, call.completion)
        expected = logits.log_softmax(1)[range(30), call.completion]
        found = score_calls(model, [call])[0].logprobs
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_weights_stay_bf16_only_while_their_files_are(tiny, tmp_path):
    model = loaded(tiny)
    assert model.head.dtype == torch.bfloat16
    file = write_tiny_model(tmp_path) / "model.safetensors"
    finer = {name: tensor.float() + 1e-5 for name, tensor in load_file(file).items()}
    save_file(finer, file, metadata={"format": "pt"})
    model.load(tmp_path)
    assert torch.equal(model.head, finer["lm_head.weight"])
