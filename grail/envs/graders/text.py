"""Answers that are text: exact words, the letter of a choice, or an expression in LaTeX.

Expressions are compared by `math-verify`, in a worker that can be killed.
"""

import re
import unicodedata
from collections.abc import Callable

from grail.envs.graders.number import is_balanced, is_bare_number, read_number, unboxed
from grail.envs.sandbox import MIB, Job, Limits, Profile, Sandbox

_CHOICE = re.compile(
    r"(?:(?:the )?(?:correct |final )?(?:answer|option|choice)(?: is)?:? )*"
    r"[(\[]?(?P<letter>[a-z])(?:[)\].:]{1,2}(?: (?P<rest>.*))?)?"
)
_ANOTHER_CHOICE = re.compile(r"(?<![\w.])[a-z][)\].:](?!\w)|^(?:or|and) [a-z]\b|\bor [b-z]\b")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

ALGEBRA_LIMITS = Limits(cpu_seconds=3, memory_bytes=1024 * MIB)
# It needs no jail, since it parses and never runs.
ALGEBRA = Sandbox(Profile("algebra", packages=("math_verify", "sympy"), jailed=False))

_MAX_EXPRESSION_CHARS = 1000
_INLINE = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_LEAD_IN = re.compile(r"(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?answer(?: is:?|:)", re.I)
_WITH_UNIT = re.compile(r"\\?\$?-?[\d.,]+(?: (?:[a-z]{3,}|[ckm]m|kg|ft))+")
# Where `math-verify` alone would drop a second guess as a unit, add two up, or not read a sign.
_EXPRESSION_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"\\(?:text\w*|mbox|mathrm)\{([^{}]*(?:\s\d|\bor\b|illion|thousand)[^{}]*)\}", r" \1 "),
    (
        r"(?<=[\d}])(?:\s|\\[, ])*\\(?:text|mbox)\{(?: [a-z]|[a-z .]{2,})\}(?:\^\{?[23]\}?)?$",
        "",
    ),  # a unit
    (r"^[-\d.]+(?:\s+[-\d.]+)+\s*$", lambda numbers: _as_list(numbers[0])),
    (r"\u221a\s*(?:(\d+|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
)
_SPACING = re.compile(r"\\(?:left|right)(?![a-z])|\\[,!;: ]|(?<!\d)\s|\s(?!\d)")


def plain_text(answer: str) -> str:
    """Remove what people vary freely: letter case, spacing, quotes, a box and a full stop."""
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", unboxed(answer) or "")
    text = " ".join(unicodedata.normalize("NFC", text).translate(_QUOTES).casefold().split())
    bare = text.removesuffix(".")
    if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "'\"" and bare[0] not in bare[1:-1]:
        bare = bare[1:-1].removesuffix(".")
    return bare or text


def read_choice(answer: str) -> str | None:
    """Return the letter in `B`, `(b)` or `B. Paris`, unless another is named too."""
    choice = _CHOICE.fullmatch(plain_text(answer))
    if not choice or _ANOTHER_CHOICE.search(choice["rest"] or ""):
        return None
    return choice["letter"]


def is_equal_expression(expected: str, answer: str) -> tuple[bool, float | None]:
    """Return whether two LaTeX answers are equal, and the clock share if a worker was asked."""
    gold, given = read_expression(expected), read_expression(answer)
    if not gold or not given:
        return False, None
    if _spelling(gold) == _spelling(given):
        return True, None
    if len({read_number(side) for side in given.split("=") if is_bare_number(side)}) > 1:
        return False, None  # 1 = 2, of which the library reads only the end
    if _WITH_UNIT.fullmatch(given) and is_bare_number(gold):
        return (number := read_number(given)) is not None and number == read_number(gold), None
    outcome = ALGEBRA.run(Job("are_equal", {"gold": gold, "given": given}, ALGEBRA_LIMITS))
    return outcome.result is True, outcome.clock_share


def read_expression(answer: str) -> str | None:
    """Take the mathematics out of its box or its sentence. Several formulas become a list."""
    text = unboxed(answer)
    if text is None or len(text) > _MAX_EXPRESSION_CHARS:
        return None
    text = text.strip()
    if lead_in := _LEAD_IN.match(text):
        text = text[lead_in.end() :]
    formulas = ["".join(groups).strip() for groups in _INLINE.findall(text)]
    if formulas and not re.search(r"[\d\\]|\bnot\b", _INLINE.sub("", text)):
        text = ", ".join(dict.fromkeys(formulas))
    text = re.sub(r"(?<!\\right)\.$", "", text.strip()).strip()
    for pattern, replacement in _EXPRESSION_REWRITES:
        text = re.sub(pattern, replacement, text).strip()
    return text if is_balanced(text) else None


def _as_list(numbers: str) -> str:
    """Put commas between guesses: `1 000` is a number, `3 - 1` a difference, `1 2` two guesses."""
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+", numbers):
        return numbers.replace(" ", "")
    return re.sub(r"(?<=\d)\s+(?=-?[\d.])", ", ", numbers)


def _spelling(expression: str) -> str:
    return re.sub(r"\\[dtc]frac", r"\\frac", _SPACING.sub("", expression))
