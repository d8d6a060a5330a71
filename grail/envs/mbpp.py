"""MBPP: short Python functions, from a sentence and a signature."""

import ast
from typing import ClassVar

from grail.envs.base import Columns, Fields, Grade, Problem, Row
from grail.envs.data.hub import Hub
from grail.envs.graders.python import PythonEnvironment, as_module, code_in, grade_python
from grail.envs.graders.source import definitions, parse
from grail.envs.tags import Reply, chat


class Mbpp(PythonEnvironment):
    """Short Python functions, graded by hidden tests."""

    id = "mbpp"
    version = 2
    former_versions: ClassVar[tuple[int, ...]] = (1,)
    private_columns: ClassVar[tuple[str, ...]] = ("answer", "tests", "setup")
    columns = Columns(
        {"text": ("text", "prompt"), "code": ("code",), "tests": ("test_list",)},
        optional={"setup": ("test_setup_code",), "imports": ("test_imports",)},
    )

    @classmethod
    def default_data(cls, variant: str | None) -> Hub:
        train = ("full/train-*.parquet", "full/validation-*.parquet")
        return Hub("google-research-datasets/mbpp", train, ("full/test-*.parquet",))

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        code, tests = fields.text("code"), fields.texts("tests")
        setup = "\n".join([*fields.texts("imports"), fields.text("setup", may_be_empty=True)])
        reference = parse(code, "code")
        nodes = [node for test in (setup, *tests) for node in ast.walk(parse(test, "test"))]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        wanted = {name: node for name, node in definitions(reference).items() if name in used}
        if not tests or not wanted:
            raise ValueError("it has no test that calls a function of its code")
        # A test may lean on a module that the reference imported, and an answer need not.
        imports = [
            ast.unparse(node)
            for node in reference.body
            if isinstance(node, ast.Import | ast.ImportFrom)
            and any((alias.asname or alias.name) in used for alias in node.names)
        ]
        outline = "\n\n".join(map(_outline, wanted.values()))
        return Row(
            prompt=f"{fields.text('text').strip()}\n\nDefine this:\n\n```python\n{outline}\n```",
            answer=code,
            details={"names": tuple(wanted), "tests": tests, "setup": (*imports, setup)},
        )

    def problem_of(self, row: Row) -> Problem:
        messages = chat(
            self.thinking_mode, row.prompt, "the whole Python code, with its imports,", "code"
        )
        return Problem(messages, row.answer, row.details)

    def grade_reply(self, problem: Problem, reply: Reply) -> Grade:
        details = problem.details
        readings, setup = as_module(code_in(reply.answer)), "\n".join(details["setup"])
        return grade_python(reply, readings, details["names"], details["tests"], setup=setup)


def _outline(node: ast.FunctionDef | ast.ClassDef) -> str:
    """Return a function's signature, or all of a class, whose fields the tests set."""
    if isinstance(node, ast.ClassDef):
        return ast.unparse(node)
    return f"def {node.name}({ast.unparse(node.args)}):\n    ..."
