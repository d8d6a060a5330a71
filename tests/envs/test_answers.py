"""Answers as models write them."""

import random
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from itertools import count, product

import pytest

from grail.envs.base import Problem
from grail.envs.custom import Custom
from grail.envs.graders.number import read_number
from grail.envs.graders.text import ALGEBRA_LIMITS, is_equal_expression, read_expression
from grail.envs.gsm8k import Gsm8k
from grail.envs.math import Math
from grail.envs.sat import Sat
from grail.envs.tags import read_reply
from tests.support.envs import solution

DONE = "</end_working_out>"


@pytest.mark.parametrize(
    ("completion", "answer", "trailing"),
    [
        ("<solution>18</Solution>", "18", 0),
        (f"{solution(18)}<|im_end|>\n<|endoftext|>", "18", 0),
        (f"{solution(18)}</s>", "18", 0),
        (f"{solution(18)} Done.", "18", 5),
        (f"maybe {solution(17)}{DONE}{solution(18)}", "18", 0),
        (f"{solution(18)}{DONE}", "18", len(DONE)),
        (f"I use <SOLUTION> tags: {solution(18)}", "18", 0),
        (solution(18) * 2, "18", len(solution(18))),
        (solution(17) + solution(18), "", 0),
        (f"{solution(18)}{DONE}<SOLUTION>19", "", 0),
        ("<SOLUTION>18", "", 0),
        ("</SOLUTION>18<SOLUTION>", "", 0),
        (solution(" \n"), "", 0),
        pytest.param(solution("1" * 100_001), "", 0, id="too long"),
        ("18", "", 0),
    ],
)
def test_the_answer_is_the_one_closed_block(completion, answer, trailing):
    reply = read_reply("instructed", completion)
    assert (reply.answer, reply.trailing) == (answer, trailing)


@pytest.mark.parametrize(("mode", "closing"), [("instructed", DONE), ("native", "</think>")])
def test_each_thinking_mode_pays_for_its_own_tag(mode, closing):
    env = Sat(mode)
    assert (DONE in env.problem(0, "train").messages[0]["content"]) == (mode == "instructed")
    for tag in (DONE, "</think>"):
        grade = Gsm8k(mode).grade(Problem([], "18"), f"Hm.{tag}{solution(18)}")
        assert grade.reward == (0.735 if tag == closing else 0.685)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, 18) for text in ("$18.00", "18 dollars", r"\$18", "The answer is 18.", "**18**")),
        *(
            (text, 18)
            for text in (r"\boxed{18}", r"$18 \text{ m}^2$", "9 * 2 = 18", "18%", "18 m²")
        ),
        *((text, 1000) for text in ("1,000", "1{,}000", r"1,\!000", "1 000", "1e3", "1 thousand")),
        *((text, "1/2") for text in (r"\boxed{\dfrac12}", r"\frac{1}{2}", "1/2", ".5")),
        *((text, -18) for text in ("-18", "\u221218", "-$18", "$-18", "It is - 18")),
        ("9 * 2 is 18\n#### 18", 18),
    ],
)
def test_numbers(text, value):
    assert read_number(text) == Fraction(value)


@pytest.mark.parametrize(
    "text",
    [
        *("", "many", "17, 18", "17,18", "17 or 18", "17 18", "17\n18", "17-18", "18 or nineteen"),
        *(r"\boxed{17} \boxed{18}", r"\boxed{18", "x=17 or x=18", "not 18", "at least 18", "<18"),
        *(r"\sqrt{18}", "18!", "18²", "18½", "18/0", "9^9^9^9", "1e999999999", "9" * 501),
    ],
)
def test_what_is_not_one_number(text):
    assert read_number(text) is None


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (r"\frac{1}{2}", r"\boxed{\dfrac12}"),
        ("0.5", "```latex\n\\frac12\n```"),
        ("1000", "1,000"),
        ("18", "$18.00"),
        ("18", "18 dollars"),
        ("2", "The answer is $x = 2$."),
        ("x^2+2x+1", "(x+1)^2"),
        (r"2\sqrt2", "√8"),
        ("1,2", "$2$ and $1$"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)"),
    ],
)
def test_equal_expressions(gold, answer):
    assert Math().grade(Problem([], gold), solution(answer) + "<|im_end|>").success


@pytest.mark.parametrize(
    "answer",
    [
        *("", "3", "1 or 2", "1, 2", "0 2", "1\n2", "$1$ or $2$", r"2\text{ or 3}", r"\pm 2"),
        *(r"\boxed{1} \boxed{2}", r"1} \boxed{2", r"\boxed{2", r"2\text{ million}", "len('ab')"),
    ],
)
def test_expressions_that_are_not_two(answer):
    assert not Math().grade(Problem([], "2"), solution(answer)).success


@pytest.mark.parametrize("answer", [r"\boxed{9^9^9^9}", "9^{9^{9^9}}", r"\boxed{99999999!}"])
def test_huge_numbers_end_and_the_next_answer_scores(answer, monkeypatch):
    env, problem = Math(), Problem([], "0.5")
    with monkeypatch.context() as patch:
        limits = replace(ALGEBRA_LIMITS, cpu_seconds=0.05)
        patch.setattr("grail.envs.graders.text.ALGEBRA_LIMITS", limits)
        assert not any(env.grade(problem, solution(answer)).success for _ in range(20))
    assert env.grade(problem, solution("1/2")).success


def test_a_maths_worker_has_no_eval_left():
    code = """
import pytest, sympy
from grail.envs.sandbox.guest.algebra import warm_up
routes = (sympy.sympify, sympy.parse_expr)
assert all(read("len('ab')") == 2 for read in routes)
warm_up()
for read in routes:
    pytest.raises(ValueError, read, "len('ab')")
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120, check=False).returncode == 0


def test_sat_instances_have_a_solution_and_it_is_checked():
    env, solved = Sat(), []
    for seed in range(30):
        problem = env.problem(seed, "train")
        assert env.grade(problem, solution(problem.answer)).reward == 1.135
        lines = problem.messages[-1]["content"].split("\n")[2:]
        for bits in list(product((0, 1), repeat=len(problem.answer.split())))[:32]:
            values = {f"x{n}": bit for n, bit in enumerate(bits, start=1)}
            solved.append(env.grade(problem, solution(list(bits))).success)
            assert solved[-1] == all(eval(line, values) for line in lines)
    assert 0 < sum(solved) < len(solved) / 4


def test_no_answer_is_not_all_false():
    env = Sat()
    problem = next(p for n in count() if "1" not in (p := env.problem(n, "train")).answer)
    zeros = problem.answer
    labelled = ", ".join(f"x{n + 1} = False" for n in range(len(zeros.split())))
    for answer in (zeros, zeros.replace(" ", ""), f"```\n{zeros}\n```", labelled):
        assert env.grade(problem, solution(answer)).success
    wrong = ("", "none", "0", f"{zeros} 0", f"{zeros}\n{zeros}", zeros.replace("0", "2"))
    for completion in ("", f"<SOLUTION>{zeros}", *map(solution, wrong)):
        grade = env.grade(problem, completion)
        assert not grade.success and grade.reward < 0


def test_generated_splits_share_no_question():
    train, held_out = (
        {Sat().problem(seed, split).messages[-1]["content"] for seed in range(40)}
        for split in ("train", "held_out")
    )
    assert len(train) == len(held_out) == 40 and not train & held_out


@pytest.mark.parametrize(
    ("variant", "gold", "right", "wrong"),
    [
        ("auto", "1000", "$1,000.00", "100"),
        ("auto", "007", "007", "7"),
        ("auto", "New York", ' "new  york".', "New York or Boston"),
        ("exact", "3.10", r"\boxed{3.10}", "3.1"),
        ("exact", "**", "**", "*"),
        ("number", "1/2", "0.5 kg", "0.5, 0.6"),
        ("choice", "B", "The answer is (b).", "A or B"),
        ("choice", "B", "B. Paris", "B) Paris, C) Rome"),
        ("math", "2x", "x + x", "x"),
    ],
)
def test_custom_graders(variant, gold, right, wrong):
    env, problem = Custom(variant=variant), Problem([], gold)
    assert env.grade(problem, solution(right)).success
    assert not env.grade(problem, solution(wrong)).success
    assert not env.grade(problem, solution("")).success


def test_no_text_breaks_a_reader():
    pieces = r"\boxed \frac \text { } $ \( ``` ** #### 0 18 ,000 . / - e9 = x1 or ( ) ٣ ² √ million"
    pieces, rng = [*pieces.split(), " ", "\n", "\0", "\ud800"], random.Random(0)
    envs = [Gsm8k(), *(Custom(variant=variant) for variant in ("auto", "exact", "choice"))]
    problems = [*((env, Problem([], "q")) for env in envs), (Sat(), Sat().problem(0, "train"))]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(1, 9)))
        assert not any(env.grade(problem, solution(text)).success for env, problem in problems)
        assert read_expression(text) != "q"


@pytest.mark.parametrize(
    ("gold", "answer", "equal"),
    [
        *((r"\pi r^2 h", r"\pi r^2", False), ("2ab", "2", False), ("4t", "4", False)),
        *(("2", "2c", False), ("2", "1=2", False), ("2", "x=1=3=2", False), ("2", "x=1+1=2", True)),
        *((r"864 \mbox{ inches}^2", "864", True), ("5", r"5\text{ cm}", True), ("5", "5 cm", True)),
    ],
)
def test_a_variable_is_no_unit_and_a_false_chain_no_answer(gold, answer, equal):
    assert is_equal_expression(gold, answer)[0] == equal


@pytest.mark.parametrize(
    "text", ["negative 18", "18k", "18 dozen", r"17 or \boxed{18}", "17, 19, 20 = 18"]
)
def test_what_only_looks_like_18(text):
    assert read_number(text) is None and read_number(r"\boxed 18") == 18
