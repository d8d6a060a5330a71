"""The operator's own prompts and answers. The variant names the grader."""

import re
from collections.abc import Callable

from grail.envs.base import Columns, Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.graders.number import read_number
from grail.envs.graders.text import (
    ALGEBRA,
    is_equal_expression,
    plain_text,
    read_choice,
    read_expression,
)
from grail.envs.tags import chat, read_reply

_ANSWER_IS = {
    "auto": "the answer alone",
    "exact": "the answer alone",
    "number": "the number alone",
    "choice": "the letter of your choice",
    "math": "the result in LaTeX",
}
_READERS: dict[str, Callable[[str], object]] = {
    "exact": plain_text,
    "number": read_number,
    "choice": read_choice,
    "math": read_expression,
}
# With a leading zero it is a code, such as 007.
_NUMERAL = re.compile(r"[-+\u2212$€£]{0,2}(?!0\d)[\d.][\d.,\s]*(?:[eE][-+]?\d+)? ?[%€]?")
# A bookkeeper's negative numbers, and decimal commas.
_AMBIGUOUS = re.compile(r"\([$€£]?\d[\d.,]*\)|[\d.,]+-|-?\d[\d.\s]*,(?:\d\d?|\d{4,})|-?0,\d+")
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_AMBIGUOUS_BESIDE_SEMICOLONS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class Custom(RowEnvironment):
    """Your own file of prompts and answers."""

    id = "custom"
    version = 1
    variants = tuple(_ANSWER_IS)
    columns = Columns(
        {"prompt": ("prompt", "question", "problem"), "answer": ("answer", "solution", "target")}
    )

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        answer = fields.text("answer").strip()
        if variant != "exact" and _SPREADSHEET_ERROR.fullmatch(answer):
            raise ValueError(f"its answer is the spreadsheet error {answer}")
        is_doubtful = variant in ("auto", "number") and bool(_AMBIGUOUS.fullmatch(answer))
        if fields.decimal_commas and variant != "exact":
            is_doubtful = any(
                p.fullmatch(answer) for p in (_AMBIGUOUS, _AMBIGUOUS_BESIDE_SEMICOLONS)
            )
        if is_doubtful:
            raise ValueError(
                f"its answer {answer[:60]!r} can be read in two ways (write numbers as -1234.5, "
                "in a file with commas between cells, or compare text with custom/exact)"
            )
        if _READERS[_grader(variant, answer)](answer) in (None, ""):
            raise ValueError(f"the grader custom/{variant} cannot read its answer {answer[:60]!r}")
        return Row(prompt=fields.text("prompt").strip(), answer=answer)

    def start(self) -> None:
        if self.variant == "math":
            self.uses_workers = True
            ALGEBRA.start()

    def problem_of(self, row: Row) -> Problem:
        answer_is = _ANSWER_IS[str(self.variant)]
        return Problem(chat(self.thinking_mode, row.prompt, answer_is), row.answer)

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion)
        if self.variant == "math":
            correct, clock_share = is_equal_expression(problem.answer, reply.plain)
        else:
            read, clock_share = _READERS[_grader(self.variant, problem.answer)], None
            given = (read(reply.plain), read(reply.answer.strip()))  # the marks may belong to it
            correct = reply.answered and read(problem.answer) in given
        return Grade.of(
            correct,
            clock_share,
            correct=0.9 * correct,
            tidy=0.05 * reply.is_tidy,
            reasoned=0.05 * reply.reasoned,
        )


def _grader(variant: str | None, reference: str) -> str:
    if variant != "auto":
        return str(variant)
    is_number = _NUMERAL.fullmatch(reference) and read_number(reference) is not None
    return "number" if is_number else "exact"
