import json
import os
import re
from pathlib import Path

import pytest

from tests.support.commands import grail
from tests.support.envs import adders, solution, sums, write_answering_model, write_lines

PAGE = Path(__file__).parents[2] / "docs" / "environments.md"


def output(*arguments, **options):
    result = grail(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_grade_prints_a_line_for_each_answer_in_order(tmp_path):
    write_lines(tmp_path / "rows.jsonl", sums())
    answers = [(9, solution("$18.00")), (0, ""), (9, solution(19))]
    write_lines(tmp_path / "a.jsonl", [{"index": n, "completion": text} for n, text in answers])
    command = ("env", "grade", "gsm8k", "--data", "rows.jsonl", "--answers", "a.jsonl")
    lines = map(json.loads, output(*command, cwd=tmp_path).splitlines())
    assert [(line["index"], line["reward"], line["success"]) for line in lines] == [
        (9, 0.64, True),
        (0, 0, False),
        (9, 0.085, False),
    ]
    write_lines(tmp_path / "a.jsonl", [{"index": n, "completion": ""} for n in (0, 40)])
    result = grail(*command, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "line 2: its index is '40', not a row from 0 to 39" in result.stderr


def test_show_keeps_foreign_text_as_text(tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "One\n\x1b[2Jtwo", "answer": "three"}])
    shown = output("env", "show", "custom", "--data", "rows.jsonl", "--seed", 5, cwd=tmp_path)
    assert "[user]\nOne\n\\x1b[2Jtwo\n\n[reference answer]\nthree\n" in shown


@pytest.fixture
def plugged_in(tmp_path):
    """Options under which the command finds the examples of the docs, and two broken entries."""
    page = PAGE.read_text()
    examples = re.findall(r"Save this as `(.+?)`:\s+```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == page.count("```python") == 2
    for name, module in examples:
        assert len(module.splitlines()) < 40
        (tmp_path / name).write_text(module)
    [group] = re.findall(r'\[project\.entry-points\."(.+)"\]', page)
    entries = [entry.replace('"', "") for entry in re.findall(r'\w+ = "\w+_env:\w+"', page)]
    entries += ["broken = absent_module:Env", "sat = absent_module:Env"]
    (metadata := tmp_path / "examples-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: examples\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *entries, ""]))
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}


def test_the_example_of_the_docs_plugs_in(tmp_path, plugged_in):
    listed = {e["id"]: e for e in json.loads(output("env", "list", "--json", **plugged_in))}
    assert listed["reverse"]["version"] == listed["sat"]["version"] == 1
    assert "absent_module" in listed["broken"]["summary"]
    shown = output("env", "show", "reverse", "--seed", 3, "--json", **plugged_in)
    answer = json.loads(shown)["answer"]
    answers = [{"index": 3, "completion": solution(text)} for text in (answer, answer[::-1])]
    write_lines(tmp_path / "a.jsonl", answers)
    graded = output("env", "grade", "reverse", "--answers", "a.jsonl", **plugged_in)
    assert [json.loads(line)["success"] for line in graded.splitlines()] == [True, False]


def test_the_example_over_a_table_reads_and_grades_its_rows(tmp_path, plugged_in):
    [row] = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE.read_text(), re.DOTALL))
    write_lines(tmp_path / "rows.jsonl", [row, {"country": "Peru", "capital": "Lima"}])
    answers = [(0, "Vienna"), (0, "Wien"), (0, "Lima"), (1, "Lima")]
    write_lines(tmp_path / "a.jsonl", [{"index": n, "completion": solution(a)} for n, a in answers])
    command = ("env", "grade", "capitals", "--data", "rows.jsonl", "--answers", "a.jsonl")
    graded = output(*command, **plugged_in)
    assert [json.loads(line)["reward"] for line in graded.splitlines()] == [1, 1, 0, 1]

    write_lines(tmp_path / "rows.jsonl", [row, {"country": "Monaco", "capital": "Monaco"}])
    assert "line 2: its question gives the answer away" in grail(*command, **plugged_in).stderr


def test_eval(tmp_path, tiny):
    write_lines(tmp_path / "rows.jsonl", sums(5))
    command = ("eval", "--model", tiny, "--env", "gsm8k", "--data", "rows.jsonl", "--all-rows")
    result = grail(*command, "--max-tokens", 8, "-k", 3, "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (report["problems"], report["pass_at"]) == (5, {"1": 0, "2": 0, "3": 0})
    assert "5/5" in result.stderr


def test_bench_grade(tmp_path):
    report = json.loads(output("bench", "grade", "--answers", 8, "--json", cwd=tmp_path))
    assert report["successes"] == 8 and report["per_second"] == 8 / report["seconds"]


@pytest.mark.serial
@pytest.mark.slow
def test_a_local_network_runs_on_a_mix_of_files(tmp_path):
    model = write_answering_model(tmp_path / "model")
    write_lines(tmp_path / "sums.jsonl", sums())
    write_lines(tmp_path / "adders.jsonl", adders())
    command = ("localnet", "--dir", "run", "--model", model, "--windows", 2)
    data = ("--env", "gsm8k,mbpp", "--data", "gsm8k=sums.jsonl,mbpp=adders.jsonl")
    output(*command, *data, "--miners", 1, "--no-cheats", cwd=tmp_path)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    [miner] = summary["miners"]
    assert (summary["windows"], miner["accepted"], miner["rejected"]) == (2, 64, 0)
    assert summary["checkpoints"][-1]["step"] > 0 and summary["eval"]["before"] > 0

    write_lines(tmp_path / "sums.jsonl", sums(60))
    assert "has changed" in grail(*command, cwd=tmp_path).stderr
