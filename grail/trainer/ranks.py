"""Verifying a group on all of the trainer's ranks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grail.model.scoring import Scores
from grail.protocol.episode import Call, Noise
from grail.protocol.errors import OutageError
from grail.protocol.policy import Sampling
from grail.protocol.verdict import Outcome
from grail.rl.scorer import Scorer
from grail.verifier import Verification, Verifier
from grail.window import WindowContext

log = logging.getLogger(__name__)


def load_verifier(scorer: Scorer, context: WindowContext) -> Verifier:
    """Return a window's verifier. Sketches need hidden states, which stay on their own rank."""
    alone = Verifier.load(scorer.model, context)
    if context.proof.has_claims or scorer.workers.world.size == 1:
        return alone
    return SharedVerifier(
        alone.model,
        alone.proof,
        alone.task,
        scorer=scorer,
        folder=context.checkpoint.folder,
        sampling=context.policy.sampling,
    )


@dataclass(frozen=True, kw_only=True)
class SharedVerifier(Verifier):
    """Deals a group's slots to the ranks. While those take a step, rank 0 verifies alone."""

    scorer: Scorer
    folder: Path
    sampling: Sampling

    def verify(self, *args: Any, **kwargs: Any) -> list[Verification]:
        """Repeat any rejection on rank 0, whose weights alone are checked for damage."""
        results = super().verify(*args, **kwargs)
        if len(results) > 1 and any(r.verdict.outcome == Outcome.REJECTED for r in results):
            return Verifier(self.model, self.proof, self.task).verify(*args, **kwargs)
        return results

    def score(self, calls: Sequence[Call], noise: Noise) -> list[Scores]:
        if len(calls) > 1 and not self.scorer.workers.is_busy:
            try:
                return self.scorer.score(self.folder, calls, self.sampling, noise)
            except OutageError as error:
                log.warning("rank 0 verifies this group alone: %s", error)
        return super().score(calls, noise)
