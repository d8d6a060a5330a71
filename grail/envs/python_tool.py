"""MATH, with the sandbox's Python as a tool."""

from collections.abc import Mapping

from grail.envs.base import Agent, Fields, Grade, Problem, Row
from grail.envs.graders.python import as_module
from grail.envs.math import Math
from grail.envs.sandbox.tools import run_script, start_tools, with_our_python
from grail.envs.tool_use import Tool, solve_with

TOOL = Tool(
    "python",
    "Run a Python script, and get what it prints. It has the standard library and numpy, and "
    "keeps nothing between calls.",
    "code",
    lambda code: run_script(as_module(code)),
)


class PythonTool(Math):
    """Competition mathematics, with Python as a tool."""

    id = "python_tool"
    version = 1
    former_versions = ()

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        return with_our_python(super().read_row(fields, variant))

    def start(self) -> None:
        start_tools(self.data.train)  # the grader's workers start when it is first used

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> str:
        return await solve_with(TOOL, agents["assistant"], problem.messages)

    def grade(self, problem: Problem, completion: str | None) -> Grade:
        return super().grade(problem, completion or "")
