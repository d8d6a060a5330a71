"""HumanEval: Python functions, from their docstrings."""

import re
import textwrap

from grail.envs.base import Columns, Fields, Grade, Problem, Row
from grail.envs.data.hub import Hub
from grail.envs.graders.python import (
    PythonEnvironment,
    as_module,
    code_in,
    grade_python,
    split_imports,
)
from grail.envs.graders.source import definitions, parse
from grail.envs.tags import Reply, chat

_INDENT = "    "


class HumanEval(PythonEnvironment):
    """Python functions from their docstrings, graded by hidden tests."""

    id = "humaneval"
    version = 2
    former_versions = (1,)
    private_columns = ("answer", "tests")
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

    def problem_of(self, row: Row) -> Problem:
        question = f"Complete this function.\n\n```python\n{row.prompt.strip()}\n```"
        messages = chat(self.thinking_mode, question, "the whole function in Python", "code")
        return Problem(messages, row.answer, {**row.details, "stub": (row.prompt,)})

    def grade_reply(self, problem: Problem, reply: Reply) -> Grade:
        [stub], [name], [test] = (problem.details[key] for key in ("stub", "names", "tests"))
        code = code_in(reply.answer)
        if re.search(rf"^[ \t]*def {re.escape(name)}\(", code, re.MULTILINE):
            readings = [*(f"{stub}\n{module}" for module in as_module(code)), *as_module(code)]
        else:  # the body alone: as it should be, moved left, or with its first line trimmed
            imports, code = split_imports(code)
            bodies = (textwrap.indent(textwrap.dedent(code), _INDENT), _INDENT + code.lstrip())
            readings = [f"{stub}\n{body}\n{imports}" for body in (code, *bodies)]
        # The test's own `check` must not hide an entry point of that name.
        check = f"_candidate = {name}\n{test}\ncheck(_candidate)"
        return grade_python(reply, readings, [name], [check], preamble=stub)
