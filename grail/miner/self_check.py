"""The verifier's tests on a sample of our own work, so that a bad set-up shows in our own log."""

import logging
from collections.abc import Sequence

import numpy as np

from grail.generate.groups import Order
from grail.miner.proof import Proof
from grail.model.scoring import Replay
from grail.protocol import v5
from grail.protocol.episode import Noise
from grail.protocol.policy import Policy
from grail.protocol.verdict import Breach
from grail.verify import checks, checks_v5

_ONE_GROUP_IN = 16

log = logging.getLogger(__name__)


def replay_if_sampled(order: Order, policy: Policy, noise: Noise) -> Replay | None:
    if order.number % _ONE_GROUP_IN:
        return None
    seeds = order.seeds if policy.proof == "v6" else None
    return Replay(seeds, policy.sampling.temperature, noise, policy.sampling.repetition_penalty)


def warn_of_breaches(group: int, proofs: Sequence[Proof], policy: Policy) -> None:
    """Only warns: dropping the group would forfeit the credit of all that follow it."""
    if breaches := [breach for proof in proofs if (breach := _breach(proof, policy))]:
        log.warning(
            "validators would reject %d rollouts of group %d (%s): check the engine's model, "
            "precision and seeding",
            len(breaches),
            group,
            breaches[0],
        )


def _breach(proof: Proof, policy: Policy) -> Breach | None:
    if proof.margins is not None:
        return checks.check_draw(proof.margins, policy.tolerances, policy.sampling)
    if proof.penalized_logprobs is not None:
        floors = v5.distribution_floors(np.exp(proof.penalized_logprobs))
        return checks_v5.check_distribution(floors, proof.penalized_logprobs)
    return None
