"""A generated task of two turns, which a 135M model learns in minutes on a CPU."""

import re
from collections.abc import Mapping
from itertools import islice

from grail.envs.base import Agent, Environment, Grade, Problem, Split, first_in_split, last_message
from grail.protocol.hashing import shuffled, tagged_hash

_COLOURS = ("red", "blue", "green", "yellow", "white", "black", "pink", "brown")
_NOUNS = ("lemon", "pencil", "candle", "mirror", "needle", "jacket", "horse", "dog", "key", "book")
_BOXES = 3
_BOX_REWARD, _NOUN_REWARD = 0.3, 0.7


class Boxes(Environment):
    """Name a box, and then say what it holds: two turns that a small model learns in minutes."""

    id = "boxes"
    version = 1

    def problem(self, seed: int, split: Split) -> Problem:
        return first_in_split(_generate, seed, split, last_message)

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> tuple[str | None, str]:
        """Return the box that was opened, and the last reply."""
        agent, nouns = agents["assistant"], problem.details["nouns"]
        holds = dict(zip(problem.details["colours"], nouns, strict=True))
        choice = await agent.chat(problem.messages)
        named = _words(choice["content"]) & holds.keys()
        box = named.pop() if len(named) == 1 else None
        told = f"It holds a {holds[box]}. What does the box hold?" if box else "No box was opened."
        answer = await agent.chat([*problem.messages, choice, {"role": "user", "content": told}])
        return box, answer["content"]

    def grade(self, problem: Problem, completion: tuple[str | None, str] | None) -> Grade:
        box, answer = completion or (None, "")
        is_right = box == problem.details["colours"][-1]
        success = is_right and _words(answer).intersection(_NOUNS) == {problem.answer}
        return Grade.of(success, box=_BOX_REWARD * is_right, noun=_NOUN_REWARD * success)


def _generate(seed: int) -> Problem:
    colours, nouns = (
        [words[n] for n in islice(shuffled(len(words), tagged_hash("boxes", seed, *words)), _BOXES)]
        for words in (_COLOURS, _NOUNS)
    )
    question = f"Name the last box in this list, and I will open it: {', '.join(colours)}."
    details = {"colours": colours, "nouns": nouns}
    return Problem([{"role": "user", "content": question}], nouns[-1], details)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+", text.lower()))
