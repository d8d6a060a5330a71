"""Compares two LaTeX expressions."""

import logging
import re
from dataclasses import replace
from typing import Any

import sympy
import sympy.physics.units  # `simplify` imports it, and it needs `eval` to load
from math_verify import LatexExtractionConfig, parse, verify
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


def warm_up() -> None:
    """Forbid `eval` and prime the parser, whose caches every job then inherits."""
    logging.disable()
    sympy_parser.parse_expr = _read_literal  # sympy reads even "2" with `eval`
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
    # The library's own timeouts are off, since a signal cannot interrupt big-number arithmetic.
    expected, actual = (
        parse(f"\\boxed{{{text}}}", _LATEX, "no_fallback", "first_match", parsing_timeout=None)
        for text in (gold, given)
    )
    return bool(verify(expected, actual, timeout_seconds=None))


def _read_literal(text: str, *_: Any, **__: Any) -> Any:
    if re.fullmatch(r"[+-]?[0-9]+", text):
        return sympy.Integer(int(text))
    if re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        return sympy.Float(text)
    if text.isidentifier():
        return sympy.Symbol(text)
    raise ValueError("only a number or a name is read from text")
