"""Choosing the revision: by its setting, by what needs it, or by the run that goes on."""

import json
import logging
import re

import pytest

from grail.cli.settings import Settings
from grail.protocol.errors import ConfigError
from grail.rl.config import TrainConfig
from grail.trainer.experiment import Experiment
from grail.trainer.policy_changes import log_changes
from grail.trainer.run import Run
from tests.support.commands import in_process
from tests.support.models import write_tiny_model
from tests.support.training import write_custom_data

MARKET = {
    "burn": 0.5,
    "demand": 77,
    "group_size": 4,
    "cost_length": 99,
    "audit_tokens": 1000,
    "tolerance_outlier_rate": 0.01,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=40_000)


def policy(model, earlier=None, **given):
    run = Run.of(Settings(train_model_id=str(model), **given))
    return (run.going_on(earlier, model) if earlier else run).policy(model)


@pytest.mark.parametrize("need", [*MARKET.items(), ("gen_max_tokens", 8193)])
def test_what_needs_revision_2_selects_it_unless_1_is_set(need, model, caplog):
    caplog.set_level(logging.INFO)
    given, name = dict([need]), f"GRAIL_{need[0].upper()}"
    assert policy(model, **given).revision == 2
    assert len(re.findall(f"revision 2 is selected, since {name}", caplog.text)) == 1
    with pytest.raises(ConfigError, match=f"{name}.* needs protocol revision 2.*--revision 2"):
        policy(model, revision=1, **given)


def test_defaults_that_are_spelled_out_select_and_refuse_nothing(model):
    spelled = {"burn": 0.9, "group_size": 16, "proof": "v6", "gen_top_p": 1, "gen_max_tokens": 8192}
    assert policy(model, **spelled).format == policy(model, revision=1, **spelled).format == 1
    assert policy(model, revision=2, **spelled).format == 2


def test_settings_of_revision_1_are_named_under_2(model, caplog):
    second = policy(model, revision=2, tolerance_sketch_error=0.2)
    assert "GRAIL_TOLERANCE_SKETCH_ERROR has no effect" in caplog.text
    for earlier, given in ((None, {"revision": 2}), (None, {"burn": 0.5}), (second, {})):
        with pytest.raises(ConfigError, match="GRAIL_PROOF=v5 belongs to protocol revision 1"):
            policy(model, earlier, proof="v5", **given)


def test_long_completions_get_a_context_that_fits_them(model):
    assert policy(model, gen_max_tokens=32768).context_length == 32768 + 4096
    assert policy(model, policy(model), gen_max_tokens=38_000).context_length == 40_000
    chosen = policy(model, gen_max_tokens=32768, trainer_max_length=33_000)
    assert chosen.context_length == 33_000
    assert policy(model, chosen) == policy(model, chosen, gen_max_tokens=32768) == chosen
    with pytest.raises(ConfigError, match="no room for a prompt in a context of 40000"):
        policy(model, gen_max_tokens=40_000)


def test_a_run_keeps_its_revision_and_market_and_logs_each_change(model, caplog):
    def changes(old, new):
        caplog.clear()
        log_changes(old, new)
        return re.findall(r"the policy changes: (.*)", caplog.text)

    first = policy(model, proof="v5", gen_top_k=50)
    second = policy(model, first, **MARKET)
    assert set(changes(first, second)) == {
        *("revision from 1 to 2", "proof from v5 to v6", "gen_top_k from 50 to 0"),
        *(f"{name} from none to {value}" for name, value in MARKET.items()),
    }
    assert policy(model, second) == second
    assert changes(second, policy(model, second, burn=0.9)) == ["burn from 0.5 to 0.9"]
    back = policy(model, second, revision=1)
    assert (back.market, back.format) == (None, 1)


def test_a_private_grader_selects_it_only_on_a_network(model, tmp_path):
    (grader := tmp_path / "grader.py").write_text("def grade(): return 1")
    data = str(write_custom_data(tmp_path))
    given = {"env_id": "function", "env_data": data, "grader": str(grader)}
    assert policy(model, **given).revision == 2
    assert Run.of(Settings(train_model_id=str(model), **given)).task(model).policy.revision == 1
    with pytest.raises(ConfigError, match="the private grader of function needs protocol revision"):
        policy(model, revision=1, **given)


def test_a_released_offline_run_keeps_its_id_under_revision_2(model, tmp_path):
    first, now = policy(model), policy(model, revision=2)
    assert "market" not in first.identity() and "private" not in first.identity()
    run_id = Experiment(first=first, present=first).id(0, TrainConfig())
    found = Experiment(first=now, present=now).as_begun(run_id, 0, TrainConfig(), tmp_path)
    assert (found.first, found.present) == (first, now)


def test_train_and_doctor_take_the_flag(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAIL_BURN", "0.5")
    flags = ("--model", model, "--device", "cpu", "--local-dir", tmp_path)
    with pytest.raises(ConfigError, match=r"GRAIL_BURN=0\.5 needs protocol revision 2"):
        in_process(monkeypatch, "train", *flags, "--revision", "1")
    with pytest.raises(ConfigError, match=r"GRAIL_REVISION\) on the command line"):
        in_process(monkeypatch, "train", *flags, "--revision", "3")
    doctor = ("doctor", "trainer", "--offline", "--json", "--revision", "1")
    [settings, *_] = json.loads(in_process(monkeypatch, *doctor, *flags).stdout)["checks"]
    assert "needs protocol revision 2" in settings["detail"]
