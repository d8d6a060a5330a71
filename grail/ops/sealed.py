"""Sealed groups, verified here, for tools that show or export them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from grail.checkpoint.feed import CheckpointFeed
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.episode import Group
from grail.protocol.errors import MalformedError, OutageError
from grail.submissions.reader import Submission
from grail.verify.examine import Examined, Rules
from grail.verify.verifier import Verifier, examine_group
from grail.verify.window import open_window

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sealed:
    submission: Submission
    verifier: Verifier
    group: Group
    results: list[Examined]  # from slot 0


def sealed_groups(
    subnet: Subnet,
    feed: CheckpointFeed,
    model: LanguageModel,
    window: int,
    groups: int | None = None,
    slots: int | None = None,
) -> Iterator[Sealed]:
    """The first `groups` of each miner. What cannot be read is left out, with a warning."""
    terms, [verifier] = open_window(subnet, feed, [model], window)
    challenge, rules = subnet.challenge_randomness(window), Rules.of(verifier.task)
    for hotkey, record in sorted(subnet.sealed_miners(window).items()):
        try:
            submission = Submission.open(subnet.store, hotkey, record, terms)
            for number in range(submission.credited_groups)[:groups]:
                group = submission.group(number)
                chosen = range(len(group.rollouts))[:slots]
                results = examine_group(
                    model, rules, submission.assignment, group, chosen, challenge
                )
                yield Sealed(submission, verifier, group, results)
        except (MalformedError, OutageError) as error:
            log.warning("leaving out %s in window %d: %s", hotkey, window, error)
