"""MATH: competition problems whose answer is an expression."""

from typing import ClassVar

from grail.envs.base import Columns, Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.data.hub import Hub
from grail.envs.graders.text import ALGEBRA, boxed_results, is_equal_expression, read_expression
from grail.envs.tags import chat, read_reply


class Math(RowEnvironment):
    """Competition mathematics, answered in LaTeX."""

    id = "math"
    version = 2
    former_versions: ClassVar[tuple[int, ...]] = (1,)
    uses_workers = True
    private_columns = ("answer",)
    columns = Columns(
        {"problem": ("problem", "question", "prompt")},
        optional={"answer": ("answer",), "solution": ("solution",)},
    )

    @classmethod
    def default_data(cls, variant: str | None) -> Hub:
        return Hub("EleutherAI/hendrycks_math", ("*/train-*.parquet",), ("*/test-*.parquet",))

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        answer = fields.text("answer", may_be_empty=True).strip()
        if answer.lower() == "proof":  # what its solution boxes is the claim, which the prompt has
            raise ValueError("it asks for a proof, and so has no answer")
        if not read_expression(answer):
            answer = boxed_results(fields.text("solution", may_be_empty=True))
        if not read_expression(answer):
            raise ValueError("it has neither an answer in LaTeX nor a solution with a \\boxed one")
        return Row(prompt=fields.text("problem").strip(), answer=answer)

    def start(self) -> None:
        ALGEBRA.start()

    def problem_of(self, row: Row) -> Problem:
        return Problem(chat(self.thinking_mode, row.prompt, "the result in LaTeX"), row.answer)

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion, "expression")
        correct, clock_share = is_equal_expression(problem.answer, reply.plain)
        return Grade.of(
            correct,
            clock_share,
            correct=0.7 * correct,
            tidy=0.045 * reply.is_tidy,
            reasoned=0.05 * reply.reasoned,
            ending=0.05 * reply.ending,
        )
