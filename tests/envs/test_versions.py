"""A run that names a grader's former version opens, and goes on under the corrected one."""

import shutil
from dataclasses import replace

import pytest

from grail.envs.custom import Custom
from grail.envs.mix import read_mix
from grail.envs.registry import find_env, require_runnable
from grail.protocol.errors import ConfigError, UnknownRevisionError
from grail.protocol.policy import EnvSpec
from grail.protocol.verdict import Outcome
from grail.trainer.experiment import MODEL_FOLDER, POLICY_FOLDER, Experiment
from tests.support.envs import write_lines
from tests.support.net import Net
from tests.support.training import write_custom_data
from tests.trainer.test_going_on import announced, offline


@pytest.mark.parametrize("name", ["gsm8k", "math", "mbpp", "humaneval", "triton_kernel", "custom"])
def test_corrected_graders_stand_in_for_the_first(name):
    assert (find_env(name).version, find_env(name).former_versions) == (2, (1,))


@pytest.mark.parametrize("version", [0, 3])
def test_other_versions_need_an_upgrade(version):
    with pytest.raises(UnknownRevisionError, match="upgrade"):
        require_runnable(EnvSpec(id="gsm8k", version=version), grades=True)


def test_claims_are_checked_only_under_the_version_that_we_have(
    tmp_path, tiny, provers, monkeypatch
):
    data, grade = write_custom_data(tmp_path), Custom.grade
    with monkeypatch.context() as released:
        released.setattr(Custom, "version", 1)
        net = Net(tmp_path, tiny, provers, env_id="custom", env_data=str(data), gen_max_tokens=6)
    validator, first = net.validator(), announced(net).manifest.policy

    def mine_with_another_grader(window):
        with monkeypatch.context() as patch:
            patch.setattr(Custom, "grade", lambda *given: replace(grade(*given), reward=0.77))
            return net.honest_work("miner", window)

    work = mine_with_another_grader(30)
    net.settings = type(net.settings)(train_model_mode="latest")
    data.unlink()
    net.new_trainer()
    [spec] = announced(net).manifest.policy.envs
    assert first.envs[0].version == 1 and spec == first.envs[0].model_copy(update={"version": 2})

    net.submit(*work)
    audit = net.audit_of(net.report(validator, 30), "miner")
    assert audit.credit == 32
    assert {(verdict.outcome, verdict.reward) for verdict in audit.verdicts} == {
        (Outcome.ACCEPTED, 0)
    }

    net.submit(*mine_with_another_grader(60))
    verdicts = net.audit_of(net.report(validator, 60), "miner").verdicts
    assert {breach.check for verdict in verdicts for breach in verdict.breaches} == {"reward"}


@pytest.mark.parametrize("rows_differ", [False, True])
def test_a_released_offline_run_keeps_its_id(tmp_path, tiny, monkeypatch, rows_differ):
    data, run = write_custom_data(tmp_path), tmp_path / "run"
    given = {"env_id": "custom,open_ended=9", "env_data": str(data), "gen_max_tokens": 6}
    with monkeypatch.context() as released:
        released.setattr(Custom, "version", 1)
        offline(tiny, run, 0, **given)
    first = Experiment.read(run).first
    shutil.rmtree(run / POLICY_FOLDER)  # the release kept no record, and its rows in the model
    read_mix("custom", str(data)).save(run / MODEL_FOLDER)
    if rows_differ:
        write_lines(data, [{"prompt": f"Is it {n}?", "answer": "1"} for n in range(9)])

    with pytest.raises(ConfigError, match="first settings"):
        offline(tiny, run, 0, **given | {"gen_max_tokens": 7})
    offline(tiny, run, 0, **given)
    experiment = Experiment.read(run)
    assert experiment.first == first and experiment.present.envs[0].version == 2
