"""Images through the passes, against stock `transformers` and its processors."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor
from transformers.models.idefics3.modeling_idefics3 import Idefics3Model

from grail.envs.shapes import Shapes
from grail.generate.admission import admit
from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model.batch import PackedBatch
from grail.model.chat import ChatTemplate, Conversation
from grail.model.files import IMAGE_FAMILIES, require_scorable
from grail.model.images import as_pillow
from grail.model.messages import Chat
from grail.model.scoring import score_batch, score_calls
from grail.model.tokenizer import Tokenizer
from grail.model.tower import ImageEncoder
from grail.protocol.episode import Call
from grail.protocol.errors import ConfigError
from grail.trainer.run import model_files
from tests.support.models import loaded
from tests.support.records import sampling
from tests.support.vision import (
    PLACEHOLDER,
    noise,
    showing,
    stock_model,
    write_vision_model,
)


@pytest.fixture(scope="module")
def folder(tiny_vlm):
    return tiny_vlm


def conversation(folder):
    return Conversation(ChatTemplate(Tokenizer(folder), "instructed"))


def call_of(folder, *pieces, completion=(20, 21, 22)):
    request = conversation(folder).request(Chat.of([showing(*pieces)]))
    return Call(request.prompt, np.array(completion, np.int32), images=request.images)


def published_processor(folder, target):
    for name, content in model_files(folder, "").items():
        (target / name).write_bytes(content)
    return AutoProcessor.from_pretrained(target, backend="pil")


def stock_logprobs(model, processor, pieces, call):
    """Also requires that the processor makes the call's prompt of these texts and images."""
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in pieces
    ]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    images = [piece for piece in pieces if not isinstance(piece, str)]
    inputs = processor(text=text, images=images, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == call.prompt.tolist()
    targets = torch.tensor(call.completion).long()
    ids = torch.cat((inputs["input_ids"][0], targets[:-1]))[None]
    logits = model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -len(targets) :]
    return logits.log_softmax(dim=1).gather(1, targets[:, None])[:, 0]


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_logprobs_and_gradients_are_those_of_transformers(tmp_path, family):
    folder = write_vision_model(tmp_path / "model", family)
    assert admit(folder) < 1e-4
    asked = [("How", noise(1), "many"), ("How", noise(2), "many"), (noise(2), noise(1), "red")]
    calls = [call_of(folder, *pieces) for pieces in asked]
    ours, stock, processor = (
        loaded(folder),
        stock_model(folder),
        published_processor(folder, tmp_path),
    )
    ours.module.requires_grad_(True)

    own = score_batch(ours, PackedBatch.pack(calls), [1.0] * 3).logprobs
    pairs = zip(asked, calls, strict=True)
    expected = torch.cat([stock_logprobs(stock, processor, *pair) for pair in pairs])
    assert (own - expected).abs().max() < 1e-4
    assert (own[:3] - own[3:6]).abs().max() > 0.01
    (own.sum() + expected.sum()).backward()
    for name, weight in stock.named_parameters():
        right = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(
            ours.module.get_parameter(name).grad, right, atol=1e-4, rtol=1e-4
        )


@pytest.mark.slow
def test_smolvlm_is_scored_as_transformers_scores_it(smol_vlm, tmp_path):
    folder = smol_vlm
    chat = Chat.of(Shapes().problem(0, "train").messages)
    request, [message] = conversation(folder).request(chat), chat.messages
    reply = np.array(Tokenizer(folder).encode(" There are 3.<end_of_utterance>"), np.int32)
    call = Call(request.prompt, reply, images=request.images)
    [own] = score_calls(loaded(folder), [call])
    pieces = (as_pillow(call.images[0].picture), message["content"])
    with torch.no_grad():
        processor = published_processor(folder, tmp_path)
        expected = stock_logprobs(stock_model(folder), processor, pieces, call)
    assert (own.logprobs - expected).abs().max() < 1e-3


def test_two_images_under_equal_placeholders_share_no_prefix(folder):
    first, again, other = (call_of(folder, "How", noise(seed), "many") for seed in (1, 1, 2))
    assert np.array_equal(first.prompt, other.prompt)
    assert first.digest == again.digest != other.digest
    batch, start = PackedBatch.pack([first, other, again]), first.images[0].start
    assert np.array_equal(batch.paths[0], batch.paths[2]) and len(batch.pictures) == 2
    assert set(batch.paths[0]) & set(batch.paths[1]) == set(batch.paths[0][:start])


def test_the_engine_keeps_images_apart_and_encodes_each_once(folder, tmp_path, monkeypatch):
    encoded, encode = [], ImageEncoder._encode
    monkeypatch.setattr(ImageEncoder, "_encode", lambda e, p: encoded.append(p) or encode(e, p))
    model, settings, seeds = loaded(folder), sampling(max_tokens=12), range(4)
    asked = [call_of(folder, noise(seed), "many") for seed in (1, 2, 1)]
    drawn = generate_tokens(
        TorchEngine(model, 4),
        [(call.prompt, seeds) for call in asked],
        SamplingParams(settings, frozenset()),
        [call.images for call in asked],
    )
    assert np.array_equal(drawn[0], drawn[2]) and not np.array_equal(drawn[0], drawn[1])
    calls = [
        Call(call.prompt, tokens, seed, images=call.images)
        for call, group in zip(asked, drawn, strict=True)
        for seed, tokens in zip(seeds, group, strict=True)
    ]
    assert max(s.margins.max() for s in score_calls(model, calls, settings, "sglang")) < 1e-3
    assert len(encoded) == 2

    model.load(other := write_vision_model(tmp_path, seed=1))
    [own], [fresh] = (score_calls(each, calls[:1]) for each in (model, loaded(other)))
    assert torch.equal(own.logprobs, fresh.logprobs)
    model.load_tensors(other, load_file(folder / "model.safetensors"))
    [own], [fresh] = (score_calls(each, calls[:1]) for each in (model, loaded(folder)))
    assert torch.equal(own.logprobs, fresh.logprobs)


def test_a_placeholder_that_is_spelt_or_sampled_is_no_image(folder):
    chat, talk = Chat.of(messages := [showing("<image>", noise(1))]), conversation(folder)
    first = talk.request(chat)
    assert np.count_nonzero(first.prompt == PLACEHOLDER) == first.images[0].length
    sampled = np.array([PLACEHOLDER, 20, 0], np.int32)
    reply = talk.add(chat, Call(first.prompt, sampled, 1, images=first.images))

    second = talk.request(Chat.of([*messages, reply.message, showing(noise(2), role="tool")]))
    known = np.concatenate((first.prompt, sampled))
    assert np.array_equal(second.prompt[: len(known)], known)
    assert second.images[0] == first.images[0] and second.images[1].start > len(known)
    row = PackedBatch.pack([Call(second.prompt, sampled[1:], images=second.images)]).input_ids
    assert np.flatnonzero(row == PLACEHOLDER).tolist() == [len(first.prompt)]
    # Another first picture is another history, whose reply is tokenized anew.
    branch = talk.request(Chat.of([showing("<image>", noise(3)), reply.message, showing("red")]))
    assert branch.images[0].picture != first.images[0].picture


def test_a_family_that_treats_images_otherwise_is_refused(folder, tiny, monkeypatch):
    with pytest.raises(ConfigError, match="'qwen3_vl', is a vision model whose tiles, positions"):
        require_scorable({"model_type": "qwen3_vl", "vision_config": {}})
    with pytest.raises(ConfigError, match="has an image, and this model takes none"):
        call_of(tiny, noise(1))
    call = call_of(folder, noise(1))
    with pytest.raises(ConfigError, match="gives an image 3 tokens, and a model that scores it"):
        score_calls(loaded(folder), [replace(call, images=(call.images[0]._replace(length=3),))])
    merge = Idefics3Model.inputs_merger

    def scaled(self, image_hidden_states, **others):
        return merge(self, image_hidden_states=1.5 * image_hidden_states, **others)

    monkeypatch.setattr(Idefics3Model, "inputs_merger", scaled)
    with pytest.raises(ConfigError, match="after an image, a logprob differs"):
        admit(folder)


def test_a_processor_or_a_template_that_cannot_serve_is_named(folder, tmp_path):
    blind = "{% for m in messages %}{{ m.role }}{% endfor %}"
    with pytest.raises(ConfigError, match="writes 0 images for a chat's 1"):
        template = ChatTemplate(Tokenizer(folder, blind), "instructed")
        Conversation(template).request(Chat.of([showing(noise(1))]))
    file = shutil.copytree(folder, tmp_path / "copy") / "processor_config.json"
    file.write_text(json.dumps({"image_processor": {"image_mean": [0] * 3, "image_std": [0] * 3}}))
    with pytest.raises(ConfigError, match=r"the image processor in .*image_std"):
        Tokenizer(file.parent)
    file.unlink()
    with pytest.raises(ConfigError, match=r"has no preprocessor_config\.json"):
        Tokenizer(file.parent)
