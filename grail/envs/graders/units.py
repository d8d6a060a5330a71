"""The unit after a value. An answer may leave it out, but may not name another."""

import re

# Each begins with the name that stands for all of its spellings. A plural's s is implied.
_NAMES = """
    mm millimeter millimetre, cm centimeter centimetre, dm decimeter, m meter metre,
    km kilometer kilometre, nm nanometer, in inch inches, ft foot feet, yd yard, mi mile,
    mg milligram, g gram, kg kilogram, oz ounce, lb pound, ton tonne, acre, ha hectare,
    ml milliliter millilitre, l liter litre, gal gallon, qt quart, pt pint, cup,
    ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year, am, pm,
    $ dollar usd, cent ¢, € euro eur, £ gbp, ¥ yen, ₹ rupee, % percent,
    ° deg degree, rad radian, c celsius, f fahrenheit, k kelvin, n newton, j joule, kj, w watt,
    kw, v volt, ev, kev, mev, hz hertz, khz, mhz, pa pascal, kpa, mol mole, kb, mb, gb,
    north, south, east, west, 2 squared, 3 cubed
"""
_KNOWN = {name: group.split()[0] for group in _NAMES.split(",") for name in group.split()}
_CURRENCY = re.compile(r"\\\$|[€£¥₹]|^[^$]*\$[^$]*$")
_SPELLINGS = (
    (r"\^\s*\{?\\circ\}?|\\degree", " ° "),
    (r"\\[a-z]+|\bin (?:total|all)\b|\bper\b", " "),
    (r"\b([ap])\.\s?m\b", r"\1m"),
    (r"\bmph\b", "mi h"),
    (r"\bkm?ph\b", "km h"),
    (r"(?:°|\bdegrees?)[\s{}\\,~]*(?=(?:[cf]|celsius|fahrenheit)\b)", ""),
    (r"\b(?:square|sq)\b\.?\s*([a-z]+)", r"\1 2"),
    (r"\b(?:cubic|cu)\b\.?\s*([a-z]+)", r"\1 3"),
    (r"\^\s*\{?-1\}?", ""),
    ("²", " 2"),
    ("³", " 3"),
)
# A power after a letter belongs to the unit.
_LAST_DIGIT = re.compile(r"(?s).*(?<![a-z]\^)(?<!\}\^)(?<!\^\{)(?<!\^-)(?<!\^\{-)\d")

NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    "|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|third|quarter"
)
# Beside a value, these change it or leave room for another.
CHANGES_VALUE = re.compile(
    r"\b(?:or|not|either|between|negative|minus|plus|than|at (?:least|most)|up to|and (?:up|above)"
    r"|hundred(?:th)?s?|thousand(?:th)?s?|[a-z]+illions?|dozens?|tenths?|halves|thirds|fourths"
    rf"|factorial|pi|sqrt|root|(?:and|to|times|over)(?: an?)? (?:{NUMBER_WORDS}))\b|n't\b"
    r"|^\W*(?:squared|cubed|[eixyz])\W*$",
    re.IGNORECASE,
)

_WORDS = r"\\text\{(?:[a-zA-Z\s.~/°¢-]|\^\d)*\}(?:\^(?:\d|\{-?\d\}))?"
_TEXT_UNIT = re.compile(rf"(?:\^\{{?\\circ\}}?\s*)?{_WORDS}(?:(?:\s|/|\\cdot)*{_WORDS})*$")
_BARE_UNIT = re.compile(
    r"(?:(?<=[\d}])|(?<=\\pi))(?:\s*\^\{\\circ\}\s*|\s+|(?=[a-zA-Z]{2}))"
    r"[a-zA-Z][a-zA-Z ./]*(?:\^(?:[23]|\{[23]\}))?$"
)


def units_differ(reference: str, answer: str) -> bool:
    """Return whether both texts name a unit after their last number, and not the same one."""
    return units_conflict(_unit_in(reference), _unit_in(answer))


def units_conflict(first: str, second: str) -> bool:
    """Compare measures such as `cm` by meaning. Other words, such as `red apples`, must overlap."""
    words = [_words(first), _words(second)]
    if not all(words) or any("unit" in each for each in words):
        return False
    measures = [_measure(each) for each in words]
    if all(measures):
        return measures[0] != measures[1]
    return not {*words[0]} & {*words[1]}


def split_unit(expression: str, is_number: bool) -> tuple[str, str]:
    """Split LaTeX into its value and its unit, which may be empty.

    Letters outside `\\text` may be variables. Unless the value `is_number`, they are a unit only
    if they stand apart and spell a known one.
    """
    value, unit = expression, ""
    if found := _TEXT_UNIT.search(expression) or _BARE_UNIT.search(expression):
        before, text = expression[: found.start()].strip(), found[0]
        words = _words(text)
        is_known, is_word = bool(_measure(words[:1])), bool(re.search(r"[a-z]{3}", " ".join(words)))
        if "\\text" in text:
            is_unit = is_known or is_word or bool(re.search(r"\{\s|[a-zA-Z.]{2}\}", text))
        elif is_number:  # 5 m is five metres, but 5m and 5 c are products
            is_unit = is_word or (is_known and not re.fullmatch(r"\s+[cfjknvw]", text))
        else:
            is_unit = is_known and bool(re.match(r"\s+[a-zA-Z.]{2}|\s*\^", text))
        is_plain = not CHANGES_VALUE.search(re.sub(r"\\text|[{}]", " ", text))
        if is_unit and is_plain and re.search(r"[\w})\]!]$", before):
            value, unit = before, text
    if sign := re.search(r"(?:\^\{\\circ\}|\\%)$", value):  # which the parser reads itself
        unit = f"{sign[0]} {unit}"
    return re.sub("[€£¥₹]", "", value), _currency(value) or unit


def _currency(text: str) -> str:
    sign = _CURRENCY.search(text)
    return "" if not sign else "$" if "$" in sign[0] else sign[0]


def _unit_in(text: str) -> str:
    value = _LAST_DIGIT.match(text.lower())
    return _currency(text) or (text[value.end() :] if value else "")


def _words(unit: str) -> list[str]:
    text = unit.lower() if unit == "$" else unit.lower().replace("$", " ")
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    words = re.findall(r"[a-z]+|[23$¢€£¥₹%°]", text)
    return [_KNOWN.get(w) or _KNOWN.get(w.removesuffix("s"), w.removesuffix("s")) for w in words]


def _measure(words: list[str]) -> list[str]:
    """Return the known units that the words begin with. Money is not told apart by its rate."""
    known = next((n for n, word in enumerate(words) if word not in _KNOWN), len(words))
    return words[:1] if known and words[0] in "$€£¥₹" else words[:known]
