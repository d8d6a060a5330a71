"""Offline training, in this process and as `grail train --offline`."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from typer.testing import CliRunner

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.weights import Weights
from grail.cli.bench import app as bench
from grail.cli.settings import Settings, load_settings
from grail.envs.base import Grade
from grail.envs.open_ended import OpenEnded
from grail.model.scoring import score_calls
from grail.network.local.network import connect_local
from grail.network.wallet import Hotkey
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.rl.distributed import WorkerGroup
from grail.rl.limits import Limits
from grail.rl.state import newest_save
from grail.rl.trainer import Trainer
from grail.telemetry.events import Events
from grail.trainer.rounds import Rounds
from tests.support.commands import GRAIL, grail
from tests.support.engine_server import KEY, EngineServer
from tests.support.envs import write_answering_model
from tests.support.models import CPU, CPU_BF16, reference_model, write_tiny_model
from tests.support.processes import survivors
from tests.support.training import offline, write_custom_data

TRAIN = ["train", "--offline", "--config", "run.toml", "--dir", "run"]
EXAMPLES = sorted((Path(__file__).parents[2] / "research" / "configs").glob("*.toml"))


def configure(folder, model, **more):
    usual = {"train_model_id": str(model), "device": "cpu", "threads": 1, "env_id": "open_ended"}
    small = {"gen_max_tokens": 6, "trainer_groups_per_step": 1, "trainer_eval_problems": 2}
    settings = usual | small | {"cache_dir": str(folder / "cache")} | more
    (folder / "run.toml").write_text(
        "\n".join(f"{k} = {json.dumps(v)}" for k, v in settings.items())
    )


def until_it_has_trained(command, folder):
    process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
    while not Events(folder / "run").read("trained"):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.serial
@pytest.mark.slow
def test_it_trains_and_evaluates_on_a_server_until_its_time_is_up(tiny, tmp_path):
    server = EngineServer("vllm", tiny)
    configure(tmp_path, tiny, pipeline_admin_key=KEY, trainer_eval_windows=2)
    flags = ["--engine", "vllm", "--engine-url", server.url]
    assert grail(*TRAIN, *flags, "--max-steps", 3, cwd=tmp_path).returncode == 0
    result = grail(*TRAIN, *flags, "--must-save-by", "1s", cwd=tmp_path)
    server.close()
    assert result.returncode == 0 and "resuming after step 3" in result.stderr
    assert "--must-save-by leaves no time" in result.stderr and KEY not in result.stderr

    events = Events(tmp_path / "run")
    assert [e["step"] for e in events.read("evaluated") if "pass@4" in e] == [0, 2, 3]
    names = {"reward", "entropy", "kl", "clipped_share", "mismatch", "staleness", "gradient_norm"}
    assert names | {"changed_share", "tokens_per_second", "mfu"} <= events.read("trained")[0].keys()
    assert reference_model(tmp_path / "run" / "model").config.model_type == "llama"


@pytest.mark.serial
@pytest.mark.slow
def test_a_dead_rank_ends_the_job_with_an_error(tiny, tmp_path):
    configure(tmp_path, tiny, dist_nproc=2)
    process, [follower] = until_it_has_trained([*GRAIL, *TRAIN], tmp_path)
    follower.kill()
    errors = process.communicate(timeout=60)[1]
    assert (
        process.returncode == 1 and "rank" in errors.splitlines()[-1] and "Traceback" not in errors
    )


@pytest.mark.serial
@pytest.mark.slow
def test_under_torchrun_sigterm_saves(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    configure(tmp_path, tiny, trainer_save_steps=10**6)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={spare.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    process, family = until_it_has_trained([*torchrun, "-m", "grail", *TRAIN], tmp_path)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    [stop] = Events(tmp_path / "run").read("stopped")
    assert "SIGTERM" in stop["why"] and len(list(Path(stop["saved"]).glob("*.distcp"))) == 2
    assert len(family) == 2 and not survivors(family, 10)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_load(example):
    config = load_settings(Settings, example)
    config.check()
    assert config.trainer_lr > 0


@pytest.mark.parametrize("estimator", ["grpo", "rae"])
def test_a_task_with_nothing_to_learn_ends_the_run_and_keeps_what_was_learned(
    tiny, tmp_path, monkeypatch, estimator
):
    settings = {"trainer_save_steps": 9, "adv_estimator": estimator}
    offline(tiny, tmp_path / "run", Limits(1), **settings)
    monkeypatch.setattr(OpenEnded, "grade", lambda *_: Grade(1.0, True))
    monkeypatch.setattr("grail.trainer.offline._FLAT_ROUNDS", 3)
    events = offline(tiny, tmp_path / "run", Limits(), **settings)
    assert "no more to learn" in events.read("stopped")[-1]["why"]
    assert (len(events.read("trained")) > 1) == (estimator == "rae")
    with pytest.raises(ConfigError, match="easier task"):
        offline(tiny, tmp_path / "new", Limits(), **settings)


def test_a_folder_resumes_only_its_own_experiment_and_spares_its_origin(tiny, tmp_path):
    offline(tiny, tmp_path, Limits(1), trainer_save_steps=9)
    for other in ({"seed": 1}, {"trainer_objective": "grpo"}, {"adv_estimator": "rae"}):
        with pytest.raises(ConfigError, match="holds a run with another"):
            offline(tiny, tmp_path, Limits(2), **other)
    with pytest.raises(ConfigError, match="holds a run with another"):
        offline(write_tiny_model(tmp_path / "other", "qwen3"), tmp_path, Limits(2))
    with pytest.raises(ConfigError, match="replace its own model"):
        offline(tmp_path / "model", tmp_path, Limits(2))


def test_under_rae_flat_groups_that_differ_from_each_other_keep_a_run_going(
    tiny, tmp_path, monkeypatch
):
    graded = count()
    monkeypatch.setattr(OpenEnded, "grade", lambda *_: Grade(next(graded) // 16 % 2, True))
    monkeypatch.setattr("grail.trainer.offline._FLAT_ROUNDS", 3)
    events = offline(tiny, tmp_path, Limits(6), adv_estimator="rae", trainer_groups_per_step=1)
    assert [event["reward"] for event in events.read("trained")] == [0, 1] * 3


@pytest.mark.parametrize(
    ("device", "settings", "is_scored"),
    [
        (CPU_BF16, {}, False),
        (CPU_BF16, {"trainer_score_rounds": True}, True),
        (CPU_BF16, {"trainer_steps_per_window": 2}, True),
        (CPU_BF16, {"trainer_max_uses": 2}, True),
        (CPU_BF16, {"dist_strategy": "diloco", "dist_diloco_inner_steps": 2}, True),
        (CPU, {}, True),
    ],
)
def test_a_round_is_scored_only_if_other_weights_may_learn_from_it(
    tiny, tmp_path, monkeypatch, device, settings, is_scored
):
    monkeypatch.setattr("grail.trainer.offline.score_calls", passes := Mock(wraps=score_calls))
    steps = offline(tiny, tmp_path, Limits(2), WorkerGroup(device), **settings).read("trained")
    [first] = Rounds(tmp_path).read([1])
    assert passes.called == any(rollout.logprobs for rollout in first.rollouts) == is_scored
    assert is_scored or {(step["mismatch"], step["mean_ratio"]) for step in steps} == {(0, 1)}
    assert all(step["gradient_norm"] > 0 for step in steps)


def test_groups_left_in_the_buffer_make_the_next_round_a_scored_one(tiny, tmp_path):
    workers, saves = WorkerGroup(CPU_BF16), {"trainer_save_steps": 9}
    offline(tiny, tmp_path, Limits(1), workers, trainer_max_uses=2, **saves)
    offline(tiny, tmp_path, Limits(3), workers, **saves)
    rounds = Rounds(tmp_path).read([1, 2, 3])
    assert [any(r.logprobs for r in each.rollouts) for each in rounds] == [True, True, False]


def test_a_stop_before_an_unscored_rounds_step_resumes_bit_for_bit(tiny, tmp_path, monkeypatch):
    def run(name, limits):
        return offline(tiny, tmp_path / name, limits, WorkerGroup(CPU_BF16), trainer_save_steps=9)

    def add_and_stop(trainer, number, groups, add=Trainer.add_groups):
        with trainer.limits.holding("add"):
            add(trainer, number, groups)
            if number == 2:
                trainer.limits.request_stop("asked")

    run("whole", Limits(3))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "add_groups", add_and_stop)
        assert run("ended", Limits()).read("stopped")[0]["step"] == 1
    assert [step["window"] for step in run("ended", Limits(3)).read("trained")] == [1, 2, 3]
    whole, ended = (Weights.open(tmp_path / name / "model").hash() for name in ("whole", "ended"))
    assert whole == ended


@pytest.mark.parametrize(("device", "has_copy"), [(CPU, True), (CPU_BF16, False)])
def test_memory_is_planned_before_the_learner_loads(tiny, tmp_path, monkeypatch, device, has_copy):
    def refuse(training, _):
        raise ConfigError(f"offline {training.is_offline}, with a copy {training.rescores}")

    monkeypatch.setattr("grail.memory.roles.Training.require", refuse)
    monkeypatch.delattr(Trainer, "start")
    with pytest.raises(ConfigError, match=f"offline True, with a copy {has_copy}"):
        offline(tiny, tmp_path, Limits(1), WorkerGroup(device))


def test_a_run_has_the_id_that_the_first_release_gave_it(tmp_path):
    sample = shutil.copytree(Path(__file__).parents[1] / "samples" / "first", tmp_path / "sample")
    subnet = connect_local(sample, Hotkey.from_seed(tagged_hash("test-key", "trainer")))
    model = CheckpointFeed(subnet, CheckpointCache(tmp_path / "cache")).for_window(30).folder
    offline(model, tmp_path / "run", Limits(0), trainer_save_steps=1)
    assert newest_save(tmp_path / "run" / "state")[1].run_id == "f0ca27830971eeaf"


def test_it_evaluates_on_the_held_out_rows_of_custom_data(tmp_path):
    model, data = write_answering_model(tmp_path / "model"), write_custom_data(tmp_path)
    settings = {"env_id": "custom", "env_data": str(data), "trainer_eval_windows": 1}
    events = offline(model, tmp_path / "run", Limits(1), **settings)
    assert events.read("evaluated")[0]["step"] == 0


def test_bench_delta_trains_on_custom_data(tmp_path, monkeypatch):
    model = write_answering_model(tmp_path / "model")
    monkeypatch.setenv("GRAIL_ENV_ID", "custom")
    monkeypatch.setenv("GRAIL_ENV_DATA", str(write_custom_data(tmp_path)))
    flags = ["--model", str(model), "--warmup", "0", "--repeats", "1", "--json"]
    result = CliRunner().invoke(bench, ["delta", *flags], catch_exceptions=False)
    assert json.loads(result.stdout)["changed_share"] > 0
