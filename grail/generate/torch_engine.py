"""The embedded engine: a batched, KV-cached sampler of the seeded draw, on CPU or CUDA."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from threading import Event

import numpy as np
import torch
from torch import Tensor

from grail.generate.engine import Request
from grail.generate.running import RunningGroup
from grail.generate.truncation import draw_truncated
from grail.model.head import CHUNK_ROWS, Draws, Logits
from grail.model.language_model import LanguageModel
from grail.protocol.episode import Noise, Tokens
from grail.protocol.policy import Sampling

# A group costs an attention call however few of its rows run, so it counts as at least this.
_LEAST_SHARE = 0.25


class TorchEngine:
    """A new group joins the batch as soon as finished completions have made room for it."""

    needs_probe = False

    def __init__(self, model: LanguageModel, batch_groups: int, noise: Noise = "sglang") -> None:
        self.noise = noise
        self._model = model
        self._batch_groups = batch_groups

    def load(self, folder: Path, context_length: int | None = None) -> None:
        self._model.load(folder)

    def close(self) -> None:
        pass

    @torch.inference_mode()
    def generate(
        self,
        requests: Iterable[Request],
        sampling: Sampling,
        stop_ids: frozenset[int],
        cancel: Event,
    ) -> Iterator[tuple[Request, list[Tokens]]]:
        waiting, stops = iter(requests), list(stop_ids)
        batch: list[RunningGroup] = []
        while not cancel.is_set():
            while self._has_room(batch) and (request := next(waiting, None)):
                batch.append(RunningGroup(self._model, request, sampling))
            if not batch:
                return
            cuts = np.cumsum([group.rows for group in batch[:-1]], dtype=int)
            drawn = np.split(self._draw(batch, sampling), cuts)
            for group, tokens in zip(batch, drawn, strict=True):
                group.append(tokens, stops)
                if not group.running_share:
                    yield group.request, group.completions()
            if batch := [group for group in batch if group.running_share]:
                self._feed(batch)

    def _has_room(self, batch: Sequence[RunningGroup]) -> bool:
        used = sum(max(group.running_share, _LEAST_SHARE) for group in batch)
        return used + 1 <= self._batch_groups

    def _draw(self, batch: Sequence[RunningGroup], sampling: Sampling) -> Tokens:
        states, seeds = torch.cat([g.states for g in batch]), torch.cat([g.seeds for g in batch])
        draws = Draws(seeds, self._positions(batch), sampling.temperature, self.noise)
        seen = [group.seen for group in batch if group.seen is not None]
        drawn = []
        for start in range(0, len(states), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            logits = Logits(self._model.head, states[rows])
            if seen:
                drawn.append(
                    draw_truncated(logits.coarse, torch.cat(seen)[rows], draws[rows], sampling)
                )
            else:
                drawn.append(logits.draw(draws[rows])[0])
        return torch.cat(drawn).cpu().numpy().astype(np.int32)

    def _feed(self, batch: Sequence[RunningGroup]) -> None:
        """One forward pass on every row's last token."""
        sizes, dtype = [group.rows for group in batch], self._model.attention_dtype

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            # The query heads that share a key head stand in as its queries, so keys are read once.
            grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3]).transpose(0, 1)
            queries = grouped.to(dtype, memory_format=torch.contiguous_format) * scale
            news = torch.stack((key, value))[:, :, :, 0].transpose(1, 2).to(dtype)
            parts = zip(batch, queries.split(sizes, 1), news.split(sizes, 2), strict=True)
            output = torch.cat([group.attend(layer, q, new) for group, q, new in parts], dim=1)
            return output.transpose(0, 1).reshape(query.shape).to(query.dtype)

        tokens = self._tensor(np.concatenate([group.last_tokens for group in batch]))
        states = self._model.states(tokens[:, None], self._positions(batch)[:, None], attend)
        for group, own in zip(batch, states[:, 0].split(sizes), strict=True):
            group.states = own

    def _positions(self, batch: Sequence[RunningGroup]) -> Tensor:
        return self._tensor(np.repeat([g.position for g in batch], [g.rows for g in batch]))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._model.placement.device, torch.int64)
