"""HumanEval: Python functions, from their docstrings."""

import re
import textwrap

from grail.envs.base import Columns, Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.data.hub import Hub
from grail.envs.graders.python import as_module, code_in, grade_python
from grail.envs.graders.source import definitions, parse
from grail.envs.sandbox import require_sandbox
from grail.envs.tags import chat, read_reply

_INDENT = "    "


class HumanEval(RowEnvironment):
    """Python functions from their docstrings, graded by hidden tests."""

    id = "humaneval"
    version = 1
    uses_workers = True
    columns = Columns(
        {"prompt": ("prompt",), "test": ("test",), "entry_point": ("entry_point",)},
        optional={"solution": ("canonical_solution",)},
    )

    @classmethod
    def default_data(cls, variant: str | None) -> Hub:
        return Hub("openai/openai_humaneval", ("*test-*.parquet",))

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        stub, test, name = fields.text("prompt"), fields.text("test"), fields.text("entry_point")
        if name not in definitions(parse(stub, "prompt")):
            raise ValueError(f"its prompt does not define {name!r}")
        if "check" not in definitions(parse(test, "test")):
            raise ValueError("its test does not define `check`")
        answer = fields.text("solution", may_be_empty=True)
        return Row(prompt=stub, answer=answer, details={"names": (name,), "tests": (test,)})

    def start(self) -> None:
        require_sandbox()

    def problem_of(self, row: Row) -> Problem:
        question = f"Complete this function.\n\n```python\n{row.prompt.strip()}\n```"
        messages = chat(self.thinking_mode, question, "the whole function in Python")
        return Problem(messages, row.answer, {**row.details, "stub": (row.prompt,)})

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion)
        [stub], [name], [test] = (problem.details[key] for key in ("stub", "names", "tests"))
        code = code_in(reply.answer)
        if re.search(rf"^[ \t]*def {re.escape(name)}\(", code, re.MULTILINE):
            readings = [*(f"{stub}\n{module}" for module in as_module(code)), *as_module(code)]
        else:  # the body alone: as it should be, moved left, or with its first line trimmed
            bodies = (textwrap.indent(textwrap.dedent(code), _INDENT), _INDENT + code.lstrip())
            readings = [f"{stub}\n{body}" for body in (code, *bodies)]
        # The test's own `check` must not hide an entry point of that name.
        check = f"_candidate = {name}\n{test}\ncheck(_candidate)"
        return grade_python(reply, readings, [name], [check], preamble=stub)
