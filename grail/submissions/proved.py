"""Format 1 of a submission: each group of proved episodes as a safetensors blob."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import FailFast
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from grail.protocol.episode import Call, Episode, Evidence, Group, evidence_of
from grail.protocol.errors import MalformedError
from grail.submissions.manifest import GroupEntry, Manifest

_DTYPES = {"I32": "<i4", "F32": "<f4", "F64": "<f8", "U8": "u1"}
_COLUMNS = {
    "prompt": "I32",
    "lengths": "I32",
    "tokens": "I32",
    "logprobs": "F32",
    "sketch_lengths": "I32",
    "sketches": "U8",
    "rewards": "F64",
    "signatures": "U8",
}
_SIGNATURE_BYTES = 64
_MAX_HEADER_BYTES = 4096


class ProvedManifest(Manifest):
    """A manifest of format 1."""

    MAX_BYTES: ClassVar[int] = 1 << 18

    format: Literal[1] = 1
    groups: Annotated[tuple[GroupEntry, ...], FailFast()]

    def work(self, entry: GroupEntry, group_size: int) -> int:
        return group_size

    @staticmethod
    def entry(place: GroupEntry, work: int) -> GroupEntry:
        return place

    @staticmethod
    def max_group_bytes(tokens: int, group_size: int, calls: int = 1) -> int:
        """Return a size above any honest group's: 16 bytes a token, and 256 an episode."""
        return _MAX_HEADER_BYTES + group_size * (16 * tokens + 256)

    @staticmethod
    def encode_group(group: Group) -> bytes:
        """Encode a group of graded, proved and signed one-turn episodes, which share a prompt."""
        completions = [episode.call.completion for episode in group.episodes]
        evidence = [evidence_of(episode) for episode in group.episodes]
        columns = {
            "prompt": group.episodes[0].call.prompt,
            "lengths": [len(completion) for completion in completions],
            "tokens": np.concatenate(completions),
            "logprobs": np.concatenate([each.logprobs for each in evidence]),
            "sketch_lengths": [len(each.sketch) for each in evidence],
            "sketches": np.frombuffer(b"".join(each.sketch for each in evidence), np.uint8),
            "rewards": group.rewards,
            "signatures": np.frombuffer(b"".join(e.signature for e in group.episodes), np.uint8),
        }
        return save({n: np.ascontiguousarray(v, _DTYPES[_COLUMNS[n]]) for n, v in columns.items()})

    @staticmethod
    def decode_group(number: int, data: bytes, group_size: int) -> Group:
        """Decode a group, checking its structure alone. The verifier checks its values."""
        columns = _read_columns(data)
        for name in ("lengths", "sketch_lengths", "rewards"):
            if len(columns[name]) != group_size:
                raise MalformedError(
                    f"column {name} has {len(columns[name])} slots, not {group_size}"
                )

        def split(name: str, sizes: Sequence[int]) -> list[np.ndarray]:
            if min(sizes) < 1 or sum(sizes) != len(columns[name]):
                raise MalformedError(f"column {name} does not have the stated lengths")
            return np.split(columns[name], np.cumsum(sizes)[:-1])

        if not len(columns["prompt"]):
            raise MalformedError("the prompt is empty")
        lengths = columns["lengths"].tolist()
        slots = zip(
            split("tokens", lengths),
            split("logprobs", lengths),
            split("sketches", columns["sketch_lengths"].tolist()),
            columns["rewards"].tolist(),
            split("signatures", [_SIGNATURE_BYTES] * group_size),
            strict=True,
        )
        episodes = tuple(
            Episode(
                (Call(columns["prompt"], completion),),
                reward,
                Evidence(logprobs, sketch.tobytes()),
                signature.tobytes(),
            )
            for completion, logprobs, sketch, reward, signature in slots
        )
        return Group(number, episodes)


def _read_columns(data: bytes) -> dict[str, np.ndarray]:
    if int.from_bytes(data[:8], "little") > _MAX_HEADER_BYTES:
        raise MalformedError(f"the group's header is over {_MAX_HEADER_BYTES} bytes")
    try:
        tensors = dict(deserialize(data))
    except SafetensorError:
        raise MalformedError("the group is not a whole safetensors blob") from None
    if tensors.keys() != _COLUMNS.keys():
        raise MalformedError(f"the group's columns are not exactly {', '.join(_COLUMNS)}")
    for name, dtype in _COLUMNS.items():
        if tensors[name]["dtype"] != dtype or len(tensors[name]["shape"]) != 1:
            raise MalformedError(f"column {name} is not a vector of {dtype}")
    return {n: np.frombuffer(tensors[n]["data"], _DTYPES[dtype]) for n, dtype in _COLUMNS.items()}
