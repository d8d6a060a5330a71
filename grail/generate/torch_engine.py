"""The embedded engine: a batched, KV-cached sampler of the seeded draw, on CPU or CUDA."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from grail.generate.engine import SamplingParams
from grail.generate.kv_cache import CacheEntry, KVCache
from grail.model.attention import Prefix, tree_attention
from grail.model.batch import PackedBatch, runs_within
from grail.model.device import to_device
from grail.model.head import Draws, broken_model, head_output, penalize, row_chunks
from grail.model.language_model import LanguageModel
from grail.model.recurrence import recurrent_layers
from grail.model.scoring import pass_tokens
from grail.model.varlen import AttentionParams
from grail.protocol.draw import draw_position, gumbel, noise_keys, row_states, token_states
from grail.protocol.episode import Call, Noise, Tokens
from grail.protocol.policy import Sampling
from grail.runtime.loop import Notifier, in_compute_thread
from grail.runtime.threads import release_cpu_workers

# A group keeps its prompt cached however few of its rows run, so it counts as at least this.
_LEAST_SHARE = 0.25


class TorchEngine:
    """Runs all calls in one batch, in which those that arrive together share an equal prompt.

    bf16 results depend on the batch, so no step is taken while a group could still join: the same
    requests always give the same batches. An agent's later calls come when its tools are done.
    """

    needs_probe = False
    replicas = 1

    def __init__(self, model: LanguageModel, batch_groups: int, noise: Noise = "sglang") -> None:
        self.noise = noise
        self.model = model
        self._batch_groups = batch_groups
        self._cache = KVCache(model.attention)
        self._arriving: dict[tuple[bytes, SamplingParams], _Group] = {}
        self._batch: list[_Group] = []
        self._reserving = 0  # callers that hold room, or wait for it
        self._is_in_step = False
        self._changed = Notifier()
        self._stepping: asyncio.Task[None] | None = None

    def load(self, folder: Path, context_length: int | None = None) -> None:
        self.model.load(folder)

    async def generate(self, prompt: Tokens, seed: int, params: SamplingParams) -> Tokens:
        if (key := (prompt.tobytes(), params)) not in self._arriving:
            self._arriving[key] = _Group(prompt, params)
        completion = self._arriving[key].add(seed)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        try:
            return await completion
        except asyncio.CancelledError:
            # The caller may change the weights next, or end the process.
            await self._changed.wait_for(lambda: not self._is_in_step)
            raise

    @asynccontextmanager
    async def reserve(self) -> AsyncIterator[None]:
        self._reserving += 1
        try:
            await self._changed.wait_for(self._has_room)
            yield
        finally:
            self._reserving -= 1
            self._gather()  # so the next group is another, even if its prompt is equal
            self._changed.notify()

    def close(self) -> None:
        pass

    def _has_room(self) -> bool:
        used = sum(max(g.running_share, _LEAST_SHARE) for g in self._batch if g.running_share)
        return not self._is_in_step and used + 1 <= self._batch_groups

    def _gather(self) -> None:
        """Bring in the calls that have arrived, and drop the groups that nobody waits for."""
        self._batch = [g for g in (*self._batch, *self._arriving.values()) if g.running_share]
        self._arriving = {}

    async def _run(self) -> None:
        while True:
            await self._changed.wait_for(lambda: not (self._reserving and self._has_room()))
            self._gather()
            if not (batch := self._batch):
                self._cache.clear()
                await in_compute_thread(release_cpu_workers)
                if self._arriving or self._batch:
                    continue
                return
            self._is_in_step, error = True, None
            try:
                await in_compute_thread(partial(self._step, batch))
            except Exception as raised:  # noqa: BLE001 (each call raises it)
                error = raised
            self._is_in_step = False
            for group in batch:
                group.deliver(error)
            self._changed.notify()
            await asyncio.sleep(0)  # for the cancelled calls that waited for this step

    @torch.inference_mode()
    def _step(self, batch: Sequence["_Group"]) -> None:
        """Give every row its next token."""
        if decoding := [group for group in batch if group.step]:
            self._feed(decoding)
        for groups in self._prefills([group for group in batch if not group.step]):
            self._prefill(groups)
        for sampling, run in groupby(batch, lambda group: group.params.sampling):
            groups = list(run)
            cuts = np.cumsum([group.rows for group in groups[:-1]], dtype=int)
            drawn = np.split(self._draw(groups, sampling), cuts)
            for group, tokens in zip(groups, drawn, strict=True):
                group.append(tokens)
        if all(group.has_ended for group in batch):  # the caller may compute next
            self._cache.clear()
            release_cpu_workers()

    def _prefills(self, new: Sequence["_Group"]) -> Iterator[Sequence["_Group"]]:
        """Cut new prompts into passes. Those of one problem's episodes share most of theirs."""
        related: dict[object, list[_Group]] = {}
        for group in new:
            related.setdefault(group.params.affinity or group, []).append(group)
        for groups in related.values():
            # A pass leaves a recurrent state only for its last sequence.
            is_alone = len(groups) == 1 or [*recurrent_layers(self.model.module)]
            budget = 0 if is_alone else pass_tokens(self.model.device)
            yield from (groups[run] for run in runs_within([len(g.prompt) for g in groups], budget))

    def _prefill(self, groups: Sequence["_Group"]) -> None:
        """Compute these prompts as one prefix tree, and give each its keys and values."""
        model, prefixes = self.model, [Prefix() for _ in groups]
        batch = PackedBatch.pack(
            [Call(g.prompt, g.prompt[:1], images=g.params.images) for g in groups]
        )
        if len(groups) == 1:
            route = tree_attention(model.attention, batch.segments, prefixes[0], [len(batch)])
        else:
            tree = tree_attention(model.attention, batch.segments)
            paths = [*map(self._tensor, batch.paths)]

            def attend(
                layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
            ) -> Tensor:
                for prefix, path in zip(prefixes, paths, strict=True):
                    prefix.keys_and_values[layer] = (key[path], value[path])
                return tree(layer, query, key, value, params)

            route = replace(tree, attend=attend)
        ids, positions = self._tensor(batch.input_ids), self._tensor(batch.position_ids)
        hidden = model.hidden_states(ids, positions, route, model.image_features(batch.pictures))
        for group, prefix, path in zip(groups, prefixes, batch.paths, strict=True):
            group.begin(model, prefix, hidden[int(path[-1])])

    def _draw(self, batch: Sequence["_Group"], sampling: Sampling) -> Tokens:
        hidden = torch.cat([group.hidden_states for group in batch])
        seeds = self._tensor(np.concatenate([group.seeds for group in batch]))
        draws = Draws(seeds, self._positions(batch), sampling.temperature, self.noise)
        seen = [group.seen for group in batch if group.seen is not None]
        drawn = []
        for rows in row_chunks(hidden):
            output = head_output(self.model.head, hidden[rows], self.model.logit_transform)
            if seen:
                own = torch.cat(seen)[rows]
                drawn.append(_draw_truncated(output.logits, own, draws[rows], sampling))
            else:
                drawn.append(output.sample(draws[rows]))
        tokens = torch.cat(drawn).cpu().numpy().astype(np.int32)
        if tokens.min() < 0:
            raise broken_model()
        return tokens

    def _feed(self, batch: Sequence["_Group"]) -> None:
        """Run one forward pass on every row's last token."""
        tokens = self._tensor(np.concatenate([group.last_tokens for group in batch]))
        attend = self._cache.step([group.cached for group in batch])
        hidden = self.model.hidden_states(tokens, self._positions(batch), attend)
        for group, own in zip(batch, hidden.split([group.rows for group in batch]), strict=True):
            group.hidden_states = own

    def _positions(self, batch: Sequence["_Group"]) -> Tensor:
        return self._tensor(np.repeat([g.position for g in batch], [g.rows for g in batch]))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), self.model.device)


class _Group:
    """The calls that share a prompt: their tokens so far, and their place in the cache."""

    def __init__(self, prompt: Tokens, params: SamplingParams) -> None:
        self.prompt, self.params, self._max_tokens = prompt, params, params.sampling.max_tokens
        self.step = 0
        self._seeds: list[int] = []
        self._completions: list[asyncio.Future[Tokens]] = []

    def add(self, seed: int) -> asyncio.Future[Tokens]:
        """Add a call before the first step, and return its future completion."""
        self._seeds.append(seed)
        self._completions.append(asyncio.get_running_loop().create_future())
        return self._completions[-1]

    def deliver(self, error: Exception | None) -> None:
        """Hand out the completions that the last step has ended, or else its error."""
        for index, completion in enumerate(self._completions):
            if completion.done():
                continue
            if error:
                completion.set_exception(error)
            elif length := self._lengths[index]:
                completion.set_result(self._output[index, :length].copy())

    def begin(self, model: LanguageModel, prefix: Prefix, last_state: Tensor) -> None:
        """Give each call a row, after the prompt has been computed."""
        size, length, device = len(self._seeds), len(self.prompt), model.device
        self._output = np.zeros((size, self._max_tokens), np.int32)
        self._lengths = np.zeros(size, np.int64)  # 0 while a completion is running
        self._rows = np.arange(size)  # the completion in each row of the tensors

        self.hidden_states = last_state.repeat(size, 1)  # they predict each row's next token
        self.cached = CacheEntry(prefix, length, size, self._max_tokens)
        self.seen: Tensor | None = None  # the ids that the repetition penalty applies to
        if not self.params.sampling.is_plain:
            self.seen = torch.zeros((size, len(model.head)), dtype=torch.bool, device=device)
            self.seen[:, to_device(self.prompt.astype(np.int64), device)] = True

    @property
    def seeds(self) -> np.ndarray:
        return np.array(self._seeds, np.int64)[self._rows]

    @property
    def rows(self) -> int:
        return len(self._rows)

    @property
    def has_ended(self) -> bool:
        return bool(self._lengths.all())

    @property
    def running_share(self) -> float:
        return sum(not future.done() for future in self._completions) / len(self._completions)

    @property
    def position(self) -> int:
        """The position of the last token so far."""
        return draw_position(len(self.prompt), self.step)

    @property
    def last_tokens(self) -> Tokens:
        tokens: Tokens = self._output[self._rows, self.step - 1]
        return tokens

    def append(self, tokens: Tokens) -> None:
        """Add each row's token, and drop the rows that it ends."""
        self._output[self._rows, self.step] = tokens
        self.step += 1
        ends = np.isin(tokens, list(self.params.stop_ids)) | (self.step == self._max_tokens)
        self._lengths[self._rows[ends]] = self.step
        if self.seen is not None:
            self.seen[np.arange(self.rows), tokens] = True
            self.seen = self.seen[np.flatnonzero(~ends)]
        self._rows = self._rows[~ends]
        self.cached.keep(~ends)


def _draw_truncated(logits: Tensor, seen: Tensor, draws: Draws, sampling: Sampling) -> Tensor:
    """Draw with a repetition penalty, top-k and top-p. Both tensors are [rows, vocabulary]."""
    tempered = penalize(logits.float(), seen, sampling.repetition_penalty) / sampling.temperature
    vocabulary = logits.shape[1]
    scores, tokens = tempered.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        probabilities = scores.softmax(dim=1)
        scores[probabilities.cumsum(dim=1) - probabilities >= sampling.top_p] = -torch.inf
    rows = row_states(draws.seeds, draws.positions)[:, None]
    keys = noise_keys(rows, token_states(vocabulary, logits.device)[tokens], draws.noise)
    return tokens.gather(1, (scores + gumbel(keys, draws.noise)).argmax(1, keepdim=True))[:, 0]
