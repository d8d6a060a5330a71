"""Rollouts as a file: Parquet, or JSON lines."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from grail.generate.graded import Rollout
from grail.model.messages import text_of
from grail.runtime.files import staged

_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_TOOL_CALLS = pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION}))
_TURN = {
    "role": pa.string(),
    "extends": pa.int32(),
    "prompt": pa.string(),
    "prompt_tokens": pa.list_(pa.int32()),
    "completion": pa.string(),
    "completion_tokens": pa.list_(pa.int32()),
    "tool_calls": _TOOL_CALLS,
    "logprobs": pa.list_(pa.float32()),
    "reward": pa.float64(),
}
SCHEMA = pa.schema(
    {
        "window": pa.int64(),
        "hotkey": pa.string(),
        "group": pa.int32(),
        "slot": pa.int32(),
        "checkpoint": pa.string(),
        "env": pa.string(),
        "prompt": pa.string(),
        "completion": pa.string(),
        "prompt_tokens": pa.list_(pa.int32()),
        "completion_tokens": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "reward": pa.float64(),
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "reference": pa.string(),
        "success": pa.bool_(),
        # Not a map, which Hugging Face's `datasets` has no type for.
        "parts": pa.list_(pa.struct({"name": pa.string(), "value": pa.float64()})),
        # Null, but for an episode that its environment has played. One with images has `chat`.
        "turns": pa.list_(pa.struct(_TURN)),
        "ending": pa.string(),
        "chat": pa.string(),  # JSON of `messages` with their tool calls and images, and of `tools`
    },
    metadata={"grail_export_format": "1"},
)
_IS_JSON = {".jsonl": True, ".ndjson": True, ".parquet": False}
_OTHER_FORMATS = (".arrow", ".csv", ".feather", ".gz", ".json", ".tsv", ".txt", ".xlsx", ".zip")
_ROWS_AT_ONCE = 1024

log = logging.getLogger(__name__)

Write = Callable[[Iterable[Rollout]], None]


@contextmanager
def rollout_writer(target: Path, prefers_json: bool = False) -> Iterator[Write]:
    """Yield a function that adds rollouts to `target`, which appears if the block ends well.

    Its suffix picks the format. `prefers_json` is for one that names neither.
    """
    is_json = _IS_JSON.get(target.suffix.lower(), prefers_json)
    if target.suffix.lower() in _OTHER_FORMATS:
        written = "JSON lines" if is_json else "Parquet"
        log.warning("%s will hold %s despite its name: use .jsonl or .parquet", target, written)
    with staged(target) as draft, (_json_lines if is_json else _parquet)(draft) as write:
        yield write


@contextmanager
def _json_lines(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield lambda rollouts: file.writelines(f"{r.model_dump_json()}\n" for r in rollouts)


@contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    rows: list[dict[str, Any]] = []

    def flush() -> None:
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
        rows.clear()

    def write(rollouts: Iterable[Rollout]) -> None:
        rows.extend(map(_row, rollouts))
        if len(rows) >= _ROWS_AT_ONCE:
            flush()

    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        yield write
        flush()


def _row(rollout: Rollout) -> dict[str, Any]:
    row = dict(rollout) | {"parts": list(rollout.parts.items())}
    if rollout.turns or rollout.images:
        chat = {"messages": rollout.messages, "tools": rollout.tools}
        row["chat"] = json.dumps(chat, ensure_ascii=False)
        row["messages"] = [m | {"content": text_of(m["content"])} for m in rollout.messages]
        row["turns"] = [dict(turn) for turn in rollout.turns] if rollout.turns else None
    return row
