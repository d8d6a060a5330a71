"""Compares two LaTeX expressions.

Two of `math-verify`'s comparisons are replaced, so that ours also apply within sets, intervals and
matrices: its tolerance is absolute, and of an equation it keeps only the right side.
"""

import logging
import re
from dataclasses import replace
from typing import Any

import sympy
import sympy.physics.units  # `simplify` imports it, and it needs `eval` to load
from math_verify import LatexExtractionConfig, grader, parse, verify
from sympy.core.function import AppliedUndef
from sympy.parsing import sympy_parser

from .channel import Channel
from .worker import forbid_eval

# Its way of dropping units would also drop the t of 4t.
_NO_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)
_LATEX = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NO_UNITS)]
_SAMPLES = (
    (r"\frac{1}{2}", "0.5"),
    (r"(x+1)^2", r"x^2+2x+1"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"2\sqrt{3} - 5i"),
    (r"(-\infty, 2] \cup [3, 4)", r"y = \sin 30^\circ"),
    (r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}", r"\text{even}"),
)
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)(?![\d.])")
_MAY_BE_EULER = re.compile(r"\d+e[-+][1-9]")  # 2e-1

_DIGITS = 60
_EXACT = sympy.Rational(1, 10**45)
_SEVEN_DIGITS, _FIVE_DIGITS = sympy.Rational(5, 10**7), sympy.Rational(5, 10**5)
_SIX_PLACES = sympy.Rational(5, 10**7)

_library_equal, _library_close = grader.sympy_expr_eq, grader.sympy_numeric_eq


def warm_up() -> None:
    """Forbid `eval` and prime the parser, whose caches every job then inherits."""
    logging.disable()
    sympy_parser.parse_expr = _read_literal  # sympy reads even "2" with `eval`
    grader.sympy_expr_eq, grader.sympy_numeric_eq = _equal, _close
    forbid_eval()
    for gold, given in _SAMPLES:
        _are_equal(gold, given)


def are_equal(request: dict[str, str], _: Channel) -> bool:
    """Return whether the request's two expressions are equal."""
    try:
        return _are_equal(request["gold"], request["given"])
    except (MemoryError, RecursionError):
        return False


def _are_equal(gold: str, given: str) -> bool:
    readings = (
        tuple(_with_powers_of_ten(text, keeps_euler) for text in (gold, given))
        for keeps_euler in (False, True)
    )
    return any(_verify(*reading) for reading in dict.fromkeys(readings))


def _with_powers_of_ten(text: str, keeps_euler: bool) -> str:
    def rewritten(number: re.Match[str]) -> str:
        if keeps_euler and _MAY_BE_EULER.fullmatch(number[0]):
            return number[0]
        return rf"({number[1]} \times 10^{{{int(number[2])}}})"

    return _SCIENTIFIC.sub(rewritten, text)


def _verify(gold: str, given: str) -> bool:
    # The library's own timeouts are off, since a signal cannot interrupt big-number arithmetic.
    expected, actual = (
        parse(f"\\boxed{{{text}}}", _LATEX, "no_fallback", "first_match", parsing_timeout=None)
        for text in (gold, given)
    )
    return bool(verify(expected, actual, timeout_seconds=None))


def _equal(gold: Any, given: Any, *settings: Any) -> bool:
    """Let `x = 1 + 1 = 2` stand for 2, but neither `x + y = 2` nor `1 = 2`."""
    gold_sides, sides = _sides(gold), _sides(given)
    if len(gold_sides) > 1 and len(sides) == 1 and not _is_name(gold_sides[0]):
        return False
    if len(sides) > 1 and (len(gold_sides) == 1 or _is_name(gold_sides[0])):
        is_chain = all(_is_name(s) or _equal(s, sides[-1], *settings) for s in sides[:-1])
        if not is_chain and (len(gold_sides) == 1 or len(sides) > 2):
            return False
        if is_chain and len(gold_sides) > 1 and gold_sides[0] == sides[0]:
            return _equal(gold_sides[-1], sides[-1], *settings)
    # Without their names, the values of `x = 2, y = 1` must come in that order.
    members, values = (
        getattr(e, "_unsorted_args", ()) if _is_list(e) else () for e in (gold, given)
    )
    if len(members) > len(set(members)):  # the library would drop the repeat of `1, 2, 2`
        return len(values) == len(members) and all(
            sum(_equal(member, value, *settings) for value in values) >= members.count(member)
            for member in members
        )
    names = {member.lhs for member in members if isinstance(member, sympy.Eq)}
    if len(names) == len(members) == len(values) > 1 and not any(map(grader.is_equation, values)):
        return all(_equal(*pair, *settings) for pair in zip(members, values, strict=True))
    return bool(_library_equal(gold, given, *settings))


def _is_list(expression: Any) -> bool:
    return isinstance(expression, sympy.FiniteSet)


def _sides(expression: Any) -> list[Any]:
    if not grader.is_equation(expression):
        return [expression]
    links = [expression] if isinstance(expression, sympy.Eq) else expression._unsorted_args
    return [links[0].lhs, *(link.rhs for link in links)]


def _is_name(side: Any) -> bool:
    """Return whether this only names a quantity, as `x`, `AB`, `f(2)` and `(x, y)` do."""
    if isinstance(side, sympy.Symbol | AppliedUndef):
        return True
    if isinstance(side, sympy.Pow):  # in a/b
        return side.exp == -1 and _is_name(side.base)
    parts = side.args[:2] if isinstance(side, sympy.Interval) else side.args
    is_compound = isinstance(side, sympy.Mul | sympy.Tuple | sympy.Interval)
    is_word = all(part == sympy.E or _is_name(part) for part in parts)
    return is_compound and is_word


def _close(gold: Any, given: Any, *settings: Any) -> bool:
    """Compare two values. Only a decimal may be rounded, and only relative to its size."""
    if gold.is_Matrix or given.is_Matrix:
        return bool(gold.is_Matrix and given.is_Matrix and _library_close(gold, given, *settings))
    percents = [grader.get_pct_val(side) for side in (gold, given)]
    if percents.count(None) == 1:  # 35 for 35%
        bare = (side if p is None else p for side, p in zip((gold, given), percents, strict=True))
        if _close(*bare):
            return True
    is_rounded = gold.has(sympy.Float) or given.has(sympy.Float)
    gold, given = _exactly(gold), _exactly(given)
    difference = gold - given
    if difference == 0 or not (gold.is_number and given.is_number):
        return bool(difference == 0)
    error, size = (abs(value.evalf(_DIGITS)) for value in (difference, gold))
    if not (error.is_Number and error.is_finite and size.is_finite):
        return False
    if not is_rounded:
        return not difference.is_Rational and bool(error <= _EXACT * size)
    if not (_terminates(gold) and _terminates(given)) and error <= _SEVEN_DIGITS * size:
        return True
    return bool(error <= _SIX_PLACES and error <= _FIVE_DIGITS * size)


def _exactly(value: Any) -> Any:
    """Evaluate with each decimal as the fraction that it spells."""
    return value.xreplace({f: sympy.Rational(str(f)) for f in value.atoms(sympy.Float)}).doit()


def _terminates(value: Any) -> bool:
    return bool(value.is_Rational and pow(10, value.q.bit_length(), value.q) == 0)


def _read_literal(text: str, *_: Any, **__: Any) -> Any:
    if re.fullmatch(r"[+-]?[0-9]+", text):
        return sympy.Integer(int(text))
    if re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        return sympy.Float(text)
    if text.isidentifier():
        return sympy.Symbol(text)
    raise ValueError("only a number or a name is read from text")
