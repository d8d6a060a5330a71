import json
from pathlib import Path

import numpy as np
import pytest

from grail.protocol.episode import Call, Episode
from grail.rl.buffer import ReplayBuffer
from grail.rl.distributed import WorkerGroup
from grail.rl.limits import Limits
from grail.rl.state import Progress, newest_save
from grail.rl.trainer import Trainer
from grail.telemetry.events import Events
from tests.support.models import CPU
from tests.support.training import buffered, group, train_config

SAMPLE = Path(__file__).parents[1] / "samples" / "first" / "trainer" / "state"


def filled(*groups):
    buffer = ReplayBuffer()
    buffer.add(groups)
    return buffer


def test_groups_are_keyed_by_window_hotkey_and_number():
    groups = [group(), group(window=30), group(hotkey="other"), group(number=1)]
    buffer = filled(*groups, group())
    buffer.add(groups)
    assert sorted(g.key for g in buffer.take(99, 0, 0, 1)) == sorted(g.key for g in groups)


def test_staleness_is_measured_when_a_group_is_taken():
    buffer = filled(*(group(number=step, step=step) for step in (3, 4, 5, 9)))
    assert {g.group.number for g in buffer.take(99, step=6, max_staleness=2, max_uses=9)} == {4, 5}
    assert {g.group.number for g in buffer.take(99, step=7, max_staleness=2, max_uses=9)} == {5}


def test_the_least_used_go_first_and_then_the_freshest():
    buffer = filled(group(window=30), group(window=60))
    assert [[g.window for g in buffer.take(1, 0, 0, 2)] for _ in range(5)] == [
        [60],
        [30],
        [60],
        [30],
        [],
    ]


def test_steps_keep_the_shares_in_which_groups_came_and_a_failed_miner_has_none():
    hotkeys = ["miner"] * 7 + ["a"] + ["miner"] * 7 + ["b"] + ["miner"] * 4
    buffer = filled(*(group(number=n, hotkey=hotkey) for n, hotkey in enumerate(hotkeys)))
    for small in "ab":
        assert [g.hotkey for g in buffer.take(8, 0, 0, 1)] == ["miner"] * 7 + [small]
    buffer.drop_miners({"miner"})
    assert buffer.take(8, 0, 0, 1) == []


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "dapo", "rae"])
def test_flat_groups_are_dropped_unless_a_baseline_must_see_them(tiny, tmp_path, estimator):
    config, events = train_config(adv_estimator=estimator), Events(tmp_path)
    trainer = Trainer(WorkerGroup(CPU), config, Limits(), tmp_path, events)
    trainer.start("run", tiny, None)
    trainer.progress.baselines["env/assistant"] = 0.5
    trainer.add_groups(30, [group([1.0, 1.0])])
    trainer.take_due_steps()
    learns = estimator == "rae"
    assert [event["gradient_norm"] > 0 for event in events.read("trained")] == [True] * learns
    assert trainer.progress.baselines == {"env/assistant": pytest.approx(0.525 if learns else 0.5)}


def test_a_released_save_decodes_into_groups_and_encodes_to_the_same_bytes():
    folder, progress = newest_save(SAMPLE)
    assert {c.role for entry in progress.buffer.entries for c in entry.group.calls} == {"assistant"}
    assert progress.model_dump_json() == (folder / "progress.json").read_text()


def test_baselines_are_stored_under_the_role_of_format_1():
    progress = Progress(run_id="run", strategy="ddp", ranks=1, kl_coef=0)
    progress.baselines |= {"a/assistant": 0.5, "a/critic": 0.25}
    stored = progress.model_dump_json()
    assert json.loads(stored)["baselines"] == {"a/solver": 0.5, "a/critic": 0.25}
    assert Progress.model_validate_json(stored).baselines == progress.baselines


def test_an_agents_groups_are_saved_in_format_2_and_come_back_whole():
    rng = np.random.default_rng(0)

    def any_call(role):
        prompt, sampled = (rng.integers(2, size=rng.integers(1, 6), dtype=np.int32) for _ in "ab")
        return Call(prompt, sampled, None, role, rng.random(len(sampled), np.float32))

    def described(progress):
        return [
            (e.reward, c.role, c.prompt.tolist(), c.completion.tolist(), c.logprobs.tolist())
            for e in progress.buffer.entries[0].group.episodes
            for c in e.calls
        ]

    for _ in range(50):
        progress = Progress(run_id="run", strategy="ddp", ranks=1, kl_coef=0)
        roles = ("assistant", "solver", "critic")
        episodes = [Episode(tuple(map(any_call, [r] * rng.integers(1, 4))), 1.0) for r in roles]
        progress.buffer.add([buffered(episodes)])
        stored = progress.model_dump_json()
        assert json.loads(stored)["format"] == 2
        assert described(Progress.model_validate_json(stored)) == described(progress)
