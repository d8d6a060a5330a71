"""Hand-worked cases."""

import math

import pytest
import torch

from grail.rl.advantages import WITHIN_GROUP, estimate
from grail.rl.losses import LOSSES, adapted_kl_coef, kl_to_reference
from tests.support.records import vectors
from tests.support.training import group

# One token with advantage +1 and ratio 1.25, then three with -1 and ratios 0.5, 1 and 8.
LOGPROBS = [-1.0, -2.0, -0.5, -0.25]
RATIOS = [1.25, 0.5, 1, 8]
MEAN = 4 ** (1 / 3)  # the second sequence's geometric mean


def loss_and_gradient(name, ratios=RATIOS, lengths=(1, 3)):
    logprobs = torch.tensor(LOGPROBS, dtype=torch.float64, requires_grad=True)
    sampled = logprobs.detach() - torch.tensor(ratios, dtype=torch.float64).log()
    episodes, loss = torch.tensor([0, 1, 1, 1]), LOSSES[name]
    losses, clipped = loss.per_token(logprobs, sampled, torch.tensor([1, -1, -1, -1]), episodes)
    weights = torch.tensor(loss.weights(lengths, 10) if lengths else [0, 0])[episodes]
    total = (weights * losses).sum()
    total.backward()
    return total.item(), logprobs.grad.tolist(), clipped.tolist()


@pytest.mark.parametrize(
    ("name", "loss", "gradient", "clipped"),
    [
        ("cispo", (1.25 - 1 - 0.5 - 1.25) / 4, [-1.25 / 4, 0.5 / 4, 1 / 4, 5 / 4], [0, 0, 0, 1]),
        ("grpo", (-1.2 + 9.8 / 3) / 2, [0, 0, 1 / 6, 8 / 6], [1, 1, 0, 0]),
        ("bnpo", (-1.2 + 9.8) / 4, [0, 0, 1 / 4, 8 / 4], [1, 1, 0, 0]),
        ("dr_grpo", (-1.2 + 9.8) / 20, [0, 0, 1 / 20, 8 / 20], [1, 1, 0, 0]),
        ("dapo", (-1.25 + 9.8) / 4, [-1.25 / 4, 0, 1 / 4, 8 / 4], [0, 1, 0, 0]),
        ("gspo", (-1.0004 + MEAN) / 2, [0, MEAN / 6, MEAN / 6, MEAN / 6], [1, 0, 0, 0]),
    ],
)
def test_each_loss_and_its_gradient(name, loss, gradient, clipped):
    assert loss_and_gradient(name) == (pytest.approx(loss), pytest.approx(gradient), clipped)


@pytest.mark.parametrize("name", LOSSES)
def test_an_all_masked_batch_gives_zeros_whatever_its_ratios(name):
    assert loss_and_gradient(name, [0, math.inf, math.inf, 1], lengths=())[:2] == (0, [0] * 4)
    assert LOSSES[name].weights([], 10) == []


def test_the_kl_and_its_gradient():
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    kl = kl_to_reference(logprobs, torch.tensor([-1, -1 + math.log(2)]))
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([0, 1 - math.log(2)])
    assert logprobs.grad.tolist() == pytest.approx([0, -1])


def test_the_kl_coefficient_adapts_within_bounds():
    cases = [(0.02, 0.05), (0.02, 0.04), (0.03, 0.03), (0.19, 1), (0.001, 0), (0.5, 1)]
    adapted = [adapted_kl_coef(coef, kl, 0.04) for coef, kl in cases]
    assert adapted == pytest.approx([0.03, 0.02, 0.02, 0.2, 0.001, 0.5])


@pytest.mark.parametrize("name", WITHIN_GROUP)
def test_advantages_are_the_public_networks(name):
    for case in vectors("v5/advantages.json")["cases"]:
        assert WITHIN_GROUP[name](case["rewards"]) == pytest.approx(case[name], abs=1e-7)


def test_rae_reads_its_baselines_before_it_updates_them():
    baselines = {"a/assistant": 0.5}
    batch = [group(env="a"), group(env="a", rewards=[1.0, 2.0]), group(env="a", role="critic")]
    assert estimate("rae", batch, baselines) == [[-0.5, 0.5], [0.5, 1.5], [0, 1]]
    assert baselines == pytest.approx({"a/assistant": 0.525, "a/critic": 0.025})
