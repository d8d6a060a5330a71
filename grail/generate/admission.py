"""Admission: the proof that our passes give a model's own logprobs, whatever its family.

Both sides compute in fp32 on the CPU, on the real weights, a layer at a time.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grail.generate.kv_cache import CacheEntry, KVCache
from grail.model.attention import Prefix, tree_attention
from grail.model.batch import PackedBatch, Segment
from grail.model.files import CONFIG_FILE, parse_config, read_json, text_config
from grail.model.head import HeadOutput
from grail.model.language_model import LanguageModel, StreamedModel
from grail.model.scoring import batch_hidden_states, hidden_states_in_passes
from grail.model.tower import stock_inputs
from grail.model.vision import Vision
from grail.protocol.episode import Call, Picture, PlacedImage
from grail.protocol.errors import ConfigError

TOLERANCE = 0.005  # on the logprob of any id at any position

# Both sides get these lengths cut to `_WINDOW`, so that a short probe goes past them.
_REACH = re.compile(
    r"(window|window_size|attention_chunk_size|index_topk|floor_scale|original_max_\w+)$"
)
_WINDOW = 8
_LENGTH = 32
_FORKS = (0, 18, 18, 19, 4)  # where each sequence leaves the one before it
_DECODED = 2  # tokens at the end of the first sequence, which the engine's cache is fed too
# Rounding can change an expert even in fp32, though hardly on every one of these.
_ATTEMPTS = 3

log = logging.getLogger(__name__)


def admit_all(*folders: Path | None) -> None:
    """Admit each of the models that a trainer scores with."""
    for folder in dict.fromkeys(filter(None, folders)):
        admit(folder)


def admit(folder: Path) -> float:
    """Raise `ConfigError` unless we score a model as its own forward pass does.

    Returns the largest difference in a logprob.
    """
    try:
        ours, stock, changes = StreamedModel(), StreamedModel(), _shortened(folder)
        ours.load(folder, changes)
        stock.load(folder, changes, attention="eager", experts="eager")
        for seed in range(_ATTEMPTS):
            differences = dict(_differences(ours, stock, seed))
            if not (failed := [(w, gap) for w, gap in differences.items() if not gap <= TOLERANCE]):
                log.info("the model's logprobs are transformers' own: it is admitted")
                return max(differences.values())
    except ConfigError:
        raise
    except Exception as error:  # code that we have never met raises anything at all
        raise ConfigError(
            f"grail cannot score this model: the probe of it fails with {error!r:.300}. "
            "Check its config, or use a model of another family"
        ) from error
    where, gap = failed[0]
    raise ConfigError(
        f"grail cannot score this model: {where}, a logprob differs by {gap:.2g} from its own "
        f"forward pass in transformers, and {TOLERANCE} is allowed. Use a model of another family"
    )


def _shortened(folder: Path) -> dict[str, Any]:
    """Return the changes to a model's config that bring its windows within the probe."""
    config = read_json(folder / CONFIG_FILE)
    context = text_config(config)["max_position_embeddings"]

    def changes(part: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in part.items():
            if isinstance(value, dict) and (inner := dict(changes(value))):
                yield name, value | inner
            elif isinstance(value, int) and _WINDOW < value < context and _REACH.search(name):
                yield name, _WINDOW

    whole = parse_config(config)  # which has the family's defaults too
    if (text := whole.get_text_config()) is whole:
        return dict(changes(text.to_dict()))
    return dict(changes({"text_config": text.to_dict()}))


@torch.no_grad()
def _differences(
    ours: LanguageModel, stock: LanguageModel, seed: int
) -> Iterator[tuple[str, float]]:
    """Yield each part of the probe with its largest difference, the plainest first."""
    rows = np.random.default_rng(seed).integers(len(ours.head), size=(len(_FORKS), _LENGTH))
    for index, fork in enumerate(_FORKS):
        rows[index, :fork] = rows[index - 1, :fork]
    tokens, states = torch.from_numpy(rows), []
    hook = stock.module.base_model.register_forward_hook(lambda *call: states.append(call[2][0]))
    expected = stock.module(input_ids=tokens, use_cache=False).logits.log_softmax(dim=2)
    hook.remove()

    def gaps(hidden_states: Tensor, right: Tensor) -> Tensor:
        output = HeadOutput(ours.head, hidden_states.flatten(0, -2), ours.logit_transform)
        return (output.logits.log_softmax(dim=1).view_as(right) - right).abs().amax(dim=-1)

    if states:
        yield "in its head", float(gaps(states[0][0], expected[0]).max())
    cached, decoded = _decode(ours, tokens[0])
    alone = gaps(cached, expected[0, :-_DECODED])
    yield "on a sequence's first tokens", float(alone[:_WINDOW].max())
    yield "past its attention window", float(alone.max())
    batch = PackedBatch.pack([Call(r[:1], r[1:]) for r in rows.astype(np.int32)], feed_last=True)
    paths = torch.from_numpy(np.stack(batch.paths))
    for where, size in [
        ("where sequences share a row", rows.size),
        ("over several passes", _LENGTH),
    ]:
        yield where, float(gaps(hidden_states_in_passes(ours, batch, size)[paths], expected).max())
    yield "in generation", float(gaps(decoded, expected[0, -_DECODED:]).max())
    if ours.images:
        call, inputs = _with_image(ours.images.vision, rows[0])
        expected = stock.module(**inputs, use_cache=False).logits[0].log_softmax(dim=1)
        batch = PackedBatch.pack([call], feed_last=True)
        yield "after an image", float(gaps(batch_hidden_states(ours, batch), expected).max())


def _with_image(vision: Vision, text: np.ndarray) -> tuple[Call, dict[str, Tensor]]:
    """Put noise for an image into a text. Returns that as we take it, and as the model does."""
    side, text = vision.side, text[text != vision.placeholder]
    picture = Picture(side, side, np.random.default_rng(0).bytes(3 * side**2))
    ids = np.insert(text, _WINDOW, [vision.placeholder] * vision.length)
    image, own = PlacedImage(picture, _WINDOW, vision.length), ids.astype(np.int32)
    inputs = stock_inputs(vision, torch.from_numpy(vision.pixel_values(picture)))
    return Call(own[:-1], own[-1:], images=(image,)), inputs | {
        "input_ids": torch.tensor(ids)[None]
    }


def _decode(model: LanguageModel, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Feed a sequence as the embedded engine does. Returns the prompt's states, and the others."""
    length, positions, prefix = len(tokens) - _DECODED, torch.arange(len(tokens)), Prefix()
    attend = tree_attention(model.attention, [Segment(0, length)], prefix, [length])
    prompt = model.hidden_states(tokens[:length], positions[:length], attend)
    cache, entry = KVCache(model.attention), CacheEntry(prefix, length, 2, _DECODED)
    steps = [
        model.hidden_states(token.repeat(2), position.repeat(2), cache.step([entry]))[1]
        for token, position in zip(tokens[length:], positions[length:], strict=True)
    ]
    return prompt, torch.stack(steps)
