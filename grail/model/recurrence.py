"""Recurrent layers over a prefix tree: linear attention, state spaces and short convolutions.

The row stays packed for all other layers. A recurrent one runs its own stock code on each branch
in turn, from the state at the fork. No state is changed in place, so gradients flow through it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from grail.model.batch import Segment

# Forks that are closer than this share one state, and feed the tokens between them again.
_LEAST_RUN = 16


@dataclass
class State:
    """One layer's memory of a batch of sequences. The layer takes it for a `transformers` cache."""

    tensors: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # each is [rows, ...]

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        """Return the states of several batches as one."""
        return cls({k: torch.cat([s.tensors[k] for s in states]) for k in states[0].tensors})

    def __getitem__(self, rows: slice | list[int]) -> "State":
        return State({key: tensor[rows] for key, tensor in self.tensors.items()})

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("conv", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Return a convolution's inputs, [rows, channels, tokens], after those before them."""
        before = self.get_conv_state(layer_idx, state_idx)
        whole = (
            pad(inputs, (conv_kernel_size, 0)) if before is None else torch.cat((before, inputs), 2)
        )
        self.tensors["conv", state_idx] = whole[:, :, -conv_kernel_size:].clone()
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.tensors["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        """Keep the layer from the convolution that updates in place, which has no gradient."""
        return True


@dataclass(frozen=True)
class Fork:
    """Where a branch starts: a state, and the inputs since, as [1, tokens, hidden]."""

    state: State
    pending: Tensor


# A layer's stock code: (inputs, state) -> outputs. Tensors are [rows, tokens, hidden].
Mixer = Callable[[Tensor, State], Tensor]
Forks = dict[int, Fork]  # along one sequence, by position


def recurrent_layers(module: Any) -> Iterator[Any]:
    """Yield the layers that carry a state. In `transformers`, each has a short convolution."""
    for part in module.modules():
        has_convolution = any(isinstance(child, torch.nn.Conv1d) for child in part.children())
        if has_convolution and "cache" in signature(type(part).forward).parameters:
            yield part


def fork_positions(positions: Sequence[int]) -> list[list[int]]:
    """For each segment, given where all start, return where later ones branch off it, ascending."""
    forks, waiting = [], list[int]()
    for position in reversed(positions):
        own = []
        while waiting and waiting[-1] >= position:
            own.append(waiting.pop())
        forks.append([fork for fork in reversed(own) if fork > position])
        waiting.append(position)
    return forks[::-1]


def over_tree(
    mixer: Mixer,
    inputs: Tensor,
    segments: Sequence[Segment],
    positions: Sequence[Sequence[int]],
    forks: Forks,
) -> Tensor:
    """Run a layer over a row, [1, tokens, hidden], with a fork at each segment's `positions`.

    `forks` has those of earlier passes, and is left with those of the last sequence.
    """
    outputs, parts = [], inputs.split([segment.length for segment in segments], dim=1)
    for segment, own, wanted in zip(segments, parts, positions, strict=False):
        for position in [position for position in forks if position > segment.position]:
            del forks[position]
        start = forks[segment.position] if segment.position else Fork(State(), own[:, :0])
        state, again = State(dict(start.state.tensors)), start.pending.shape[1]
        tokens, runs, fed = torch.cat((start.pending, own), dim=1), [], 0
        for position in wanted:
            end = position - segment.position + again
            is_last = end == tokens.shape[1] and (end - fed > 1 or not state.tensors)
            if end - fed >= _LEAST_RUN or is_last:
                runs.append(mixer(tokens[:, fed:end], state))
                fed = end
            forks[position] = Fork(State(dict(state.tensors)), tokens[:, fed:end].clone())
        if rest := tokens.shape[1] - fed:
            # One token alone would get the kernel for decoding, which has no gradient.
            runs.append(mixer(pad(tokens[:, fed:], (0, 0, 0, int(rest == 1))), state)[:, :rest])
        outputs.append(torch.cat(runs, dim=1)[:, again:])
    return torch.cat(outputs, dim=1)
