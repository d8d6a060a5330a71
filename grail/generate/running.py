"""One group in the embedded engine: its tokens so far, and its key-value cache."""

import numpy as np
import torch
from torch import Tensor

from grail.generate.engine import Request
from grail.model.attention import SharedPrompt
from grail.model.batch import Segment
from grail.model.language_model import LanguageModel
from grail.protocol.draw import draw_position
from grail.protocol.episode import Tokens
from grail.protocol.policy import Sampling

# Dropping finished rows copies the cache, so it waits until no more than this share is running.
_COMPACT_AT = 0.75
_RESERVED_STEPS = 64  # the cache grows by this much, since most completions end early


class RunningGroup:
    def __init__(self, model: LanguageModel, request: Request, sampling: Sampling) -> None:
        """Computes the prompt, once for all completions."""
        self.request, self._max_tokens = request, sampling.max_tokens
        size, length, device = len(request.seeds), len(request.prompt), model.placement.device
        self._output = np.zeros((size, sampling.max_tokens), np.int32)
        self._lengths = np.zeros(size, np.int64)  # 0 while a completion is running
        self._rows = np.arange(size)  # the completion in each row of the tensors
        self._step = 0

        prompt, shared = torch.tensor(request.prompt, dtype=torch.int64).to(device), SharedPrompt()
        positions = torch.arange(length, device=device)
        states = model.states(prompt[None], positions[None], shared.over([Segment(length)]))
        self.states = states[0, -1].expand(size, -1)  # they predict each row's next token
        self.seeds = torch.tensor(request.seeds, dtype=torch.int64, device=device)
        self.seen: Tensor | None = None  # the ids that the repetition penalty applies to
        if not sampling.is_plain:
            self.seen = torch.zeros((size, len(model.head)), dtype=torch.bool, device=device)
            self.seen[:, prompt] = True
        # [keys and values, heads, tokens, head size], with rows before the tokens in `_own`.
        self._prompt = {
            layer: torch.cat(pair).to(model.attention_dtype)
            for layer, pair in shared.prompt.items()
        }
        self._own = {
            n: held[:, :, None, :0].repeat(1, 1, size, 1, 1) for n, held in self._prompt.items()
        }

    @property
    def rows(self) -> int:
        return len(self._rows)

    @property
    def running_share(self) -> float:
        return float(np.mean(self._lengths == 0))

    @property
    def position(self) -> int:
        """Of the last token so far."""
        return draw_position(len(self.request.prompt), self._step)

    @property
    def last_tokens(self) -> Tokens:
        tokens: Tokens = self._output[self._rows, self._step - 1]
        return tokens

    def completions(self) -> list[Tokens]:
        return [self._output[row, :length].copy() for row, length in enumerate(self._lengths)]

    def append(self, tokens: Tokens, stop_ids: list[int]) -> None:
        self._output[self._rows, self._step] = tokens
        self._step += 1
        ends = np.isin(tokens, stop_ids) | (self._step == self._max_tokens)
        self._lengths[self._rows[ends & (self._lengths[self._rows] == 0)]] = self._step
        if self.seen is not None:
            self.seen[np.arange(self.rows), tokens] = True

        running = np.flatnonzero(self._lengths[self._rows] == 0)
        if 0 < len(running) <= _COMPACT_AT * self.rows:
            self._rows, self.seeds = self._rows[running], self.seeds[running]
            self.seen = None if self.seen is None else self.seen[running]
            for layer, cached in self._own.items():
                self._own[layer] = cached[:, :, running]

    def attend(self, layer: int, query: Tensor, new: Tensor) -> Tensor:
        """Attention for each row's last token. All rows read the prompt in one product.

        `query` is scaled, and [key heads, rows, its query heads, head size]. `new` is the token's
        [keys and values, key heads, rows, head size].
        """
        own, (prompt_keys, prompt_values) = self._own[layer], self._prompt[layer]
        if self._step > own.shape[3]:
            more = min(_RESERVED_STEPS, self._max_tokens - self._step)
            own = self._own[layer] = torch.nn.functional.pad(own, (0, 0, 0, more))
        own[:, :, :, self._step - 1] = new
        keys, values = own[:, :, :, : self._step]

        by_row, length = query.shape[:3], prompt_keys.shape[1]
        on_prompt = torch.bmm(query.flatten(1, 2), prompt_keys.mT).view(*by_row, length)
        weights = torch.cat((on_prompt, query @ keys.mT), dim=3).softmax(dim=3)
        from_prompt = torch.bmm(weights[..., :length].flatten(1, 2), prompt_values)
        return torch.matmul(weights[..., length:], values).add_(from_prompt.view(*by_row, -1))
