"""Grades Python code by tests that it cannot see."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from grail.envs.base import Grade
from grail.envs.sandbox import MIB, PYTHON, Job, Limits
from grail.envs.tags import Reply

LIMITS = Limits(cpu_seconds=5, memory_bytes=512 * MIB)

_FENCE_LINE = re.compile(r"^[ \t]*```[\w+-]*[ \t]*$\n?|```\s*\Z", re.MULTILINE)


def code_in(answer: str) -> str:
    """Return the fenced blocks that define or import something, else the first, else all text."""
    first, *rest = _FENCE_LINE.split(re.sub(r"\A\s*```(?:python3?|py) +(?=\S)", "```\n", answer))
    blocks = rest[::2] if any(part.strip() for part in rest) else [first]
    defining = [b for b in blocks if re.search(r"^[ \t]*(def|class|import) ", b, re.MULTILINE)]
    return re.sub(r"\A(?:[ \t]*\n)+", "", "\n".join(defining or blocks[:1]))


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
