"""Nim with one pile, for two players. It is small enough for a tiny model to learn."""

import re
from collections.abc import Mapping

from grail.envs.base import Agent, Environment, Grade, Problem, Split
from grail.protocol.hashing import tagged_int

PILES = range(4, 13)  # so each player moves, and no game is over the default bound on calls
_MOST = 3


class Nim(Environment):
    """Take 1 to 3 stones in turn, and win with the last: self-play, evaluated against chance."""

    id = "nim"
    version = 1
    variants = ("self", "random")  # the opponent in training. On held-out problems it is random
    roles = ("first", "second")

    def problem(self, seed: int, split: Split) -> Problem:
        pile, side, luck = (tagged_int("nim", seed, split, what) for what in range(3))
        pile = PILES[pile % len(PILES)]
        details = {"pile": [str(pile)]}
        if split == "held_out" or self.variant == "random":
            details["random"] = [self.roles[side % 2], str(luck)]
        return Problem(_asked(pile), str(pile % (_MOST + 1) or 1), details)

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> str:
        """Return the winner. The pile is all there is to know, so each move is a new chat."""
        pile, (mover, other) = int(problem.details["pile"][0]), self.roles
        random_role, luck = problem.details.get("random", ("", ""))
        while True:
            legal = [str(count) for count in range(1, min(_MOST, pile) + 1)]
            if mover == random_role:
                move = legal[tagged_int("nim-move", luck, pile) % len(legal)]
            else:
                reply = await agents[mover].chat(_asked(pile))
                move = ["", *re.findall(r"-?[0-9]+(?:\.[0-9]+)?", reply["content"])][-1]
            if move not in legal:
                return other
            if not (pile := pile - int(move)):
                return mover
            mover, other = other, mover

    def grade(self, problem: Problem, completion: str | None) -> dict[str, Grade]:
        return {r: Grade.of(r == completion, win=float(r == completion)) for r in self.roles}


def _asked(pile: int) -> list[dict[str, str]]:
    text = (
        f"We take turns to take 1 to {_MOST} stones, and whoever takes the last one wins. "
        f"End your reply with how many you take. Stones left: {pile}"
    )
    return [{"role": "user", "content": text}]
