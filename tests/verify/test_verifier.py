from dataclasses import replace

import numpy as np
import pytest
import torch
from grail.protocol.binding import binding
from grail.verify.examine import CHECKS, Case, Examination, Rules
from grail.verify.verifier import Verifier

from grail.cli.recipe import build_recipe
from grail.cli.settings import LocalnetSettings
from grail.envs.task import Task
from grail.generate.groups import assigned_order, generate_groups
from grail.generate.torch_engine import TorchEngine
from grail.miner.proof import ProofJob, assemble, prove
from grail.model.scoring import score_group
from grail.network.wallet import write_hotkey
from grail.protocol.draw import noise_keys, row_states, token_states
from grail.protocol.episode import Group, Rollout
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome
from grail.submissions.writer import sign_group
from tests.support.models import CPU, CPU_BF16, STOPS, VOCABULARY, loaded, write_tiny_model
from tests.support.net import with_rollout


class Bench:
    """One miner's first group, and the means to forge and verify it."""

    def __init__(self, folder, wallets, placement=CPU):
        self.folder, self.model = folder, loaded(folder, placement)
        settings = LocalnetSettings(train_model_id=str(folder), gen_max_tokens=24)
        self.task = Task.open(build_recipe(settings).policy(folder, 1), folder)
        self.hotkey = write_hotkey(wallets, "w", "h", b"h" * 32)
        self.assignment = Assignment(self.hotkey.address, 30, b"r", "c", "sglang", "v6")
        self.order = assigned_order(self.task, self.assignment, 0, 16)
        self.honest = self.proved(self.generated(self.order))

    def generated(self, order):
        [draft] = generate_groups(TorchEngine(self.model, 1), self.task, [order])
        return draft.completions

    def proved(self, completions, folder=None):
        prompt, model = self.order.prompt, loaded(folder) if folder else self.model
        proofs = prove(
            model, ProofJob.pack(folder or self.folder, self.assignment, prompt.tokens, completions)
        )
        rollouts = tuple(
            Rollout(tokens, proof.logprobs, proof.sketch, self.task.grade(prompt, tokens).reward)
            for tokens, proof in zip(completions, proofs, strict=True)
        )
        return Group(0, prompt.tokens, rollouts)

    def verdicts(self, group, slots=range(16), model=None, sign=True):
        group = sign_group(self.hotkey, self.assignment, group) if sign else group
        verifier = Verifier(model or self.model, self.task)
        return [r.verdict for r in verifier.verify(self.assignment, group, slots, b"challenge")]

    def long_slot(self):
        return next(
            n for n, rollout in enumerate(self.honest.rollouts) if len(rollout.tokens) == 24
        )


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
    reseeded = bench.proved([rollout.tokens for rollout in bench.honest.rollouts[::-1]])
    found = [set(checks_of(v)) for v in bench.verdicts(reseeded, model=verifier)]
    assert found.count({"draw"}) >= 14


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda r: {"reward": r.reward + 0.01}, {"reward": False}),
        (lambda r: {"reward": float("nan")}, {"reward": False}),
        (lambda r: {"logprobs": r.logprobs + 0.2}, {"logprobs": False}),
        (lambda r: {"logprobs": r.logprobs * np.nan}, {"logprobs": False}),
        (lambda r: {"sketch": bytes(len(r.sketch))}, {"sketch": True}),
        (lambda r: {"tokens": r.tokens[:-1]}, {"termination": True}),
        (lambda r: {"tokens": np.append(r.tokens, np.int32(0))}, {"termination": True}),
        (lambda r: {"tokens": np.insert(r.tokens[1:], 3, STOPS[4])}, {"termination": True}),
        (lambda r: {"tokens": np.insert(r.tokens[1:], 3, VOCABULARY)}, {"tokens": True}),
        (lambda r: {"tokens": np.insert(r.tokens[1:], 3, -1)}, {"tokens": True}),
    ],
)
def test_each_false_claim_fails_its_own_check_and_no_other_slot(bench, change, expected):
    slot = bench.long_slot()
    forged = with_rollout(bench.honest, slot, **change(bench.honest.rollouts[slot]))
    found = {v.slot: checks_of(v) for v in bench.verdicts(forged) if v.outcome != Outcome.ACCEPTED}
    assert found == {slot: expected}


def test_a_signature_covers_every_claim_and_the_slot(bench):
    signed = sign_group(bench.hotkey, bench.assignment, bench.honest)
    first = signed.rollouts[0]
    for group in [
        with_rollout(signed, 0, reward=0.5),
        with_rollout(signed, 0, logprobs=first.logprobs + 1e-3),
        with_rollout(signed, 0, sketch=first.sketch[::-1]),
        replace(signed, rollouts=signed.rollouts[::-1]),
    ]:
        assert checks_of(bench.verdicts(group, [0], sign=False)[0]) == {"signature": True}


def test_another_problem_fails_the_prompt(bench):
    assert checks_of(bench.verdicts(replace(bench.honest, number=1), [0])[0]) == {"prompt": True}


def test_tokens_of_another_seed_fail_the_draw_alone(bench):
    group = bench.proved(bench.generated(replace(bench.order, seeds=range(16))))
    assert all(set(checks_of(verdict)) == {"draw"} for verdict in bench.verdicts(group))


def test_a_forged_stop_is_found_at_its_position(bench):
    slot = bench.long_slot()
    completions = [rollout.tokens for rollout in bench.honest.rollouts]
    completions[slot] = np.append(completions[slot][:10], np.int32(STOPS[0]))
    [breach] = bench.verdicts(bench.proved(completions), [slot])[0].breaches
    assert (breach.check, breach.position) == ("draw", 10)
    assert breach.value > breach.limit


def test_proofs_by_another_model_fail_sketch_and_logprobs(bench, tmp_path):
    completions = [rollout.tokens for rollout in bench.honest.rollouts]
    group = bench.proved(completions, write_tiny_model(tmp_path, seed=1))
    verdict = bench.verdicts(group, [bench.long_slot()])[0]
    assert checks_of(verdict) == {"sketch": True, "logprobs": False}


def test_a_seeded_stop_of_probability_one_in_a_million_is_accepted(smol, tmp_path):
    """The search finds a seed under which a real model's draw is such a stop, as chance will."""
    bench = Bench(smol, tmp_path, CPU_BF16)
    [stop], prompt, auditor = bench.task.tokenizer.stop_ids, bench.order.prompt, loaded(smol)
    tokens, position = np.array([stop], np.int32), len(prompt.tokens) - 1
    [scores] = score_group(auditor, prompt.tokens, [tokens])
    logits = scores.states @ auditor.head.float().T
    # At the temperature at which the stop has probability 1e-6.
    temperature = next(
        t / 100 for t in range(50, 200) if (100 * logits / t).softmax(1)[0, stop] > 1e-6
    )
    assert (logits / temperature).softmax(1)[0, stop] < 1.5e-6

    seeds = torch.arange(8_000_000)
    rows = row_states(seeds, torch.full_like(seeds, position))
    keys = noise_keys(rows, token_states(logits.shape[1], rows.device)[stop], "sglang")
    seed = int(keys.argmax())
    task = bench.task.resampled(temperature=temperature)
    [draft] = generate_groups(
        TorchEngine(bench.model, 1), task, [replace(bench.order, seeds=[seed])]
    )
    assert draft.completions[0].tolist() == [stop]

    group = sign_group(bench.hotkey, bench.assignment, bench.proved(draft.completions))
    case = Case(
        group.rollouts[0], bench.hotkey.address, binding(bench.assignment, group, 0), b"", seed
    )
    [result] = Examination(auditor, Rules.of(task), prompt.tokens, prompt, "sglang", b"c").run(
        [case]
    )
    assert result.findings == dict.fromkeys(CHECKS["v6"])


def test_a_three_token_reply_is_accepted(bench):
    for number in range(50):
        order = assigned_order(bench.task, bench.assignment, number, 16)
        if slots := [n for n, tokens in enumerate(bench.generated(order)) if len(tokens) == 3]:
            break
    [draft] = generate_groups(TorchEngine(bench.model, 1), bench.task, [order])
    job = ProofJob.pack(bench.folder, bench.assignment, order.prompt.tokens, draft.completions)
    group = assemble(draft, [grade.reward for grade in draft.grades], prove(bench.model, job))
    [verdict] = bench.verdicts(group, slots[:1])
    assert (verdict.outcome, verdict.tokens) == (Outcome.ACCEPTED, 3)
