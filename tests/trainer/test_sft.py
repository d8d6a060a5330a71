"""`grail sft`, and the chats that it reads."""

import json
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

from grail.checkpoint.weights import Weights
from grail.cli.app import app
from grail.cli.settings import LocalnetSettings
from grail.model.tokenizer import Tokenizer
from grail.ops.export import export_rounds
from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits
from grail.telemetry.events import Events
from grail.trainer.chats import ChatReader
from grail.trainer.rounds import Rounds
from grail.trainer.sft import SftRun, run_sft
from tests.support.envs import write_lines
from tests.support.models import CPU, reference_logits, reference_model
from tests.support.training import offline


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


CHATS = [
    {"messages": said("What is this", "apple", "What is the last word", "dog king")},
    {"conversations": [{"from": "human", "value": "list"}, {"from": "gpt", "value": "ocean"}]},
    {"prompt": "word", "completion": "lemon horse"},
]


def read(model, path, length=512, **options):
    return ChatReader(Tokenizer(model), "instructed", length, **options).read([path])


def spelt(model, episode):
    spell = Tokenizer(model).spell
    return [(spell(c.prompt.tolist()), spell(c.completion.tolist())) for c in episode.calls]


def sft(model, data, folder, steps=None, epochs=2, **changes):
    usual = {"trainer_groups_per_step": 2, "trainer_lr": 1e-2, "trainer_save_steps": 9}
    settings, events = LocalnetSettings(**usual | changes), Events(folder)
    run = SftRun.of(str(model), [data], settings, epochs)
    run_sft(run, settings, CPU, Limits(steps), folder, lambda: nullcontext(events))
    return events.read("trained")


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "chats.jsonl", CHATS)


def test_each_reply_is_a_call_that_appends_to_the_last(smol, tmp_path):
    tools = [{"type": "function", "function": {"name": "add"}}]
    call = {"id": "1", "function": {"name": "add", "arguments": {"a": 2, "b": 0.5}}}
    messages = [
        {"role": "user", "content": "Sum <|im_end|> it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2.5"},
        {"role": "assistant", "content": "It is 2.5 <|im_end|>."},
    ]
    rows = [{"messages": messages, "tools": tools}]
    [episode] = read(smol, write_lines(tmp_path / "a.jsonl", rows), system_prompt="Be brief.")
    (asked, called), (answered, reply) = spelt(smol, episode)
    assert asked.startswith("<|im_start|>system\nBe brief.") and '"name": "add"' in asked
    arguments = '{"name": "add", "arguments": {"a": 2, "b": 0.5}}'
    assert called == f"<tool_call>\n{arguments}\n</tool_call><|im_end|>"
    assert answered.startswith(asked + called) and "2.5" in answered
    assert reply == "It is 2.5 <|im_end|>.<|im_end|>"
    assert [c.completion.tolist().count(2) for c in episode.calls] == [1, 1]


def test_the_loss_is_the_cross_entropy_of_the_replies_alone(tiny, data, tmp_path):
    chats, model = read(tiny, data), reference_model(tiny)
    replies = [reply for chat in chats for _, reply in spelt(tiny, chat)]
    assert replies == [f"{text} <stop0>" for text in ("apple", "dog king", "ocean", "lemon horse")]
    calls = [call for chat in chats for call in chat.calls]
    logits = torch.cat([reference_logits(model, c.prompt, c.completion) for c in calls])
    targets = torch.cat([torch.from_numpy(c.completion).long() for c in calls])
    expected = torch.nn.functional.cross_entropy(logits, targets).item()
    settings = {"trainer_groups_per_step": 3, "trainer_entropy_coef": 0.5, "gen_temperature": 0.5}
    steps = sft(tiny, data, tmp_path / "run", epochs=8, **settings)
    assert (steps[0]["loss"], steps[0]["tokens"]) == (pytest.approx(expected, 1e-4), 10)
    assert len(steps) == 8 and steps[-1]["loss"] < expected / 5


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}])
def test_it_resumes_bit_for_bit_and_only_its_own_data(tiny, data, tmp_path, more):
    assert [step["window"] for step in sft(tiny, data, tmp_path / "whole", **more)] == [2, 4, 6]
    for steps in (1, None, None):
        assert len(sft(tiny, data, tmp_path / "cut", steps, **more)) == (steps or 3)
    whole, cut = (Weights.open(tmp_path / name / "model").hash() for name in ("whole", "cut"))
    assert whole == cut and (tmp_path / "cut" / "adapter").exists() == bool(more)
    with pytest.raises(ConfigError, match="another model, data"):
        sft(tiny, write_lines(tmp_path / "other.jsonl", CHATS[1:]), tmp_path / "cut", **more)


@pytest.mark.parametrize("name", ["export.parquet", "export.jsonl"])
def test_an_export_is_learned_as_it_was_sampled(tiny, tmp_path, name):
    offline(tiny, tmp_path / "run", Limits(1))
    export_rounds(tmp_path / "run", None, None, tmp_path / name)
    [kept] = Rounds(tmp_path / "run").read([1])
    best = max(rollout.reward for rollout in kept.rollouts)
    for least, rollouts in (
        (None, kept.rollouts),
        (best, [r for r in kept.rollouts if r.reward == best]),
    ):
        calls = [chat.call for chat in read(tiny, tmp_path / name, min_reward=least)]
        found = [(call.prompt.tolist(), call.completion.tolist()) for call in calls]
        assert found == [(r.prompt_tokens, r.completion_tokens) for r in rollouts]
    assert 0 < len(rollouts) < len(kept.rollouts)


def test_parquet_and_csv_read_as_json_does(tiny, data, tmp_path):
    pq.write_table(pa.Table.from_pylist(CHATS[:1]), tmp_path / "a.parquet")
    cell = json.dumps(CHATS[0]["messages"]).replace('"', '""')
    (tmp_path / "a.csv").write_text(f'messages\n"{cell}"\n')
    (tmp_path / "b.csv").write_text("Prompt;Response\nword;lemon horse\n")
    expected = [spelt(tiny, chat) for chat in read(tiny, data)]
    for name, row in (("a.parquet", 0), ("a.csv", 0), ("b.csv", 2)):
        assert [spelt(tiny, chat) for chat in read(tiny, tmp_path / name)] == [expected[row]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "apple"}, "needs messages or conversations"),
        ({"messages": said("apple")}, "no message of the assistant"),
        ({"messages": said("apple", "dog")[1:]}, "first message is the assistant's"),
        ({"messages": [{"role": "bot", "content": "dog"}]}, "the role 'bot'"),
        ({"messages": said("apple", "")}, "empty"),
        ({"prompt": "apple", "completion": " "}, "completion is empty"),
    ],
)
def test_a_bad_row_is_named(tiny, tmp_path, row, message):
    with pytest.raises(ConfigError, match=f"line 2.*{message}"):
        read(tiny, write_lines(tmp_path / "a.jsonl", [CHATS[0], row]))


def test_long_chats_are_left_out_and_not_cut(tiny, data, caplog):
    assert len(read(tiny, data, 10)) == 2 and "left out 1 chats" in caplog.text
    with pytest.raises(ConfigError, match="each row is over 3 tokens"):
        read(tiny, data, 3)


def test_the_command(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr("grail.cli.app.configure_logging", lambda *_: None)
    monkeypatch.setattr("grail.cli.sft.choose_log_outputs", lambda *_: None)
    flags = ["--model", tiny, "--data", data, "--data", data, "--dir", tmp_path / "run"]
    arguments = ["sft", *map(str, flags), "--device", "cpu", "--epochs", "4", "--max-steps", "2"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert [step["window"] for step in Events(tmp_path / "run").read("trained")] == [8, 16]
    assert reference_model(tmp_path / "run" / "model").config.model_type == "llama"
