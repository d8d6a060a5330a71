"""Reads the one number that an answer states, and the LaTeX boxes that any answer may be in."""

import re
from fractions import Fraction

from grail.envs.graders.units import NUMBER_WORDS

TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|sf|tt|up|normal)?|math(?:rm|bf|it|sf)|[mh]box)(?![a-z])"

_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_BARE = re.compile(r"-?\d+(?:[.,]\d+)*|.")
_GUESS_BESIDE = re.compile(
    r"\d\W{0,3}\bor\W{0,3}\\(?:boxed|fbox)|\\boxed\{[^{}]*\}\W{0,3}\bor\W{0,3}\d"
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)

_MAX_CHARS = 500
_FULL_WIDTH = {0xFF10 + digit: str(digit) for digit in range(10)}
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LOWERED = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_OPERAND = r"[(\s-]*+\d[\d.,]*+[)\s]*+"
# What changes neither the value nor how many values there are.
_REWRITES = (
    (r"\{,\}", ","),
    (r"\\[!,;:]|\\?[$€£¥₹%]|\\[()\[\]]|\*\*(?!\s*\d+\s*$)|\^\{?\\circ\}?", ""),
    (r"\\[dtc]?frac\s*(?:\{\s*(-?[\d.]+)\s*\}|(\d))\s*(?:\{\s*([\d.]+)\s*\}|(\d))", r" \1\2/\3\4"),
    (r"\\times\b|\\cdot\b|[\u00d7\u00b7]", "*"),
    (r"\\div\b", "/"),
    (rf"{TEXT_COMMAND}|\\(?:q?quad|displaystyle)\b|\\ |[{{}}~]", " "),
    (r"\s+", " "),
    (r"(?<=[a-z]) ?\^ ?[23]\b", ""),  # square metres
    (r"(?<=\d) ?[*x] ?10 ?\^ ?\(?([-+]?\d+)\)?", r"e\1"),
    (rf"^{_OPERAND}(?:[-+*/x\u00f7]{_OPERAND})++=", ""),  # 9 * 2 = 18
    (r"(?<![\w]) ?- (?=\d)", "-"),
)
_NUMBER = re.compile(
    r"(?P<sign>(?<!\w)-)?"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
    r"(?P<exponent>e[+-]?\d{1,3}(?!\d))?(?: ?/ ?(?P<divisor>\d+(?:\.\d+)?))?"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)}))?",
    re.ASCII,
)
# Beside the number, these hedge it, name another or make it part of an expression.
_DOUBT = re.compile(
    r"[\d\\^<>\u2264\u2265\u2260\u00b1\u221a\u03c0¼½¾\u2070-\u209f\u2150-\u215f]|#!|# ?\+"
    r"|\b(?:or|not|either|between|(?:more|less|fewer|greater) than|at (?:least|most))\b"
    r"|\b(?:negative|minus|over|under|above|below|up to|sqrt|root(?: of)?|log|ln|sin|cos|tan)[ (]+#"
    r"|\b(?:never|cannot be|anything but|other than) +#"
    r"|\b(?:half|third|quarter)(?: of)? +#|\b(?:twice|double) +#|n't\b"
    r"|# ?(?:k|bn|[a-z]+illions?|dozens?|pi|squared|cubed|factorial|tenths?|halves|thirds)\b"
    rf"|# ?(?:,|and|to|plus|minus|times|over)(?: an?)? (?:{NUMBER_WORDS})\b(?! [a-z])"
    r"|#[abeinxyz]\b|# [xyz]\b|# ?[-*] ?[a-z]\b|\b[a-z] ?[-+*/] ?(?:[a-z] ?=)? *#"
)


def boxes(text: str) -> list[str] | None:
    """Return what each outermost \\boxed holds, or None if one is not closed."""
    found, end = [], 0
    while box := _BOX.search(text, end):
        start = box.end()
        if not text.startswith("{", start):  # \boxed 2
            end = bare.end() if (bare := _BARE.match(text, start)) else start
            found.append(text[start:end])
            continue
        depth = 0
        for brace in _BRACE.finditer(text, start):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if not depth:
                found.append(text[start + 1 : (end := brace.end()) - 1].strip())
                break
        else:
            return None
    return found


def unboxed(text: str) -> str | None:
    """Return what is boxed, joined by commas, or the text if it has no box. None if unclear."""
    found = None if _GUESS_BESIDE.search(text) else boxes(text)
    return None if found is None else ", ".join(dict.fromkeys(found)) if found else text


def is_balanced(text: str) -> bool:
    """Return whether every brace of a text is closed."""
    return boxes(f"\\boxed{{{text}}}") == [text.strip()]


def in_ascii(text: str) -> str:
    """Write Unicode's digits, minus signs, powers and subscripts as LaTeX does."""
    text = re.sub("[\u2212\u2013]", "-", text.translate(_FULL_WIDTH))
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
    return re.sub("[₀-₉]+", lambda index: f"_{{{index[0].translate(_LOWERED)}}}", text)


def read_number(answer: str) -> Fraction | None:
    """Return an answer's one number, or None. Units, currencies and a sentence are ignored."""
    if answer.count("####") == 1:  # GSM8K's own mark, which models have learned
        answer = answer.partition("####")[2]
    text = unboxed(answer)
    if text is None or len(text) > _MAX_CHARS:
        return None
    text = in_ascii(text).strip().lower()
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    number = _NUMBER.search(text)
    if not number or _DOUBT.search(f"{text[: number.start()]} #{text[number.end() :]}"):
        return None
    digits = re.sub("[, ]", "", number["digits"]) + (number["exponent"] or "")
    if not (divisor := Fraction(number["divisor"] or 1)):
        return None
    value = Fraction(digits) * _SCALES.get(number["scale"], 1) / divisor
    return -value if number["sign"] else value


def is_bare_number(answer: str) -> bool:
    """Return whether an answer has only digits, separators and a sign."""
    return bool(re.fullmatch(r"[+-]?[\d.,\s]+", answer, re.ASCII))
