"""Rollouts as a data set: a network's sealed groups, verified here, or an offline run's."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.manifest import LOSSES, Lineage, Published
from grail.envs.base import Grade
from grail.envs.grading import GradeByRole
from grail.envs.play import PlayedEpisode
from grail.envs.task import Prompt, Task
from grail.generate.graded import GradedGroup, Rollout
from grail.model.files import resting_file
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.ops.market import find_grades
from grail.ops.rollout_files import rollout_writer
from grail.proof.base import raw_logprobs
from grail.protocol.episode import Group
from grail.protocol.errors import (
    ConfigError,
    GrailError,
    MalformedError,
    MissingObjectError,
    OutageError,
)
from grail.protocol.hashing import sha256_hex
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome
from grail.submissions.copy import open_copy
from grail.submissions.manifest import copies_prefix
from grail.submissions.reader import Submission
from grail.trainer.grades import GroupGrades
from grail.trainer.rounds import Rounds
from grail.verifier import Verification, Verifier
from grail.window import WindowContext, open_task

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SealedGroup:
    """A miner's sealed group, with our own results for its first slots."""

    task: Task
    assignment: Assignment
    group: Group
    results: list[Verification]  # none, if its checkpoint's weights are pruned
    grades: list[Grade]  # the trainer's, if it stored any


def sealed_groups(
    subnet: Subnet,
    feed: CheckpointFeed,
    model: LanguageModel,
    window: int,
    groups: int | None = None,
    slots: int | None = None,
    graded_only: bool = False,
) -> Iterator[SealedGroup]:
    """Verify the first `groups` of each miner. What cannot be read is left out, with a warning.

    A miner that the trainer graded is read from its copy. With `graded_only`, a group is left out
    if neither we nor the trainer can grade it.
    """
    lineage = feed.as_of(max(0, window + subnet.constants.checkpoint_offset))
    published, challenge = lineage.read(lineage.newest), subnet.challenge_randomness(window)
    has_market = published.manifest.policy.market is not None
    stored = find_grades(lineage.bucket, lineage.trainer, window) if has_market else None
    if graded_only and has_market and not stored:
        raise MissingObjectError("the trainer has not graded it yet, or no longer keeps its copy")
    verifier = None
    try:
        checkpoint = feed.fetch(lineage, published)
    except LOSSES:
        if not stored:
            raise
        context = _without_weights(subnet, feed, lineage, published, window)
    else:
        context = WindowContext.on(subnet, checkpoint, window)
        verifier = Verifier.load(model, context)

    for hotkey, record in sorted(subnet.sealed_miners(window).items()):
        graded = {each.number: each for each in stored.miners.get(hotkey, ())} if stored else {}
        is_limited = has_market and (graded_only or not verifier)
        if is_limited and not graded:
            continue
        try:
            submission = (
                open_copy(lineage.bucket, hotkey, context)
                if graded
                else Submission.open(subnet.store, hotkey, record, context)
            )
            numbers = [
                n for n in range(submission.credited_groups) if n in graded or not is_limited
            ]
            for number in numbers[:groups]:
                group, origin = submission.group(number), submission.assignment
                chosen = range(len(group.episodes))[:slots]
                [group] = context.task.replayed(origin, [(group, chosen)])
                results = verifier.verify(origin, group, chosen, challenge) if verifier else []
                grades = _grades_of(graded[number], group) if number in graded else []
                yield SealedGroup(context.task, origin, group, results, grades)
        except (MalformedError, OutageError) as error:
            log.warning("leaving out %s in window %d: %s", hotkey, window, error)


def _without_weights(
    subnet: Subnet, feed: CheckpointFeed, lineage: Lineage, published: Published, window: int
) -> WindowContext:
    """Open a window whose checkpoint is pruned, on the newest one's tokenizer and rows."""
    newest = feed.fetch(feed.as_of(subnet.chain.finalized()))
    manifest, resting = published.manifest, {}
    for spec in manifest.policy.envs:
        if entry := manifest.files.get(name := resting_file(spec.key)):
            resting[spec.key] = lineage.bucket.read(copies_prefix(window) + name, entry.size)
            if sha256_hex(resting[spec.key]) != entry.sha256:
                raise MalformedError(f"the trainer's copy of {name} is not the checkpoint's")
    checkpoint = feed.held_in(newest.folder, lineage, published)
    task = open_task(checkpoint, resting=resting)
    return WindowContext(window, subnet.window_randomness(window), checkpoint, task)


def _grades_of(stored: GroupGrades, group: Group) -> list[Grade]:
    if not len(stored.rewards) == len(stored.successes) == len(group.episodes):
        raise MalformedError(f"the trainer's grades do not fit group {group.number}")
    by_role = stored.role_rewards or (dict[str, float](),) * len(stored.rewards)
    return [
        GradeByRole(reward, success, rewards=roles) if roles else Grade(reward, success)
        for reward, success, roles in zip(stored.rewards, stored.successes, by_role, strict=False)
    ]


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

    Returns the counts of `groups` written, of those of them that are `unchecked` for want of
    weights, of groups `rejected`, and of windows `skipped`.
    """
    counts: Counter[str] = Counter()
    remedy = "ask for newer ones"
    with rollout_writer(target) as write:
        for window in windows:
            try:
                for sealed in sealed_groups(subnet, feed, model, window, groups, graded_only=True):
                    prompt = sealed.task.assigned_prompt(sealed.assignment, sealed.group.number)
                    if not _is_sound(sealed, prompt):
                        counts["rejected"] += 1
                        continue
                    write(_rollouts(sealed, prompt))
                    counts.update(groups=1, unchecked=int(not sealed.results))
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


def _is_sound(sealed: SealedGroup, prompt: Prompt) -> bool:
    is_accepted = all(result.verdict.outcome == Outcome.ACCEPTED for result in sealed.results)
    return is_accepted and all(
        not episode.mismatch
        if isinstance(episode, PlayedEpisode)
        else all(call.has_prompt(prompt.tokens, prompt.images) for call in episode.calls)
        for episode in sealed.group.episodes
    )


def _rollouts(sealed: SealedGroup, prompt: Prompt) -> Iterator[Rollout]:
    task, origin, results = sealed.task, sealed.assignment, sealed.results
    grades = sealed.grades or [result.grade for result in results if result.grade]
    rollouts = GradedGroup(task, prompt, sealed.group, grades).rollouts(
        window=origin.window, hotkey=origin.hotkey, checkpoint=origin.checkpoint
    )
    for rollout, result in zip_longest(rollouts, results):
        scores = result.scores if result else None
        yield rollout.with_logprobs(raw_logprobs(scores).tolist()) if scores else rollout
