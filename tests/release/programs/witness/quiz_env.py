"""A plug-in that every release can run, since no release corrects its grader."""

from grail.envs.base import Grade, Problem, Row, RowEnvironment
from grail.envs.data.tables import Columns
from grail.envs.tags import chat, read_reply


class Quiz(RowEnvironment):
    id = "quiz"
    version = 1
    columns = Columns({"prompt": ("prompt",), "answer": ("answer",)})

    @classmethod
    def read_row(cls, fields, variant):
        return Row(prompt=fields.text("prompt"), answer=fields.text("answer"))

    def problem_of(self, row):
        return Problem(chat(self.thinking_mode, row.prompt, "the answer alone"), row.answer)

    def grade(self, problem, completion):
        reply = read_reply(self.thinking_mode, completion)
        correct = reply.plain == problem.answer
        return Grade.of(correct, correct=0.9 * correct, tidy=0.05 * reply.is_tidy)
