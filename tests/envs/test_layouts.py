"""The layouts that data sets ship in, other names for columns, folders, and several files."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from grail.cli.settings import Settings
from grail.envs.mix import read_env, read_mix
from grail.protocol.errors import ConfigError
from grail.trainer.run import Run
from tests.support.envs import grade, solution, write_lines

PROBLEMS = [(f'Add "{n}", é\nand {n}.', str(2 * n) if n % 2 else f"word {n}") for n in range(50)]
SYSTEM = "Be brief."


def said(role, content):
    return {"role": role, "content": content}


def halves(text, *names):
    return dict(zip(names, text.split("\n\n"), strict=True))


def options(a):
    """Four choices, of which the right one moves about."""
    wrong, at = ["none", "all", "some"], len(a) % 4
    return [*wrong[:at], a, *wrong[at:]]


def letter(a):
    return "ABCD"[options(a).index(a)]


def listed(q, a):
    return (
        q + "\n\n" + "\n".join(f"{x}. {text}" for x, text in zip("ABCD", options(a), strict=True))
    )


LAYOUTS = {
    "flat": lambda q, a: {"Question": q, "Answer": a},
    "messages": lambda q, a: {"messages": [said("user", q)], "answer": a},
    "reply": lambda q, a: {"messages": [said("user", q), said("assistant", a)]},
    "both": lambda q, a: {"messages": [said("user", q), said("assistant", "Hm")], "answer": a},
    "parts": lambda q, a: {"messages": [said("user", [{"type": "text", "text": q}])], "answer": a},
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "trl": lambda q, a: {"prompt": [said("user", q)], "solution": a},
    "trl completion": lambda q, a: {
        "prompt": [said("user", q)],
        "completion": [said("assistant", a)],
    },
    "verl": lambda q, a: {
        "prompt": [said("user", q)],
        "reward_model": {"style": "rule", "ground_truth": a},
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "alpaca input": lambda q, a: halves(q, "instruction", "input") | {"output": a},
    "input alone": lambda q, a: {"input": q, "target": a},
    "context": lambda q, a: halves(q, "context", "question") | {"answer": a},
    "list": lambda q, a: {"prompt": q, "answers": [a, a]},
    "squad": lambda q, a: {"question": q, "answers": {"text": [a], "answer_start": [3]}},
    "worked": lambda q, a: {"question": q, "answer": f"<think>So.</think>\nWell.\n#### {a}"},
    "mapped": lambda q, a: {"q": q, "answer": "no", "meta": {"gold": a}},
}
WITH_SYSTEM = {
    "column": lambda q, a: {"system": SYSTEM, "prompt": q, "answer": a},
    "message": lambda q, a: {"messages": [said("system", SYSTEM), said("user", q)], "answer": a},
}
WITH_CHOICES = {
    "letter": lambda q, a: {"question": q, "choices": options(a), "answer": letter(a)},
    "text": lambda q, a: {"question": q, "options": options(a), "answer": a},
    "index": lambda q, a: {"question": q, "choices": options(a), "answer": options(a).index(a)},
    "float": lambda q, a: {"question": q, "choices": options(a), "answer": len(a) % 4.0},
    "columns": lambda q, a: {
        "question": q,
        **dict(zip("ABCD", options(a), strict=True)),
        "answer": letter(a).lower(),
    },
    "lettered": lambda q, a: {
        "question": q,
        "choices": [f"({x}) {text}" for x, text in zip("abcd", options(a), strict=True)],
        "answer": f"({letter(a)})",
    },
    "arc": lambda q, a: {
        "question": q,
        "choices": {"text": options(a), "label": list("1234")},
        "answerKey": str(options(a).index(a) + 1),
    },
}
ASKED = [(f"Note {n}.\n\n{q}", a) for n, (q, a) in enumerate(PROBLEMS)]


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        write_lines(path, rows)
    else:  # lists and objects as JSON in a CSV file, and as pandas spells them in a TSV file
        spell, delimiter = (json.dumps, ",") if path.suffix == ".csv" else (str, "\t")
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(rows[0])
            writer.writerows(
                [v if isinstance(v, str) else spell(v) for v in r.values()] for r in rows
            )
    return str(path)


def seen(env, replies):
    """Each row's messages, and the grades of a right and a wrong reply."""
    problems = [env.problem(row, "train") for row in range(env.size("train"))]
    return [
        (problem.messages, [env.grade(problem, solution(reply)) for reply in pair])
        for problem, pair in zip(problems, replies, strict=True)
    ]


def opened(path, rows, env="custom", columns=None):
    return read_env(env, write(path, rows), "instructed", splits=False, columns=columns)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv", ".tsv"])
def test_the_same_problems_in_each_layout_give_the_same_prompts_and_grades(tmp_path, suffix):
    path, replies = tmp_path / f"rows{suffix}", [(a, "7") for _, a in ASKED]
    flat = [{"prompt": q, "answer": a} for q, a in ASKED]
    expected = seen(opened(tmp_path / "flat.jsonl", flat), replies)
    assert [messages[1:] for messages, _ in expected] == [[said("user", q)] for q, _ in ASKED]
    assert {(right.success, wrong.success) for _, (right, wrong) in expected} == {(True, False)}
    for name, layout in LAYOUTS.items():
        columns = "prompt=Q, answer=meta.gold" if name == "mapped" else None
        env = opened(path, [layout(*each) for each in ASKED], columns=columns)
        assert seen(env, replies) == expected, name

    for name, layout in WITH_SYSTEM.items():
        assert seen(opened(path, [layout(*each) for each in ASKED]), replies) == [
            ([said("system", f"{SYSTEM}\n\n{system['content']}"), asked], grades)
            for (system, asked), grades in expected
        ], name

    asked = [(q, f"word {a}") for q, a in ASKED]
    replies = [(letter(a), "ABCD"[options(a).index(a) - 1]) for _, a in asked]
    flat = [{"prompt": listed(q, a), "answer": letter(a)} for q, a in asked]
    expected = seen(opened(tmp_path / "flat.jsonl", flat, "custom/choice"), replies)
    assert {(right.success, wrong.success) for _, (right, wrong) in expected} == {(True, False)}
    for name, layout in WITH_CHOICES.items():
        for env in ("custom", "custom/choice"):
            assert (
                seen(opened(path, [layout(*each) for each in asked], env), replies) == expected
            ), name


def one(tmp_path, row, **options):
    return opened(tmp_path / "row.jsonl", [row], **options)


def test_any_accepted_answer_succeeds(tmp_path):
    env = one(tmp_path, {"prompt": "How many?", "answer": ["twelve", 12, "a dozen"]})
    replies = ("Twelve", "12.0", "a dozen", "13", "twelve, a dozen")
    assert [grade(env, reply).success for reply in replies] == [True, True, True, False, False]


@pytest.mark.parametrize(
    "cell",
    [
        """['Paris' "l'array( , dtype=x"\n 'Lutetia']""",
        """{'text': array(['Paris', "l'array( , dtype=x", 'Lutetia'],\n dtype=object)}""",
    ],
)
def test_lists_are_read_as_numpy_prints_them(tmp_path, cell):
    [row] = opened(tmp_path / "rows.csv", [{"prompt": "Where?", "answers": cell}]).data.train
    assert (row.answer, *row.details["others"]) == ("Paris", "l'array( , dtype=x", "Lutetia")


def test_earlier_turns_are_kept_and_the_last_reply_is_not(tmp_path):
    turns = [said("user", "One?"), said("assistant", "1"), said("user", "Two?")]
    problem = one(tmp_path, {"messages": [*turns, said("assistant", "2")]}).problem(0, "train")
    assert (problem.messages[1:], problem.answer) == (turns, "2")


def test_another_grader_compares_the_text_of_the_choice(tmp_path):
    env = one(
        tmp_path, {"prompt": "Half?", "choices": [2, 0.5], "answer": "B"}, env="custom/number"
    )
    assert grade(env, "1/2").success and not grade(env, "B").success


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": ["x", "y"], "answer": "C"}, "names 0 of its choices"),
        ({"choices": ["x", "y"], "answer": 2}, "count from 0"),
        ({"choices": ["1", "2", "3"], "answer": "1"}, "names 2 of its choices"),
        ({"choices": ["x", "y"], "answer": "A. y"}, "names 2 of its choices"),
        ({"choices": "x or y", "answer": "A"}, "not a list"),
        ({"a": "x", "b": "", "c": "z", "answer": "C"}, "no empty one"),
        ({"a": "x", "c": "z", "answer": "C"}, "no empty one"),
        ({"answer": []}, "answer is empty"),
        ({"prompt": [said("tool", "1")], "answer": "1"}, "role is 'tool'"),
        ({"prompt": [said("assistant", "1")]}, "do not end with the user's"),
        ({"prompt": [said("user", [{"type": "audio"}])], "answer": "1"}, "other than text"),
    ],
)
def test_a_row_that_could_be_misread_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(ConfigError, match=f"line 1.*{message}"):
        one(tmp_path, {"prompt": "Which?"} | row)


@pytest.mark.parametrize(
    ("reply", "reference"),
    [
        *((reply, "4") for reply in ("2 + 2 = 4. The answer is 4.", "2 + 2 = 4", "Add.\n#### 4")),
        (r"Two and two make $\boxed{4}$.", "4"),
        ("The capital of France is Paris.", "Paris"),
        *((text, text) for text in ("Life is Beautiful", "Apollo 11", "The cat is black.")),
    ],
)
def test_a_reply_in_prose_gives_its_final_answer(tmp_path, reply, reference):
    asked = said("user", "What is the capital of France?")
    env = one(tmp_path, {"messages": [asked, said("assistant", reply)]})
    assert env.problem(0, "train").answer == reference and grade(env, reference).success


@pytest.mark.parametrize("answer", ["2 + 2 = 4. The answer is 4.", "Add.\n#### 4", r"So \boxed{4}"])
def test_a_plain_row_is_stored_as_it_stands(tmp_path, answer):
    [row] = one(tmp_path, {"prompt": "Sum?", "answer": answer}).data.train
    assert row.model_dump() == {"prompt": "Sum?", "answer": answer, "details": {}}


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"answer": [1, 2]}, "any one item"),
        ({"answer": 3, "choices": ["10", "2", "3", "4"]}, "index from 0"),
        ({"output": "The answer is 4."}, "only its final answer"),
        ({"output": "Roses bloom where the old wall fell."}, "word for word"),
        ({"answer": "2 + 2 = 4. The answer is 4."}, "word for word"),
    ],
)
def test_a_reading_that_may_surprise_is_logged_once(tmp_path, caplog, row, note):
    opened(tmp_path / "rows.jsonl", [{"prompt": prompt} | row for prompt in "ab"])
    [message] = caplog.messages
    assert "line 1" in message and note in message


def test_unused_columns_are_named(tmp_path, caplog):
    row = {"a": 1, "b": 2, "prompt": "1 + 2?", "answer": 3, "solution": "3", "context": "Sums"}
    assert one(tmp_path, row, columns="context=").data.train[0].prompt == "1 + 2?"
    assert "unused: 'solution', 'context', 'a', 'b'." in caplog.text
    caplog.clear()
    assert one(tmp_path, {"a": "1 + 2?", "b": 3}, columns="prompt=a,answer=b") and not caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("prompt", "takes KEY=NAME"),
        ("math.prompt=q", "one of custom"),
        ("gold=x", "no key 'gold': choose prompt, answer"),
        ("prompt=q,question=r", "prompt one name"),
        ("prompt=", "prompt one name"),
        ("context=story", r"has the fields \[prompt, answer\]: it needs story"),
    ],
)
def test_bad_columns_are_refused(tmp_path, columns, message):
    with pytest.raises(ConfigError, match=message):
        one(tmp_path, {"prompt": "a", "answer": "b"}, columns=columns)


def numbered(*numbers):
    return [{"prompt": f"Row {n}", "answer": str(n)} for n in numbers]


def answers(mix):
    splits = (rows for data in mix.datasets.values() for rows in (data.train, data.held_out))
    return [[int(row.answer) for row in rows] for rows in splits]


def test_a_folder_has_its_own_splits(tmp_path, caplog):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/train-1.parquet", numbered(3, 4))
    write(tmp_path / "data/train-0.csv", numbered(1, 2))
    write(tmp_path / "validation.jsonl", numbered(5))
    write(tmp_path / "latest.jsonl", numbered(6))
    (tmp_path / "._train.csv").write_bytes(b"\0")
    assert answers(read_mix("custom", str(tmp_path))) == [[1, 2, 3, 4], [5]]
    write(tmp_path / "Test.jsonl", numbered(4, 7))
    assert answers(read_mix("custom", str(tmp_path))) == [[1, 2, 3], [4, 7]]
    assert "unused: ['latest.jsonl', 'validation.jsonl']" in caplog.text


def test_a_test_file_is_held_out_whatever_its_folder_is_called(tmp_path):
    (folder := tmp_path / "training_data").mkdir()
    write(folder / "train.csv", numbered(1, 2))
    write(folder / "test.csv", numbered(3))
    assert answers(read_mix("custom", str(tmp_path))) == [[1, 2], [3]]


def test_files_of_ones_own_are_joined_or_mixed(tmp_path, tiny):
    sums = write(tmp_path / "sums.csv", numbered(*range(10)))
    more = write(tmp_path / "more.jsonl", numbered(*range(10, 20)))
    quiz = write(tmp_path / "quiz.csv", [{"q": f"Quiz {n}", "answer": "B"} for n in range(10)])
    train, held_out = answers(read_mix("custom", f"{sums},{more}"))
    assert sorted(train + held_out) == list(range(20))

    for env, data, columns in [
        (
            "custom/number=3,custom/choice",
            f"custom/number={sums},custom/choice={quiz}",
            "custom/choice",
        ),
        ("sums:custom=3,quiz:custom", f"sums={sums},{more},quiz={quiz}", "quiz"),
    ]:
        given = {"env_id": env, "env_data": data, "env_columns": f"{columns}.prompt=q"}
        run = Run.of(Settings(train_model_id=str(tiny), gen_max_tokens=6, **given))
        task = run.task(tiny)
        prompts = [task.prompt(lambda attempt, n=n: n + attempt, "train") for n in range(200)]
        assert 30 < sum(prompt.problem.answer == "B" for prompt in prompts) < 70
        assert task.policy.format == 2 and len({prompt.env for prompt in prompts}) == 2
        run.mix.save(tmp_path / "rows")
        going_on = Run.of(Settings(train_model_mode="latest")).going_on(
            task.policy, tmp_path / "rows"
        )
        assert going_on.mix.specs == task.policy.envs
