"""Calls packed into one row without padding, as a prefix tree: what they share stands once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from grail.protocol.episode import Call, Images, Picture, PlacedImage, Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Segment:
    """A run of the row, which continues the first `position` tokens of the sequence before it.

    The row holds the tree in depth-first order, so no segment needs another parent than that.
    """

    position: int
    length: int


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """The input of one forward pass. Results come per sampled token, in the order of `calls`."""

    calls: tuple[Call, ...]
    input_ids: Tokens  # where an image stands, -1 - n for the nth feature of `pictures`
    segments: tuple[Segment, ...]
    paths: tuple[Indices, ...]  # for each call, where its tokens are in the row
    pictures: tuple[Picture, ...] = ()  # each once

    @classmethod
    def pack(cls, calls: Sequence[Call], feed_last: bool = False) -> "PackedBatch":
        """Pack calls that have a prompt and a completion.

        A completion's last token predicts nothing, so only `feed_last` puts it in the row.
        """
        end = None if feed_last else -1
        pictures = distinct_pictures([image for call in calls for image in call.images])
        prompts = (with_features(call.prompt, call.images, pictures) for call in calls)
        sequences = [
            np.concatenate((prompt, call.completion[:end]), dtype=np.int32)
            for prompt, call in zip(prompts, calls, strict=True)
        ]
        runs, segments, paths, size = [], list[Segment](), {}, 0
        previous, path = np.empty(0, np.int32), np.empty(0, np.int64)
        # In sorted order, a sequence shares with the one before it all that it shares with any.
        for index in sorted(range(len(calls)), key=lambda index: sequences[index].tobytes()):
            shared = common_prefix(previous, sequences[index])
            is_extension = bool(segments) and shared == len(previous)
            previous, new = sequences[index], sequences[index][shared:]
            path = paths[index] = np.concatenate((path[:shared], size + np.arange(len(new))))
            if len(new):
                runs.append(new)
                # So an episode's turns cost what one sequence does.
                start = segments.pop().position if is_extension else shared
                segments.append(Segment(start, len(previous) - start))
                size += len(new)
        in_order = tuple(paths[index] for index in range(len(calls)))
        return cls(tuple(calls), np.concatenate(runs), tuple(segments), in_order, pictures)

    def __len__(self) -> int:
        return len(self.input_ids)

    @cached_property
    def position_ids(self) -> Indices:
        return np.concatenate([s.position + np.arange(s.length) for s in self.segments])

    @cached_property
    def lengths(self) -> list[int]:
        """Each call's number of sampled tokens."""
        return [len(call.completion) for call in self.calls]

    @cached_property
    def targets(self) -> Tokens:
        """The sampled tokens, which alone are scored and carry loss."""
        return np.concatenate([call.completion for call in self.calls])

    @cached_property
    def logits_indices(self) -> Indices:
        """The loss mask, as the place in the row that predicts each target. Places can repeat."""
        pairs = zip(self.calls, self.paths, strict=True)
        return np.concatenate([p[len(c.prompt) - 1 :][: len(c.completion)] for c, p in pairs])

    def only(self, index: int) -> "PackedBatch":
        """Return the same row, masked to one of its calls."""
        return replace(self, calls=(self.calls[index],), paths=(self.paths[index],))

    def padded(self, multiple: int) -> "PackedBatch":
        """Return the batch padded by a segment of its own, so a compiled graph sees few shapes."""
        if not (padding := -len(self) % multiple):
            return self
        segments = (*self.segments, Segment(0, padding))
        return replace(self, input_ids=np.pad(self.input_ids, (0, padding)), segments=segments)


def packed_length(calls: Sequence[Call]) -> int:
    """Count the tokens of these calls' row, with their last. A single call needs no packing."""
    if len(calls) == 1:
        return len(calls[0].prompt) + len(calls[0].completion)
    return len(PackedBatch.pack(calls, feed_last=True))


def distinct_pictures(images: Sequence[PlacedImage]) -> tuple[Picture, ...]:
    """Return each of these images' pictures once."""
    return tuple(dict.fromkeys(image.picture for image in images))


def with_features(prompt: Tokens, images: Images, pictures: Sequence[Picture]) -> Tokens:
    """Give each placeholder the id of its feature, so that two images never share a prefix."""
    ids = prompt.copy() if images else prompt
    for picture, start, length, _ in images:
        ids[start : start + length] = -1 - pictures.index(picture) * length - np.arange(length)
    return ids


def runs_within(lengths: Sequence[int], budget: int) -> Iterator[slice]:
    """Cut items into consecutive runs of at most `budget` tokens. A longer item goes alone."""
    start = used = 0
    for index, length in enumerate(lengths):
        if used and used + length > budget:
            yield slice(start, index)
            start, used = index, 0
        used += length
    yield slice(start, len(lengths))


def common_prefix(first: Tokens, second: Tokens) -> int:
    """Return how many tokens two sequences start with alike."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
