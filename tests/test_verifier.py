import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from grail.cli.settings import LocalnetSettings
from grail.envs.base import Grade
from grail.generate.rollouts import GroupRequest, generate_groups, grade_group
from grail.generate.torch_engine import TorchEngine
from grail.miner.prover import prove
from grail.model.scoring import score_calls
from grail.network.wallet import write_hotkey
from grail.proof import proof_for
from grail.proof.v6 import ProofV6
from grail.protocol.draw import noise_keys, row_states, token_states
from grail.protocol.episode import Call, Episode, Group
from grail.protocol.revision import Tally, revision_for
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome, Verdict
from grail.submissions.writer import sign_group
from grail.trainer.run import Run
from grail.verifier import Verifier, check_reward
from tests.support.models import CPU, CPU_BF16, STOPS, VOCABULARY, loaded, write_tiny_model
from tests.support.net import with_episode
from tests.support.records import policy


class Bench:
    """One miner's first group, and the means to forge and verify it."""

    def __init__(self, folder, wallets, device=CPU):
        self.model = loaded(folder, device)
        settings = LocalnetSettings(train_model_id=str(folder), gen_max_tokens=24)
        self.task = Run.of(settings).task(folder)
        self.hotkey = write_hotkey(wallets, "w", "h", b"h" * 32)
        self.assignment = Assignment(self.hotkey.address, 30, b"r", "c", "sglang")
        self.request = GroupRequest.assigned(self.task, self.assignment, 0, 16)
        self.completions = self.generated(self.request)
        self.honest = self.proved(self.completions)

    def generated(self, request):
        [(_, group)] = generate_groups(TorchEngine(self.model, 1), self.task, [request])
        return [call.completion for call in group.calls]

    def proved(self, completions, model=None, request=None):
        request = request or self.request
        calls = [Call(request.prompt.tokens, tokens) for tokens in completions]
        evidence = prove(model or self.model, ProofV6(), calls, self.assignment)
        episodes = (Episode((c,), evidence=e) for c, e in zip(calls, evidence, strict=True))
        return grade_group(self.task, request.prompt, Group(request.number, tuple(episodes)))

    def signed(self, group):
        return sign_group(self.hotkey, ProofV6(), self.assignment, group)

    def verify(self, group, slots=range(16), model=None, sign=True):
        proof = proof_for(self.task.policy, self.task.tokenizer.stop_ids)
        verifier = Verifier(model or self.model, proof, self.task)
        return verifier.verify(
            self.assignment, self.signed(group) if sign else group, slots, b"challenge"
        )

    def verdicts(self, *arguments, **options):
        return [result.verdict for result in self.verify(*arguments, **options)]

    def long_slot(self):
        return next(n for n, tokens in enumerate(self.completions) if len(tokens) == 24)


@pytest.fixture(scope="module")
def bench(tiny, tmp_path_factory):
    return Bench(tiny, tmp_path_factory.mktemp("wallets"))


def checks_of(verdict):
    return {breach.check: breach.conclusive for breach in verdict.breaches}


def test_honest_rollouts_are_accepted_in_the_order_asked(bench):
    verdicts = bench.verdicts(bench.honest, [9, 2, 5])
    assert [(v.slot, v.outcome) for v in verdicts] == [(n, Outcome.ACCEPTED) for n in (9, 2, 5)]


def test_a_real_model_mined_in_bf16_verifies_in_fp32_and_another_seed_does_not(smol, tmp_path):
    bench, verifier = Bench(smol, tmp_path, CPU_BF16), loaded(smol)
    assert not any(v.breaches for v in bench.verdicts(bench.honest, model=verifier))
    reseeded = bench.proved(bench.completions[::-1])
    found = [set(checks_of(v)) for v in bench.verdicts(reseeded, model=verifier)]
    assert found.count({"draw"}) >= 14


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda e: {"reward": e.reward + 0.01}, {"reward": False}),
        (lambda e: {"reward": float("nan")}, {"reward": False}),
        (lambda e: {"logprobs": e.evidence.logprobs + 0.2}, {"logprobs": False}),
        (lambda e: {"logprobs": e.evidence.logprobs * np.nan}, {"logprobs": False}),
        (lambda e: {"sketch": bytes(len(e.evidence.sketch))}, {"sketch": True}),
        (lambda e: {"completion": e.call.completion[:-1]}, {"termination": True}),
        (
            lambda e: {"completion": np.append(e.call.completion, np.int32(0))},
            {"termination": True},
        ),
        (
            lambda e: {"completion": np.insert(e.call.completion[1:], 3, STOPS[4])},
            {"termination": True},
        ),
        (
            lambda e: {"completion": np.insert(e.call.completion[1:], 3, VOCABULARY)},
            {"tokens": True},
        ),
        (lambda e: {"completion": np.insert(e.call.completion[1:], 3, -1)}, {"tokens": True}),
    ],
)
def test_each_false_claim_fails_its_own_check_and_no_other_slot(bench, change, expected):
    slot = bench.long_slot()
    forged = with_episode(bench.honest, slot, **change(bench.honest.episodes[slot]))
    found = {v.slot: checks_of(v) for v in bench.verdicts(forged) if v.outcome != Outcome.ACCEPTED}
    assert found == {slot: expected}


def test_a_signature_covers_every_claim_and_the_slot(bench):
    signed = bench.signed(bench.honest)
    first = signed.episodes[0].evidence
    for group in [
        with_episode(signed, 0, reward=0.5),
        with_episode(signed, 0, logprobs=first.logprobs + 1e-3),
        with_episode(signed, 0, sketch=first.sketch[::-1]),
        replace(signed, episodes=signed.episodes[::-1]),
    ]:
        assert checks_of(bench.verdicts(group, [0], sign=False)[0]) == {"signature": True}


def test_another_problem_fails_the_prompt(bench):
    assert checks_of(bench.verdicts(replace(bench.honest, number=1), [0])[0]) == {"prompt": True}


def test_tokens_of_another_seed_fail_the_draw_alone(bench):
    group = bench.proved(bench.generated(replace(bench.request, seeds=range(16))))
    assert all(set(checks_of(verdict)) == {"draw"} for verdict in bench.verdicts(group))


def test_a_forged_stop_is_found_at_its_position(bench):
    slot = bench.long_slot()
    completions = list(bench.completions)
    completions[slot] = np.append(completions[slot][:10], np.int32(STOPS[0]))
    [breach] = bench.verdicts(bench.proved(completions), [slot])[0].breaches
    assert (breach.check, breach.position) == ("draw", 10)
    assert breach.value > breach.limit


def test_proofs_by_another_model_fail_sketch_and_logprobs(bench, tmp_path):
    group = bench.proved(bench.completions, loaded(write_tiny_model(tmp_path, seed=1)))
    verdict = bench.verdicts(group, [bench.long_slot()])[0]
    assert checks_of(verdict) == {"sketch": True, "logprobs": False}


def test_a_seeded_stop_of_probability_one_in_a_million_is_accepted(smol, tmp_path, monkeypatch):
    """The search finds a seed under which a real model's draw is such a stop, as chance will."""
    bench = Bench(smol, tmp_path, CPU_BF16)
    [stop], prompt, auditor = bench.task.tokenizer.stop_ids, bench.request.prompt, loaded(smol)
    tokens, position = np.array([stop], np.int32), len(prompt.tokens) - 1
    [scores] = score_calls(auditor, [Call(prompt.tokens, tokens)])
    logits = scores.predicting_states @ auditor.head.float().T
    # At the temperature at which the stop has probability 1e-6.
    temperature = next(
        t / 100 for t in range(50, 200) if (100 * logits / t).softmax(1)[0, stop] > 1e-6
    )
    assert (logits / temperature).softmax(1)[0, stop] < 1.5e-6

    seeds = torch.arange(8_000_000)
    rows = row_states(seeds, torch.full_like(seeds, position))
    keys = noise_keys(rows, token_states(logits.shape[1], rows.device)[stop], "sglang")
    seed = int(keys.argmax())
    bench.task = bench.task.resampled(temperature=temperature)
    [completion] = bench.generated(replace(bench.request, seeds=[seed]))
    assert completion.tolist() == [stop]

    monkeypatch.setattr(Assignment, "episode_seed", lambda *_: seed)
    [result] = bench.verify(bench.proved([completion]), [0], auditor)
    assert result.findings == dict.fromkeys(ProofV6.checks)


def test_a_three_token_reply_is_accepted(bench):
    for number in range(50):
        request = GroupRequest.assigned(bench.task, bench.assignment, number, 16)
        completions = bench.generated(request)
        if slots := [n for n, tokens in enumerate(completions) if len(tokens) == 3]:
            break
    [verdict] = bench.verdicts(bench.proved(completions, request=request), slots[:1])
    assert (verdict.outcome, verdict.tokens) == (Outcome.ACCEPTED, 3)


def test_breaches_come_in_the_order_that_reports_have_always_had(bench, tmp_path):
    """The first conclusive one is a report's `failure`, which validators must agree on."""
    slot, other = bench.long_slot(), loaded(write_tiny_model(tmp_path, seed=1))
    reseeded = bench.proved([bench.completions[slot][::-1]] * 16, other)
    assert list(checks_of(bench.verdicts(reseeded, [slot])[0])) == ["draw", "sketch", "logprobs"]
    wrong = {"prompt": np.array([-1], np.int32), "completion": bench.completions[slot][:5]}
    [verdict] = bench.verdicts(
        with_episode(bench.signed(bench.honest), slot, **wrong), [slot], sign=False
    )
    assert list(checks_of(verdict)) == ["signature", "tokens", "prompt", "termination"]


@pytest.mark.parametrize(
    ("claimed", "clock_share", "check"),
    [
        (0.9, 0.01, None),
        (0.1, 1, None),  # we ran out of time, and the miner need not have
        (0.1, 0.5, None),  # a slower miner may have
        (0.1, 0.01, "timed_reward"),  # so pleading a timeout does not excuse skipping the grader
        (0.1, None, "reward"),
        (math.nan, 1, "reward"),
    ],
)
def test_only_our_own_clock_excuses_a_claim(claimed, clock_share, check):
    breach = check_reward(claimed, Grade(0.9, True, clock_share=clock_share), relative=0)
    assert (breach and breach.check) == check


@pytest.mark.parametrize(("clock_share", "fails"), [(0.01, False), (None, True)])
def test_a_timed_reward_costs_credit_and_never_fails_a_miner(clock_share, fails):
    breach = check_reward(0.1, Grade(0.9, True, clock_share=clock_share), relative=0)
    verdicts = [Verdict.rejected(group, 0, breach) for group in range(64)]
    failure = revision_for("mainnet", 1).find_failure(
        verdicts, Tally(), policy(), ProofV6.honest_rejection_rate
    )
    assert bool(failure) == fails
