"""Answers that are text: exact words, the letter of a choice, or an expression in LaTeX.

Expressions are compared by `math-verify`, in a worker that can be killed. What that library would
drop, such as a unit or a base, is compared here first.
"""

import math
import re
import string
import unicodedata
from collections.abc import Callable

from grail.envs.graders.number import (
    TEXT_COMMAND,
    boxes,
    in_ascii,
    is_balanced,
    read_number,
    unboxed,
)
from grail.envs.graders.units import CHANGES_VALUE, split_unit, units_conflict
from grail.envs.sandbox import MIB, Job, Limits, Profile, Sandbox

_CHOICE = re.compile(
    r"(?:(?:the )?(?:correct |final )?(?:answer|option|choice)(?: is)?:? )*"
    r"[(\[]?(?P<letter>[a-z])(?:(?: ?[)\]][.:]?|[.:]{1,2}(?!\S)| [-\u2013\u2014] ) ?(?P<rest>.*))?"
)
_CHOICE_MARKUP = re.compile(rf"{TEXT_COMMAND}|\\(?:left|right|q?quad)\b|\\[,;:! ()]|\*\*|[{{}}$~]")
_ANOTHER_CHOICE = re.compile(
    r"(?:^|(?<![-+*=])[\s,;/])[(\[]?[a-z][)\].:](?!\w)|^(?:or|and) [a-z]\b|\bor [b-z]\b"
    r"|\b(?:answer is|maybe|perhaps|actually) [b-z]\b|^is (?:wrong|incorrect|not)\b"
    r"|^[\s,;/&]*[a-e](?:[\s,;/&]+[a-e])*$"
)
_INITIAL = re.compile(r"(?<![,;/] )(?<!\bor )(?<!\band )(?<!\S)([a-z])\.(?= [a-z])")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

ALGEBRA_LIMITS = Limits(cpu_seconds=3, memory_bytes=1024 * MIB)
# It needs no jail, since it parses and never runs.
ALGEBRA = Sandbox(Profile("algebra", packages=("math_verify", "sympy"), jailed=False))

_MAX_EXPRESSION_CHARS = 1000
_INLINE = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_LEAD_IN = re.compile(r"(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?answer(?: is:?|:)", re.I)
# What data sets write where a problem has no result.
_NO_ANSWER = re.compile(r"proof|not[ _]?found|n/a|nan|null|qed|\\(?:black)?square|\\phantom.*")
_EXPRESSION_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (rf"{TEXT_COMMAND}\s*(?=\{{)", r"\\text"),
    (r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
    (r"\s*(?:\\text\{\s*(?:\\?%|percent)\s*\}|\\?%|\bpercent\b)", r"\\%"),
    (r"\^\s*(?:\\circ|\{\\circ\})|°|\\degree\b", r"^{\\circ}"),
    (r"^\\text\{\s*(-?\d[\d.,:]*)([^{}\d]*)\}$", r"\1\\text{\2}"),
    (r"\\text\{\s*\}", ""),
    # The library would take a second guess for a word, add two up, or multiply by adding.
    (r"\\text\{([^{}]*(?:\s\d|\bor\b)[^{}]*)\}", r" \1 "),
    (r"^[-\d.]+(?:\s+[-\d.]+)+\s*$", lambda numbers: _as_list(numbers[0])),
    (r"(?<![\w^.])(\d+\)?)\s*(?=(?:\\left)?\((?:\d|\\[dt]?frac))", r"\1 \\cdot "),
    (r"\u221a\s*(?:(\d+|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\u00d7|(?<=\d) ?x ?(?=10\^)", r" \\times "),
    (r"(?<=\d)(?:,\\!\s*|\{,\})(?=\d{3}(?!\d))", ""),
    (r"=\s*(?:\\\$)?-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?$", lambda total: total[0].replace(",", "")),
    (r"\u03c0", r"\\pi "),
    (r"(?<![\w.])(\d*)\.(\d*)\\overline\{(\d+)\}", lambda digits: _repeating(*digits.groups())),
)
_SPACING = re.compile(r"\\(?:left|right)(?![a-z])|\\!|(?<!\d)\s|\s(?!\d)")
_OPTION = re.compile(r"(?:\\text\{\s*\(([A-E])\)\s*\}|\(([A-E])\)(?=\s|$))\s*(.*)", re.DOTALL)
_BASE = re.compile(r"(?<![\w^.])[\d.]+\)?_(\d+|\{(?:\\text\{)?\s*\w+)")
_CLOCK = re.compile(r"(\d\d?)(?::([0-5]\d))?(?:([ap])m)?")
_NAME_OR_LETTER = re.compile(
    r"\\(?:text|mathbb|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\A[A-Z][a-z]{2}[a-zA-Z ]*\Z|[a-zA-Z]"
)
_MODULUS = re.compile(r"(?:\\[bp]|(?<![a-z]))mod(?:ulo)?(?![a-z])\W*(\w+)")
_SET = re.compile(r"(?:.*(?:=|\\in))?\\\{[^()\[\]|:<>]*\\\}")
_ORDERED = re.compile(r"(?:.*(?:=|\\in))?[(\[][^()\[\],]*,[^()\[\]]*[)\]]")
_GOES_ON = re.compile(r",\s*(?:\\[lc]?dots|\.\.\.)")


def plain_text(answer: str) -> str:
    """Remove what people vary freely: letter case, spacing, quotes, a box and a full stop."""
    text = re.sub(rf"{TEXT_COMMAND}\{{([^{{}}]*)\}}", r"\1", unboxed(answer) or "")
    text = " ".join(unicodedata.normalize("NFC", text).translate(_QUOTES).casefold().split())
    bare = text.removesuffix(".")
    if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "'\"" and bare[0] not in bare[1:-1]:
        bare = bare[1:-1].removesuffix(".")
    return bare or text


def read_choice(answer: str) -> str | None:
    """Return the letter in `B`, `\\textbf{(b)}` or `B. Paris`, unless another is named too."""
    text = _CHOICE_MARKUP.sub(lambda m: "" if m[0] in "**}$" else " ", unboxed(answer) or "")
    choice = _CHOICE.fullmatch(plain_text(text))
    if not choice:
        return None
    # The F of `John F. Kennedy` is an initial. The next letter would go on with a list of choices.
    following = chr(ord(choice["letter"]) + 1)
    rest = _INITIAL.sub(lambda m: m[0] if m[1] == following else m[1], choice["rest"] or "")
    return None if _ANOTHER_CHOICE.search(rest) else choice["letter"]


def boxed_results(solution: str) -> str:
    """Return all that a worked solution boxes, as a list. A result that is repeated counts once."""
    results: dict[object, str] = {}
    for box in boxes(solution) or ():
        if expression := read_expression(box):
            number = None if re.search(r"[a-z]", box.replace("frac", "")) else read_number(box)
            results.setdefault(_spelling(expression) if number is None else number, box)
    return ", ".join(results.values())


def is_equal_expression(expected: str, answer: str) -> tuple[bool, float | None]:
    """Return whether two LaTeX answers are equal, and the clock share if a worker was asked."""
    gold, given = read_expression(expected), read_expression(answer)
    if not gold or not given:
        return False, None
    if _spelling(gold) == _spelling(given):
        return True, None
    if (time := _clock(gold)) and _is_time(time):
        return _is_same_time(time, _clock(given)), None

    (letter, gold), (given_letter, given) = _split_option(gold), _split_option(given)
    if letter and not (gold and given and read_choice(given) is None):
        return letter == read_choice(answer), None
    if letter and given_letter not in (None, letter):
        return False, None

    gold, unit = split_unit(gold, is_number=False)
    given, given_unit = split_unit(given, is_number=not re.search(r"(?<![\\a-z])[a-z]", gold))
    if not gold or not given or units_conflict(unit, given_unit) or _marks_differ(gold, given):
        return False, None
    if _spelling(gold) == _spelling(given):
        return True, None
    gold, given = _with_cases_apart(gold, given)
    outcome = ALGEBRA.run(Job("are_equal", {"gold": gold, "given": given}, ALGEBRA_LIMITS))
    return outcome.result is True, outcome.clock_share


def read_expression(answer: str) -> str | None:
    """Take the mathematics out of its box or its sentence. Several formulas become a list."""
    text = unboxed(answer)
    if text is None or len(text) > _MAX_EXPRESSION_CHARS or _NO_ANSWER.fullmatch(plain_text(text)):
        return None
    text = in_ascii(text).strip()
    if lead_in := _LEAD_IN.match(text):
        text = text[lead_in.end() :]
    text = re.sub(r"(?<!\\right)(?<!\.)\.$", "", _formulas_in(text).strip()).strip()
    for pattern, replacement in _EXPRESSION_REWRITES:
        text = re.sub(pattern, replacement, text).strip()
    return text if is_balanced(text) else None


def _formulas_in(sentence: str) -> str:
    """Return a sentence's formulas and last words, or all of it if its prose bears on the value."""
    formulas = list(_INLINE.finditer(sentence))
    prose = _INLINE.sub(" ", sentence)
    if len(formulas) > 1:
        prose = re.sub(r"\b(?:either|or)\b", "", prose)  # two roots
    if not formulas or re.search(r"[\d\\]", prose) or CHANGES_VALUE.search(prose):
        return sentence
    text = ", ".join(dict.fromkeys("".join(formula.groups("")).strip() for formula in formulas))
    with_unit = rf"{text}\text{{ {sentence[formulas[-1].end() :].strip(' .')}}}"
    return with_unit if split_unit(with_unit, is_number=False)[0] == text else text


def _as_list(numbers: str) -> str:
    """Put commas between guesses: `1 000` is a number, `3 - 1` a difference, `1 2` two guesses."""
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+", numbers):
        return numbers.replace(" ", "")
    return re.sub(r"(?<=\d)\s+(?=-?[\d.])", ", ", numbers)


def _repeating(whole: str, fixed: str, period: str) -> str:
    """Write a repeating decimal as a fraction."""
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _spelling(expression: str) -> str:
    return re.sub(r"\\[dtc]frac", r"\\frac", _SPACING.sub("", expression))


def _split_option(expression: str) -> tuple[str | None, str]:
    """Split `(D) 21` into the letter of a choice and its value."""
    option = _OPTION.fullmatch(expression)
    return ((option[1] or option[2]).lower(), option[3]) if option else (None, expression)


def _marks_differ(gold: str, given: str) -> bool:
    """Compare bases and moduli, which an answer may leave out, brackets, and a sequence's dots."""
    if not set(_MODULUS.findall(given)) <= set(_MODULUS.findall(gold)):
        return True
    texts = (_spelling(gold), _spelling(given))
    if any(map(_SET.fullmatch, texts)) and any(map(_ORDERED.fullmatch, texts)):
        return True
    bases, given_bases = (
        {re.sub(r"\\text|\W", "", base) for base in _BASE.findall(text)} for text in (gold, given)
    )
    if given_bases and given_bases != (bases or {"10"}):
        return True
    return bool(_GOES_ON.search(gold)) != bool(_GOES_ON.search(given))


def _with_cases_apart(*expressions: str) -> list[str]:
    """Rename the R of `R - r`, since the library reads all variables in lower case."""
    found = [set(_NAME_OR_LETTER.findall(text)) for text in expressions]
    twins = [x for x in string.ascii_uppercase if any({x, x.lower()} <= each for each in found)]
    used = {name.lower() for each in found for name in each}
    names = dict(zip(twins, (x for x in "qwzvuyxskjhpnmlba" if x not in used), strict=False))
    return [_NAME_OR_LETTER.sub(lambda m: names.get(m[0], m[0]), text) for text in expressions]


def _clock(expression: str) -> re.Match[str] | None:
    return _CLOCK.fullmatch(re.sub(r"\\text|\\!|[\s{}]|(?<=[apm])\.", "", expression.lower()))


def _is_time(clock: re.Match[str]) -> bool:
    """Tell 6:15 from a ratio, which would be in lowest terms."""
    hour, minute, half = clock.groups()
    return bool(half or (minute and (minute[0] == "0" or math.gcd(int(hour), int(minute)) > 1)))


def _is_same_time(gold: re.Match[str], given: re.Match[str] | None) -> bool:
    """Compare on a clock of 24 hours, or of 12 if the reference leaves the half of the day open."""
    if not given or int(gold[2] or 0) != int(given[2] or 0):
        return False
    first, second = (
        int(t[1]) % 12 + 12 * (t[3] == "p") if t[3] else int(t[1]) for t in (gold, given)
    )
    return first == second or (not gold[3] and bool(given[3]) and first == int(given[1]))
