"""The environments of `textarena`, `verifiers` and OpenEnv, against the real packages."""

import os
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import httpx2
import pytest

from grail.cli.settings import LocalnetSettings, Settings, load_settings
from grail.envs import textarena
from grail.envs.base import EpisodeOverError
from grail.envs.grading import reward_of
from grail.envs.mix import read_env, read_mix
from grail.envs.openenv import OpenEnv
from grail.envs.registry import kind_of
from grail.envs.sandbox.pool import Sandbox
from grail.protocol.errors import ConfigError
from grail.runtime.loop import run
from grail.trainer.run import Run
from tests.support.agents import Scripted, first_prompt, played, replayed
from tests.support.envs import started, write_lines

SUPPORT = Path(__file__).parents[1] / "support"
needs_textarena = pytest.mark.skipif(not find_spec("textarena"), reason="needs the extra textarena")
needs_verifiers = pytest.mark.skipif(not find_spec("verifiers"), reason="needs the extra verifiers")


def task_on(model, env, data=None):
    settings = {"env_id": env, "env_data": data and str(data), "gen_max_tokens": 24}
    return Run.of(LocalnetSettings(train_model_id=str(model), **settings)).task(model)


class Player:
    def __init__(self, *moves):
        self.moves, self.seen = list(moves), []

    async def chat(self, messages):
        self.seen.append(messages[-1]["content"])
        if not self.moves:
            raise EpisodeOverError
        return {"role": "assistant", "content": self.moves.pop(0)}


def game_file(folder, game):
    return write_lines(folder / "games.jsonl", [{"game": game}])


@needs_textarena
def test_a_textarena_game_is_played_by_two_roles_and_replays(smol, tmp_path):
    task = task_on(smol, "textarena", game_file(tmp_path, "tictactoe"))
    ours = replayed(task, played(task, Scripted(task, "[0]", "[3]", "[1]", "[4]", "[8]", "[5]")))
    assert (ours.mismatch, ours.outcome, len(ours.calls)) == (None, [-1, 1], 6)
    grade, env = task.grade(first_prompt(task), ours), task.envs["textarena"]
    assert [reward_of(grade, role) for role in env.roles] == [0, 1]
    assert [g.reward for g in env.grade(first_prompt(task).problem, None).values()] == [0, 0]


def transcript(env, seed, *moves):
    player = Player(*moves)
    try:
        outcome = run(env.play(env.problem(seed, "train"), dict.fromkeys(env.roles, player)))
    except EpisodeOverError:
        outcome = None
    return player.seen, outcome


@needs_textarena
def test_each_episode_rolls_its_own_dice_whatever_runs_beside_it(tmp_path, monkeypatch):
    env, state = started("textarena", game_file(tmp_path, "PigDice")), random.getstate()
    alone = [transcript(env, seed, *["[roll]"] * 4) for seed in range(4)]
    monkeypatch.setattr(textarena, "WORKERS", Sandbox(textarena.WORKERS._profile))
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda s: transcript(env, s, *["[roll]"] * 4), range(4))] == alone
    assert len(set(map(str, alone))) == 4 and random.getstate() == state


LEGAL = {
    "2048": "[up] [left] [down]",
    "Battleship": "[A1] [B2] [C3]",
    "Blackjack": "[stand] [stand] [hit]",
    "Breakthrough": "[a2a3] [a7a6] [b2b3]",
    "Chopsticks": "[attack_0_0] [attack_1_1] [attack_0_1]",
    "ColonelBlotto": "[A10_B5_C5] [A5_B5_C10] [A20]",
    "ConnectFour": "[col_0] [col_1] [col_2]",
    "FifteenPuzzle": "[up] [down] [left]",
    "FrozenLake": "[right] [down] [left]",
    "GuessTheNumber": "[3] [9] [15]",
    "IteratedRockPaperScissors": "[rock] [paper] [rock]",
    "KuhnPoker": "[check] [check] [bet]",
    "LiarsDice": "[Bid:_1,_2] [Call] [Bid:_1,_2]",
    "LightsOut": "[0_0] [1_1] [2_2]",
    "Mastermind": "[1_2_3_4] [2_3_4_5] [3_4_5_6]",
    "Minesweeper": "[0_0] [4_4] [7_7]",
    "Nim": "[0_1] [1_1] [2_1]",
    "Othello": "[2,_3] [2,_2] [3,_2]",
    "PigDice": "[roll] [hold] [roll]",
    "TowerOfHanoi": "[A_C] [A_B] [C_B]",
    "WildTicTacToe": "[X_0] [O_1] [X_4]",
}


@needs_textarena
@pytest.mark.slow
@pytest.mark.parametrize("game", textarena.GAMES)
def test_every_game_repeats_and_ends_on_nonsense(game, tmp_path):
    env = started("textarena", game_file(tmp_path, game))
    legal = LEGAL.get(game.removesuffix("-v0"), "[0] [1] [2]").split()
    moves = [*(move.replace("_", " ") for move in legal), *[f"[{'9' * 900}] \ud800"] * 8]
    seen, outcome = transcript(env, 5, *moves)
    assert transcript(env, 5, *moves) == (seen, outcome) and len(seen) > 1
    assert len(outcome) == textarena.GAMES[game] and all(-1 <= r <= 1 for r in outcome)


@needs_textarena
def test_a_game_that_downloads_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="is not one of"):
        started("textarena", game_file(tmp_path, "Wordle-v0"))


@pytest.mark.parametrize("env", ["verifiers", "openenv"])
def test_a_missing_extra_is_named(env, monkeypatch):
    monkeypatch.setattr(f"grail.envs.{env}.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=f"{env} needs an extra: run `pip install"):
        started(env)


@pytest.fixture
def reversing(monkeypatch):
    monkeypatch.syspath_prepend(SUPPORT)
    monkeypatch.setenv("GRAIL_VERIFIERS_TASKSET", "reversing-tasks")


@needs_verifiers
def test_a_task_set_is_scored_by_its_own_rewards(reversing):
    env = started("verifiers")
    problem = env.problem(3, "train")
    assert [m["content"] for m in problem.messages] == ["Hi.", "Reverse 1203"]
    grade = env.grade(problem, "3021")
    assert (grade.success, grade.parts) == (True, {"right": 0.75, "one_turn": 0.25})
    assert env.grade(problem, "1203").reward == 0.25
    assert env.grade(problem, "its reward raises on this").reward == 0


@needs_verifiers
def test_miners_get_only_a_task_sets_prompts(reversing, monkeypatch):
    mix = read_mix("verifiers", None).withheld()
    monkeypatch.delenv("GRAIL_VERIFIERS_TASKSET")
    [spec] = mix.specs
    problem = kind_of(spec)(data=mix.datasets[spec.data_digest]).problem(0, "train")
    assert problem.messages[1]["content"][:-5:-1] not in repr(problem)


@needs_verifiers
@pytest.mark.parametrize(
    ("variable", "value", "error"),
    [
        ("CONFIG", '{"contained": true}', "needs a runtime"),
        ("CONFIG", '{"count": "many"}', "cannot load"),
        ("TASKSET", "no-such-tasks", "cannot load"),
        ("TASKSET", "", "set GRAIL_VERIFIERS_TASKSET"),
    ],
)
def test_a_task_set_that_cannot_run_here_is_refused(reversing, monkeypatch, variable, value, error):
    monkeypatch.setenv(f"GRAIL_VERIFIERS_{variable}", value)
    with pytest.raises(ConfigError, match=error):
        read_env("verifiers", None, "instructed", splits=True)


@pytest.fixture(scope="module")
def server_url():
    if not (python := os.environ.get("GRAIL_TEST_OPENENV_PYTHON")):
        pytest.skip("GRAIL_TEST_OPENENV_PYTHON does not name a Python that has openenv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [python, "-I", SUPPORT / "openenv_server.py", str(listener.fileno())]
        quiet = {"GRADIO_ANALYTICS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "PATH": os.defpath}
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=quiet)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        httpx2.get(f"{url}/health", timeout=300, trust_env=False)  # it imports slowly
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_an_openenv_episode_replays_unless_our_server_is_down(
    smol, server_url, no_server, monkeypatch
):
    monkeypatch.setenv("GRAIL_OPENENV_URL", server_url)
    task = task_on(smol, "openenv")
    secret = 1 + int(first_prompt(task).problem.details["seed"][0]) % 3
    episode = played(task, Scripted(task, "what?", "-1", '{"number": 9}', str(secret)))
    ours = replayed(task, episode)
    assert (ours.mismatch, task.grade(first_prompt(task), ours).reward) == (None, 0.75)
    shown = task.tokenizer.decode(ours.calls[-1].prompt.tolist())
    assert all(text in shown for text in ("Guess 1", "VALIDATION_ERROR", "EXECUTION_ERROR", "No."))
    assert server_url not in task.policy.model_dump_json()
    monkeypatch.setenv("GRAIL_OPENENV_URL", no_server)
    ours = replayed(task, episode)
    assert ours.had_outage and ours.mismatch is None and "cannot be reached" in str(ours.error)


def test_episodes_wait_for_an_openenv_servers_one_session(server_url, monkeypatch):
    monkeypatch.setenv("GRAIL_OPENENV_URL", server_url)
    env = started("openenv")
    with ThreadPoolExecutor(6) as threads:
        totals = [*threads.map(lambda seed: transcript(env, seed, *"123")[1], range(6))]
    secrets = [int(env.problem(seed, "train").details["seed"][0]) % 3 for seed in range(6)]
    assert totals == [1 - 0.25 * misses for misses in secrets]
    assert transcript(env, 0, "9")[1] == -0.25  # at a bound


def test_the_servers_url_is_a_setting_of_each_node(no_server, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAIL_OPENENV_URL", "")
    with pytest.raises(ConfigError, match="set GRAIL_OPENENV_URL"):
        OpenEnv().start()
    (config := tmp_path / "node.toml").write_text(f'openenv_url = "{no_server}"')
    load_settings(Settings, config)
    with pytest.raises(ConfigError, match=f"no OpenEnv server answers at {no_server}"):
        OpenEnv().start()
    with pytest.raises(ConfigError, match="must look like"):
        load_settings(Settings, None, openenv_url="localhost:8000")
