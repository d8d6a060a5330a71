from importlib.util import find_spec

import pytest

from grail.envs.base import Row
from grail.envs.data.rows import Dataset
from grail.envs.mix import read_mix
from grail.envs.reasoning_gym import ReasoningGym
from grail.envs.registry import require_runnable
from grail.protocol.errors import ConfigError, UnknownRevisionError
from tests.support.envs import grade, solution, started, write_lines

pytestmark = pytest.mark.skipif(not find_spec("reasoning_gym"), reason="no reasoning-gym extra")


def test_every_task_takes_its_reference_answer_and_no_list_of_guesses():
    env = started("reasoning_gym")
    for row in env.data.train:
        problem = env.problem_of(row, seed=7)
        assert env.grade(problem, solution(problem.answer)).success, row.prompt
        assert not env.grade(problem, solution(f"{problem.answer} or 7")).success, row.prompt


def test_a_file_chooses_the_tasks(tmp_path):
    env = started("reasoning_gym", write_lines(tmp_path / "tasks.jsonl", [{"task": "GCD"}]))
    train, held_out = env.problem(1, "train"), env.problem(1, "held_out")
    assert train == env.problem(1, "train") != held_out
    assert "Greatest Common Divisor" in train.messages[-1]["content"]
    assert grade(env, train.answer, 1).success
    with pytest.raises(ConfigError, match=r"line 1.*'countdown' is not one of"):
        started("reasoning_gym", write_lines(tmp_path / "tasks.jsonl", [{"task": "countdown"}]))


def test_a_scorer_cannot_evaluate_an_answer():
    import reasoning_gym

    env = started("reasoning_gym")
    problem = env.problem_of(Row(prompt="countdown", answer=""), seed=1)  # it scores by `eval`
    unguarded = reasoning_gym.create_dataset("countdown", size=1, seed=1)
    assert unguarded.score_answer(problem.answer, unguarded[0]) == 1
    assert not env.grade(problem, solution(problem.answer)).success


def test_another_release_of_the_package_is_refused():
    row = Row(prompt="gcd", answer="", details={"release": ("0.0.1",)})
    with pytest.raises(UnknownRevisionError, match=r"reasoning-gym 0\.0\.1"):
        ReasoningGym(data=Dataset([row])).start()


def test_a_machine_is_checked_without_the_rows():
    require_runnable(read_mix("reasoning_gym", None).specs[0], grades=False)
