"""Agents on a network: mined, audited, trained on and shown."""

import asyncio
import json
import os
import re
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from grail.envs.base import Grade
from grail.envs.boxes import Boxes
from grail.generate.endpoint import Endpoint
from grail.generate.server import ServerProcess
from grail.generate.server_api import LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.localnet.catalogue import FOR_AGENTS
from grail.localnet.cheats import MINERS
from grail.miner.miner import Miner
from grail.model.language_model import LanguageModel
from grail.ops.export import export_groups, export_rounds, sealed_groups
from grail.ops.offline_report import write_offline_report
from grail.ops.report import ShownGroup
from grail.protocol.errors import OutageError
from grail.protocol.verdict import Outcome
from grail.rl.limits import Limits
from grail.rl.state import newest_save
from grail.telemetry.events import Events
from tests.support.agents import Questions, install, plug_in, user, write_calling_model
from tests.support.commands import grail, in_process
from tests.support.models import CPU
from tests.support.net import Net
from tests.support.training import offline

SETTINGS = {"group_size": 4, "gen_max_tokens": 6, "trainer_groups_per_step": 2}


def mined(net, *names):
    for name in names:
        miner = net.miner(name, MINERS.get(name, Miner))
        miner.max_groups = 2
        miner.mine(30)


def trained(net):
    net.train(30)
    return Events(net.state("trainer")).read("trained")


def outcomes(audit):
    return {verdict.outcome for verdict in audit.verdicts}


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_an_existing_agent_is_mined_accepted_and_trained_on(tmp_path, monkeypatch, provers, client):
    monkeypatch.syspath_prepend(plug_in(tmp_path, "adding", "tests.support.sdk_agents:Adding"))
    model = write_calling_model(tmp_path / "model")
    net = Net(tmp_path, model, provers, env_id=f"adding/{client}", **SETTINGS)
    mined(net, "honest")
    [step] = trained(net)
    audit = net.audit_of(net.report(net.validator()), "honest")
    assert outcomes(audit) == {Outcome.ACCEPTED} and audit.credit == audit.work > 0

    export_groups(net.owner, net.feed(net.owner), LanguageModel(CPU), [30], None, tmp_path / "r.pq")
    rows = pq.read_table(tmp_path / "r.pq").to_pylist()
    turns = [turn for row in rows for turn in row["turns"]]
    assert step["groups"] == 2 and step["gradient_norm"] > 0
    assert step["tokens"] == sum(len(turn["completion_tokens"]) for turn in turns)
    assert all(len(turn["logprobs"]) == len(turn["completion_tokens"]) for turn in turns)
    for row in rows:
        assert sum(turn["extends"] is None for turn in row["turns"]) == 2
        for turn in row["turns"]:
            assert turn["extends"] is None or row["turns"][turn["extends"]]["tool_calls"]
    chats = [json.loads(row["chat"]) for row in rows]
    assert any(chat["messages"][-1]["role"] == "tool" for chat in chats)
    assert {chat["tools"][0]["function"]["name"] for chat in chats} == {"add"}


class Debate(Questions):
    """Two roles of two turns each. The longer last word wins."""

    roles = ("pro", "con")

    async def play(self, problem, agents):
        async def speak(role):
            messages = [user(f"{role == 'pro' and 'king'} {problem.messages[0]['content']}")]
            messages += [await agents[role].chat(messages), user("lemon ?")]
            return (await agents[role].chat(messages))["content"]

        return await asyncio.gather(*map(speak, self.roles))

    def grade(self, problem, outcome):
        lead = float(len(outcome[0]) - len(outcome[1]))
        return {"pro": Grade(lead, lead > 0), "con": Grade(-lead, lead < 0)}


def test_cheats_within_an_episode_earn_nothing_and_each_role_learns(
    tmp_path, monkeypatch, tiny, provers
):
    monkeypatch.syspath_prepend(plug_in(tmp_path, "questions", f"{__name__}:Debate"))
    monkeypatch.setattr("grail.envs.replay._GRACE_SECONDS", 0)
    net = Net(tmp_path, tiny, provers, env_id="questions", adv_estimator="rae", **SETTINGS)
    mined(net, "honest", "best-of-n", *FOR_AGENTS)
    [step] = trained(net)
    baselines = net.trainer.trainer.progress.baselines
    assert step["groups"] == 2 and step["reward"] == 0
    assert baselines["questions/pro"] == -baselines["questions/con"] != 0

    report = net.report(net.validator())
    assert outcomes(net.audit_of(report, "honest")) == {Outcome.ACCEPTED}
    assert net.audit_of(report, "best-of-n").credit == 0
    for cheat in FOR_AGENTS:
        audit = net.audit_of(report, cheat)
        assert audit.credit == 0 and net.address(cheat) not in report.gated
        assert {tuple(b.check for b in v.breaches) for v in audit.verdicts} == {("prompt",)}

    shown = sealed_groups(net.owner, net.feed(net.owner), LanguageModel(CPU), 30, 1, 1)
    [sealed] = [each for each in shown if each.assignment.hotkey == net.address("honest")]
    [rollout] = ShownGroup.of("honest", sealed).rollouts
    rewards = {turn.role: turn.reward for turn, _ in rollout.calls}
    assert len(rollout.calls) == 4 and rewards["pro"] == -rewards["con"] == rollout.reward


def fail_after_a_turn(error, when=lambda problem: True):
    play = Boxes.play

    async def failing(self, problem, agents):
        if not when(problem):
            return await play(self, problem, agents)
        await agents["assistant"].chat(problem.messages)
        raise error

    return failing


def test_a_crash_on_every_node_costs_nothing_and_leaves_no_gap(
    tmp_path, monkeypatch, tiny, provers
):
    net = Net(tmp_path, tiny, provers, env_id="boxes", **SETTINGS)
    monkeypatch.setattr(Boxes, "play", fail_after_a_turn(KeyError()))
    mined(net, "honest")
    audit = net.audit_of(net.report(net.validator()), "honest")
    assert audit.claimed == 8 and audit.credit == audit.work > 0


def test_a_crash_on_the_validator_alone_fails_nobody(tmp_path, monkeypatch, tiny, provers):
    net = Net(tmp_path, tiny, provers, env_id="boxes", **SETTINGS)
    mined(net, "first", "second")
    miner = net.miner("first")
    context = miner.prepare(30)
    own = [context.task.assigned_prompt(miner.assignment(context), n).problem for n in (0, 1)]
    cases = {
        "all": (fail_after_a_turn(KeyError()), Outcome.UNDECIDED, Outcome.UNDECIDED),
        # Or a miner could force an undecided window, with calls after a crash.
        "some": (
            fail_after_a_turn(KeyError(), own.__contains__),
            Outcome.REJECTED,
            Outcome.ACCEPTED,
        ),
        "down": (
            fail_after_a_turn(OutageError(), own.__contains__),
            Outcome.UNDECIDED,
            Outcome.ACCEPTED,
        ),
    }
    for name, (play, *expected) in cases.items():
        monkeypatch.setattr(Boxes, "play", play)
        report = net.report(net.validator(name))
        found = [outcomes(net.audit_of(report, miner)) for miner in ("first", "second")]
        assert found == [{outcome} for outcome in expected] and not report.gated


def test_verify_shows_the_episode_that_fails(tmp_path, monkeypatch, tiny, provers):
    monkeypatch.setattr("grail.envs.replay._GRACE_SECONDS", 0)
    net = Net(tmp_path, tiny, provers, env_id="boxes", **SETTINGS)
    mined(net, "honest", "fake-observation")
    model = net.feed(net.owner).for_window(30).folder
    honest, cheat = (
        in_process(monkeypatch, "verify", folder, "--model", model)
        for name in ("honest", "fake-observation")
        for folder in tmp_path.glob(f"store/*/submissions/{net.address(name)}/*")
    )
    assert (honest.exit_code, cheat.exit_code) == (0, 1)
    assert "\n[turn 2: assistant, after turn 1]\n  user : " in honest.stdout
    assert "[turn 1: assistant]" in cheat.stdout and "[turn 2" not in cheat.stdout
    assert "prompt: call 2 of 2 is not one that its environment makes, at token" in cheat.stdout


@pytest.mark.slow
def test_offline_an_agent_is_trained_saved_exported_and_reported(tmp_path, monkeypatch, tiny):
    install(monkeypatch, Debate)
    settings = SETTINGS | {"env_id": "questions", "trainer_max_uses": 3, "trainer_save_steps": 1}
    events = offline(tiny, tmp_path, Limits(max_steps=2), trainer_eval_windows=2, **settings)
    assert len(events.read("trained")) == 2 and events.read("evaluated")
    [entry, *_] = newest_save(tmp_path / "state")[1].buffer.entries
    assert [len(own) for own in entry.group.rewards_by_role.values()] == [4, 4]

    export_rounds(tmp_path, None, None, tmp_path / "rows.jsonl")
    row = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])
    assert sorted(turn["role"] for turn in row["turns"]) == ["con", "con", "pro", "pro"]
    assert row["logprobs"] == row["turns"][-1]["logprobs"] and row["ending"] == "returned"
    write_offline_report(tmp_path, tmp_path / "page.html")
    shown = r"turn 4: \w+, after turn \d, reward \S+</div>[^<]*lemon[^<]*<span class=.sampled.>"
    assert re.search(shown, (tmp_path / "page.html").read_text())


@pytest.mark.serial
@pytest.mark.slow
def test_the_manuals_page_takes_an_agent_to_a_subnet(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
    module, entry, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    assert len((module + entry + commands).splitlines()) < 50
    (tmp_path / "shop_env.py").write_text(module)
    plug_in(tmp_path, *re.search(r'(\w+) = "(.+)"', entry).groups())
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)]),
        "GRAIL_TRAIN_MODEL_ID": str(write_calling_model(tmp_path / "model")),
        "GRAIL_GROUP_SIZE": "2",
        "GRAIL_TRAINER_EVAL_PROBLEMS": "2",
    }
    for command in commands.splitlines():
        result = grail(*command.split()[1:], cwd=tmp_path, env=env, timeout=900)
        assert result.returncode == 0, result.stderr
    *honest, cheat = json.loads((tmp_path / "runs/shop/summary.json").read_text())["miners"]
    assert (
        all(miner["accepted"] and not miner["rejected"] for miner in honest) and cheat["rejected"]
    )
    assert re.search(
        r'<div class="turn">calls add\(', (tmp_path / "runs/shop/report.html").read_text()
    )


@pytest.mark.engines
def test_two_turns_on_a_real_sglang_server_are_accepted(tmp_path, smol):
    net = Net(tmp_path, smol, None, env_id="boxes", gen_max_tokens=12, trainer_max_length=1024)
    options = LaunchOptions(os.environ["GRAIL_TEST_SGLANG"], (), 1, 32)
    process, miner = ServerProcess(options, tmp_path / "log"), net.miner("miner")
    with closing(ServerEngine([(SGLang(Endpoint("")), process)], 32)) as miner.engine:
        miner.max_groups = 2
        miner.mine(30)
    audit = net.audit_of(net.report(net.validator()), "miner")
    assert len({(v.group, v.slot) for v in audit.verdicts}) == 32
    assert outcomes(audit) == {Outcome.ACCEPTED} and audit.credit == audit.work
    assert max(verdict.tokens for verdict in audit.verdicts) > 12
