"""The games of the `textarena` package that replay from a seed. A row of data names one.

The package draws from the global `random`. So each move is made in a fresh process of the sandbox,
after all the earlier ones, where there is also no network and one order for a set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from grail.envs.base import Agent, Columns, Fields, Grade, Problem, Row, RowEnvironment, Split
from grail.envs.sandbox import MIB, Job, Limits, Profile, Sandbox
from grail.protocol.errors import ConfigError, OutageError, UnknownRevisionError
from grail.protocol.hashing import tagged_int

LIMITS = Limits(cpu_seconds=5, memory_bytes=1024 * MIB)
# It imports nltk, which must have a home folder.
WORKERS = Sandbox(Profile("arena", packages=("textarena", "nltk", "rich"), variables={"HOME": "/"}))

# Left out: those that download words, ask a hosted model, pass a move to `eval`, need a later
# Python, or have more players.
_ALONE = """
    2048 Blackjack FifteenPuzzle FrozenLake GuessTheNumber LightsOut Mastermind Minesweeper
    TowerOfHanoi
"""
_FOR_TWO = """
    Battleship Breakthrough Chopsticks ColonelBlotto ConnectFour IteratedRockPaperScissors
    KuhnPoker LiarsDice Nim Othello PigDice SimpleTak TicTacToe WildTicTacToe
"""
GAMES = {f"{name}-v0": n for n, names in ((1, _ALONE), (2, _FOR_TWO)) for name in names.split()}
_DEFAULT = ("TicTacToe-v0", "KuhnPoker-v0", "Nim-v0")
_MOVE_CHARS = 1000  # of a reply's end


class TextArena(RowEnvironment):
    """Games for one or two players from the textarena package."""

    id = "textarena"
    version = 1
    roles = ("player 0", "player 1")
    holds_out_rows = False  # each split has seeds of its own
    columns = Columns({"game": ("game",)})

    @classmethod
    def default_data(cls, variant: str | None) -> Sequence[Row]:
        return [_row(game) for game in _DEFAULT]

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        given = fields.text("game").strip()
        for game in GAMES:
            if given.lower() in (game.lower(), game.lower().removesuffix("-v0")):
                return _row(game)
        raise ValueError(f"its game {given[:40]!r} is not one of {', '.join(GAMES)}")

    def start(self) -> None:
        release, rows = _release(), self.data.train  # `grail doctor` has fetched no rows
        [wanted] = rows[0].details["release"] if rows else [release]
        if wanted != release:
            raise UnknownRevisionError(
                f"the policy needs textarena {wanted[:20]}, not {release}: install that"
            )
        WORKERS.start()

    def size(self, split: Split) -> None:
        return None

    def problem(self, seed: int, split: Split) -> Problem:
        games, own = self.data.train, tagged_int("textarena", seed) % 2**30
        return self.problem_of(games[seed % len(games)], 2 * own + (split == "held_out"))

    def problem_of(self, row: Row, seed: int = 0) -> Problem:
        if row.prompt not in GAMES:
            raise UnknownRevisionError(f"the policy needs {row.prompt!r:.40}: upgrade grail")
        problem = Problem([], "", {"origin": (row.prompt, str(seed))})
        return replace(problem, messages=[{"role": "user", "content": _opening(problem)["text"]}])

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> list[float]:
        """Return each player's reward, from -1 to 1. A move that breaks the game loses it."""
        chats: list[list[Any]] = [[] for _ in self.roles]
        moves, turn = list[str](), _opening(problem)
        while "rewards" not in turn:
            player = turn["player"]
            chats[player].append({"role": "user", "content": turn["text"]})
            chats[player].append(reply := await agents[self.roles[player]].chat(chats[player]))
            moves.append(reply["content"].rpartition("</think>")[2].strip()[-_MOVE_CHARS:])
            lost = [-1.0 if n == player else 1.0 for n in range(_players(problem))]
            turn = _advance(problem, moves) or {"rewards": lost}
        return list(turn["rewards"])

    def grade(self, problem: Problem, completion: list[float] | None) -> dict[str, Grade]:
        """A win is 1, a draw 0.5 and a loss 0. A game for one gives the share that was solved."""
        given = completion or [-1.0, -1.0]
        scores = [(r + 1) / 2 if _players(problem) == 2 else max(0.0, r) for r in given]
        pairs = zip(self.roles, scores, strict=False)
        return {role: Grade.of(score >= 1, game=score) for role, score in pairs}


def _players(problem: Problem) -> int:
    return GAMES[problem.details["origin"][0]]


def _opening(problem: Problem) -> Any:
    if not (turn := _advance(problem, [])):
        raise OutageError(f"{problem.details['origin'][0]} did not start within its limits")
    return turn


def _advance(problem: Problem, moves: Sequence[str]) -> Any:
    game, seed = problem.details["origin"]
    request = {"game": game, "seed": int(seed), "players": _players(problem), "moves": moves}
    return WORKERS.run(Job("advance", request, LIMITS)).result


def _row(game: str) -> Row:
    """Return a game's row, which names our release, since another may play it differently."""
    return Row(prompt=game, answer="", details={"release": (_release(),)})


def _release() -> str:
    try:
        return version("textarena")
    except PackageNotFoundError:
        raise ConfigError(
            'textarena needs an extra: run `pip install "textarena>=0.7.4,<0.8"`'
        ) from None
