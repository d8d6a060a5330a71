"""The proofs, and the one place that picks between them."""

from grail.proof.base import Proof
from grail.proof.draw import DrawProof
from grail.proof.v5 import ProofV5
from grail.proof.v6 import ProofV6
from grail.protocol.episode import ProofVersion
from grail.protocol.policy import Policy

__all__ = ["PROOFS", "Proof", "proof_for"]

PROOFS: dict[ProofVersion, type[Proof]] = {"v5": ProofV5, "v6": ProofV6}


def proof_for(policy: Policy, stop_ids: frozenset[int] | None) -> Proof:
    """Return the policy's proof, under its sampling and tolerances."""
    if market := policy.market:
        return DrawProof(policy.sampling, stop_ids, policy.tolerances, market.outlier_rate)
    return PROOFS[policy.proof](policy.sampling, stop_ids, policy.tolerances)
