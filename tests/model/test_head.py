import pytest
import torch

from grail.model.head import (
    PLAIN,
    Draws,
    HeadOutput,
    LogitTransform,
    logprobs_and_entropy,
    row_chunks,
)
from grail.protocol.draw import token_noise
from grail.protocol.errors import OutageError
from tests.support.models import DEVICES

TRANSFORMS = [PLAIN, LogitTransform(0.3), LogitTransform(1.5, cap=4)]


def transformed(products, transform):
    scaled = transform.scale * products
    return transform.cap * (scaled / transform.cap).tanh() if transform.cap else scaled


@pytest.mark.parametrize("noise", ["sglang", "vllm"])
@pytest.mark.parametrize("temperature", [0.01, 0.7, 2])
@pytest.mark.parametrize(("spread", "offset"), [(0.01, 0), (0.5, 0), (0.2, 100), (0.2, -100)])
@pytest.mark.parametrize("transform", [PLAIN, LogitTransform(0.7, cap=130)])
def test_a_bf16_head_decides_as_a_full_fp32_one(noise, temperature, spread, offset, transform):
    torch.manual_seed(0)
    head, states = spread * torch.randn(5000, 64), torch.randn(200, 64)
    head[:, 0], states[:, 0] = 1, offset  # shifts all logits to where bf16 is coarse
    head, states = head.bfloat16(), states.bfloat16()
    draws = Draws(torch.randint(2**62, (200,)), torch.arange(200), temperature, noise)
    exact = transformed(states.double() @ head.double().T, transform)
    noised = exact / temperature + token_noise(draws.seeds, draws.positions, 5000, noise)

    output = HeadOutput(head, states, transform)
    drawn, _ = output.draw(draws)
    assert torch.equal(drawn, noised.argmax(1))
    assert not output.margins(drawn, draws).any()
    others = torch.randint(5000, (200,))
    expected = noised.amax(1) - noised.gather(1, others[:, None])[:, 0]
    torch.testing.assert_close(
        output.margins(others, draws), expected.float(), atol=5e-3, rtol=1e-4
    )


def test_logprobs_do_not_carry_the_heads_rounding():
    torch.manual_seed(0)
    head, states = torch.randn(5000, 64).bfloat16(), torch.randn(100, 64).bfloat16()
    exact = (states.float() @ head.float().T).log_softmax(1)
    tokens = exact.exp().multinomial(1)
    ours = HeadOutput(head, states).score(tokens[:, 0], 1, None)["logprobs"]
    rounded = (states @ head.T).float().log_softmax(1).gather(1, tokens)
    assert (ours - exact.gather(1, tokens)[:, 0]).abs().max() < 0.005
    assert (rounded - exact.gather(1, tokens)).abs().max() > 0.05


def test_broken_weights_are_our_own_outage():
    draws = Draws(torch.tensor([1]), torch.tensor([1]), 1, "sglang")
    with pytest.raises(OutageError, match="not finite"):
        HeadOutput(torch.full((200, 8), torch.nan), torch.ones(1, 8)).draw(draws)


@pytest.mark.parametrize("temperature", [0.7, 1])
def test_the_learners_logprobs_are_the_verifiers(temperature):
    torch.manual_seed(0)
    head, states = torch.randn(5000, 64).bfloat16(), torch.randn(300, 64).bfloat16()
    tokens = (states.float() @ head.float().T).softmax(1).multinomial(1)[:, 0]
    tokens[::10] = torch.randint(5000, (30,))  # and some from far down the tail
    learners, _ = logprobs_and_entropy(states, head, tokens, torch.full((300,), temperature))
    verifiers = [
        HeadOutput(head, states[rows]).score(tokens[rows], temperature, None)["logprobs"]
        for rows in row_chunks(states)
    ]
    torch.testing.assert_close(learners, torch.cat(verifiers), atol=1e-5, rtol=1e-6)
    rounded = ((states @ head.T).float() / temperature).log_softmax(1)[range(300), tokens]
    assert (learners - rounded).abs().mean() > 0.01


@pytest.mark.parametrize("weights", [(1, 0), (0, 1), (1, 1)], ids=["logprobs", "entropy", "both"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_learners_gradients_are_autograds(
    monkeypatch, device, dtype, tolerance, weights, transform
):
    monkeypatch.setattr("grail.model.head.chunk_rows", lambda device: 128)  # several, both ways
    torch.manual_seed(0)
    inputs = [torch.randn(300, 32).to(dtype), (0.3 * torch.randn(1500, 32)).to(dtype)]
    targets, temperatures = torch.randint(1500, (300,)), 0.5 + torch.rand(300)
    scales = torch.randn(2, 300)
    *inputs, targets, temperatures, scales = (
        tensor.to(device) for tensor in (*inputs, targets, temperatures, scales)
    )

    def plainly(states, head, targets, temperatures, transform):
        logits = transformed(states.double() @ head.double().T, transform)
        everything = (logits / temperatures[:, None]).log_softmax(1)
        return everything[range(300), targets], -(everything.exp() * everything).sum(1)

    def results(function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        outputs = function(*leaves, targets, temperatures, transform)
        terms = zip(outputs, scales, weights, strict=True)
        loss = sum((output * scale).sum() for output, scale, is_used in terms if is_used)
        return [tensor.double() for tensor in (*outputs, *torch.autograd.grad(loss, leaves))]

    for ours, expected in zip(results(logprobs_and_entropy), results(plainly), strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()
