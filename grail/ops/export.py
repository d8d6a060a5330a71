"""Sealed groups, verified here, and their export as a Parquet data set."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from grail.checkpoint.feed import CheckpointFeed
from grail.envs.task import Task
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.proof.base import raw_logprobs
from grail.protocol.episode import Group
from grail.protocol.errors import ConfigError, GrailError, MalformedError, OutageError
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome
from grail.runtime.files import staged
from grail.submissions.reader import Submission
from grail.verifier import Verification, Verifier
from grail.window import WindowContext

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


@dataclass(frozen=True, eq=False)
class SealedGroup:
    """A miner's sealed group, with our own results for its first slots."""

    task: Task
    assignment: Assignment
    group: Group
    results: list[Verification]


def sealed_groups(
    subnet: Subnet,
    feed: CheckpointFeed,
    model: LanguageModel,
    window: int,
    groups: int | None = None,
    slots: int | None = None,
) -> Iterator[SealedGroup]:
    """Verify the first `groups` of each miner. What cannot be read is left out, with a warning."""
    context = WindowContext.open(subnet, feed, window)
    verifier, challenge = Verifier.load(model, context), subnet.challenge_randomness(window)
    for hotkey, record in sorted(subnet.sealed_miners(window).items()):
        try:
            submission = Submission.open(subnet.store, hotkey, record, context)
            for number in range(submission.credited_groups)[:groups]:
                group = submission.group(number)
                chosen = range(len(group.episodes))[:slots]
                results = verifier.verify(submission.assignment, group, chosen, challenge)
                yield SealedGroup(context.task, submission.assignment, group, results)
        except (MalformedError, OutageError) as error:
            log.warning("leaving out %s in window %d: %s", hotkey, window, error)


def newest_sealed_windows(subnet: Subnet, count: int) -> range:
    """Return the last `count` windows whose challenge is known, oldest first."""
    constants = subnet.constants
    newest = constants.window_at(subnet.chain.finalized() - constants.audit_offset)
    return range(newest, 0, -constants.window_blocks)[:count][::-1]


def export_groups(
    subnet: Subnet,
    feed: CheckpointFeed,
    model: LanguageModel,
    windows: Iterable[int],
    groups: int | None,
    target: Path,
) -> Counter[str]:
    """Write a row for each episode of the groups that verify.

    Returns the counts of `groups` written, of those `rejected`, and of windows `skipped`.
    """
    counts: Counter[str] = Counter()
    rows: list[dict[str, Any]] = []
    remedy = "ask for newer ones"
    with (
        staged(target) as temporary,
        pq.ParquetWriter(temporary, SCHEMA, compression="zstd") as writer,
    ):
        for window in windows:
            try:
                for sealed in sealed_groups(subnet, feed, model, window, groups):
                    is_whole = all(r.verdict.outcome == Outcome.ACCEPTED for r in sealed.results)
                    counts["groups" if is_whole else "rejected"] += 1
                    rows += _rows(sealed) if is_whole else ()
                    if len(rows) >= _ROWS_AT_ONCE:
                        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                        rows = []
            except GrailError as error:
                log.warning("skipping window %d: %s", window, error)
                counts["skipped"] += 1
                remedy = f"window {window} cannot be read ({error})"
        if not counts["groups"]:
            raise ConfigError(f"those windows have no group that verifies: {remedy}")
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
    return counts


def _rows(sealed: SealedGroup) -> Iterator[dict[str, Any]]:
    task, assignment, group = sealed.task, sealed.assignment, sealed.group
    prompt = group.calls[0].prompt
    shared = {
        "window": assignment.window,
        "hotkey": assignment.hotkey,
        "group": group.number,
        "checkpoint": assignment.checkpoint,
        "env": task.assigned_prompt(assignment, group.number).env,
        "prompt": task.tokenizer.spell(prompt.tolist()),
        "prompt_tokens": prompt,
    }
    for slot, (call, result) in enumerate(zip(group.calls, sealed.results, strict=True)):
        yield shared | {
            "slot": slot,
            "completion": task.tokenizer.decode(call.completion.tolist()),
            "completion_tokens": call.completion,
            "logprobs": raw_logprobs(result.scores) if result.scores else None,
            "reward": result.verdict.reward,
        }
