"""Environments under a policy: mixes, published data, and a change between windows."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from grail.cli.settings import LocalnetSettings
from grail.envs.gsm8k import Gsm8k
from grail.envs.task import Task
from grail.generate.evaluate import evaluate, pass_at_k
from grail.generate.torch_engine import TorchEngine
from grail.protocol.episode import Call, Episode
from grail.protocol.errors import ConfigError, MalformedError, OutageError
from grail.protocol.verdict import Outcome
from grail.trainer.run import Run
from tests.support.envs import adders, sums, write_answering_model, write_lines
from tests.support.models import loaded
from tests.support.net import Net, with_episode


def run_for(model, env, data=None):
    settings = LocalnetSettings(train_model_id=str(model), env_id=env, env_data=data and str(data))
    return Run.of(settings)


def question(prompt):
    return prompt.problem.messages[-1]["content"]


def episode(prompt):
    return Episode((Call(prompt.tokens, np.array([7], np.int32)),))


@pytest.fixture
def rows(tmp_path):
    return write_lines(tmp_path / "sums.jsonl", sums())


def test_a_mix_shares_the_seeds_by_weight(tiny, rows):
    run = run_for(tiny, "gsm8k=3, Last-Word", rows)
    task = run.task(tiny)
    prompts = [task.prompt(lambda attempt, n=n: n + attempt, "train") for n in range(400)]
    assert 270 < Counter(prompt.env for prompt in prompts)["gsm8k"] < 330
    assert all(("last word" in question(p)) == (p.env == "last_word") for p in prompts)
    parts = {p.env: set(task.grade(p, episode(p)).parts) for p in prompts}
    assert "brevity" in parts["last_word"] - parts["gsm8k"]


def test_miners_get_the_training_rows_and_no_others(tiny, rows, tmp_path):
    run, folder = run_for(tiny, "gsm8k", rows), tmp_path / "checkpoint"
    policy, files = run.policy(tiny), run.side_files(tiny)
    held_out = [question(prompt) for prompt in run.task(tiny).held_out_prompts(100)]
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)

    task = Task.open(policy, folder)  # as a miner does, though this process has read the source
    train = {question(task.prompt(lambda _, n=n: n, "train")) for n in range(40)}
    assert held_out and sorted([*train, *held_out]) == sorted(row["question"] for row in sums())
    assert not any(text.encode() in content for text in held_out for content in files.values())
    assert str(tmp_path) not in policy.model_dump_json()
    with pytest.raises(ConfigError, match="never published"):
        task.prompt(lambda attempt: attempt, "held_out")

    [data] = folder.glob("data-*")
    data.write_bytes(data.read_bytes().replace(b"What", b"Whom"))
    with pytest.raises(MalformedError, match="digest"):
        Task.open(policy, folder)
    with pytest.raises(MalformedError, match="lacks the policy's data"):
        Task.open(policy, tiny)


def test_each_window_is_judged_under_its_own_policy(tmp_path, provers):
    net = Net(tmp_path, write_answering_model(tmp_path / "model"), provers)
    validator = net.validator()
    miner, first, groups = net.honest_work("miner", 30)
    data = write_lines(tmp_path / "adders.jsonl", adders())
    net.new_trainer(env_id="mbpp", env_data=str(data))
    net.submit(miner, first, groups)
    reports = [net.report(validator, 30)]
    miner, second, groups = net.honest_work("miner", 60)
    net.submit(miner, second, groups)
    reports.append(net.report(validator, 60))

    assert [list(context.task.envs) for context in (first, second)] == [["last_word"], ["mbpp"]]
    for audit in (net.audit_of(report, "miner") for report in reports):
        assert audit.credit == 32 and audit.count(Outcome.ACCEPTED) == len(audit.verdicts)
    assert 0.2 in {verdict.reward for verdict in audit.verdicts}  # code that compiled, and ran


def test_text_that_left_the_draw_is_never_graded(net):
    miner, context, (group, _) = net.honest_work("miner")
    longest = max(group.episodes, key=lambda episode: episode.sampled_tokens)
    slot = (group.episodes.index(longest) + 1) % 16
    copied = {"completion": longest.call.completion, "reward": longest.reward}
    copied |= vars(longest.evidence)
    net.submit(miner, context, [with_episode(group, slot, **copied)])
    verdicts = net.audit_of(net.report(net.validator()), "miner").verdicts
    assert [verdict.slot for verdict in verdicts if verdict.reward is None] == [slot]


def test_a_graders_own_failure_is_an_outage(tiny, rows, monkeypatch):
    run = run_for(tiny, "gsm8k", rows)
    task = run.task(tiny)
    prompt = task.prompt(lambda attempt: attempt, "train")
    monkeypatch.setattr(Gsm8k, "grade", lambda *_: 1 / 0)
    with pytest.raises(OutageError, match="ZeroDivisionError"):
        task.grade(prompt, episode(prompt))


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert (pass_at_k(4, 0, 4), pass_at_k(4, 2, 2)) == (0, pytest.approx(5 / 6))


def test_evaluation_takes_each_held_out_row_once(tiny, rows, monkeypatch):
    run, seen, grade = run_for(tiny, "gsm8k", rows), Counter(), Gsm8k.grade

    def first_succeeds(self, problem, text):
        seen[problem.answer] += 1
        is_first = seen[problem.answer] == 1
        return replace(grade(self, problem, text), success=is_first, reward=2.0 * is_first)

    monkeypatch.setattr(Gsm8k, "grade", first_succeeds)
    task = run.task(tiny)
    result = evaluate(TorchEngine(loaded(tiny), 4), task, problems=100, samples=4)
    assert seen == {row.answer: 4 for row in task.envs["gsm8k"].data.held_out}
    assert (result.problems, result.mean_reward) == (len(seen), 0.5)
    assert result.pass_at == result.by_env["gsm8k"].pass_at == {1: 0.25, 2: 0.5, 4: 1}
