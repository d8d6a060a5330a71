"""Grades Python code by tests that it cannot see."""

import logging
import re
import textwrap
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from grail.envs.base import Grade, Problem, RowEnvironment
from grail.envs.sandbox import MIB, PYTHON, Job, Limits, require_sandbox
from grail.envs.tags import Reply, read_reply
from grail.protocol.errors import OutageError

LIMITS = Limits(cpu_seconds=5, memory_bytes=512 * MIB)

_FENCE_LINE = re.compile(r"^[ \t]*```[\w+-]*[ \t]*$\n?|```\s*\Z", re.MULTILINE)
_DEFINES = re.compile(r"^[ \t]*(?:(?:async )?def |class )|^\w+ *= *lambda\b", re.MULTILINE)
_PREPARES = re.compile(r"(?:\s|#.*\n)*+(?:import |from \S+ import |[A-Z_][A-Z_\d]* *=)")
_IMPORTS = re.compile(
    r"(?:(?:[ \t]*\n|#.*\n)*+(?:from \S+ import \([^()]*\)|(?:from \S+ )?import [^;\n]*$)\n?)++",
    re.MULTILINE,
)

log = logging.getLogger(__name__)

# The rows whose solution has run. Environments are opened anew for each window.
_checked: set[int] = set()


def code_in(answer: str) -> str:
    """Return the fenced blocks that make up the solution, or all text if it has no fence.

    Those are the blocks that define something, with their imports and constants. If none does, it
    is the first that holds more than imports.
    """
    first, *rest = _FENCE_LINE.split(re.sub(r"\A\s*```(?:python3?|py) +(?=\S)", "```\n", answer))
    blocks = rest[::2] if any(part.strip() for part in rest) else [first]
    wanted = [n for n, block in enumerate(blocks) if _DEFINES.search(block)]
    wanted = wanted or [n for n, block in enumerate(blocks) if split_imports(block)[1].strip()][:1]
    kept = (
        block
        for n, block in enumerate(blocks)
        if n in wanted
        or not split_imports(block)[1].strip()
        or (n < max(wanted, default=0) and _PREPARES.match(block))
    )
    return re.sub(r"\A(?:[ \t]*\n)+", "", "\n".join(kept))


def split_imports(code: str) -> tuple[str, str]:
    """Split code into the unindented imports that it begins with, and the rest."""
    end = imports.end() if (imports := _IMPORTS.match(code)) else 0
    return code[:end], code[end:]


def as_module(code: str) -> list[str]:
    """Return the readings of code: indented as a whole, or with a space after the opening tag."""
    return [textwrap.dedent(code), code.lstrip()]


def grade_python(
    reply: Reply,
    readings: Sequence[str],
    names: Sequence[str],
    tests: Sequence[str],
    preamble: str = "",
    setup: str = "",
) -> Grade:
    """Run a reply's code in the sandbox, and grade it by the share of `tests` that pass.

    The first of `readings` that compiles is run. The tests get its `names`, and nothing else of
    it. `preamble` runs before they are bound, and `setup` after. At a limit, no test counts.
    """
    compiles, passed, clock_share = False, 0, None
    if reply.answered:
        request = {"preamble": preamble, "names": names, "setup": setup, "tests": tests}
        outcome = PYTHON.run(
            Job("judge", request, replace(LIMITS, cpu_seconds=2 * LIMITS.cpu_seconds)),
            Job("answer", {"readings": list(dict.fromkeys(readings))}, LIMITS),
        )
        result, clock_share = outcome.result or {}, outcome.clock_share
        compiles, passed = result.get("compiles", False), result.get("passed", 0)
    return Grade.of(
        passed == len(tests),
        clock_share,
        tests=0.7 * (passed / len(tests)),
        compiles=0.1 * compiles,
        tidy=0.1 * reply.is_tidy,
        reasoned=0.1 * reply.reasoned,
    )


class PythonEnvironment(RowEnvironment):
    """Rows whose answers are code. One whose own solution fails is the data's fault, and is named.

    That solution runs once, when an answer to its row first fails, so that no start waits for it.
    """

    uses_workers = True

    @abstractmethod
    def grade_reply(self, problem: Problem, reply: Reply) -> Grade:
        """Run a reply's code against a problem's tests."""

    def start(self) -> None:
        require_sandbox()

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion, "code")
        try:
            grade = self.grade_reply(problem, reply)
        except OutageError as error:
            raise OutageError(f"{self._name(problem)}: {error}") from error
        if grade.parts["compiles"] and not grade.success:
            self._check_row(problem, reply)
        return grade

    def _check_row(self, problem: Problem, reply: Reply) -> None:
        key = hash((problem.answer, *problem.details["tests"]))
        if key in _checked or not problem.answer.strip():
            return
        _checked.add(key)
        with suppress(OutageError):  # the answer has its grade
            own = self.grade_reply(problem, replace(reply, answer=problem.answer))
            if not own.success and own.clock_share != 1:
                log.warning(
                    "%s fails its tests with its own solution, which is the data's fault: "
                    "`grail env check %s` lists all such rows",
                    self._name(problem),
                    self.id,
                )

    def _name(self, problem: Problem) -> str:
        question = " ".join(problem.messages[-1]["content"].split())[:100]
        return f"the {self.id} row for {problem.details['names'][0]!r:.60} ({question!r})"
