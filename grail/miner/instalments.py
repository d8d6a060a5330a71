"""Proves a group's completions as they come.

A group ends with its longest completion, long after most of its tokens exist. Waiting for that
would leave the provers idle early in a window, and swamp them at its end.
"""

from collections.abc import Sequence
from concurrent.futures import Future

from grail.miner.proof import Proof, ProofJob
from grail.miner.provers import Provers
from grail.protocol.episode import Tokens

_LEAST_TOKENS = 1024  # enough to fill a GPU, and few enough that little is left for the drain
_PROMPTS_WORTH = 8  # each instalment computes the prompt again, so it must be this much longer


class Instalments:
    """One group's proofs. Its methods are never called at the same time."""

    def __init__(self, provers: Provers, job: ProofJob, rank: int) -> None:
        """`job` has the prompt alone."""
        self._provers, self._job, self._rank = provers, job, rank
        self._waiting: dict[int, Tokens] = {}
        self._sent: dict[int, tuple[Tokens, Future[list[Proof]], int]] = {}

    def add(self, slot: int, tokens: Tokens) -> None:
        self._waiting[slot] = tokens
        enough = max(_LEAST_TOKENS, _PROMPTS_WORTH * len(self._job.tokens))
        if sum(map(len, self._waiting.values())) >= enough:
            self._send()

    def send_rest(self, completions: Sequence[Tokens]) -> None:
        self._waiting = {
            slot: tokens
            for slot, tokens in enumerate(completions)
            if slot not in self._sent or self._sent[slot][0] is not tokens
        }
        if self._waiting:
            self._send()

    def proofs(self) -> list[Proof]:
        return [future.result()[index] for _, (_, future, index) in sorted(self._sent.items())]

    def _send(self) -> None:
        future = self._provers.submit(self._job.of(self._waiting), self._rank)
        for index, (slot, tokens) in enumerate(self._waiting.items()):
            self._sent[slot] = (tokens, future, index)
        self._waiting = {}
