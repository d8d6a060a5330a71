"""Verified groups as a Parquet data set, a row for each rollout."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from grail.checkpoint.feed import CheckpointFeed
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.ops.sealed import Sealed, sealed_groups
from grail.protocol.errors import ConfigError, GrailError
from grail.runtime.files import staged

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
    },
    metadata={"grail_export_format": "1"},
)
_ROWS_AT_ONCE = 1024

log = logging.getLogger(__name__)


def export_groups(
    subnet: Subnet,
    feed: CheckpointFeed,
    model: LanguageModel,
    windows: Iterable[int],
    groups: int | None,
    target: Path,
) -> Counter[str]:
    """Counts the `groups` written, those `rejected`, and the windows `skipped`."""
    counts: Counter[str] = Counter()
    rows: list[dict[str, Any]] = []
    with staged(target) as draft, pq.ParquetWriter(draft, SCHEMA, compression="zstd") as writer:
        for window in windows:
            try:
                for sealed in sealed_groups(subnet, feed, model, window, groups):
                    is_whole = not any(
                        result.breaches or result.is_ungraded for result in sealed.results
                    )
                    counts["groups" if is_whole else "rejected"] += 1
                    rows += _rows(sealed) if is_whole else ()
                    if len(rows) >= _ROWS_AT_ONCE:
                        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                        rows = []
            except GrailError as error:
                log.warning("skipping window %d: %s", window, error)
                counts["skipped"] += 1
        if not counts["groups"]:
            raise ConfigError("those windows have no group that verifies: ask for newer ones")
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
    return counts


def _rows(sealed: Sealed) -> Iterator[dict[str, Any]]:
    task, assignment, group = sealed.verifier.task, sealed.submission.assignment, sealed.group
    shared = {
        "window": assignment.window,
        "hotkey": assignment.hotkey,
        "group": group.number,
        "checkpoint": assignment.checkpoint,
        "env": task.assigned_prompt(assignment, group.number).env,
        "prompt": task.tokenizer.spell(group.prompt.tolist()),
        "prompt_tokens": group.prompt,
    }
    for slot, (rollout, result) in enumerate(zip(group.rollouts, sealed.results, strict=True)):
        yield shared | {
            "slot": slot,
            "completion": task.tokenizer.decode(rollout.tokens.tolist()),
            "completion_tokens": rollout.tokens,
            "logprobs": result.scores.logprobs if result.scores else None,
            "reward": result.reward,
        }
