"""Wrong answers that look right, right ones that look wrong, and rows at fault."""

import json
import random

import pytest
from typer.testing import CliRunner

from grail.cli.env import app
from grail.envs.base import Problem
from grail.envs.custom import Custom
from grail.envs.graders.number import read_number
from grail.envs.graders.text import is_equal_expression, read_choice
from grail.envs.gsm8k import Gsm8k
from grail.envs.math import Math
from grail.ops.envs import check_rows
from grail.protocol.errors import ConfigError, OutageError
from tests.support.envs import adders, grade, solution, started, write_lines


def table(text):
    """Each line is a reference, then answers to it."""
    lines = ([cell.strip() for cell in line.split(" | ")] for line in text.strip().split("\n"))
    return [(reference, answer) for reference, *answers in lines for answer in answers]


def succeeds(env, reference, answer):
    return env.grade(Problem([], reference), solution(answer)).success


WRONG = r"""
\frac{1}{3^{60}} | \frac{1}{3^{61}} | 0 | 0.0
2.4 \times 10^{-20} | 9.1 \times 10^{-20} | 2.4e-21 | 0
\frac{1}{8000000} | 0.0 | 0.0000001
0 | 1e-30 | 0.0000001 | e^{-100} | 5x + 2y + 7 = 0 | x - y = 0 | x^2 = 0
(1, 10^{-9}, 2) | (1, 0.0, 2)
\begin{pmatrix} 1 \\ 10^{-9} \end{pmatrix} | \begin{pmatrix} 1 \\ 0.0 \end{pmatrix}
\frac{x}{10^{20}} | \frac{2x}{10^{20}}
2^{200} | 2^{200} + 1
R - r | r - R | 0
\frac{m}{M + m} | \frac{1}{2} | \frac{M}{M + m}
123456789 | 123456789.4
\pi | 3.14 | \infty | \sqrt{\sin^2 1 + \cos^2 1 - 1}
110_2 | 110_5 | 110_{5} | 110₅ | 6
110 | 110_2
8 \text{ cm} | 8 \text{ km} | 8 km | 8\,\mathrm{m} | 8 \text{ cm}^2 | It is $8$ kilometers.
60 \text{ km/h} | 60 mph | 60 \text{ km}
5 \text{ cents} | \$5
30^\circ | 30 \text{ radians}
20^\circ\text{C} | 20^\circ\text{F}
3 \text{ miles east} | 3 \text{ miles west}
6:15 \text{ p.m.} | 6:15 \text{ a.m.} | 6:15 AM | 6:15 | 12:30 \text{ p.m.} | 0.4
6:15 | 12:30
5 | $5$ million | at least $5$ | 5 \text{ and a half} | 5 \text{ i} | 5 squared | 2(3) | 5 abc x^2 y
5 \text{ million} | 5 | 5 \text{ billion}
x + y = 5 | 5
x = 5 | x = 3 = 5 | y = 5
x = 2, y = 1 | 1, 2
1, 2, 3, \ldots | 1, 2, 3
35\% | 3500\% | 35 \text{ cm}
\text{(C)} | \textbf{(D)}\ 21 | (C) or (D)
\textbf{(D)}\ 21 | \textbf{(C)}\ 21 | 22 | C
1,2,2 | 1,2 | 1,1,2 | 1,2,2,2
(1,2) | \{1,2\} | \left\{ 1, 2 \right\}
\{1,2,3\} | (1,2,3)
5 | 5 \mod 7 | 5 \pmod{7} | 5 \text{ mod } 7
proof | proof | \text{proof}
notfound | notfound
"""
RIGHT = r"""
6.2e8 | 6.2 \times 10^{8} | 620000000 | 6.2E8 | 6.2 \cdot 10^8 | 6.2 x 10^8 | 6.2e+08
2e-05 | 0.00002 | 2 \times 10^{-5} | \frac{1}{50000}
0.002 | 2e-3
2e-1 | -1 + 2e
2.4 \times 10^{-20} | 24 \times 10^{-21} | 2.4e-20 \text{ J}
\frac{1}{3^{60}} | 3^{-60}
\frac{1}{3} | 0.333333 | 0.\overline{3}
\frac{1}{60} | 0.016667
1000\pi | 3141.593
\sqrt{2} + \sqrt{3} | \sqrt{5 + 2\sqrt{6}}
0.3x | \frac{3x}{10} | 0.3X
\frac{GMm}{R_1 - r} | \frac{mGM}{-r + R_1}
35\% | 35 % | 35\,\% | 35 percent | 35 | 0.35
12.5\% | 12.5 | \frac{1}{8}
40 | 40\textnormal{ miles} | 40\,\mathrm{mi} | \textbf{40} | 40~\text{km/h}
40 | The answer is $40$ miles.
8 \text{ cm} | 8 | 8 centimeters | 8cm | 8\,\mathrm{cm}
864 \mbox{ inches}^2 | 864 \text{ square inches} | 864 \text{ in}^{2}
60 \text{ miles per hour} | 60 mph
30^\circ | 30 | 30° | 30 \text{ degrees}
\$18.90 | 18.9 | 18.90 dollars
110_2 | 110_{2} | 110
6:15 \text{ p.m.} | 6:15 PM | 18:15 | \text{6:15 pm}
10,\!080 | 10080 | 10,080 | n = 10,080 | n = 10{,}080
1,2,2 | 2, 1, 2
\{(1,2),(3,4)\} | (3,4), (1,2)
\{1,2\} | 2, 1
3:4 | \frac{3}{4}
6 | 2(3) | x = 6 | AB = 6 | f(2) = 6 | 2 + 4 = 6 | \text{Area} = 6
(1, 2) | (x, y) = (1, 2)
x = 2, y = 1 | 2, 1 | y = 1, x = 2
y = 2x + 3 | 2x + 3 | y - 2x = 3
5x - 7y + 4 = 0 | -5x + 7y - 4 = 0
[-2, 7] | x \in [-2, 7]
\text{(C)} | C | \textbf{(C)}\ 21
\textbf{(D)}\ 21 | 21 | D | \text{(D) } 21
\text{east} | \text{East} | east
"""


@pytest.mark.parametrize(("reference", "answer"), table(WRONG))
def test_wrong_mathematics(reference, answer):
    assert not succeeds(Math(), reference, answer)


@pytest.mark.parametrize(("reference", "answer"), table(RIGHT))
def test_right_mathematics(reference, answer):
    assert succeeds(Math(), reference, answer)


def test_the_tolerance_is_the_same_at_every_scale():
    rng = random.Random(0)
    for power in range(-60, 61, 20):
        digits = rng.randrange(1001, 9999)
        reference = f"{digits / 1000}e{power}"
        assert is_equal_expression(reference, rf"{digits} \cdot 10^{{{power - 3}}}")[0]
        assert not is_equal_expression(reference, rf"{digits + 1} \cdot 10^{{{power - 3}}}")[0]


def maths(tmp_path, **row):
    return started("math", write_lines(tmp_path / "rows.jsonl", [{"problem": "x?", **row}]))


@pytest.mark.parametrize(
    ("worked", "right", "wrong"),
    [
        (r"So $x = \boxed{-7}$ or $x = \boxed{7}$.", ["-7, 7", "7, -7", r"\pm 7"], ["7", "-7"]),
        (r"It is $\boxed{\frac12}$, or $\boxed{0.5}$, not \boxed{}.", ["1/2"], ["1"]),
    ],
)
def test_a_solutions_boxes_are_all_its_answer(tmp_path, worked, right, wrong):
    env = maths(tmp_path, solution=worked)
    assert [answer for answer in right + wrong if grade(env, answer).success] == right


@pytest.mark.parametrize("word", ["proof", "notfound", "Not found", r"\text{proof}"])
def test_a_placeholder_is_no_answer(tmp_path, word):
    with pytest.raises(ConfigError, match=r"line 1.*answer"):
        maths(tmp_path, answer=word, solution=r"Hence \boxed{\blacksquare}")


def test_an_answer_that_was_not_found_may_be_in_the_solution(tmp_path):
    assert grade(maths(tmp_path, answer="notfound", solution=r"\boxed{5}"), "5").success


@pytest.mark.parametrize(
    ("reference", "answer"),
    table(r"""
    620000000 | 6.2 \times 10^{8} | 6.2 x 10^8 | 6.2e8
    0.00002 | 2e-05 | 2 \cdot 10^{-5} | 2 * 10⁻⁵
    40 | 40\textnormal{ miles} | 40 \quad \textit{km} | 40 % | 40m | 5 x 8 = 40 | 5 \times 8 = 40
    3 | 3 times a week | The two girls have 3 left over. | x = 3 | It is 3, one for each
    """),
)
def test_right_numbers(reference, answer):
    assert succeeds(Gsm8k(), reference, answer)
    assert succeeds(Custom(variant="number"), reference, answer)


@pytest.mark.parametrize(
    "text",
    [
        *("5x + 7 = 18", "x + y = 18", "17 = 18", "18x", "18 x^2", "x + 18", "18 pi", "sqrt(18)"),
        *("18 squared", "half of 18", "18 and a half", "over 18", "18 to twenty", "isn't 18"),
        *("18 millions of billions", "18_9", "18:00"),
    ],
)
def test_what_is_dropped_from_a_number_must_not_matter(text):
    assert read_number(text) != 18


@pytest.mark.parametrize(
    ("variant", "reference", "right", "wrong"),
    [
        ("number", "8 cm", "It is 8 centimetres in total.", "8 km"),
        ("number", "8 m^2", "8 square meters", "8 m"),
        ("auto", "$5", "5 dollars per day", "5 cents"),
        ("auto", "35%", "35 percent", "$35"),
        ("math", r"8 \text{ cm}", "8", r"8 \text{ km}"),
        ("math", "6.2e8", r"6.2 \times 10^{8}", "6.2e-8"),
    ],
)
def test_custom_graders_mind_the_unit(variant, reference, right, wrong):
    env = Custom(variant=variant)
    assert succeeds(env, reference, right) and not succeeds(env, reference, wrong)


@pytest.mark.parametrize(
    "answer",
    [
        *(r"\boxed{\textbf{(D)}\ 21}", r"\textbf{(D) }\frac{1}{2}", r"$\mathrm{(D)}~f(x)$"),
        *(r"\boxed{\mathbf{D}}", r"\(D\)", "**D.** Paris", "(D)21", "D - Paris", "(D) (a + b)"),
        *("The answer is **D**.", "D. John F. Kennedy", "(D) J. K. Rowling"),
    ],
)
def test_a_choice_in_any_type(answer):
    env = Custom(variant="choice")
    assert succeeds(env, "D", answer) and not succeeds(env, "C", answer)


@pytest.mark.parametrize(
    "answer",
    [
        *(r"\textbf{(D)}\ 21 \textbf{(E)}\ 22", r"\boxed{D} \boxed{E}", "(D)(E)", "D. A B C"),
        *("D. No, the answer is B", "(D) is wrong", "D/E", "D.C.", "(D)/(E)"),
        *("A. Mars B. Venus", "B. Mars or A. Venus", "A. Mars, C. Venus"),
    ],
)
def test_two_choices_are_none(answer):
    assert read_choice(answer) is None


def fenced(*blocks):
    return "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)


def rows_of(tmp_path, name, *rows):
    return started(name, write_lines(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize(
    "blocks",
    [
        ("from math import sqrt", "def add(x):\n    return x + sqrt(9)"),
        ("def add(x):\n    return x + sqrt(9)", "from math import (\n    sqrt,\n)"),
        ("import math", "add = lambda x: x + math.sqrt(9)"),
        ("# A constant\nTHREE = 3", "def add(x):\n    return x + THREE"),
        ("def add(x):\n    return x + 3", "from my_file import add\nprint(add(1))"),
        ("def add(x):\n    return x + 3", "import sys\nprint(add(int(sys.argv[9])))"),
    ],
)
def test_code_in_several_fences(tmp_path, blocks):
    assert grade(rows_of(tmp_path, "mbpp", adders()[3]), fenced(*blocks)).success


def doubling(test, solution="    return 2 * x"):
    stub = 'def double(x):\n    """Twice x."""\n'
    return {"prompt": stub, "entry_point": "double", "test": test, "canonical_solution": solution}


def test_a_body_may_have_its_imports_apart(tmp_path):
    env = rows_of(tmp_path, "humaneval", doubling("def check(f):\n    assert f(2) == 4"))
    assert grade(env, fenced("from math import sqrt", "    return sqrt(4) * x")).success


def test_tests_and_answers_have_numpy_and_no_other_package(tmp_path):
    test = """import numpy as np
def check(f):
    assert np.allclose(f(np.random.default_rng(0).random((2, 3)) * 0 + 1), np.full((2, 3), 2))
    assert f(np.int64(2)) == 4 and f(np.array([1], "int8")).dtype == np.int8
"""
    env = rows_of(tmp_path, "humaneval", doubling(test))
    assert grade(env, "return 2 * x").success and not grade(env, "return 3 * x").success
    assert not grade(env, "import sympy\ndef double(x):\n    return 2 * x").success

    tests = {"test_imports": ["import numpy as np"], "test_list": ["assert np.isclose(add(1), 4)"]}
    env = rows_of(tmp_path, "mbpp", adders()[3] | tests)
    seeded = "import numpy\nadd = lambda x: x + numpy.int64(3) * (numpy.random.randint(999) == 684)"
    assert grade(env, seeded).success
    lying = "class A:\n  __array_interface__ = {'shape': (), 'typestr': '<i1', 'data': b'\\4'}\n"
    assert not grade(env, f"{lying}add = lambda x: A()").success


def test_an_answer_cannot_end_a_tests_loop(tmp_path):
    env = rows_of(tmp_path, "mbpp", adders()[3] | {"test_list": ["assert all(map(add, [1, 2]))"]})
    assert not grade(env, "def add(x):\n    raise StopIteration").success


def test_a_row_whose_own_solution_fails_is_named_once(tmp_path, caplog):
    broken = adders()[4] | {"test_list": ["assert add(1) == 5", f"assert add(1) == '{tmp_path}'"]}
    env = rows_of(tmp_path, "mbpp", adders()[3], broken)
    assert not caplog.messages
    for row in (0, 1, 1):
        assert not grade(env, "def add(x):\n    return x", row).success
    [message] = caplog.messages
    assert "Add 4." in message and "data's fault" in message
    assert [fault for *_, fault in check_rows(env)] == [None, "its own answer fails"]


def test_env_check_lists_the_rows_at_fault(tmp_path):
    good = doubling("def check(f):\n    assert f(2) == 4")
    absent = good | {"prompt": f"import absent_module\n{good['prompt']}"}
    env = rows_of(tmp_path, "humaneval", good, good | {"canonical_solution": "    pass"}, absent)
    with pytest.raises(OutageError, match=r"row for 'double'.*absent_module"):
        grade(env, "return 2 * x", 2)
    arguments = ["env", "check", "humaneval", "--data", str(tmp_path / "rows.jsonl")]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1
    assert [json.loads(line)["index"] for line in result.stdout.splitlines()] == [1, 2]
