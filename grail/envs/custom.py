"""The operator's own prompts and answers. The variant names the grader."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from grail.envs.base import Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.data.layouts import COLUMNS, Question, is_plain, read_question
from grail.envs.data.pictures import with_images
from grail.envs.data.rows import IMAGES
from grail.envs.graders.number import boxes, read_number
from grail.envs.graders.text import (
    ALGEBRA,
    is_equal_expression,
    plain_text,
    read_choice,
    read_expression,
)
from grail.envs.graders.units import units_differ
from grail.envs.prose import DECLARED, Kind
from grail.envs.tags import Reply, chat, read_reply, styled
from grail.model.messages import with_system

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
_KINDS: dict[str, Kind] = {
    "exact": "text",
    "number": "number",
    "choice": "choice",
    "math": "expression",
}
# With a leading zero it is a code, such as 007.
_NUMERAL = re.compile(r"[-+\u2212$€£]{0,2}(?!0\d)[\d.][\d.,\s]*(?:[eE][-+]?\d+)? ?[%€]?")
# A bookkeeper's negative numbers, and decimal commas.
_AMBIGUOUS = re.compile(r"\([$€£]?\d[\d.,]*\)|[\d.,]+-|-?\d[\d.\s]*,(?:\d\d?|\d{4,})|-?0,\d+")
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_AMBIGUOUS_BESIDE_SEMICOLONS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
# What comes before the result of a worked solution: up to GSM8K's mark, or a model's thoughts.
_WORKING = re.compile(r"\A(?:.*(?:^|\s)#### *(?=\S[^\n]*\Z)|<think>.*</think>\s*(?=\S))", re.DOTALL)
_SENTENCE = re.compile(r"(?:\S+\s+){12}|(?:\S+\s+){4,}\S+[.!]\Z")
_PLAIN = styled("instructed", "plain")


class Custom(RowEnvironment):
    """Your own file of prompts and answers."""

    id = "custom"
    version = 2
    former_versions: ClassVar[tuple[int, ...]] = (1,)
    variants = tuple(_ANSWER_IS)
    columns = COLUMNS
    private_columns = ("answer", "others", "answers")  # the last is `OwnGrader`'s

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        question = read_question(fields)
        answers, details = list(question.answers), details_of(question)
        stored = ""
        if question.choices and variant == "auto":
            variant = "choice"
            details["grader"] = (variant,)
        elif question.choices and variant != "choice":
            answers = [question.choices[letter] for letter in answers]
        elif variant != "exact":
            answers = [_WORKING.sub("", answer) for answer in answers]
            if is_plain(fields):  # stored runs name such rows by their digest
                stored = question.answers[0]
            elif (finals := [_final(a, str(variant), question.text) for a in answers]) != answers:
                answers = finals
                fields.notes.append(
                    "its answer is prose, so only its final answer counts (`grail env show` "
                    "prints that, and custom/exact compares all of the text)"
                )
            if variant == "auto" and _SENTENCE.match(answers[0]) and not boxes(answers[0]):
                fields.notes.append(
                    "its answer is a long text that a reply must repeat word for word (end it "
                    "with `#### RESULT`, or grade with --env judge)"
                )
        for answer in answers:
            _require_readable(answer, variant, fields.decimal_commas)
        if answers[1:]:
            details["others"] = tuple(answers[1:])
        return Row(prompt=question.text, answer=stored or answers[0], details=details)

    def start(self) -> None:
        if self.variant == "math":
            self.uses_workers = True
            ALGEBRA.start()

    def problem_of(self, row: Row) -> Problem:
        details = row.details
        *system, asked = chat(self.thinking_mode, row.prompt, _ANSWER_IS[self._variant(details)])
        turns = zip(details.get("roles", ()), details.get("turns", ()), strict=False)
        messages = [*system, *({"role": role, "content": text} for role, text in turns), asked]
        shown = with_images(messages, details.get(IMAGES, ()))
        own_system = "".join(details.get("system", ()))
        is_worked = self.variant in _ANSWER_IS and self.variant != "exact"
        answer = _WORKING.sub("", row.answer) if is_worked else row.answer
        return Problem(with_system(shown, own_system), answer, details)

    def grade(self, problem: Problem, completion: str) -> Grade:
        variant, graded = self._variant(problem.details), []
        for reference in (problem.answer, *problem.details.get("others", ())):
            grader = _grader(variant, reference)
            reply = read_reply(self.thinking_mode, completion, _KINDS[grader])
            correct, clock_share = _compare(grader, reference, reply)
            graded.append((correct, reply, clock_share))
            if correct:
                break
        correct, reply, _ = graded[-1 if correct else 0]
        return Grade.of(
            correct,
            max((share for *_, share in graded if share is not None), default=None),
            correct=0.9 * correct,
            tidy=0.05 * reply.is_tidy,
            reasoned=0.05 * reply.reasoned,
        )

    def _variant(self, details: Mapping[str, Sequence[str]]) -> str:
        """Under `auto`, a row with choices is graded by its letter."""
        return "choice" if details.get("grader") else str(self.variant)


def details_of(question: Question) -> dict[str, tuple[str, ...]]:
    """Return what `problem_of` needs of a question besides its text. A plain one has nothing."""
    details = {
        "system": (question.system,) if question.system else (),
        "roles": tuple(role for role, _ in question.earlier),
        "turns": tuple(text for _, text in question.earlier),
        IMAGES: question.images,
    }
    return {name: texts for name, texts in details.items() if texts}


def _final(reference: str, variant: str, question: str) -> str:
    """Return the final answer of a reference in prose, or all of it if that is in doubt."""
    if len(reference.split()) == 1 and not boxes(reference):
        return reference
    final = read_reply(_PLAIN, reference, _KINDS.get(variant, "text")).plain
    is_sure = bool(boxes(reference) or DECLARED.search(reference))
    if variant != "auto":
        is_sure = is_sure or reference.endswith(".")
    elif not is_sure:  # a sentence may be the answer itself, unless it only restates the question
        said, known = (
            set(re.findall(r"\w+", text.casefold()))
            for text in (reference, f"{question} {final} it is the")
        )
        is_sure = bool(_NUMERAL.fullmatch(final)) or ("?" in question and said <= known)
        is_sure = is_sure and final != reference.rstrip(".!") and reference[-1] in ".!0123456789"
    return final if final and is_sure else reference


def _require_readable(answer: str, variant: str | None, decimal_commas: bool) -> None:
    if variant != "exact" and _SPREADSHEET_ERROR.fullmatch(answer):
        raise ValueError(f"its answer is the spreadsheet error {answer}")
    is_doubtful = variant in ("auto", "number") and bool(_AMBIGUOUS.fullmatch(answer))
    if decimal_commas and variant != "exact":
        is_doubtful = any(p.fullmatch(answer) for p in (_AMBIGUOUS, _AMBIGUOUS_BESIDE_SEMICOLONS))
    if is_doubtful:
        raise ValueError(
            f"its answer {answer[:60]!r} can be read in two ways (write numbers as -1234.5, "
            "in a file with commas between cells, or compare text with custom/exact)"
        )
    if _READERS[_grader(variant, answer)](answer) in (None, ""):
        raise ValueError(f"the grader custom/{variant} cannot read its answer {answer[:60]!r}")


def _compare(grader: str, reference: str, reply: Reply) -> tuple[bool, float | None]:
    """Return whether a reply gives the reference, and the clock share if a worker was asked."""
    if grader == "math":
        return is_equal_expression(reference, reply.plain)
    if not reply.answered or (grader == "number" and units_differ(reference, reply.plain)):
        return False, None
    read = _READERS[grader]
    if grader == "exact" and reply.whole and read(reply.whole) == read(reference):
        return True, None
    given = (read(reply.plain), read(reply.answer.strip()))  # the marks may belong to it
    return read(reference) in given, None


def _grader(variant: str | None, reference: str) -> str:
    if variant != "auto":
        return str(variant)
    is_number = _NUMERAL.fullmatch(reference) and read_number(reference) is not None
    return "number" if is_number else "exact"
