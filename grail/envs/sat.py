"""Random 3-SAT around a planted assignment, so that every instance has a solution."""

import re
from itertools import count, islice

from grail.envs.base import Environment, Grade, Problem, Split, first_in_split, last_message
from grail.envs.tags import chat, read_reply
from grail.protocol.hashing import shuffled, tagged_hash, tagged_int

_VARIABLES = range(4, 13)
_CLAUSES_PER_VARIABLE = 4  # near the threshold, where few assignments satisfy


class Sat(Environment):
    """Satisfiable 3-SAT instances of 4 to 12 variables."""

    id = "sat"
    version = 1

    def problem(self, seed: int, split: Split) -> Problem:
        return first_in_split(self._generate, seed, split, last_message)

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion)
        bits = _read_bits(reply.plain, len(problem.answer.split()))
        clauses = [list(map(int, clause.split())) for clause in problem.details["clauses"]]
        correct = bool(bits) and all(_holds(clause, bits) for clause in clauses)
        is_binary = reply.answered and not reply.answer.strip("01 \t\n")
        return Grade.of(
            correct,
            correct=float(correct) if bits else -0.2,
            exact=0.045 * (bool(bits) and is_binary and not reply.trailing and reply.tags == 2),
            answered=0.02 * reply.answered,
            length=0.045 * bool(bits),
            ending=0.1 * reply.ending,
            binary=0.005 * is_binary,
        )

    def _generate(self, seed: int) -> Problem:
        size = _VARIABLES[seed % len(_VARIABLES)]
        planted = [tagged_int("sat-planted", seed, variable) % 2 for variable in range(size)]
        drawn = (_clause(seed, number, size) for number in count())
        clauses = list(
            islice((c for c in drawn if _holds(c, planted)), _CLAUSES_PER_VARIABLE * size)
        )
        lines = (" or ".join(f"{'not ' * (n < 0)}x{abs(n)}" for n in clause) for clause in clauses)
        question = f"Set each of x1 to x{size} to 0 (false) or 1 (true), so that every line holds."
        answer_is = "the values in order, as 0s and 1s with spaces,"
        return Problem(
            chat(self.thinking_mode, "\n".join([question, "", *lines]), answer_is),
            " ".join(map(str, planted)),
            {"clauses": [" ".join(map(str, clause)) for clause in clauses]},
        )


def _clause(seed: int, number: int, size: int) -> list[int]:
    variables = sorted(islice(shuffled(size, tagged_hash("sat-clause", seed, number)), 3))
    signs = tagged_int("sat-signs", seed, number)
    return [-(v + 1) if signs >> place & 1 else v + 1 for place, v in enumerate(variables)]


def _holds(clause: list[int], bits: list[int]) -> bool:
    return any(bits[abs(literal) - 1] == (literal > 0) for literal in clause)


def _read_bits(answer: str, size: int) -> list[int]:
    """Read one value for each variable, as `0 1`, `01`, `[0, 1]` or `x1=0, x2=1`, else none."""
    text = answer.lower().replace("true", "1").replace("false", "0")
    labels = re.findall(r"x_?([0-9]+) ?[=:]", text)
    if labels and labels != [str(number) for number in range(1, size + 1)]:
        return []
    text = re.sub(r"x_?[0-9]+ ?[=:]|[\s,\[\]()]|\\boxed|[{}]", "", text).removesuffix(".")
    return list(map(int, text)) if len(text) == size and not text.strip("01") else []
