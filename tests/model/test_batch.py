"""Properties of `PackedBatch`, on random prefix trees."""

import numpy as np
import pytest
import torch

from grail.model import scoring
from grail.model.batch import PackedBatch, runs_within
from grail.model.scoring import score_batch, score_calls
from grail.protocol.episode import Call
from tests.support.models import loaded, reference_logits, reference_model


def random_calls(seed, alphabet=(7, 8, 9)):
    """Several prompts, later turns, duplicates and one-token completions, in no order."""
    rng = np.random.default_rng(seed)

    def tokens(longest):
        return rng.choice(np.array(alphabet, np.int32), rng.integers(1, longest + 1))

    prompts = [tokens(8) for _ in range(3)]
    calls = [Call(prompt, tokens(longest)) for prompt in prompts for longest in (1, 8)]
    for _ in range(12):
        earlier = calls[rng.integers(len(calls))]
        history = np.concatenate((earlier.prompt, earlier.completion))
        next_prompts = [
            earlier.prompt,  # another sample
            np.concatenate((history, tokens(4))),  # a next turn
            history[: rng.integers(1, len(history) + 1)],  # a rewritten history
        ]
        calls.append(Call(next_prompts[rng.integers(3)], tokens(8)))
    calls += calls[::5]
    return [calls[index] for index in rng.permutation(len(calls))]


def whole(call):
    return [*call.prompt.tolist(), *call.completion.tolist()]


@pytest.fixture(scope="module")
def model(tiny):
    return loaded(tiny)


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny)


@pytest.mark.parametrize("feed_last", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_each_beginning_stands_once_and_attends_to_itself_alone(seed, feed_last):
    calls = random_calls(seed, alphabet=(1, 256, 65536))  # their bytes sort in another order
    batch = PackedBatch.pack(calls, feed_last)
    sequences = [whole(call) if feed_last else whole(call)[:-1] for call in calls]
    assert len(batch) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})

    sequence, visible = [], []  # as attention builds them
    for segment in batch.segments:
        sequence = sequence[: segment.position]
        for token in batch.input_ids[len(visible) :][: segment.length].tolist():
            visible.append(sequence := [*sequence, token])
    for fed, path in zip(sequences, batch.paths, strict=True):
        assert batch.position_ids[path].tolist() == list(range(len(fed)))
        assert [visible[place] for place in path] == [fed[: n + 1] for n in range(len(fed))]
    predicted = zip(batch.logits_indices, batch.targets.tolist(), strict=True)
    assert [[*visible[place], target] for place, target in predicted] == [
        whole(call)[: len(call.prompt) + n + 1]
        for call in calls
        for n in range(len(call.completion))
    ]


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_every_calls_logprobs_equal_transformers_own(model, reference, monkeypatch, seed):
    calls = random_calls(seed)
    expected = [
        reference_logits(reference, call.prompt, call.completion)
        .log_softmax(1)
        .gather(1, torch.from_numpy(call.completion).long()[:, None])[:, 0]
        for call in calls
    ]
    for pass_tokens in (4096, 10, 1):
        monkeypatch.setattr(scoring, "pass_tokens", lambda device, most=pass_tokens: most)
        scored = score_calls(model, calls, feed_last=pass_tokens == 10)
        torch.testing.assert_close([s.logprobs for s in scored], expected, atol=5e-4, rtol=0)
    for batch in (PackedBatch.pack(calls), PackedBatch.pack(calls).padded(64)):
        logprobs = score_batch(model, batch, [1] * len(calls)).logprobs
        torch.testing.assert_close(logprobs, torch.cat(expected), atol=5e-4, rtol=0)


@torch.no_grad()
def test_each_call_gets_its_own_hidden_states(model, reference):
    calls = random_calls(0)
    for call, scores in zip(calls, score_calls(model, calls, feed_last=True), strict=True):
        expected = reference.model(torch.tensor([whole(call)])).last_hidden_state[0]
        torch.testing.assert_close(scores.sequence_states, expected, atol=5e-4, rtol=0)
        assert torch.equal(
            scores.predicting_states, scores.sequence_states[len(call.prompt) - 1 : -1]
        )


def test_runs_keep_to_their_budget():
    assert list(runs_within([3, 3, 9, 1, 1], 6)) == [slice(0, 2), slice(2, 3), slice(3, 5)]
