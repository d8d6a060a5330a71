"""MBPP in several attempts. A row's first test is public and fed back, and the others grade."""

from collections.abc import Mapping
from contextlib import suppress

from grail.envs.base import Agent, EpisodeOverError, Fields, Grade, Problem, Row
from grail.envs.graders.python import as_module, code_in
from grail.envs.mbpp import Mbpp
from grail.envs.sandbox.tools import failure_of, start_tools, with_our_python
from grail.envs.tags import read_reply

ATTEMPTS = 3
_SHOWN_CHARS = 1000  # of the test


class CodeRepair(Mbpp):
    """Short Python functions, in up to three attempts with one test's result fed back."""

    id = "code_repair"
    version = 1
    former_versions = ()
    private_columns = ("answer", "tests")

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        row = super().read_row(fields, variant)
        shown, *hidden = row.details["tests"]
        if not hidden:
            raise ValueError("it needs two tests: one to feed back, and one to keep hidden")
        # As one test with the next, so that returning the value that was shown earns nothing.
        tests = (f"{shown}\n{hidden[0]}", *hidden[1:])
        details = row.details | {"shown": (shown,), "tests": tests}
        return with_our_python(Row(prompt=row.prompt, answer=row.answer, details=details))

    def start(self) -> None:
        start_tools(self.data.train)  # the grader's workers start when it is first used

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> str:
        """Return the last attempt."""
        agent, chat = agents["assistant"], list(problem.messages)
        reply = await agent.chat(chat)
        with suppress(EpisodeOverError):
            for _ in range(ATTEMPTS - 1):
                if not (feedback := self._feedback(problem, reply["content"])):
                    break
                chat += [reply, {"role": "user", "content": feedback}]
                reply = await agent.chat(chat)
        return str(reply["content"])

    def grade(self, problem: Problem, completion: str | None) -> Grade:
        return super().grade(problem, completion or "")

    def _feedback(self, problem: Problem, completion: str) -> str | None:
        reply, [test] = read_reply(self.thinking_mode, completion, "code"), problem.details["shown"]
        if not reply.answered:
            return "I found no code in your reply. Give the whole code, as you were asked to."
        setup = "\n".join(problem.details["setup"])
        if (failure := failure_of(as_module(code_in(reply.answer)), setup, test)) is None:
            return None
        return (
            f"Your code fails this test:\n\n{test[:_SHOWN_CHARS]}\n\n{failure}\n\n"
            "Correct it, and give the whole code again."
        )
