"""A run that goes on keeps whatever of its policy was not set."""

import re
import shutil

import pytest

from grail.cli.settings import Settings
from grail.envs.custom import Custom
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.protocol.errors import ConfigError
from grail.rl.distributed import WorkerGroup
from grail.rl.limits import Limits
from grail.rl.trainer import Trainer
from grail.telemetry.events import Events
from grail.trainer.config import PolicyConfig
from grail.trainer.experiment import POLICY_FOLDER, Experiment
from grail.trainer.offline import OfflineLoop
from grail.trainer.run import Run
from tests.support.envs import write_answering_model, write_lines
from tests.support.models import CPU
from tests.support.net import Net
from tests.support.training import write_custom_data
from tests.trainer.test_revision_choice import MARKET

# No setting of the policy is at its default.
UNUSUAL = {
    "env_id": "custom/number=3,last_word",
    "thinking_mode": "native",
    "answer_format": "plain",
    "system_prompt": "the list",
    "chat_template": "{% for m in messages %}{{ m.content }} <stop0> {% endfor %}",
    "proof": "v5",
    "tolerance_margin": 1,
    "tolerance_mean_margin": 0.01,
    "tolerance_sketch_error": 0.2,
    "gen_max_tokens": 7,
    "gen_temperature": 0.9,
    "gen_top_p": 0.95,
    "gen_top_k": 50,
    "gen_repetition_penalty": 1.1,
    "trainer_max_length": 400,
}


EPISODE = {
    "episode_max_calls": 3,
    "episode_max_tokens": 99,
    "episode_max_observation": 50,
    "episode_tool_seconds": 7,
}


def test_a_restarted_trainer_keeps_an_agents_bounds(tmp_path, tiny, caplog):
    net = Net(tmp_path, tiny, None, env_id="boxes", **EPISODE)
    net.settings = Settings(train_model_id=str(tiny))
    net.new_trainer(episode_max_calls=4)
    assert changes(caplog) == ["episode_max_calls from 3 to 4"]
    assert [value for _, value in announced(net).manifest.policy.episode] == [4, 99, 50, 7]


def changes(caplog):
    found = re.findall(r"the policy changes: (.*)", caplog.text)
    caplog.clear()
    return found


def announced(net):
    return next(iter(net.feed(net.owner).own()))


@pytest.mark.parametrize("mode", ["latest", None])
def test_a_restarted_trainer_changes_only_what_is_set(mode, tmp_path, tiny, caplog):
    others = {"env_data", "env_columns", "revision", *MARKET}  # those are tested with the revision
    others |= EPISODE.keys()
    assert PolicyConfig.model_fields.keys() - UNUSUAL.keys() <= others
    data = write_custom_data(tmp_path)
    net = Net(tmp_path, tiny, None, env_data=str(data), **UNUSUAL)
    first, net.settings = announced(net), Settings(train_model_id=str(tiny), train_model_mode=mode)
    data.unlink()

    net.new_trainer()
    assert announced(net).link == first.link and changes(caplog) == []

    net.new_trainer(gen_temperature=0.7, env_id="custom/number,sat")  # 0.7 is the default
    old, new = first.manifest, announced(net).manifest
    assert new.policy.sampling == old.policy.sampling.model_copy(update={"temperature": 0.7})
    assert new.policy.envs[0].data_digest == old.policy.envs[0].data_digest
    assert (new.policy.run_id, new.files) == (old.policy.run_id, old.files)
    assert changes(caplog) == [
        "env_id from custom/number=3,last_word to custom/number,sat",
        "gen_temperature from 0.9 to 0.7",
        "last_word.version from 1 to none",
        "sat.version from none to 1",
    ]

    write_lines(data, [{"prompt": f"Is it {n}?", "answer": "1"} for n in range(9)])
    net.new_trainer(env_data=str(data))
    [change] = changes(caplog)
    assert change.startswith(f"custom.data_digest from {old.policy.envs[0].data_digest} to ")


def test_rows_that_would_be_read_in_another_way_are_asked_for(tmp_path, tiny, monkeypatch):
    task = {"env_id": "custom", "env_data": str(write_custom_data(tmp_path)), "gen_max_tokens": 6}
    policy = Run.of(Settings(train_model_id=str(tiny), **task)).policy(tiny)
    with pytest.raises(ConfigError, match=r"must be read again.*GRAIL_ENV_DATA"):
        Run.of(Settings(train_model_mode="latest", env_id="custom/number")).going_on(policy, tiny)
    monkeypatch.setattr(Custom, "version", Custom.version + 1)
    with pytest.raises(ConfigError, match="must be read again"):
        Run.of(Settings(train_model_mode="latest")).going_on(policy, tiny)


def offline(model, folder, steps, **given):
    rates = {"trainer_groups_per_step": 1, "trainer_save_steps": 1, "trainer_eval_windows": 1}
    settings = Settings(train_model_id=str(model), trainer_eval_problems=2, **rates, **given)
    folder.mkdir(exist_ok=True)
    trainer = Trainer(WorkerGroup(CPU), settings, Limits(steps), folder, Events(folder))
    OfflineLoop(Run.of(settings), trainer, TorchEngine(LanguageModel(CPU), 4), 0, folder).run()
    return [event["step"] for event in trainer.events.read("evaluated")]


def test_an_offline_run_rehearses_a_change_and_evaluates_once_it_has_its_data(tmp_path, caplog):
    model, run = write_answering_model(tmp_path / "model"), tmp_path / "run"
    data = str(write_custom_data(tmp_path))
    evaluated = offline(model, run, 1, env_id="custom", env_data=data, gen_max_tokens=6)
    first = Experiment.read(run).present

    assert offline(model, run, 2, gen_max_tokens=8) == evaluated == [0, 1]
    assert "is not evaluated" in caplog.text and "GRAIL_ENV_DATA" in caplog.text
    assert changes(caplog) == ["gen_max_tokens from 6 to 8"]

    assert offline(model, run, 3, env_data=data)[-2:] == [2, 3] and changes(caplog) == []
    present = Experiment.read(run).present
    assert (present.envs, present.sampling.max_tokens) == (first.envs, 8)
    assert [event["step"] for event in Events(run).read("trained")] == [1, 2, 3]


def test_a_run_with_no_record_of_its_policy_needs_its_first_settings_once(tmp_path, tiny):
    first = {"env_id": "open_ended", "gen_max_tokens": 6}
    offline(tiny, tmp_path, 0, **first)
    (tmp_path / POLICY_FOLDER / "policy.json").write_text("{")
    with pytest.raises(ConfigError, match=r"policy\.json is malformed.*delete it"):
        offline(tiny, tmp_path, 0)
    shutil.rmtree(tmp_path / POLICY_FOLDER)
    with pytest.raises(ConfigError, match="give its first settings once"):
        offline(tiny, tmp_path, 0, gen_max_tokens=8)
    offline(tiny, tmp_path, 0, **first)
    assert offline(tiny, tmp_path, 1, gen_max_tokens=8)[-2:] == [0, 1]
    assert Experiment.read(tmp_path).present.envs[0].id == "open_ended"
