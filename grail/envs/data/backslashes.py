r"""Finds LaTeX whose single backslash was read as an escape: in JSON, `\times` is a tab and `imes`.

Tabs and line ends are also ordinary text, so each case needs more than the control character.
"""

import re

_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
_CONTROL = re.compile(r"[\a\b\f\n\r\t\v][a-z]")
_NO_WORD = re.compile(
    r"[\a\b][a-z]+"
    r"|\f(?:rac|orall|box|lat(?![a-z]))"
    r"|\v(?:ec(?![a-z])|ar(?:phi|epsilon|theta|nothing)|dots)"
    r"|\t(?:imes|heta|riangle|ilde|herefore|ext(?:[a-z]{2,6})? ?\{|an(?:h|[(^\\{]))"
    r"|\t(?:frac|binom)(?= ?[{\d\\])"  # and not a variable in indented code
    r"|\r(?:ight|ho(?![a-z])|angle|floor|ceil|[vV]ert|brace|m[ {])"
    r"|\n(?:abla|otin(?![a-z])|mid(?= ?[\d\\])|[lg]eq(?![a-z])|eq(?![a-z_.(\[]|\d*\s*[=:,)]))"
)
# These may begin a line or a cell of ordinary text, so they count only inside a formula.
_SHORT = re.compile(r"(?:\n(?:e|eg|i|ot|u|mid)|\t(?:o|op|an|au))(?![a-zA-Z])")
_FORMULA_END = re.compile(r"[^$\n]*(?<![\s(])\$(?!\d)")
_LINE_CHARS = 1000


def require_backslashes(value: object) -> None:
    """Raise `ValueError` if any text within a value has lost a backslash."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            if lost := _first_lost(item):
                command = "\\" + _LETTERS[lost[0]] + lost[1:20]
                raise ValueError(
                    f"it has a control character where {command} seems meant "
                    f"(in JSON, write \\{command})"
                )
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()


def _first_lost(text: str) -> str | None:
    for control in _CONTROL.finditer(text):
        if sure := _NO_WORD.match(text, at := control.start()):
            return sure[0]
        if short := _SHORT.match(text, at):
            line = text[max(0, at - _LINE_CHARS) : at].rpartition("\n")[2]
            is_open = line.count("$") % 2 and _FORMULA_END.match(text, short.end())
            if is_open or line.count("\\(") > line.count("\\)") or short[0] == text:
                return short[0]
    return None
