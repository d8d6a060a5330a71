"""`grail eval`, and what it and the trainers say when nothing earns a reward."""

import json
from contextlib import closing

import numpy as np
import pytest

from grail.cli.settings import LocalnetSettings, Settings, load_settings
from grail.envs.base import Grade
from grail.envs.open_ended import OpenEnded
from grail.generate.diagnosis import warn_if_unrewarded
from grail.generate.graded import GradedGroup
from grail.protocol.episode import Call, Episode, Group
from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits
from grail.trainer.run import Run
from tests.support.commands import in_process
from tests.support.engine_server import KEY, EngineServer
from tests.support.envs import write_lines
from tests.support.net import Net
from tests.support.training import offline


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GRAIL_THREADS", "1")
    monkeypatch.setenv("GRAIL_DTYPE", "float32")
    prompts = [f"What is {'the ' * n}word?" for n in (1, 2, 3, 600, 700)]
    return write_lines(tmp_path / "rows.jsonl", [{"prompt": p, "answer": "list"} for p in prompts])


@pytest.fixture
def evaluate(tiny, rows, monkeypatch):
    usual = ["eval", "--model", tiny, "--env", "custom", "--data", rows, "--all-rows", "-k", 2]
    return lambda *flags: in_process(monkeypatch, *usual, "--max-tokens", 4, *flags)


def test_rows_that_are_too_long_are_counted_and_no_reward_is_explained(evaluate, caplog):
    result = evaluate("--json", "--show", 4)
    report = json.loads(result.stdout)
    assert (report["problems"], report["too_long"], report["mean_reward"]) == (3, 2, 0)
    assert result.stderr.count("\nreference   list\n") == 4
    assert "2 held-out rows are too long for the 508 tokens" in caplog.text
    assert "6 of 6 completions have no answer in <SOLUTION>" in caplog.text
    assert "(2 rows too long)" in evaluate().stdout


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_a_server_generates_only_if_a_flag_says_so(evaluate, tiny, tmp_path, monkeypatch, kind):
    with closing(EngineServer(kind, tiny)) as server:
        monkeypatch.setenv("GRAIL_PIPELINE_URL", server.url)
        monkeypatch.setenv("GRAIL_PIPELINE_ADMIN_KEY", KEY)
        evaluate("-o", "own.jsonl")
        assert not server.requests
        evaluate("--engine", kind, "-o", "served.jsonl")
        assert server.requests
    own, served = (
        sorted((tmp_path / f"{name}.jsonl").read_text().splitlines()) for name in ("own", "served")
    )
    assert len(served) == 6 and (own == served) == (kind == "sglang")  # whose noise is ours


@pytest.mark.parametrize(
    ("answer_format", "text", "grade", "cause"),
    [
        ("tags", "this is list <stop0>", Grade(0, False), "though 1 contain the reference"),
        ("boxed", "this is <stop0>", Grade(0, False), "no answer in \\boxed{}. If"),
        ("plain", "this is the last", Grade(0, False), "cut off at 16 tokens"),
        ("plain", "<stop0>", Grade(0, False), "are empty"),
        ("plain", "word <stop0>", Grade(0, False, clock_share=1), "timed out"),
        ("plain", "list word <stop0>", Grade(0, False), "the grader reads another"),
        ("plain", "word <stop0>", Grade(0, False), "the answers are wrong"),
        ("plain", "word <stop0>", Grade(0.1, False), "the answers are wrong"),
        ("plain", "list <stop0>", Grade(1, True), None),
    ],
)
def test_the_likely_cause(tiny, rows, caplog, answer_format, text, grade, cause):
    settings = LocalnetSettings(
        train_model_id=str(tiny), env_id="custom", env_data=str(rows), answer_format=answer_format
    )
    task = Run.of(settings).task(tiny)
    prompt = task.prompt(lambda attempt: attempt, "train")
    ids = [task.tokenizer.encode(word)[0] if word[0] != "<" else 0 for word in text.split()]
    group = Group(0, (Episode((Call(prompt.tokens, np.array(ids, np.int32)),)),))
    warn_if_unrewarded([GradedGroup(task, prompt, group, [grade])], "here")
    causes = [message for message in caplog.messages if "likely cause" in message]
    assert [cause in message for message in causes] == [True] * bool(cause)


def test_an_offline_run_explains_it_at_once(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(OpenEnded, "grade", lambda *_: Grade(0, False))
    monkeypatch.setattr("grail.trainer.offline._FLAT_ROUNDS", 2)
    with pytest.raises(ConfigError, match="no group had rewards that differ"):
        offline(tiny, tmp_path, Limits())
    assert caplog.text.count("every reward is 0") == caplog.text.count("in round 1. A sample") == 1


def test_so_does_the_networks_trainer_and_its_export_has_no_rows(
    tiny, rows, tmp_path, provers, monkeypatch, caplog
):
    net = Net(tmp_path, tiny, provers, env_id="custom", env_data=str(rows))
    net.miner("miner").mine(30)
    net.train(30)
    assert "every reward is 0 in window 30" in caplog.text and "<SOLUTION>" in caplog.text

    in_process(monkeypatch, "checkpoint", "export", "--local-dir", tmp_path, "-o", "out")
    assert not list(tmp_path.glob("out/data*"))
    [submission] = tmp_path.glob("store/*/submissions/*/*")
    verify = ["verify", submission, "--model", "out", "--json"]
    assert json.loads(in_process(monkeypatch, *verify).stdout)["checks"]["reward"]["passed"] == 32
    monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path / "empty"))
    assert "data is neither in out" in in_process(monkeypatch, *verify).stdout


def test_the_engines_gpus_keep_their_former_names(tmp_path, monkeypatch):
    (tmp_path / "old.toml").write_text("pipeline_vllm_tp = 2")
    monkeypatch.setenv("GRAIL_PIPELINE_VLLM_GPU", "4,5")
    settings = load_settings(Settings, tmp_path / "old.toml")
    assert (settings.pipeline_engine_gpu, settings.pipeline_engine_tp) == ((4, 5), 2)
    shown = json.loads(in_process(monkeypatch, "config", "miner", "--json").stdout)
    assert shown["GRAIL_PIPELINE_VLLM_GPU"] == shown["GRAIL_PIPELINE_ENGINE_GPU"]
