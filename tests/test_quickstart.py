"""The walk-through's commands as typed, on a tiny model, and what an offline run leaves."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from grail.generate.graded import Rollout
from grail.protocol.errors import ConfigError
from grail.telemetry.events import Events
from grail.trainer.rounds import Round, Rounds
from tests.support.commands import in_process
from tests.support.manual import ROOT
from tests.support.models import SMOL, write_tiny_model

STEPS = 2


def write_counting_model(folder):
    """Some of its tokens are the sums, so that it is sometimes right."""
    path = write_tiny_model(folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    words = tokenizer["model"]["vocab"]
    for number, word in enumerate(list(words)[-19:]):
        words[str(number)] = words.pop(word)
    path.write_text(json.dumps(tokenizer))
    return folder


def run(monkeypatch, command):
    """What loads torch runs in this process, which has loaded it already."""
    if command.startswith("grail "):
        result = in_process(monkeypatch, *shlex.split(command)[1:])
        assert result.exit_code == 0, result.output
        return result.stdout
    if "transformers" in command:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec("\n".join(command.splitlines()[1:-1]), {})
        return printed.getvalue()
    return subprocess.check_output(["bash", "-ec", command], text=True)


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walk")
    page = (ROOT / "docs" / "quickstart.md").read_text().partition("\n## 1.")[2]
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", page))
    script = script.replace(SMOL, str(write_counting_model(folder / "tiny")))
    script = re.sub(r"--max-steps \d+", f"--max-steps {STEPS}", script)
    commands = re.findall(r"(?m)^.*<<'END'\n(?s:.*?)^END$|^.+", script)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("GRAIL_CACHE_DIR", str(folder / "cache"))
        patch.setenv("GRAIL_THREADS", "1")
        patch.setenv("GRAIL_TRAINER_SCORE_ROUNDS", "true")  # or in bf16 the export has no logprobs
        printed = [run(patch, command) for command in commands]
    return SimpleNamespace(folder=folder, printed=printed, run=folder / "runs" / "sums")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_ends_in_a_model_without_the_rows_that_was_evaluated_last(walked):
    assert len((walked.folder / "sums.csv").read_text().splitlines()) == 201
    assert walked.printed[-1].endswith("\n")  # by plain transformers
    assert not list(walked.run.glob("model/data*")) and not (walked.run / ".snapshots").exists()
    first, last = Events(walked.run).read("evaluated")
    assert (first["step"], last["step"]) == (0, STEPS)
    before, after = re.findall(r"mean reward (\S+)", "".join(walked.printed))
    assert [float(before), float(after)] == pytest.approx(
        [first["mean_reward"], last["mean_reward"]], abs=0.02
    )
    saved = lines(walked.folder / "after.jsonl")
    assert f"{fmean(row['reward'] for row in saved):.3f}" == after and float(before) > 0


def test_show_prints_as_many_problems_with_their_parts(walked):
    shown = "".join(walked.printed)
    assert len(set(re.findall(r"(?m)^question +(What is .*)", shown))) == 3
    assert len(re.findall(r"(?m)^grade +\w+, reward \S+ \(correct ", shown)) == 3


def test_the_export_has_every_rollout_in_either_format(walked, tmp_path, monkeypatch):
    rows, sampled = lines(walked.folder / "rollouts.jsonl"), Events(walked.run).read("sampled")
    for event in sampled:
        rewards = [row["reward"] for row in rows if row["window"] == event["window"]]
        assert len(rewards) == 64 and fmean(rewards) == pytest.approx(event["reward"])
    for row in rows:
        assert int(row["reference"]) == sum(map(int, re.findall(r"\d", str(row["messages"]))))
        assert sum(row["parts"].values()) == pytest.approx(row["reward"])
        assert row["success"] == (row["parts"]["correct"] > 0)
    assert any(len(row["logprobs"] or ()) == len(row["completion_tokens"]) for row in rows)

    fewer = ["--windows", 1, "--groups", 2]
    in_process(monkeypatch, "export", "--local-dir", walked.run, *fewer, "-o", tmp_path / "out")
    for row, same in zip(pq.read_table(tmp_path / "out").to_pylist(), rows[-64:-32], strict=True):
        assert [row.pop(name) for name in ("turns", "ending", "chat")] == [None] * 3  # an agent's
        assert row | {"parts": {p["name"]: p["value"] for p in row["parts"]}} == same


def test_only_our_own_json_lines_are_replaced(walked, tmp_path, monkeypatch):
    ours = shutil.copy(walked.folder / "after.jsonl", tmp_path)
    in_process(monkeypatch, "export", walked.run, "-o", ours)
    assert lines(Path(ours)) == lines(walked.folder / "rollouts.jsonl")
    (tmp_path / "data.jsonl").write_text('{"prompt": "mine"}\n')
    for command in (["export", walked.run], ["eval", "--model", "absent"]):
        with pytest.raises(ConfigError, match="exists, and is not"):
            in_process(monkeypatch, *command, "-o", tmp_path / "data.jsonl")


def test_a_damaged_round_is_left_out_and_a_run_with_none_says_so(walked, tmp_path, monkeypatch):
    folder, page = shutil.copytree(walked.run, tmp_path / "run"), tmp_path / "page.html"
    *older, newest = sorted(folder.glob("rounds/*"))
    assert f"Rollouts of round {len(older) + 1}" in (walked.folder / "sums.html").read_text()
    newest.write_text("{")
    older[-1].write_text(older[-1].read_text().replace("What is", "<script>"))
    exported = in_process(monkeypatch, "export", folder, "-o", tmp_path / "out.jsonl")
    assert f"of {len(older)} rounds" in exported.stdout
    in_process(monkeypatch, "report", folder, "-o", page)
    assert "&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()

    for name in ("rounds", "policy"):  # as the first release left its runs
        shutil.rmtree(folder / name)
    in_process(monkeypatch, "report", folder, "-o", page)
    assert "kept no rollouts" in page.read_text() and f"{STEPS} steps" in page.read_text()
    with pytest.raises(ConfigError, match="no rollouts to export"):
        in_process(monkeypatch, "export", folder, "-o", tmp_path / "out.jsonl")
    with pytest.raises(ConfigError, match="its model is in"):
        in_process(monkeypatch, "checkpoint", "export", "--local-dir", folder, "-o", tmp_path / "m")


def test_old_and_undone_rounds_are_deleted(walked, tmp_path, monkeypatch):
    monkeypatch.setattr("grail.trainer.rounds.KEPT_ROUNDS", 3)
    rounds, rollout = Rounds(tmp_path), Rollout(**lines(walked.folder / "after.jsonl")[0])
    for number in (1, 2, 3, 4, 5, 4):
        rounds.keep(Round(number=number, rollouts=[rollout]))
    assert rounds.numbers() == [3, 4]


def test_no_hint_needs_a_checkout_and_those_for_extras_have_their_ranges():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    source = "".join(path.read_text() for path in (ROOT / "grail").rglob("*.py"))
    assert not re.search(r"docs/\w+\.md|\.venv|`make |grail's folder", source)
    advised = re.findall(r'pip install "?([^"\s`]+)', source)
    assert advised and set(advised) <= {each for extra in extras.values() for each in extra}
