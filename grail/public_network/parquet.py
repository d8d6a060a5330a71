"""Reads the public network's v5 parquet layout.

Parquet can declare small and inflate to any size, so it is decoded in a process with hard limits.
"""

import resource
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, Json, ValidationError

from grail.protocol.episode import Floats, Tokens
from grail.protocol.errors import MalformedError
from grail.protocol.schema import describe

MAGIC = b"PAR1"
MAX_FILE_BYTES = 350 << 20
MAX_ROWS = 16384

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
    sketch: Annotated[int, Field(strict=True, ge=-(2**31), lt=2**31)]


class _Beacon(BaseModel):
    randomness: str


class _Model(BaseModel):
    name: str
    layer_index: int


class _Claims(BaseModel):
    total_reward: float
    advantage: float
    token_logprobs: list[float]
    prompt_length: int
    completion_length: int


class _Commit(BaseModel):
    tokens: list[int]
    commitments: Json[list[_Sketch]]
    proof_version: str
    model: _Model
    signature: str
    beacon: Json[_Beacon]
    rollout: _Claims


class _Row(BaseModel):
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
class Row:
    """Well typed, and otherwise unchecked."""

    window: int
    block_hash: str
    nonce: int
    group: int
    index: int
    hotkey: str
    challenge: str
    row_signature: str
    proof_version: str
    model_name: str
    layer: int
    randomness: str
    commit_signature: str
    prompt_length: int
    completion_length: int
    reward: float
    advantage: float
    # One entry per token, prompt included:
    tokens: Tokens
    sketches: Tokens
    logprobs: Floats


@dataclass(frozen=True)
class ParquetSubmission:
    wallet: str
    window: str
    rows: list[Row]


def read_parquet(path: Path) -> ParquetSubmission:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise MalformedError(f"the file has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
    with ProcessPoolExecutor(1, get_context("spawn")) as decoder:
        try:
            return decoder.submit(_decode_confined, path, size).result()
        except BrokenExecutor:
            raise MalformedError("the file crashed its decoder, or took too long") from None


def _decode_confined(path: Path, size: int) -> ParquetSubmission:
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
        return decode_parquet(path, budget)
    except MemoryError:
        raise _bomb(budget) from None


def decode_parquet(path: Path, budget: int) -> ParquetSubmission:
    """`budget` bounds the decoded bytes, as far as the file tells the truth about them."""
    try:
        file = pq.ParquetFile(path, pre_buffer=False)
        _check_layout(file, budget)
        rows: list[Row] = []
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


def _row(number: int, fields: dict[str, Any]) -> Row:
    try:
        row = _Row.model_validate(fields)
    except ValidationError as error:
        raise MalformedError(f"row {number} has a null or bad value at {describe(error)}") from None
    commit, claims = row.commit, row.commit.rollout
    return Row(
        window=row.window_start,
        block_hash=row.block_hash,
        nonce=row.nonce,
        group=row.rollout_group,
        index=row.rollout_index,
        hotkey=row.hotkey,
        challenge=row.challenge,
        row_signature=row.signature,
        proof_version=commit.proof_version,
        model_name=commit.model.name,
        layer=commit.model.layer_index,
        randomness=commit.beacon.randomness,
        commit_signature=commit.signature,
        prompt_length=claims.prompt_length,
        completion_length=claims.completion_length,
        reward=claims.total_reward,
        advantage=claims.advantage,
        tokens=np.array(commit.tokens, np.int32),
        sketches=np.array([entry.sketch for entry in commit.commitments], np.int32),
        logprobs=np.array(claims.token_logprobs, np.float32),
    )
