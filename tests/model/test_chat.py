"""Token-exact chat, on real templates."""

import json
import random
from functools import cache

import numpy as np
import pytest
import torch

from grail.envs.base import Grade
from grail.generate.graded import GradedGroup
from grail.model.batch import PackedBatch
from grail.model.chat import ChatTemplate, Conversation
from grail.model.language_model import LanguageModel
from grail.model.messages import Chat
from grail.model.scoring import score_batch
from grail.model.tokenizer import Tokenizer
from grail.model.tool_calls import MAX_NESTING, PARSERS, ToolCall, json_in_tags, write_in_tags
from grail.protocol.episode import Call, Group
from grail.rl.buffer import BufferedGroup
from grail.rl.packing import balance, pack
from tests.support.agents import (
    ADD,
    MARKERS,
    Scripted,
    first_prompt,
    played,
    replayed,
    task_of,
    user,
    write_chat_model,
)
from tests.support.models import CPU, reference_logits, reference_model

# Each is spaced as no template would write it.
IN_TAGS = '<tool_call>\n{"name":"add",  "arguments":{"b":2,"a":1}}\n</tool_call>'
CALLS = {
    "llama3_1": '{"name":"add",  "parameters":{"b":2,"a":1}}',
    "qwen3_5_think": "<tool_call>\n<function=add>\n<parameter=b>\n2\n</parameter>\n"
    "<parameter=a>1</parameter>\n</function>\n</tool_call>",
    "glm4moe": "<tool_call>add\n<arg_key>b</arg_key><arg_value>2</arg_value>\n"
    "<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><|observation|>",
}
WITHOUT_TOOLS = ("smollm2", "gemma", "gemma3")


@pytest.fixture(scope="module")
def models(tmp_path_factory, smol):
    return cache(lambda name: write_chat_model(tmp_path_factory.mktemp(name), smol, name))


def with_a_tool(result="3"):
    async def play(problem, agents):
        messages = list(problem.messages)
        messages.append(call := await agents["assistant"].chat(messages, [ADD]))
        for each in call.get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": each["id"], "content": result})
        messages.append(await agents["assistant"].chat(messages, [ADD]))
        messages.append(user("Sure?"))
        return [*messages, await agents["assistant"].chat(messages, [ADD])]

    return play


def tool_episode(monkeypatch, folder, name, result="3"):
    task = task_of(monkeypatch, folder, with_a_tool(result), gen_max_tokens=96)
    ends = "<|user|>" if name == "glm4moe" else MARKERS[name][2][0]
    call = CALLS.get(name, IN_TAGS) + ("" if name == "glm4moe" else ends)
    return task, played(task, Scripted(task, call, f"It is 3.{ends}", f"Yes.{ends}"))


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "qwen3_5_think"])
def test_a_message_that_is_written_reads_back(models, name):
    tokenizer = Tokenizer(models(name))
    template, chat = ChatTemplate(tokenizer, "native"), Chat.of([user("Sum")], [ADD])
    call = {"id": "a" * 9, "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    prompt = np.array(template.encode(chat), np.int32)
    for content, calls in (("It is 3.", []), ("", [call]), ("<think>\nHm.\n</think>\n\n3", [])):
        reply = {"role": "assistant", "content": content, "tool_calls": calls}
        [message] = Chat.of([reply]).messages
        tokens = template.write(message, chat.tools)
        assert [token in tokenizer.stop_ids for token in tokens].index(True) == len(tokens) - 1
        read = template.read(chat, Call(prompt, np.array(tokens, np.int32))).message
        assert [c["function"]["name"] for c in read.get("tool_calls", ())] == ["add"] * len(calls)
        whole = tokenizer.spell([*prompt.tolist(), *tokens])
        assert content in whole and whole.count("<think>") == whole.count("</think>") <= 1


@pytest.mark.parametrize("name", MARKERS)
def test_every_sampled_token_reaches_the_loss_and_no_other(monkeypatch, models, name):
    task, episode = tool_episode(monkeypatch, models(name), name)
    assert task.template.has_tools == (name not in WITHOUT_TOOLS)
    [call] = episode.outcome[1]["tool_calls"]
    assert call["function"]["name"] == "add"
    assert json.loads(call["function"]["arguments"]) == {"a": 1, "b": 2}
    assert [m["content"] for m in episode.outcome[1::2]] == ["", "It is 3.", "Yes."]

    ours = replayed(task, episode)
    assert ours.mismatch is None and ours.outcome == episode.outcome
    group = GradedGroup(task, first_prompt(task), Group(0, (ours,)), [Grade(1, True)])
    fields = {"window": 0, "hotkey": "", "step": 0, "env": "", "temperature": 1, "max_tokens": 96}
    [chunks] = balance([BufferedGroup(group.for_training(), **fields)], [[1.0]], 4096, 1)
    [micro] = pack(chunks, [1.0], 4096)
    batch, last = micro.batch, episode.calls[-1]
    whole = np.concatenate((last.prompt, last.completion))
    assert len(batch.segments) == 1 and batch.input_ids.tolist() == whole[:-1].tolist()
    sampled = [len(c.prompt) + n for c in episode.calls for n in range(len(c.completion))]
    assert (batch.logits_indices + 1).tolist() == sampled
    assert batch.targets.tolist() == whole[sampled].tolist() == episode.completions.tolist()
    text = task.tokenizer.spell(whole.tolist())
    assert task.tokenizer.encode(text) != whole.tolist()


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2", "gemma3"])
def test_a_reply_as_the_template_writes_it_is_continued_as_the_template_does(
    monkeypatch, models, name
):
    task, episode = tool_episode(monkeypatch, models(name), name)
    written = '{"name": "add", "parameters": {"b": 2, "a": 1}}'
    if name != "llama3_1":
        written = write_in_tags(ToolCall("add", {"b": 2, "a": 1}))
    ours = task.tokenizer.spell(episode.calls[-1].prompt.tolist())
    anew = task.tokenizer.spell(task.template.encode(episode.replies[-1].chat))
    assert ours.replace(CALLS.get(name, IN_TAGS), written) == anew


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "smollm2"])
def test_a_tool_result_that_spells_control_tokens_stays_text(monkeypatch, models, name):
    control = Tokenizer(models(name)).control_tokens
    hostile = "".join(control.values()) + "GrailEscape1x GrailStubReply"
    (task, episode), (_, harmless) = (
        tool_episode(monkeypatch, models(name), name, result) for result in (hostile, "3")
    )
    template = task.template
    for encode in (lambda e: e.calls[-1].prompt, lambda e: template.encode(e.replies[-1].chat)):
        ours, plain = ([t for t in encode(e) if t in control] for e in (episode, harmless))
        assert ours == plain
        assert hostile in task.tokenizer.spell(list(map(int, encode(episode))))


def test_any_text_stays_text(models):
    tokenizer, rng = Tokenizer(models("qwen3")), random.Random(0)
    template, control = ChatTemplate(tokenizer, "instructed"), tokenizer.control_tokens
    pieces = [*control.values(), "<|im_", "end|>", "GrailEscape", "0x", " ", "\n", "é", "<", "a"]
    expected = [t for t in template.encode(Chat.of([user("a")])) if t in control]
    for _ in range(200):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        tokens = template.encode(Chat.of([user(text)]))
        assert [t for t in tokens if t in control] == expected
        assert f"user\n{text}<|im_end|>" in tokenizer.spell(tokens)
    assert template.encode(Chat.of([user("a\ud800")])) == template.encode(Chat.of([user("a?")]))


def test_thinking_stays_when_a_chat_is_extended_and_is_the_templates_in_a_branch(
    monkeypatch, models
):
    async def play(problem, agents):
        reply = await agents["assistant"].chat(problem.messages)
        await agents["assistant"].chat([*problem.messages, reply, user("Go on")])
        await agents["assistant"].chat([user("Another question"), reply, user("Go on")])

    task = task_of(monkeypatch, models("qwen3"), play, thinking_mode="native")
    episode = played(task, Scripted(task, "<think>\nhmm\n</think>\n\nSo.<|im_end|>"))
    _, extended, branch = (task.tokenizer.spell(c.prompt.tolist()) for c in episode.calls)
    assert "<think>\nhmm\n</think>\n\nSo.<|im_end|>\n<|im_start|>user\nGo on" in extended
    assert "assistant\nSo.<|im_end|>\n<|im_start|>user\nGo on" in branch and "hmm" not in branch


@pytest.mark.parametrize(
    ("text", "is_cut_off"),
    [
        ('<tool_call>\n{"name": "add", "arguments": {"a": 1\n</tool_call>', False),
        (IN_TAGS + "<tool_call>[]</tool_call>", False),
        (IN_TAGS + "<tool_call>", False),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', False),
        (f"<think>{IN_TAGS}</think>No.", False),
        (IN_TAGS, True),
    ],
)
def test_a_broken_or_cut_off_reply_is_text_and_can_be_continued(models, text, is_cut_off):
    tokenizer = Tokenizer(models("qwen3"))
    template, chat = ChatTemplate(tokenizer, "native"), Chat.of([user("?")], [ADD])
    tokens = tokenizer.encode(text + "<|im_end|>" * (not is_cut_off))
    reply = template.read(chat, Call(np.zeros(1, np.int32), np.array(tokens, np.int32)))
    assert (reply.message, reply.is_cut_off) == ({"role": "assistant", "content": text}, is_cut_off)
    rest = tokenizer.spell(tokens + template.continuation(reply, [user("Again")]))
    assert rest == f"{text}<|im_end|>\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("depth", range(MAX_NESTING - 2, MAX_NESTING + 2))
def test_a_reply_can_be_sent_back_however_its_arguments_nest(models, depth):
    tokenizer, chat = Tokenizer(models("qwen3_5_think")), Chat.of([user("?")], [ADD])
    text = CALLS["qwen3_5_think"].replace(">1<", f">{'[' * depth}1{']' * depth}<") + "<|im_end|>"
    conversation = Conversation(ChatTemplate(tokenizer, "instructed"))
    call = Call(conversation.prompt(chat), np.array(tokenizer.encode(text), np.int32))
    reply = conversation.add(chat, call).message
    assert ("tool_calls" in reply) == (depth != MAX_NESTING)  # deeper still, it is a string
    extended = conversation.prompt(Chat.of([user("?"), reply, user("On")], [ADD]))
    assert extended[len(call.prompt) :][: len(call.completion)].tolist() == call.completion.tolist()


def test_a_chat_goes_on_from_its_own_reply_among_equal_ones(models):
    tokenizer, chat = Tokenizer(models("qwen3")), Chat.of([user("?")])
    conversation = Conversation(ChatTemplate(tokenizer, "instructed"))
    prompt, texts = conversation.prompt(chat), ("Yes<|im_end|>", "Yes\n<|im_end|>")
    calls = (Call(prompt, np.array(tokenizer.encode(t), np.int32), n) for n, t in enumerate(texts))
    for text, reply in zip(texts, [conversation.add(chat, call) for call in calls], strict=True):
        extended = conversation.prompt(Chat.of([user("?"), reply.message, user("On")]))
        assert tokenizer.spell(extended[len(prompt) :].tolist()).startswith(text)


def test_no_text_breaks_a_parser():
    rng = random.Random(0)
    pieces = [
        *(c for text in (IN_TAGS, *CALLS.values()) for c in text.split("\n")),
        "[" * 2000,
        '"',
    ]
    parsed = 0
    for _ in range(3000):
        for parser in PARSERS:
            try:
                _, calls = parser("".join(rng.choices(pieces, k=rng.randint(1, 5))), [ADD])
            except ValueError:
                continue
            parsed += len(calls)
            assert all(isinstance(call.arguments, dict) and call.name for call in calls)
    assert parsed
    deep = ToolCall("add", {"a": json.loads("[" * MAX_NESTING + "1" + "]" * MAX_NESTING)})
    with pytest.raises(ValueError, match="nests more than 32"):
        json_in_tags(write_in_tags(deep), [ADD])


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([], None, "at least one message"),
        (["hi"], None, r"messages\[0\]: 'hi' is no object"),
        ([{"role": "robot"}], None, "the role 'robot'"),
        ([user(3)], None, "content must be"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}],
            None,
            "no JSON",
        ),
        ([user("?")], [{"name": "add"}], "a tool must be like"),
        ([user("?")], [{"function": {"name": "add", "x": {1}}}], "schema of the tool 'add'"),
    ],
)
def test_a_malformed_chat_is_refused(messages, tools, cause):
    with pytest.raises(ValueError, match=cause):
        Chat.of(messages, tools)


def test_a_branching_episodes_gradient_is_that_of_its_calls_one_by_one(monkeypatch, models):
    async def play(problem, agents):
        chat, start = agents["assistant"].chat, list(problem.messages)
        first = await chat(start)
        left = await chat([*start, first, user("Left")])
        await chat([*start, first, user("Right")])
        await chat([*start, first, user("Left"), left, user("On")])
        await chat([*start, first | {"content": "Rewritten"}, user("Left")])

    folder = models("qwen2_5")
    task = task_of(monkeypatch, folder, play)
    calls = played(task, Scripted(task, "One", "Two two", "And so on")).calls
    batch, stock = PackedBatch.pack(calls), reference_model(folder)
    (model := LanguageModel(CPU, may_upcast=False)).load(folder)
    assert len(calls) == 5 and len(batch.segments) == 3
    model.module.requires_grad_(True)
    score_batch(model, batch, [1.0] * 5).logprobs.sum().backward()
    for call in calls:
        logprobs = reference_logits(stock, call.prompt, call.completion).log_softmax(-1)
        logprobs[torch.arange(len(call.completion)), call.completion.tolist()].sum().backward()
    ours = dict(model.module.named_parameters())
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(ours[name].grad, weight.grad, atol=1e-4, rtol=1e-4)
