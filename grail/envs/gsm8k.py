"""GSM8K: school word problems whose answer is a number."""

from grail.envs.base import Columns, Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.data.hub import Hub
from grail.envs.graders.number import is_bare_number, read_number
from grail.envs.tags import chat, read_reply


class Gsm8k(RowEnvironment):
    """School word problems, answered by a number."""

    id = "gsm8k"
    version = 2
    former_versions = (1,)
    private_columns = ("answer",)
    columns = Columns({"question": ("question", "problem", "prompt"), "answer": ("answer",)})

    @classmethod
    def default_data(cls, variant: str | None) -> Hub:
        return Hub("openai/gsm8k", ("main/train-*.parquet",), ("main/test-*.parquet",))

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        answer = fields.text("answer").rpartition("####")[2].strip()
        if read_number(answer) is None:
            raise ValueError(f"its answer ends in {answer[-40:]!r}, not in `#### NUMBER`")
        return Row(prompt=fields.text("question").strip(), answer=answer)

    def problem_of(self, row: Row) -> Problem:
        return Problem(chat(self.thinking_mode, row.prompt, "the number alone"), row.answer)

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion, "number")
        number = read_number(reply.plain)
        correct = number is not None and number == read_number(problem.answer)
        is_bare = number is not None and is_bare_number(reply.answer) and not reply.trailing
        return Grade.of(
            correct,
            correct=0.6 * correct,
            bare=0.045 * is_bare,
            reasoned=0.05 * reply.reasoned,
            answered=0.03 * reply.answered,
            ending=0.05 * reply.ending,
        )
