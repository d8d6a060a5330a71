"""Plays a TextArena game from its seed, in a process whose `random` is that game's alone."""

import random
from typing import Any

import textarena

from .channel import Channel


def advance(request: dict[str, Any], _: Channel) -> dict[str, Any] | None:
    """Make all moves so far. Return the rewards, or whose turn it is and what is new to them.

    Returns None if the game raises on a move.
    """
    random.seed(request["seed"])  # some draw before `reset` has seeded it
    game = textarena.make(f"{request['game']}-raw")
    game.reset(num_players=request["players"], seed=request["seed"])
    turn = _turn(game)
    try:
        for move in request["moves"]:
            if game.step(move)[0]:
                rewards = game.close()[0]
                return {"rewards": [float(rewards[n]) for n in range(request["players"])]}
            turn = _turn(game)
    except Exception:  # noqa: BLE001 (games raise whatever their parsing of a move does)
        return None
    return turn


def _turn(game: Any) -> dict[str, Any]:
    player, messages = game.get_observation()
    lines = (
        text if sender == textarena.GAME_ID else f"[Player {sender}] {text}"
        for sender, text, kind in messages
        if (sender, kind) != (player, textarena.ObservationType.PLAYER_ACTION)
    )
    return {"player": player, "text": "\n".join(lines) or "It is your turn."}
