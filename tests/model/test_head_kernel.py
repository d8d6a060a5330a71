"""The Triton kernels against their definition: on a GPU if there is one, or in the interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from grail.model import head
from grail.model.head import (
    PLAIN,
    Draws,
    FusedHeadOutput,
    HeadOutput,
    LogitTransform,
    logprobs_and_entropy,
)
from grail.protocol.draw import token_noise

kernels = pytest.importorskip("grail.model.head_kernel", reason="needs the triton extra")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = 512 if DEVICE == "cuda" else 6
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's hashes wrap around
    *([pytest.mark.gpu] if DEVICE == "cuda" else []),
]


def case(vocabulary, noise, spread=3.0, offset=0.0):
    torch.manual_seed(0)
    logits = spread * torch.randn(ROWS, vocabulary, device=DEVICE) + offset
    seeds = torch.randint(2**63 - 1, (ROWS,), device=DEVICE)
    positions = torch.randint(40_000, (ROWS,), device=DEVICE)
    return logits, (seeds, positions, noise), token_noise(seeds, positions, vocabulary, noise)


def assert_equals_the_definition(logits, tokens, temperature, draws, gumbel):
    temperatures = torch.full_like(tokens, temperature, dtype=torch.float64)
    ours, rows = kernels.score_rows(logits, tokens, temperatures, draws), range(len(tokens))
    tempered = logits.double() / temperature
    noised, everything = tempered + gumbel, tempered.log_softmax(1)
    assert torch.equal(ours.drawn.long(), noised.argmax(1))
    margins = noised.amax(1) - noised[rows, tokens]
    torch.testing.assert_close(ours.margins.double(), margins, rtol=1e-6, atol=1e-11)
    for found, expected in [
        (ours.raw_logprobs, logits.double().log_softmax(1)[rows, tokens]),
        (ours.logprobs, everything[rows, tokens]),
        (ours.log_normalizers, tempered.logsumexp(1)),
        (ours.entropy, torch.special.entr(everything.exp()).sum(1)),
    ]:
        torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=1e-5)
    return ours


@pytest.mark.parametrize("noise", ["sglang", "vllm"])
@pytest.mark.parametrize("vocabulary", [49_152, 151_936])
def test_near_ties_are_decided_as_float64_does(vocabulary, noise):
    logits, draws, gumbel = case(vocabulary, noise)
    best, winners = (logits.double() / 0.7 + gumbel).max(1)
    # Eight rivals come as near to the winner as fp32 logits can, from above or below.
    rivals = torch.randint(vocabulary, (ROWS, 8), device=DEVICE)
    logits.scatter_(1, rivals, ((best[:, None] - gumbel.gather(1, rivals)) * 0.7).float())
    tokens = torch.where(torch.arange(ROWS, device=DEVICE) % 2 == 0, winners, rivals[:, 0])
    ours = assert_equals_the_definition(logits, tokens, 0.7, draws, gumbel)
    assert 0 < ours.margins.max() < 1e-5


@pytest.mark.parametrize("noise", ["sglang", "vllm"])
@pytest.mark.parametrize(
    ("temperature", "spread", "offset"), [(0.01, 1, 100), (1, 0, 0), (2, 20, -100), (1, 3, 0)]
)
def test_any_token_is_scored_at_any_temperature(noise, temperature, spread, offset):
    logits, draws, gumbel = case(5000, noise, spread, offset)
    tokens = torch.randint(2500, 5000, (ROWS,), device=DEVICE)
    logits[0, :2500] = -torch.inf
    assert_equals_the_definition(logits, tokens, temperature, draws, gumbel)


def test_an_exact_tie_goes_to_the_lowest_id():
    logits, draws, gumbel = case(5000, "sglang")
    logits[:, [4500, 2100, 2200]] = 2.0**70  # which swallows all noise
    tokens = torch.full((ROWS,), 4500, device=DEVICE)
    assert (logits.double() + gumbel).argmax(1).eq(2100).all()
    assert kernels.score_rows(logits, tokens, torch.ones_like(tokens), draws).drawn.eq(2100).all()


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_has_no_draw_and_no_logprob(broken):
    logits, draws, _ = case(5000, "sglang")
    logits[1, 4000], tokens = broken, torch.zeros(ROWS, dtype=torch.int64, device=DEVICE)
    ours = kernels.score_rows(logits, tokens, torch.ones_like(tokens), draws)
    assert (ours.drawn < 0).nonzero().tolist() == ours.logprobs.isnan().nonzero().tolist() == [[1]]


@pytest.mark.parametrize("transform", [PLAIN, LogitTransform(1.5, cap=9)])
def test_both_heads_give_the_same(transform):
    torch.manual_seed(0)
    inputs = torch.randn(3000, 16), torch.randn(8, 16), torch.randint(3000, (8,))
    seeds, seen = torch.randint(2**62, (8,)), torch.rand(8, 3000) < 0.3

    def results(kind, device):
        weight, states, tokens = (tensor.to(device) for tensor in inputs)
        output = kind(weight, states, transform)
        draws = Draws(seeds.to(device), torch.arange(8, device=device), 0.7, "vllm")
        return output.score(tokens, 0.7, draws) | {
            "sample": output.sample(draws),
            "unseeded": output.score(tokens, 1, None),
            "penalized": output.penalized(tokens, 0.7, seen.to(device), 1.3),
        }

    fused, plain = results(FusedHeadOutput, DEVICE), results(HeadOutput, "cpu")
    torch.testing.assert_close(fused, plain, check_device=False, atol=1e-4, rtol=0)


@pytest.mark.parametrize("transform", [PLAIN, LogitTransform(1.5, cap=9)])
def test_both_heads_give_the_same_gradients(monkeypatch, transform):
    monkeypatch.setattr(head, "chunk_rows", lambda device: 6)
    torch.manual_seed(0)
    inputs = torch.randn(8, 16), torch.randn(3000, 16), 0.5 + torch.rand(8), torch.randn(2, 8)
    targets = torch.tensor([0, 2999, 2175, 2176, 2047, 2048, 5, 5])  # at the slices' edges

    def results(kind, device):
        monkeypatch.setattr(head, "head_output", kind)
        *leaves, temperatures, scales = (tensor.to(device, copy=True) for tensor in inputs)
        leaves = [leaf.requires_grad_() for leaf in leaves]
        outputs = torch.stack(
            logprobs_and_entropy(*leaves, targets.to(device), temperatures, transform)
        )
        return outputs, torch.autograd.grad((outputs * scales).sum(), leaves)

    fused, plain = results(FusedHeadOutput, DEVICE), results(HeadOutput, "cpu")
    torch.testing.assert_close(fused, plain, check_device=False, atol=1e-4, rtol=0)


COMPILE = """
import sys
import triton
from triton.backends.compiler import GPUTarget
from grail.model.head_kernel import BLOCK, WARPS, gradient_kernel, score_kernel

score = "*fp32 *i64 *fp64 *i64 *i64 *fp32 constexpr constexpr constexpr"
for kernel, types, constants in [
    *((score_kernel, score, {"vocabulary": 151_936, "noise": n}) for n in ("sglang", "vllm", None)),
    (gradient_kernel, "*fp32 *i64 *fp32 *bf16 i32 constexpr", {}),
]:
    signature = dict(zip(kernel.arg_names, types.split(), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants | {"block": BLOCK})
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(source, target, {"num_warps": WARPS})
    print(compiled.asm["cubin"][:4].hex(), f".target sm_{sys.argv[1]}" in compiled.asm["ptx"])
"""


@pytest.mark.parametrize("architecture", ["80", "90", "100"])
@pytest.mark.slow
def test_the_kernels_compile(tmp_path, architecture):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE, architecture]
    printed = subprocess.check_output(command, env=env, text=True, timeout=300)
    assert printed.splitlines() == ["7f454c46 True"] * 4  # ELF files
