"""Generated arithmetic that is too long to do by heart, and an exact calculator."""

import operator
import re
from collections.abc import Mapping
from fractions import Fraction

from grail.envs.base import Agent, Environment, Grade, Problem, Split, first_in_split, last_message
from grail.envs.graders.number import read_number
from grail.envs.tags import chat, read_reply
from grail.envs.tool_use import Tool, solve_with
from grail.protocol.hashing import tagged_int

MAX_CHARS, MAX_DIGITS = 200, 100
_MAX_DEPTH = 20
_PLACES = 12
_TOKEN = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+|\*\*|\S")
_SPELLINGS = {"**": "^", "\u00d7": "*", "\u00f7": "/", "\u2212": "-"}
_LEVELS = (
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": operator.truediv, "%": operator.mod},
)
_FORMS = ("{} * {}", "{} * {} + {}", "{} * {} - {}", "({} + {}) * {}", "{} * {} - {} * {}")


class Calculator(Environment):
    """Arithmetic on long numbers, with a calculator as a tool."""

    id = "calculator"
    version = 1

    def problem(self, seed: int, split: Split) -> Problem:
        return first_in_split(self._generate, seed, split, last_message)

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> str:
        return await solve_with(TOOL, agents["assistant"], problem.messages)

    def grade(self, problem: Problem, completion: str | None) -> Grade:
        reply = read_reply(self.thinking_mode, completion or "", "number")
        correct = read_number(reply.plain) == read_number(problem.answer)
        return Grade.of(correct, correct=0.95 * correct, tidy=0.05 * reply.is_tidy)

    def _generate(self, seed: int) -> Problem:
        numbers = (100 + tagged_int("calculator", seed, n) % 99_900 for n in range(4))
        expression = _FORMS[seed % len(_FORMS)].format(*numbers)
        messages = chat(self.thinking_mode, f"What is {expression}?", "the number alone", "number")
        return Problem(messages, calculate(expression))


def calculate(expression: str) -> str:
    """Return an expression's value, exact or else to 12 places, or say why it has none."""
    if len(expression) > MAX_CHARS:
        return f"Error: an expression has up to {MAX_CHARS} characters."
    try:
        value = _Parser(expression).whole()
    except ZeroDivisionError:
        return "Error: division by zero."
    except ValueError as error:
        return f"Error: {error}."
    if value.denominator == 1:
        return str(value)
    scaled = round(value * 10**_PLACES)
    whole, places = divmod(abs(scaled), 10**_PLACES)
    decimal = f"{'-' * (value < 0)}{whole}.{places:0{_PLACES}}"
    return decimal.rstrip("0") if scaled == value * 10**_PLACES else f"{value}, about {decimal}"


class _Parser:
    """Computes in fractions while it reads, so that no machine rounds in its own way."""

    def __init__(self, text: str) -> None:
        self._left = ["", *(_SPELLINGS.get(t, t) for t in reversed(_TOKEN.findall(text)))]

    def whole(self) -> Fraction:
        value = self._chain(0, 0)
        self._expect("")
        return value

    def _chain(self, level: int, depth: int) -> Fraction:
        if level == len(_LEVELS):
            return _bounded(self._power(depth))
        value = self._chain(level + 1, depth)
        while self._left[-1] in _LEVELS[level]:
            value = _bounded(_LEVELS[level][self._left.pop()](value, self._chain(level + 1, depth)))
        return value

    def _power(self, depth: int) -> Fraction:
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        token = self._left.pop()
        if token in ("+", "-"):
            return self._power(depth + 1) * (1 if token == "+" else -1)
        if token == "(":
            base = self._chain(0, depth + 1)
            self._expect(")")
        elif re.search("[0-9]", token):
            base = Fraction(token)
        else:
            raise _unreadable()
        if self._left[-1] != "^":
            return base
        self._left.pop()
        exponent = self._power(depth + 1)
        if exponent.denominator != 1 or abs(exponent) > 4 * MAX_DIGITS:
            raise ValueError(f"an exponent must be a whole number, up to {4 * MAX_DIGITS}")
        return _bounded(base ** int(exponent))

    def _expect(self, token: str) -> None:
        if self._left.pop() != token:
            raise _unreadable()


def _unreadable() -> ValueError:
    return ValueError("write only numbers, brackets and + - * / % ^")


def _bounded(value: Fraction) -> Fraction:
    if max(abs(value.numerator), value.denominator) >= 10**MAX_DIGITS:
        raise ValueError(f"a number has up to {MAX_DIGITS} digits")
    return value


TOOL = Tool("calculator", "Compute an expression such as (12 + 3) * 4.", "expression", calculate)
