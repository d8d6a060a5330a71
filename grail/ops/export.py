"""Rollouts as a data set: a network's sealed groups, verified here, or an offline run's."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from grail.checkpoint.feed import CheckpointFeed
from grail.envs.task import Task
from grail.generate.graded import GradedGroup, Rollout
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.ops.rollout_files import rollout_writer
from grail.proof.base import raw_logprobs
from grail.protocol.episode import Group
from grail.protocol.errors import ConfigError, GrailError, MalformedError, OutageError
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome
from grail.submissions.reader import Submission
from grail.trainer.rounds import Rounds
from grail.verifier import Verification, Verifier
from grail.window import WindowContext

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
    remedy = "ask for newer ones"
    with rollout_writer(target) as write:
        for window in windows:
            try:
                for sealed in sealed_groups(subnet, feed, model, window, groups):
                    is_whole = all(r.verdict.outcome == Outcome.ACCEPTED for r in sealed.results)
                    counts["groups" if is_whole else "rejected"] += 1
                    if is_whole:
                        write(_rollouts(sealed))
            except GrailError as error:
                log.warning("skipping window %d: %s", window, error)
                counts["skipped"] += 1
                remedy = f"window {window} cannot be read ({error})"
        if not counts["groups"]:
            raise ConfigError(f"those windows have no group that verifies: {remedy}")
    return counts


def export_rounds(
    folder: Path, newest: int | None, groups: int | None, target: Path
) -> Counter[str]:
    """Write the first `groups` of an offline run's `newest` rounds. None is all.

    Returns the counts of `groups` and of `rounds` written.
    """
    rounds, counts = Rounds(folder), Counter[str]()
    with rollout_writer(target) as write:
        for kept in rounds.read(rounds.numbers()[-(newest or 0) :]):
            rollouts = [r for r in kept.rollouts if groups is None or r.group < groups]
            write(rollouts)
            counts.update(rounds=1, groups=len({rollout.group for rollout in rollouts}))
        if not counts:
            raise ConfigError(
                f"the run in {folder} has no rollouts to export (grail 0.1.0 kept none): train it "
                "for another round, or save its model's completions with grail eval -o"
            )
    return counts


def _rollouts(sealed: SealedGroup) -> Iterator[Rollout]:
    task, origin, results = sealed.task, sealed.assignment, sealed.results
    prompt = task.assigned_prompt(origin, sealed.group.number)
    graded = GradedGroup(task, prompt, sealed.group, [r.grade for r in results if r.grade])
    rollouts = graded.rollouts(
        window=origin.window, hotkey=origin.hotkey, checkpoint=origin.checkpoint
    )
    for rollout, result in zip(rollouts, results, strict=True):
        logprobs = raw_logprobs(result.scores).tolist() if result.scores else None
        yield rollout.model_copy(update={"logprobs": logprobs})
