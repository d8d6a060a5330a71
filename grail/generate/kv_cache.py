"""The embedded engine's key-value cache, which gives a step one attention call a layer.

Each layer has one tensor: all prompts, once each, and then every row's own tokens with room to
grow. A row that ends leaves a gap, until the cache is next laid out. A recurrent layer has a
state for each row instead.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grail.model.attention import Prefix, Route
from grail.model.batch import Indices
from grail.model.device import to_device
from grail.model.recurrence import Mixer, State
from grail.model.varlen import AttentionParams, Spans, VarlenAttention

RESERVED_STEPS = 64  # a row grows by this much, since most completions end early


class CacheEntry:
    """A group's place in the cache."""

    def __init__(self, prompt: Prefix, prompt_length: int, rows: int, most: int) -> None:
        self.prompt = prompt.keys_and_values  # until the cache takes it in
        self.prompt_length, self.prompt_start = prompt_length, 0
        copies = [0] * rows
        self.states = {n: forks[prompt_length].state[copies] for n, forks in prompt.forks.items()}
        self.starts: Indices = np.zeros(rows, np.int64)  # of each running row
        self.length = self.room = 0  # of each row
        self.most = most

    def keep(self, is_running: np.ndarray) -> None:
        """Drop the rows that have ended."""
        self.starts = self.starts[is_running]
        if self.states and not is_running.all():
            rows = np.flatnonzero(is_running).tolist()
            self.states = {layer: state[rows] for layer, state in self.states.items()}


class KVCache:
    """The keys and values of all running groups."""

    def __init__(self, attention: VarlenAttention) -> None:
        self._attention = attention
        self._layers: dict[int, Tensor] = {}  # [keys and values, tokens, heads, head size]

    def clear(self) -> None:
        """Give back the memory."""
        self._layers = {}

    def step(self, entries: Sequence[CacheEntry]) -> Route:
        """Return the route of a pass that has one more token for each row of these entries.

        They keep their order from step to step, and one that is left out is forgotten.
        """
        if any(entry.length == entry.room for entry in entries):
            self._lay_out(entries)
        device, dtype = self._attention.device, self._attention.dtype
        places = to_device(np.concatenate([e.starts + e.length for e in entries]), device)
        for entry in entries:
            entry.length += 1
        spans: dict[tuple[int, int | None], tuple[Spans, Tensor | None]] = {}

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
        ) -> Tensor:
            cached, (rows, heads, size) = self._layers[layer], key.shape
            cached.index_copy_(1, places, torch.stack((key, value)).to(dtype))
            shared, window = query.shape[1] // heads, params.window
            if (shared, window) not in spans:
                spans[shared, window] = _spans(entries, shared, window, device)
            visible, is_past_prompt = spans[shared, window]
            # The query heads that share a key head stand in as its queries, so keys are read once.
            # Each query is asked twice: of its group's prompt, and of its row's own tokens.
            twice = query.new_empty((2, rows, shared, heads, size), dtype=dtype)
            twice.copy_(query.unflatten(1, (heads, shared)).transpose(1, 2))
            outputs, totals = self._attention.unmasked(
                twice.flatten(0, 2), cached[0], cached[1], visible, params
            )
            if is_past_prompt is not None:
                totals[: rows * shared].masked_fill_(is_past_prompt, -torch.inf)
            own_share = totals.unflatten(0, (2, -1)).diff(dim=0)[0].sigmoid_()
            on_prompt, on_own = outputs.float().chunk(2)
            output = on_prompt.lerp_(on_own, own_share[:, :, None]).unflatten(0, (rows, shared))
            merged = query.new_empty((rows, heads, shared, size))
            if params.sinks is not None:
                total = totals.view(2, rows, shared, heads).logsumexp(dim=0).mT.flatten(1)
                share = torch.as_tensor(params.kept_share(total))
                output *= share.view(rows, heads, shared, 1).transpose(1, 2)
            return merged.copy_(output.transpose(1, 2)).flatten(1, 2)

        def recur(layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
            state, end = State.joined([entry.states[layer] for entry in entries]), 0
            outputs = mixer(inputs.transpose(0, 1), state)
            for entry in entries:
                entry.states[layer] = state[end : (end := end + len(entry.starts))]
            return outputs.transpose(0, 1)

        return Route(attend, recur)

    def _lay_out(self, entries: Sequence[CacheEntry]) -> None:
        """Close the gaps, take in new prompts, and give every row room, a layer at a time."""
        sources, end = [], 0  # where each token was. New places are filled from the first.
        for entry in entries:
            old = entry.prompt_start + np.arange(entry.prompt_length)
            sources.append(np.zeros_like(old) if entry.prompt else old)
            entry.prompt_start, end = end, end + entry.prompt_length
        for entry in entries:
            entry.room = min(entry.length + RESERVED_STEPS, entry.most)
            steps = np.arange(entry.room)
            sources.append(((entry.starts[:, None] + steps) * (steps < entry.length)).ravel())
            entry.starts = end + entry.room * np.arange(len(entry.starts))
            end += len(sources[-1])

        order = to_device(np.concatenate(sources), self._attention.device)
        new = [entry for entry in entries if entry.prompt]
        if len(new) == len(entries):  # the model may be another by now
            self.clear()
        for layer in list(self._layers or entries[0].prompt):
            if layer not in self._layers:
                key = new[0].prompt[layer][0]
                cached = key.new_empty((2, end, *key.shape[1:]), dtype=self._attention.dtype)
            else:
                cached = self._layers[layer].index_select(1, order)
            for entry in new:
                own = cached[:, entry.prompt_start :][:, : entry.prompt_length]
                own[0], own[1] = entry.prompt.pop(layer)
            self._layers[layer] = cached


def _spans(
    entries: Sequence[CacheEntry], queries: int, window: int | None, device: torch.device
) -> tuple[Spans, Tensor | None]:
    """Return the sequences of all prompts and then of all rows, with this many queries a row.

    A prompt that the window has left keeps one key, and the second result marks its queries.
    """
    rows = np.array([len(entry.starts) for entry in entries])
    starts = [np.array([e.prompt_start for e in entries]), *(e.starts for e in entries)]
    own = np.array([entry.length for entry in entries])
    keys = np.concatenate(([entry.prompt_length for entry in entries], np.repeat(own, rows)))
    visible, is_past_prompt = keys, None
    if window:
        visible = keys.clip(max=np.append(window - own, np.full(rows.sum(), window))).clip(min=1)
        if (own >= window).any():
            is_past_prompt = to_device(np.repeat(own >= window, queries * rows)[:, None], device)
    counts = queries * np.append(rows, np.ones(rows.sum(), np.int64))
    return Spans(counts, np.concatenate(starts) + keys - visible, visible, device), is_past_prompt
