"""A generated task that a 135M model learns in minutes on a CPU."""

import re
from itertools import count, islice

from grail.envs.base import Environment, Grade, Problem, Split
from grail.protocol.hashing import shuffled, tagged_hash, tagged_int

_NOUNS = (
    *("apple", "bridge", "candle", "dog", "engine", "forest", "garden", "horse"),
    *("island", "jacket", "king", "lemon", "mirror", "needle", "ocean", "pencil"),
)
_LIST_LENGTH = 4
_HELD_OUT_ONE_IN = 8
_SENTENCE_REWARD = 0.5
_COST_PER_WORD = 0.02  # beyond the two of the shortest sentence


class LastWord(Environment):
    """The last word of a list, which a small model learns in minutes."""

    id = "last_word"
    version = 1

    def problem(self, seed: int, split: Split) -> Problem:
        lists = (_word_list(seed, attempt) for attempt in count())
        words = next(words for words in lists if _split_of(words) == split)
        question = f"What is the last word in this list: {', '.join(words)}?"
        return Problem([{"role": "user", "content": question}], answer=words[-1])

    def grade(self, problem: Problem, completion: str) -> Grade:
        """Give 1 for the bare word, and up to 0.5 for a sentence that names no other noun."""
        words = re.findall(r"\w+", completion.lower())
        if {word for word in words if word in _NOUNS} != {problem.answer}:
            return Grade(0.0, success=False, parts={"correct": 0.0, "brevity": 0.0})
        sentence = max(0.0, _SENTENCE_REWARD - _COST_PER_WORD * (len(words) - 2))
        brevity = 1.0 if len(words) == 1 else sentence
        return Grade(brevity, len(words) == 1, parts={"correct": 1.0, "brevity": brevity})


def _word_list(seed: int, attempt: int) -> list[str]:
    order = shuffled(len(_NOUNS), tagged_hash("last-word", seed, attempt))
    return [_NOUNS[index] for index in islice(order, _LIST_LENGTH)]


def _split_of(words: list[str]) -> Split:
    return "train" if tagged_int("last-word-split", *words) % _HELD_OUT_ONE_IN else "held_out"
