"""`calculator`, `python_tool` and `code_repair`, played and replayed with the real sandbox."""

import json
import random
from dataclasses import replace
from fractions import Fraction

import pytest

from grail.cli.settings import LocalnetSettings
from grail.envs.calculator import calculate
from grail.envs.mix import read_env, read_mix
from grail.envs.registry import kind_of
from grail.envs.sandbox import tools
from grail.envs.sandbox.pool import Sandbox
from grail.envs.tool_use import MAX_USES
from grail.protocol.errors import ConfigError, UnknownRevisionError
from grail.trainer.run import Run
from tests.support.agents import Scripted, first_prompt, played, replayed, write_chat_model
from tests.support.envs import solution, write_lines


@pytest.fixture(scope="module")
def model(tmp_path_factory, smol):
    return write_chat_model(tmp_path_factory.mktemp("chat"), smol, "qwen2_5")


def task_on(model, env, data=None, **more):
    given = {"env_id": env, "env_data": data and str(data), "gen_max_tokens": 160} | more
    return Run.of(LocalnetSettings(train_model_id=str(model), **given)).task(model)


def as_published(env, data):
    """A training problem as miners have it."""
    mix = read_mix(env, str(data)).withheld()
    [spec] = mix.specs
    return kind_of(spec)(data=mix.datasets[spec.data_digest]).problem(0, "train")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def episode_of(task, *texts):
    """Play and replay. Returns the grade, and the text of each call's prompt."""
    episode = played(task, Scripted(task, *texts))
    ours = replayed(task, episode)
    assert (ours.mismatch, ours.error, ours.outcome) == (None, None, episode.outcome)
    prompts = [task.tokenizer.decode(each.prompt.tolist()) for each in ours.calls]
    return task.grade(first_prompt(task), ours), prompts


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("2 + 3 * 4", "14"),
        ("10 - 4 - 3", "3"),
        ("-2^2", "-4"),
        ("2 ** 3 ** 2", "512"),
        ("2^-2", "0.25"),
        ("0.1 + .2", "0.3"),
        ("(1 + 2) \u00d7 007 % 4", "1"),
        ("-1/3", "-1/3, about -0.333333333333"),
        ("1/0", "Error: division"),
        ("0^-1", "Error: division"),
        ("9^9^9", "Error: an exponent"),
        ("2^0.5", "Error: an exponent"),
        ("(10^99)^400", "Error: a number"),
        ("10^60 * 10^60", "Error: a number"),
        ("(" * 99 + "1" + ")" * 99, "Error: it is nested"),
        ("1+" * 100 + "1", "Error: an expression"),
        *((text, "Error: write") for text in ("", "1 2", "(1", "1)", "1 +", "abs(1)", "\u0663")),
    ],
)
def test_the_calculator_is_exact_and_bounded(expression, result):
    given = calculate(expression)
    assert given.startswith(result) if "Error" in result else given == result


def test_the_calculator_agrees_with_python_and_never_raises():
    rng, compared = random.Random(0), 0
    for _ in range(5000):
        tokens = rng.choices([*"1237+-*/%()", "11", "0"], k=rng.randint(1, 9))
        result = calculate(" ".join(tokens))
        assert calculate("".join(rng.choices("0129.+-*/%^() e\ud800", k=12)))
        if not result.startswith("Error"):
            exact = " ".join(f"Fraction({t})" if t.isdigit() else t for t in tokens)
            assert Fraction(result.split(",")[0]) == eval(exact)
            compared += 1
    assert compared > 200


def test_calculator_answers_calls_and_grades_the_last_reply(model):
    task = task_on(model, "calculator")
    problem = first_prompt(task).problem
    question = problem.messages[-1]["content"].removeprefix("What is ").removesuffix("?")
    assert eval(question) == int(problem.answer)
    wrong = call("abacus") + call("calculator", expression=7)
    texts = (wrong, call("calculator", expression=question), solution(problem.answer))
    grade, (_, second, third) = episode_of(task, *texts)
    assert "the only tool is calculator" in second and "must be a string" in second
    assert problem.answer in third and problem.answer not in second
    assert (grade.reward, grade.success) == (1, True)
    assert not episode_of(task, solution("1"))[0].success


def test_uses_of_a_tool_are_bounded_and_an_unfinished_episode_gets_nothing(model):
    again = call("calculator", expression="1")
    grade, prompts = episode_of(task_on(model, "calculator"), again)
    assert (grade.reward, len(prompts), prompts[-1].count("spent")) == (0, MAX_USES + 2, 1)
    grade, prompts = episode_of(task_on(model, "calculator", episode_max_calls=2), again)
    assert (grade.reward, len(prompts)) == (0, 2)


@pytest.fixture
def sums(tmp_path):
    rows = [{"problem": f"What is {n} over {2 * n}?", "answer": "1/2"} for n in range(1, 30)]
    return write_lines(tmp_path / "math.jsonl", rows)


def test_python_tool_shows_output_and_errors(model, sums):
    task = task_on(model, "python_tool", sums)
    assert as_published("python_tool", sums).answer == ""
    texts = (call("python", code="print(6 * 7)\n1 / 0"), call("python", code="2**20"))
    grade, prompts = episode_of(task, *texts, solution("0.5"))
    assert "42\nZeroDivisionError on line 2: division by zero" in prompts[1]
    assert "1048576" in prompts[2] and grade.success
    assert task.envs["python_tool"].grade(first_prompt(task).problem, None).reward == 0


UNSTEADY = """
import datetime, json, os, random, secrets, time, uuid, numpy
print(object(), (n for n in ()), id([]), json, json.__file__, numpy.__file__, {*"abcdef"})
print(time.time(), time.perf_counter(), time.ctime(), time.strftime("%c"), os.getpid())
print(repr(datetime.datetime.now()), datetime.date.today(), numpy.log(0))
print(random.random(), random.Random().random(), random.seed(), random.random())
print(uuid.uuid4(), secrets.token_hex(4), numpy.random.rand(), numpy.random.default_rng().random())
time.sleep(1000)
from json import nothing
"""


def test_a_script_prints_the_same_in_other_workers(monkeypatch):
    first = tools.run_script([UNSTEADY])
    monkeypatch.setattr(tools, "WORKERS", Sandbox(tools.WORKERS._profile))
    tools.run_script(["pass"])
    assert tools.run_script([UNSTEADY]) == first
    assert "datetime.datetime(2025, 1, 1," in first and "'/" not in first and " /" not in first
    assert first.endswith("ImportError on line 9: cannot import name 'nothing' from 'json'")


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("", "printed nothing"),
        ("print(1); exit(3)", "1"),
        ("def f(:", "SyntaxError on line 1"),
        ("x = '\ud800\0'", "Error"),
        ("print('\\ud800')", "?"),
        ("input()", "EOFError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("def f(): f()\nf()", "RecursionError"),
        ("bytearray(2**32)", "MemoryError"),
        ("print('\U0001f600' * 10**5); 1 / 0", "(cut)\nZeroDivisionError"),
        ("class E(Exception): __str__ = None\nraise E", "was stopped"),
        ("import os; os._exit(1)", "was stopped"),
        ("import os; os.closerange(0, 99)", "was stopped"),
        ("import os; os.write(1, bytes(2**21))", "was stopped"),
        ("while True: pass", "was stopped"),
    ],
)
def test_any_code_gets_a_short_text_and_is_no_outage(code, shown, monkeypatch):
    if "while" in code:
        monkeypatch.setattr(tools, "LIMITS", replace(tools.LIMITS, cpu_seconds=0.2))
    text = tools.run_script([code])
    assert shown in text and len(text) <= 1000 and text.encode()


def test_a_sandbox_that_cannot_start_leaves_an_audit_undecided(model, sums, monkeypatch):
    task = task_on(model, "python_tool", sums)
    episode = played(task, Scripted(task, call("python", code="1"), "done"))
    monkeypatch.setattr(tools, "WORKERS", Sandbox(tools.WORKERS._profile))
    monkeypatch.setenv("PATH", "")
    ours = replayed(task, episode)
    assert ours.had_outage and ours.mismatch is None and "bwrap" in str(ours.error)


def test_a_node_on_another_python_refuses_to_start(sums, monkeypatch):
    env = read_env("python_tool", str(sums), "instructed", splits=True)
    monkeypatch.setattr(tools, "_PYTHON", "3.99")
    with pytest.raises(UnknownRevisionError, match=r"not 3\.99"):
        env.start()


def doublers(tmp_path, inputs=(21, 4321, 8765)):
    tests = [f"assert double({x}) == {2 * x}" for x in inputs]
    row = {"code": "def double(x):\n    return x + x", "test_list": tests}
    return write_lines(tmp_path / "mbpp.jsonl", [row | {"text": f"Task {n}."} for n in range(30)])


def returning(value):
    return solution(f"def double(x):\n    return {value}")


def test_code_repair_feeds_back_one_test_and_grades_by_the_hidden(model, tmp_path):
    task = task_on(model, "code_repair", doublers(tmp_path))
    public = repr(as_published("code_repair", doublers(tmp_path)))
    assert "double(21)" in public and not any(s in public for s in ("4321", "8765", "x + x"))

    grade, prompts = episode_of(task, returning("x"), returning("y"), returning("2 * x"))
    assert "assert double(21) == 42\n\nIt got 21" in prompts[1]
    assert "NameError on line 2" in prompts[2] and grade.success

    grade, prompts = episode_of(task, returning(42))
    assert (len(prompts), grade.success, grade.parts["tests"]) == (1, False, 0)
    grade, prompts = episode_of(task, "I cannot.")
    assert (len(prompts), grade.reward) == (3, 0) and "no code" in prompts[1]
    assert task.envs["code_repair"].grade(first_prompt(task).problem, None).reward == 0


def test_at_a_bound_code_repair_grades_the_attempt_that_it_has(model, tmp_path):
    task = task_on(model, "code_repair", doublers(tmp_path), episode_max_calls=1)
    grade, prompts = episode_of(task, returning("2 * x * (x > 5000)"))
    assert (len(prompts), grade.parts["tests"]) == (1, 0.35)


def test_code_repair_needs_a_hidden_test(tmp_path):
    with pytest.raises(ConfigError, match="needs two tests"):
        read_env("code_repair", str(doublers(tmp_path, [1])), "instructed", splits=True)
