"""`grail env check`, the trainer's use of it, and `grail env show` for agents."""

import json
import re

import pytest
from typer.testing import CliRunner

from grail.cli.app import app
from grail.protocol.errors import ConfigError
from tests.support import unsound_envs
from tests.support.agents import plug_in
from tests.support.net import Net

HERE = re.escape(unsound_envs.__file__) + r", line \d+"


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plug_in(tmp_path, "unsound", f"{unsound_envs.__name__}:Unsound"))


def grail_env(*arguments):
    return CliRunner().invoke(app, ["env", *arguments], catch_exceptions=False)


@pytest.mark.parametrize("env", ["unsound/sound", "boxes", "sat"])
def test_a_sound_environment_passes_and_is_timed(env):
    result = grail_env("check", env)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "a problem takes" in result.stderr and "both splits have problems" in result.stderr
    assert ("an episode takes" in result.stderr) == (env != "sat")


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        (
            "clock",
            rf"it reads the clock \({HERE}\).* call 4 of episode 0 of problem 0: .* against ",
        ),
        ("date", rf"it reads the clock \({HERE}\)"),
        ("random", "it uses the global random"),
        ("reseeded", "it uses the global random"),
        ("state", "it keeps state between episodes"),
        ("hash", "it depends on Python's hash seed"),
        ("race", "it depends on concurrency"),
        ("uuid", "it differs in each process"),
        ("crash", rf"episode 0 of problem 0: play raises KeyError: 'missing' \({HERE}\)"),
        ("hang", "episode 0 of problem 0: play makes no call in 1 s"),
        ("bad_problem", rf"it raises ZeroDivisionError: .* \({HERE}\)"),
        ("bad_grader", rf".* the grader of unsound failed: ZeroDivisionError: .* \({HERE}\)"),
        ("one_split", "(the split \\w+ has no problem|512 generated problems)"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named(variant, cause, monkeypatch):
    if variant == "hang":
        monkeypatch.setenv("GRAIL_EPISODE_TOOL_SECONDS", "1")
    result = grail_env("check", f"unsound/{variant}")
    [line] = result.stdout.splitlines()
    assert result.exit_code == 1 and re.match(cause, json.loads(line)["fault"])


def test_the_trainer_publishes_no_policy_that_fails_it(tmp_path, tiny, provers):
    with pytest.raises(ConfigError, match="unsound fails grail env check: it reads the clock"):
        Net(tmp_path, tiny, provers, env_id="unsound/clock")
    assert not [*tmp_path.rglob("manifest.json")]


def test_show_has_turns_roles_and_tool_calls_and_takes_null_content():
    text = grail_env("show", "unsound/sound").stdout
    assert "[assistant]\n\n" in text and "[turn 4: assistant, after turn 1, reward 1]" in text
    assert re.search(
        r'\n> <tool_call>\n> {"name": "look".*\n> </tool_call>\ncalls look\({"at"', text
    )
    shown = json.loads(grail_env("show", "unsound/sound", "--json").stdout)
    assert [turn["extends"] for turn in shown["turns"]] == [None, None, None, 0]
