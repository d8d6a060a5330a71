"""Reads the public network's v5 parquet layout.

Parquet can declare small and inflate to any size, so it is decoded in a process with hard limits.
"""

import pickle
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import IO, Annotated, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, Json, ValidationError

from grail.protocol.constants import MAINNET
from grail.protocol.episode import Call, Episode, Evidence, ProofVersion
from grail.protocol.errors import MalformedError
from grail.protocol.policy import read_proof
from grail.protocol.schema import describe
from grail.protocol.seeds import Assignment
from grail.runtime.process import Child, end_with_parent, python_module

MAGIC = b"PAR1"
MAX_FILE_BYTES = 350 << 20
MAX_ROWS = 16384
PROOF: ProofVersion = "v5"  # the only one that the layout can hold

_MIN_COMPLETION = 32
_LAST_LAYER = -1
_HEX = re.compile(r"[0-9a-fA-F]+")
_MAX_INFLATION = 32  # times the file's size, beyond the allowance; honest files are near 5
_ALLOWANCE_BYTES = 32 << 20
_BATCH_ROWS = 16
_MEMORY_BYTES = 512 << 20  # for the decoder, beyond four times what the file may inflate to
_MAX_MEMORY_BYTES = 4 << 30
_CPU_SECONDS_PER_MIB = 1
_CPU_SECONDS = 20

_ROLLOUT_TYPE = pa.struct(
    {
        "total_reward": pa.float64(),
        "advantage": pa.float64(),
        "success": pa.bool_(),
        "token_logprobs": pa.list_(pa.float32()),
        "prompt_length": pa.int32(),
        "completion_length": pa.int32(),
    }
)
_COMMIT_TYPE = pa.struct(
    {
        "tokens": pa.list_(pa.int32()),
        "commitments": pa.string(),
        "proof_version": pa.string(),
        "model": pa.struct({"name": pa.string(), "layer_index": pa.int32()}),
        "signature": pa.string(),
        "beacon": pa.string(),
        "rollout": _ROLLOUT_TYPE,
    }
)
_COLUMNS = {
    **dict.fromkeys(
        ("window_start", "block", "nonce", "rollout_group", "checkpoint_window"), pa.int64()
    ),
    **dict.fromkeys(("block_hash", "randomness", "challenge", "hotkey", "signature"), pa.string()),
    **dict.fromkeys(("rollout_index", "total_in_group"), pa.int32()),
    "use_drand": pa.bool_(),
    "timestamp": pa.float64(),
    "commit": _COMMIT_TYPE,
}


class _Sketch(BaseModel):
    """One token's entry in the JSON of `commitments`."""

    sketch: Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)]


class _Beacon(BaseModel):
    """The JSON of `beacon`."""

    randomness: str


class _Model(BaseModel):
    """Which model and layer the sketches claim to be of."""

    name: str
    layer_index: int


class _Claims(BaseModel):
    """What the miner claims of its rollout."""

    total_reward: float
    advantage: float
    token_logprobs: list[float]
    prompt_length: int
    completion_length: int


class _Commit(BaseModel):
    """A row's tokens and proof."""

    tokens: list[int]
    commitments: Json[list[_Sketch]]
    proof_version: str
    model: _Model
    signature: str
    beacon: Json[_Beacon]
    rollout: _Claims


class _StoredRow(BaseModel):
    """A row as it is stored, checked again since Arrow's types allow nulls anywhere."""

    window_start: int
    block_hash: str
    nonce: int
    rollout_group: int
    rollout_index: int
    challenge: str
    hotkey: str
    signature: str
    commit: _Commit


@dataclass(frozen=True, eq=False)
class ParquetRow:
    """An episode, and what the layout stores around it."""

    assignment: Assignment  # its checkpoint is the model's name
    group: int
    slot: int
    episode: Episode
    advantage: float
    block_hash: str
    nonce: int
    challenge: str
    signature: bytes  # of the challenge
    fault: str | None  # why its fields do not make an episode that can be verified


@dataclass(frozen=True)
class ParquetSubmission:
    """A decoded file: whose window it says it is, and its rows."""

    wallet: str
    window: str
    rows: list[ParquetRow]


def read_parquet(path: Path) -> ParquetSubmission:
    """Decode a file in a child process, whose memory and CPU time are limited."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise MalformedError(f"the file has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
    decoder = Child(python_module(__name__, str(path), str(size)), stdout=PIPE, own_group=True)
    try:
        result: ParquetSubmission | MalformedError = pickle.load(cast(IO[bytes], decoder.stdout))
    except (EOFError, pickle.UnpicklingError):
        raise MalformedError("the file crashed its decoder, or took too long") from None
    finally:
        decoder.stop()
    if isinstance(result, MalformedError):
        raise result
    return result


def run_decoder(path: Path, size: int) -> None:
    """In the child, set the limits, and write the pickled submission or refusal to stdout."""
    end_with_parent()
    budget = _ALLOWANCE_BYTES + _MAX_INFLATION * size
    pa.set_memory_pool(pa.system_memory_pool())  # the default one reserves gigabytes at once
    for kind, limit in (
        (resource.RLIMIT_DATA, min(_MEMORY_BYTES + 4 * budget, _MAX_MEMORY_BYTES)),
        (resource.RLIMIT_CPU, _CPU_SECONDS + _CPU_SECONDS_PER_MIB * (size >> 20)),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard), hard))
    try:
        result = pickle.dumps(decode_parquet(path, budget))
    except MemoryError:
        result = pickle.dumps(_bomb(budget))
    except MalformedError as error:
        result = pickle.dumps(error)
    sys.stdout.buffer.write(result)
    sys.stdout.buffer.flush()


def decode_parquet(path: Path, budget: int) -> ParquetSubmission:
    """Decode a file in this process. `budget` bounds the bytes, if the file is truthful."""
    try:
        file = pq.ParquetFile(path, pre_buffer=False)
        _check_layout(file, budget)
        rows: list[ParquetRow] = []
        decoded = 0
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            decoded += batch.nbytes
            if decoded > budget or len(rows) + len(batch) > MAX_ROWS:
                raise _bomb(budget)
            for fields in batch.to_pylist():
                rows.append(_row(len(rows), fields))
        metadata = file.schema_arrow.metadata or {}
        wallet, window = (metadata.get(key, b"").decode() for key in (b"wallet", b"window_start"))
    except pa.ArrowMemoryError:
        raise _bomb(budget) from None
    except (pa.ArrowException, OSError, ValueError) as error:
        raise MalformedError(f"the file is not whole, valid parquet: {error!s:.200}") from None
    if not rows:
        raise MalformedError("the file has no rollouts")
    return ParquetSubmission(wallet, window, rows)


def _check_layout(file: pq.ParquetFile, budget: int) -> None:
    schema, metadata = file.schema_arrow, file.metadata
    if extra := [name for name in schema.names if name not in _COLUMNS]:
        raise MalformedError(f"column {extra[0]!r:.60} is not part of the v5 layout")
    for name, expected in _COLUMNS.items():
        if schema.names.count(name) != 1:
            raise MalformedError(f"column {name} is missing or repeated")
        if schema.field(name).type != expected:
            raise MalformedError(
                f"column {name} has the wrong type: {schema.field(name).type!s:.80}"
            )
    if metadata.num_rows > MAX_ROWS:
        raise MalformedError(f"the file has {metadata.num_rows:,} rows, over {MAX_ROWS:,}")
    groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    if sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks) > budget:
        raise _bomb(budget)


def _bomb(budget: int) -> MalformedError:
    return MalformedError(f"the file inflates to over {budget:,} bytes: a decompression bomb")


def _row(number: int, fields: dict[str, Any]) -> ParquetRow:
    try:
        row = _StoredRow.model_validate(fields)
    except ValidationError as error:
        raise MalformedError(f"row {number} has a null or bad value at {describe(error)}") from None
    commit, claims = row.commit, row.commit.rollout
    tokens, start = np.array(commit.tokens, np.int32), claims.prompt_length
    evidence = Evidence(
        np.array(claims.token_logprobs[start:], np.float32),
        np.array([entry.sketch for entry in commit.commitments], "<i4").tobytes(),
    )
    call, randomness = Call(tokens[:start], tokens[start:]), _unhex(commit.beacon.randomness)
    return ParquetRow(
        # Proof v5 has no seeded draw, so any noise will do.
        Assignment(row.hotkey, row.window_start, randomness, commit.model.name, "sglang"),
        group=row.rollout_group,
        slot=row.rollout_index,
        episode=Episode((call,), claims.total_reward, evidence, _unhex(commit.signature)),
        advantage=claims.advantage,
        block_hash=row.block_hash,
        nonce=row.nonce,
        challenge=row.challenge,
        signature=_unhex(row.signature),
        fault=_fault(commit),
    )


def _fault(commit: _Commit) -> str | None:
    try:
        if read_proof(commit.proof_version) != PROOF:
            return "this layout cannot hold proof v6"
    except ValueError as error:
        return str(error)
    claims, length = commit.rollout, len(commit.tokens)
    if claims.prompt_length < 1 or claims.prompt_length + claims.completion_length != length:
        return "its prompt and completion lengths do not add up to its tokens"
    if not _MIN_COMPLETION <= claims.completion_length <= MAINNET.token_cap:
        return f"its completion is not of {_MIN_COMPLETION} to {MAINNET.token_cap} tokens"
    if not len(commit.commitments) == len(claims.token_logprobs) == length:
        return "it does not have one sketch and one logprob for each token"
    if commit.model.layer_index != _LAST_LAYER:
        return "its sketches are not of the last layer"
    if not _HEX.fullmatch(commit.beacon.randomness):
        return "its beacon is not bare hex"
    return None


def _unhex(text: str) -> bytes:
    """Read bare hex, which may have an odd length. Any other text gives no bytes."""
    return bytes.fromhex(text.zfill(len(text) + len(text) % 2)) if _HEX.fullmatch(text) else b""


if __name__ == "__main__":
    # Imported under its own name, by which the parent finds the classes that it unpickles.
    from grail.public_network import parquet

    parquet.run_decoder(Path(sys.argv[1]), int(sys.argv[2]))
