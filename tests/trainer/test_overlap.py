"""Offline rounds that are drawn during the steps, and weights that go without a file."""

import threading
from contextlib import closing, nullcontext

import pytest

from grail.checkpoint.weights import Weights
from grail.cli.settings import LocalnetSettings
from grail.memory.roles import Training
from grail.memory.sizes import Shape, Work
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.protocol.errors import ConfigError, OutageError
from grail.rl.config import TrainConfig
from grail.rl.learner import Learner
from grail.rl.limits import Limits
from grail.telemetry.events import Events
from grail.trainer import offline as offline_module
from grail.trainer.offline import run_offline
from grail.trainer.run import Run
from tests.support.collective_server import CollectiveServer
from tests.support.engine_server import KEY
from tests.support.training import offline

OVERLAP = {"trainer_overlap": True, "trainer_save_steps": 9}


def train(model, folder, steps, **changes):
    usual = {"env_id": "open_ended", "gen_max_tokens": 6, "trainer_groups_per_step": 1}
    s = LocalnetSettings(train_model_id=str(model), dtype="float32", **usual | changes)
    events = Events(folder)
    run_offline(Run.of(s), s, s, s, Limits(steps), folder, 0, lambda: nullcontext(events), folder)
    return events


def test_the_next_round_is_drawn_during_a_step_and_scored_by_the_weights_that_drew_it(
    tiny, tmp_path, monkeypatch
):
    meeting, step, sample = (
        threading.Barrier(2, timeout=30),
        Learner.step,
        offline_module.sample_groups,
    )

    def drawing(engine, task, assignment, *rest):
        if assignment.window == 2:
            meeting.wait()
        return sample(engine, task, assignment, *rest)

    def stepping(learner, groups, advantages, number, kl_coef):
        if number == 0:
            meeting.wait()
        return step(learner, groups, advantages, number, kl_coef)

    monkeypatch.setattr(offline_module, "sample_groups", drawing)
    monkeypatch.setattr(Learner, "step", stepping)
    events = offline(tiny, tmp_path, Limits(3), **OVERLAP)
    assert [event["step"] for event in events.read("sampled")] == [0, 0, 1]
    first, *later = events.read("trained")
    assert first["mismatch"] < 1e-4
    assert [(event["staleness"], event["mismatch"] > 0.1) for event in later] == [(1, True)] * 2

    resumed = offline(tiny, tmp_path, Limits(5), **OVERLAP).read("trained")
    assert [(event["window"], event["staleness"]) for event in resumed[3:]] == [(4, 0), (5, 1)]


@pytest.mark.parametrize(("overlaps", "copies"), [(False, 1), (True, 2)])
def test_an_idle_engines_weights_also_score(tiny, tmp_path, monkeypatch, overlaps, copies):
    holders, load = set(), LanguageModel.load
    monkeypatch.setattr(
        LanguageModel, "load", lambda m, path: (path != tiny and holders.add(m), load(m, path))
    )
    events = offline(tiny, tmp_path, Limits(2), trainer_score_rounds=True, trainer_overlap=overlaps)
    assert len(holders) == copies and events.read("trained")[0]["mismatch"] < 1e-4

    shape, gpu = Shape.of_folder(tiny), DeviceConfig(device="cuda", dtype="bfloat16")
    training = Training(shape, gpu, TrainConfig(), Work(8, 8, 2))
    held = training.offline(1, overlaps=overlaps).plan().held
    assert sum("'s weights" in purpose for purpose in held) == copies


def test_an_error_of_the_round_ahead_ends_the_run(tiny, tmp_path, monkeypatch):
    def failing(engine, task, assignment, *rest, sample=offline_module.sample_groups):
        if assignment.window == 2:
            raise OutageError("the grader is gone")
        return sample(engine, task, assignment, *rest)

    monkeypatch.setattr(offline_module, "sample_groups", failing)
    with pytest.raises(OutageError, match="grader is gone"):
        offline(tiny, tmp_path, Limits(3), **OVERLAP)


def test_overlap_beyond_the_bound_on_staleness_is_refused(tiny, tmp_path):
    settings = {"trainer_overlap": True, "trainer_steps_per_window": 2}
    with pytest.raises(ConfigError, match="up to 3 steps stale"):
        train(tiny, tmp_path, 4, trainer_max_staleness=2, **settings)
    steps = train(tiny, tmp_path, 4, trainer_max_staleness=3, **settings).read("trained")
    assert [event["staleness"] for event in steps] == [0, 1, 2, 3]


@pytest.mark.parametrize("more", [{}, {"trainer_overlap": True, "lora_rank": 2}])
def test_a_run_by_collectives_is_the_run_by_files(tiny, tmp_path, monkeypatch, more):
    written, hashes, save = [], {}, Learner.save_weights
    monkeypatch.setattr(Learner, "save_weights", lambda *given: written.append(save(*given)))
    for route in ("file", "collective"):
        written.clear()
        with closing(CollectiveServer("sglang", tiny)) as server:
            engine = {"pipeline_url": server.url, "pipeline_admin_key": KEY, "trainer_lr": 2e-3}
            train(tiny, tmp_path / route, 3, trainer_weight_sync=route, **engine | more)
        hashes[route] = Weights.open(tmp_path / route / "model").hash()
    assert hashes["file"] == hashes["collective"] != Weights.open(tiny).hash()
    assert len(written) == 1  # the run's result
