"""How many answers an environment grades in a second."""

import time

from grail.envs.base import Environment, Fields, Problem, Row, grade_text
from grail.envs.data.rows import Dataset
from grail.envs.mbpp import Mbpp
from grail.runtime.threads import in_parallel

# Rows of our own in MBPP's form, so that the benchmark needs no download.
_FUNCTIONS = {
    "def digit_sum(n):\n    return sum(map(int, str(n)))": (
        "digit_sum(1729) == 19",
        "digit_sum(0) == 0",
        "digit_sum(99) == 18",
    ),
    "import re\ndef words(text):\n    return re.findall(r'[a-z]+', text)": (
        "words('to be, or') == ['to', 'be', 'or']",
        "words('') == []",
        "words('a1b') == ['a', 'b']",
    ),
    "from collections import Counter\ndef tally(items):\n    return Counter(items)": (
        "tally('aab') == {'a': 2, 'b': 1}",
        "tally([]) == {}",
        "tally([(1, 2)]) == {(1, 2): 1}",
    ),
    "def primes(n):\n    return [p for p in range(2, n) if all(p % d for d in range(2, p))]": (
        "primes(10) == [2, 3, 5, 7]",
        "primes(2) == []",
        "len(primes(1000)) == 168",
    ),
}


def sample_mbpp() -> Mbpp:
    """Return the MBPP environment on a few rows of our own."""
    return Mbpp(data=Dataset([_row(code, tests) for code, tests in _FUNCTIONS.items()]))


def measure_grading(env: Environment, answers: int, threads: int) -> dict[str, float]:
    """Time the grading of the reference answers of the seeds from 0 up, with warm workers."""
    env.start()
    problems = [env.problem(seed, "train") for seed in range(answers)]

    def succeeds(problem: Problem) -> bool:
        return grade_text(env, problem, f"<SOLUTION>\n{problem.answer}\n</SOLUTION>").success

    def count_successes(batch: list[Problem]) -> int:
        shared = iter(batch)  # so that no answer pays for the start of a thread
        return sum(in_parallel(lambda _: sum(map(succeeds, shared)), range(threads), threads))

    count_successes(problems[: 2 * threads])
    started = time.perf_counter()
    successes = count_successes(problems)
    seconds = time.perf_counter() - started
    return {
        "answers": answers,
        "successes": successes,
        "threads": threads,
        "seconds": seconds,
        "per_second": answers / seconds,
    }


def _row(code: str, tests: tuple[str, ...]) -> Row:
    values = {"text": "Write it.", "code": code, "tests": [f"assert {test}" for test in tests]}
    return Mbpp.read_row(Fields("the sample", values), None)
