import math
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from grail.bench.train import logits_peak
from grail.model.head import chunk_rows
from grail.protocol.episode import Episode
from grail.protocol.errors import ConfigError
from grail.rl.losses import LOSSES
from grail.rl.packing import balance, pack
from tests.support.models import (
    CPU_BF16,
    reference_logits,
    reference_model,
    write_tiny_model,
)
from tests.support.training import buffered, call, learner, scored, scored_group

ADVANTAGES = [[1, -1], [0.5, -2, 1]]


def batch_of(folder, skew=0.3):
    return [scored_group(folder, (1, 3), 0, skew), scored_group(folder, (300, 1, 9), 1, skew)]


def gradient(learner, batch, kl_coef=0):
    learner.accumulate(batch, ADVANTAGES, kl_coef)
    return learner.optimizer.gradients()


@pytest.mark.parametrize(("tied", "shares"), [(False, False), (True, False), (True, True)])
def test_the_gradient_is_that_of_a_plain_forward_pass(tmp_path, tied, shares):
    folder = write_tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    other = write_tiny_model(tmp_path / "reference", seed=1)
    batch, plain, frozen = batch_of(folder, skew=0), reference_model(folder), reference_model(other)
    if shares:  # both groups have one prompt, and the completions branch off each other
        prompt, long = batch[1].group.calls[0].prompt, batch[1].group.calls[0].completion.tolist()
        batch = [
            scored(folder, prompt, [long[:1], long[:3]]),
            scored(folder, prompt, [long, [9], [*long[:2], 9, 9, *long[4:9]]]),
        ]
    for each, advantages in zip(batch, ADVANTAGES, strict=True):
        for own, advantage in zip(each.group.calls, advantages, strict=True):
            tokens = own.completion
            ours, theirs = (
                (reference_logits(m, own.prompt, tokens) / 0.6).log_softmax(1)
                for m in (plain, frozen)
            )
            gap = (theirs.detach() - ours)[range(len(tokens)), tokens]
            policy = -advantage * ours[range(len(tokens)), tokens]
            entropy = -(ours.exp() * ours).sum(1)
            ((policy + 1e-4 * (gap.exp() - gap - 1) - 0.3 * entropy).sum() / 314).backward()

    found = gradient(learner(folder, reference=other, trainer_entropy_coef=0.3), batch, 1e-4)
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("objective", LOSSES)
def test_the_gradient_does_not_depend_on_how_the_step_is_cut(tiny, objective):
    """With a budget of 1, each completion has a pass and a prompt of its own."""
    batch = batch_of(tiny)
    whole = gradient(learner(tiny, trainer_objective=objective), batch)
    assert all(tensor.any() for tensor in whole.values())
    for changes in (
        {"trainer_micro_batch_tokens": 1},
        {"trainer_micro_batch_tokens": 25},
        {"trainer_activation_checkpointing": True, "trainer_cpu_offload": True},
    ):
        cut = gradient(learner(tiny, trainer_objective=objective, **changes), batch)
        torch.testing.assert_close(cut, whole, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("objective", ["cispo", "dapo", "bnpo"])
@pytest.mark.parametrize("budget", [1, 300])
def test_an_episode_of_two_calls_has_the_gradient_of_its_calls_one_by_one(tiny, objective, budget):
    """One call continues the first, and one has another prompt. These losses weigh tokens alike."""
    first, continued, rewritten, alone = calls = [
        scored(tiny, prompt, [completion], skew=0.1).group.calls[0]
        for prompt, completion in (
            ([7, 8], [9, 10]),
            ([7, 8, 9, 10, 11], [12, 13, 14]),
            ([20, 21, 22], [23]),
            ([7, 30], [31, 32]),
        )
    ]
    episodes = [Episode((first, continued)), Episode((alone, rewritten))]
    found, expected = (
        learner(tiny, trainer_objective=objective, trainer_micro_batch_tokens=budget)
        for _ in range(2)
    )
    found.accumulate([buffered(episodes)], [[1, -2]], 0)
    expected.accumulate([buffered([Episode((c,))]) for c in calls], [[1], [1], [-2], [-2]], 0)
    assert all(tensor.any() for tensor in expected.optimizer.gradients().values())
    torch.testing.assert_close(
        found.optimizer.gradients(), expected.optimizer.gradients(), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("objective", LOSSES)
def test_an_episode_counts_once_however_many_calls_its_tokens_came_in(tiny, objective):
    [whole, other] = scored(tiny, [7, 8], [[9, 10, 11, 12], [13]], skew=1e-4).group.episodes
    first = replace(whole.call, completion=whole.call.completion[:1])
    second = replace(call([7, 8, 9], [10, 11, 12]), logprobs=whole.call.logprobs[1:])
    split = Episode((replace(first, logprobs=whole.call.logprobs[:1]), second))
    one, two = (learner(tiny, trainer_objective=objective) for _ in range(2))
    one.accumulate([buffered([whole, other])], [[1, -1]], 0)
    two.accumulate([buffered([split, other])], [[1, -1]], 0)
    torch.testing.assert_close(two.optimizer.gradients(), one.optimizer.gradients())


def test_compiled_layers_see_one_shape_and_give_the_same_gradient(tiny, monkeypatch):
    shapes, compile_ = set(), torch.compile

    def backend(graph, inputs):
        shapes.update(tuple(x.shape) for x in inputs if x.dim() == 3)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend=backend, **options)
    )
    batch, settings = batch_of(tiny), {"trainer_micro_batch_tokens": 310}
    compiled = gradient(learner(tiny, trainer_compile=True, **settings), batch)
    torch.testing.assert_close(
        compiled, gradient(learner(tiny, **settings), batch), atol=1e-5, rtol=1e-3
    )
    assert shapes == {(1, 310, 64)}


@pytest.mark.parametrize("setting", ["trainer_liger", "trainer_flash_attention_4"])
def test_a_gpu_kernel_on_a_cpu_is_refused(tiny, setting):
    with pytest.raises(ConfigError, match=f"GRAIL_{setting.upper()} needs a GPU"):
        learner(tiny, **{setting: True})


def test_unchanged_weights_give_a_ratio_of_one_at_temperature_0_6(smol):
    metrics, _ = learner(smol).accumulate([scored_group(smol, (1, 3, 20))], [[1, -1, 0]], 0)
    assert metrics["mean_ratio"] == pytest.approx(1, abs=1e-3) and metrics["mismatch"] < 1e-3


@pytest.mark.parametrize("objective", LOSSES)
def test_groups_of_its_own_weights_need_no_logprobs(tiny, objective):
    ours, batch = learner(tiny, trainer_objective=objective), batch_of(tiny, skew=0)
    expected = {name: found.clone() for name, found in gradient(ours, batch).items()}
    bare = [
        buffered(replace(e, calls=(replace(e.call, logprobs=None),)) for e in each.group.episodes)
        for each in batch
    ]
    torch.testing.assert_close(gradient(ours, bare), expected, atol=1e-4, rtol=1e-3)
    metrics = ours.step(bare, ADVANTAGES, 0, 0).metrics
    assert (metrics["mismatch"], metrics["mean_ratio"], metrics["clipped_share"]) == (0, 1, 0)
    with pytest.raises(ValueError, match="other weights drew must be scored"):
        ours.step(bare, ADVANTAGES, 1, 0)


def test_a_step_is_adamws_on_the_clipped_gradient(tiny):
    ours, plain, batch = learner(tiny, trainer_lr=1e-3), reference_model(tiny), batch_of(tiny)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1)
    for step in range(2):
        before = torch.cat([w.detach().bfloat16().ravel() for w in plain.parameters()])
        for name, found in gradient(ours, batch).items():
            plain.get_parameter(name).grad = found.clone()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        after = torch.cat([w.detach().bfloat16().ravel() for w in plain.parameters()])
        metrics = ours.step(batch, ADVANTAGES, step, 0).metrics
        assert metrics["gradient_norm"] == pytest.approx(norm.item()) and norm > 0.5
        assert metrics["changed_share"] == pytest.approx((before != after).numpy().mean(), abs=1e-3)
    torch.testing.assert_close(ours.model.masters, dict(plain.named_parameters()))


def test_steps_too_small_for_bf16_add_up(tiny, tmp_path):
    ours, batch = learner(tiny, CPU_BF16, trainer_lr=1e-4), [scored_group(tiny, (1, 3, 30))]
    start = load_file(tiny / "model.safetensors")["model.norm.weight"]
    changed = []
    for step in range(50):
        ours.step(batch, [[1, -1, 1]], step, 0)
        ours.save_weights(tmp_path / "out")
        changed.append(bool((load_file(tmp_path / "out")["model.norm.weight"] != start).any()))
    assert not changed[0] and changed[-1]


def test_a_non_finite_gradient_or_an_empty_batch_changes_nothing(tiny):
    ours, batch = learner(tiny), batch_of(tiny)
    assert not ours.step(batch, [[math.nan, 1], [0, 0, 1]], 0, 0).applied
    assert all(map(math.isfinite, ours.step([], [], 0, 0).metrics.values()))
    torch.testing.assert_close(ours.model.module.state_dict(), reference_model(tiny).state_dict())
    assert ours.step(batch, ADVANTAGES, 0, 0).applied


def test_logits_take_no_more_memory_for_a_longer_sequence():
    head = torch.ones(1000, 8)
    rows = chunk_rows(head.device)
    assert 0 < logits_peak(head, 2 * rows) == logits_peak(head, 16 * rows)


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_token_the_budget_and_the_balance(seed):
    rng, groups = random.Random(seed), []
    for _ in range(rng.randint(1, 9)):
        prompt = [1] * rng.randint(1, 30)
        calls = (call(prompt, [rng.randrange(99)] * rng.randint(1, 40)) for _ in range(16))
        groups.append(buffered(Episode((each,)) for each in calls))
    shares = balance(groups, [[0] * 16] * len(groups), 100, 3)
    batches = [micro.batch for share in shares for micro in pack(share, [1] * 999, 100)]
    assert sorted(token for batch in batches for token in batch.targets) == sorted(
        token for entry in groups for each in entry.group.calls for token in each.completion
    )
    loads = [sum(chunk.size for chunk in share) for share in shares]
    assert max(map(len, batches)) <= 100 and max(loads) - min(loads) <= 100


def test_what_episodes_share_counts_once_against_the_budget():
    entry = buffered(Episode((call([1] * 10, [2] * 20 + [n, 3]),)) for n in range(16))
    [share] = balance([entry], [[0] * 16], 46, 1)
    assert [len(micro.batch) for micro in pack(share, [1] * 16, 46)] == [10 + 20 + 16]
