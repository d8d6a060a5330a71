"""Environments that play their own episodes, and models and engines to play them with."""

import asyncio
import json
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from grail.cli.settings import LocalnetSettings
from grail.envs import registry
from grail.envs.base import Environment, Grade, Problem, in_split
from grail.envs.replay import replay_episode
from grail.generate.rollouts import play
from grail.protocol.episode import Group
from grail.runtime.loop import run
from grail.submissions.tokens import TokenManifest
from grail.trainer.run import Run
from tests.support.models import write_tiny_model

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}
_QWEN = [
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
]
_LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
_GLM = ["<|user|>", "<|observation|>", "<|assistant|>", "<|system|>", "[gMASK]", "<sop>"]
# By template: its special tokens, its other added ones, and those that end a reply.
MARKERS = {
    "qwen2_5": ([], _QWEN[:2], ["<|im_end|>", "<|endoftext|>"]),
    "qwen3": ([], _QWEN, ["<|im_end|>", "<|endoftext|>"]),
    "qwen3_5_think": ([], _QWEN, ["<|im_end|>"]),
    "llama3_1": (_LLAMA, [], ["<|eot_id|>"]),
    "smollm2": ([], [], ["<|im_end|>"]),
    "gemma": (["<start_of_turn>", "<end_of_turn>"], [], ["<end_of_turn>"]),
    "gemma3": (["<start_of_turn>", "<end_of_turn>"], [], ["<end_of_turn>"]),
    "glm4moe": (_GLM, _QWEN, _GLM[:2]),
}


def user(text):
    return {"role": "user", "content": text}


def write_chat_model(folder, smol, name):
    """A tiny model on SmolLM2's vocabulary, with another family's real template and markers."""
    if not (spec := find_spec("trl")):
        pytest.fail("the chat templates are trl's: pip install --no-deps trl")
    template = Path(spec.origin).with_name("chat_templates") / f"{name}.jinja"
    special, added, stops = MARKERS[name]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smol)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(added)
    tokenizer.eos_token, tokenizer.chat_template = stops[0], template.read_text()
    small = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "tie_word_embeddings": True}
    ids = tokenizer.convert_tokens_to_ids(stops)
    write_tiny_model(
        folder, vocab_size=len(tokenizer), eos_token_id=ids, max_position_embeddings=2048, **small
    )
    tokenizer.save_pretrained(folder)
    return folder


def write_calling_model(folder):
    """A tiny model, some of whose tokens are whole calls of `ADD`."""
    path = write_tiny_model(folder, eos_token_id=list(range(48))) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    words = tokenizer["model"]["vocab"]
    for number, word in enumerate(list(words)[-32:]):
        call = json.dumps({"name": "add", "arguments": {"a": number, "b": 1}})
        words[f"<tool_call>{call}</tool_call>"] = words.pop(word)
    path.write_text(json.dumps(tokenizer))
    return folder


class Questions(Environment):
    """A base for the tests' own `play`. Its reward is the length of the outcome."""

    id, version = "questions", 1

    def problem(self, seed, split):
        return in_split(lambda s: Problem([user(f"What is {s % 1000}?")], str(s % 7)), seed, split)

    def grade(self, problem, outcome):
        return Grade(float(len(str(outcome))), outcome is not None)


def install(monkeypatch, kind):
    """Stand in for an entry point."""
    monkeypatch.setattr(registry, "_plugged_in", lambda name: kind if name == kind.id else None)


def task_of(monkeypatch, folder, play, roles=("assistant",), **settings):
    install(monkeypatch, type("Played", (Questions,), {"play": staticmethod(play), "roles": roles}))
    given = {"env_id": Questions.id, "gen_max_tokens": 48} | settings
    return Run.of(LocalnetSettings(train_model_id=str(folder), **given)).task(folder)


class Scripted:
    """An engine that says what it is told to, in turn, a letter to a token where it can.

    No tokenizer would give those tokens, so any that were encoded again would show.
    """

    noise, replicas = "sglang", 1

    def __init__(self, task, *texts, seconds=lambda number: 0):
        self._tokenizer, self._texts, self._seconds, self.prompts = (
            task.tokenizer,
            texts,
            seconds,
            [],
        )

    async def generate(self, prompt, seed, params):
        number, tokenizer = len(self.prompts), self._tokenizer
        self.prompts.append(prompt)
        await asyncio.sleep(self._seconds(number))
        tokens = []
        for token in tokenizer.encode(self._texts[number % len(self._texts)]):
            piece = tokenizer.spell([token])
            is_word = piece.isalpha() and len(tokenizer.control_tokens) > 1 and len(piece) < 5
            tokens += [t for c in piece for t in tokenizer.encode(c)] if is_word else [token]
        if tokens[-1] not in params.stop_ids:
            tokens.append(max(params.stop_ids))
        return np.array(tokens[: params.sampling.max_tokens], np.int32)

    def reserve(self):
        return nullcontext()


def first_prompt(task):
    return task.prompt(lambda attempt: attempt, "train")


def played(task, engine, seed=7):
    return run(play(engine, task, first_prompt(task), seed))


def stored(episode):
    """The episode as a validator reads it from a submission."""
    data = TokenManifest.encode_group(Group(0, (episode,)))
    return TokenManifest.decode_group(0, data, 1).episodes[0]


def replayed(task, episode, seed=7):
    return run(replay_episode(first_prompt(task).stage, seed, stored(episode)))


def plug_in(folder, name, target):
    """Install an entry point in a folder, which the caller puts on the path."""
    (metadata := folder / f"{name}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[grail.environments]\n{name} = {target}\n")
    return folder
