"""The rules of `nim`, and a tiny model that learns it in self-play."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from grail.cli.settings import LocalnetSettings
from grail.envs.grading import reward_of
from grail.envs.nim import Nim
from grail.generate.evaluate import evaluate
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.rl.limits import Limits
from grail.runtime.loop import run
from grail.trainer.run import Run
from tests.support.agents import Scripted, first_prompt, played, replayed
from tests.support.models import CPU, write_tiny_model
from tests.support.training import offline

WORDS = ["<stop0>", "<unk>", *map(str, range(1, 13))]


def write_counting_model(folder, seed=0):
    """A tiny random model that has only the numbers up to 12, and so reads only the pile."""
    shape = {"vocab_size": len(WORDS), "eos_token_id": 0, "initializer_range": 0.1}
    shape |= {"num_hidden_layers": 1}
    template = "{% for m in messages %}{{ m.content.split()[-1] }} {% endfor %}"
    path = write_tiny_model(folder, seed=seed, template=template, **shape) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] = {word: number for number, word in enumerate(WORDS)}
    path.write_text(json.dumps(tokenizer))
    return folder


def task_on(model, env="nim", tokens=1):
    settings = LocalnetSettings(train_model_id=str(model), env_id=env, gen_max_tokens=tokens)
    return Run.of(settings).task(model)


class Player:
    def __init__(self, move):
        self.move, self.piles = move, []

    async def chat(self, messages):
        self.piles.append(int(messages[-1]["content"].split()[-1]))
        return {"content": self.move(self.piles[-1])}


def perfect(pile):
    return f"Of {pile} I take {pile % 4 or 1}."


def winner(problem, first, second):
    return run(Nim().play(problem, {"first": first, "second": second}))


def test_perfect_play_wins_unless_the_pile_is_a_multiple_of_four():
    for seed in range(40):
        problem, first = Nim().problem(seed, "train"), Player(perfect)
        won = winner(problem, first, Player(perfect))
        assert won == ("first" if first.piles[0] % 4 else "second")


@pytest.mark.parametrize("move", ["", "0", "4", "-1", "1.2", "two", "1" * 5000])
def test_an_illegal_move_loses(move):
    assert winner(Nim().problem(0, "train"), Player(lambda _: move), None) == "second"


@pytest.mark.parametrize(("variant", "split"), [("self", "held_out"), ("random", "train")])
def test_the_random_player_takes_either_side_and_repeats(variant, split):
    games = Counter()
    for seed in range(100):
        problem = Nim(variant=variant).problem(seed, split)
        first, second, again = (Player(perfect) for _ in range(3))
        won = winner(problem, first, second)
        assert winner(problem, again, again) == won and again.piles == first.piles + second.piles
        assert bool(first.piles) != bool(second.piles)
        games["first" if first.piles else "second", won] += 1
    assert min(games["first", "first"], games["second", "second"]) > 30 and len(games) > 2


def test_each_role_has_its_own_reward_in_a_replay(tmp_path):
    task = task_on(write_counting_model(tmp_path), tokens=2)
    prompt = first_prompt(task)
    ours = replayed(task, played(task, Scripted(task, "1")))
    pile, grade = int(prompt.problem.details["pile"][0]), task.grade(prompt, ours)
    assert (ours.mismatch, len(ours.calls)) == (None, pile)
    assert [reward_of(grade, role) for role in Nim.roles] == [pile % 2, 1 - pile % 2]
    assert [g.reward for g in Nim().grade(prompt.problem, None).values()] == [0, 0]


def win_rate(model):
    task, engine = task_on(model), TorchEngine(LanguageModel(CPU), 16)
    engine.load(model, task.policy.context_length)
    return evaluate(engine, task, problems=200, samples=1).mean_reward


def win_rates(folder, seed):
    """Against the random player, before and after self-play."""
    model = write_counting_model(folder / "start", seed)
    settings = {"env_id": "nim", "adv_estimator": "rae", "gen_max_tokens": 1}
    # Without the bonus it settles on some moves before it has tried the others.
    settings |= {"trainer_groups_per_step": 3, "trainer_entropy_coef": 0.1}
    offline(model, folder / "run", Limits(40), seed=seed, **settings)
    return win_rate(model), win_rate(folder / "run" / "model")


@pytest.mark.slow
def test_a_tiny_model_learns_in_self_play_to_beat_a_random_player(tmp_path):
    before, after = win_rates(tmp_path, seed=0)
    assert before < 0.2 and after > 0.6  # legal moves alone would win half


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name:
            before, after = win_rates(Path(name), int(argument))
        print(f"seed {argument}: {before:.2f} before, {after:.2f} after")
