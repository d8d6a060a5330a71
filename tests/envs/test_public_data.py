import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from grail.envs.graders import python
from tests.support.envs import grade, public_data, started

SETS = {
    "gsm8k": ("gsm8k-test.jsonl", 1319, lambda row: row["answer"].split("#### ")[1]),
    "math": ("math500.jsonl", 500, lambda row: row["answer"]),
    "humaneval": ("humaneval.jsonl.gz", 164, lambda row: row["canonical_solution"]),
    "mbpp": ("mbpp.jsonl", 974, lambda row: row["code"]),
}


def successes(name, answer_for, stride=1):
    file, size, reference = SETS[name]
    path = public_data(file)
    with (gzip.open if file.endswith(".gz") else open)(path, "rb") as lines:
        answers = [reference(json.loads(line)) for line in lines]
    env, rows = started(name, path), range(0, size, stride)
    assert env.size("train") == len(answers) == size
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda n: grade(env, answer_for(answers, n), n).success, rows))


@pytest.mark.parametrize("name", SETS)
@pytest.mark.slow
def test_every_reference_answer_succeeds(name, monkeypatch):
    # One of MBPP's takes seconds, and this is no test of the machine's speed.
    monkeypatch.setattr(python, "LIMITS", replace(python.LIMITS, cpu_seconds=60))
    results = successes(name, lambda answers, row: answers[row])
    assert [row for row, success in enumerate(results) if not success] == []


@pytest.mark.parametrize(
    ("name", "stride"), [("gsm8k", 1), ("math", 4), ("humaneval", 2), ("mbpp", 8)]
)
def test_another_rows_answer_does_not(name, stride):
    def another(answers, row):
        return next(answer for answer in answers[row:] + answers if answer != answers[row])

    results = successes(name, another, stride)
    assert sum(results) < len(results) / 100
