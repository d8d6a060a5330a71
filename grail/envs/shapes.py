"""A generated task for a model that takes images: counting shapes."""

import re
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from grail.envs.base import Environment, Grade, Problem, Split, image_part
from grail.protocol.hashing import shuffled, tagged_hash, tagged_int

_COLORS = {"red": (220, 30, 30), "green": (20, 160, 60), "blue": (30, 70, 220)}
_KINDS = ("circle", "square", "triangle")
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_GRID, _CELL, _RADIUS, _JITTER = 3, 84, 28, 8
_MOST_COUNTED, _MOST_OTHERS = 5, 2
_HELD_OUT_ONE_IN = 8
_SENTENCE_REWARD = 0.5


class _Shape(NamedTuple):
    kind: str
    color: str
    x: int
    y: int


class Shapes(Environment):
    """Count the shapes of one colour in a picture."""

    id = "shapes"
    version = 1
    shows_images = True

    def problem(self, seed: int, split: Split) -> Problem:
        scenes = (_scene(tagged_hash("shapes", seed, attempt)) for attempt in count())
        shapes = next(shapes for shapes in scenes if _split_of(shapes) == split)
        color = shapes[0].color
        question = {"type": "text", "text": f"How many {color} shapes are there?"}
        content = [image_part(_drawn(shapes)), question]
        answer = sum(shape.color == color for shape in shapes)
        return Problem([{"role": "user", "content": content}], str(answer))

    def grade(self, problem: Problem, completion: str) -> Grade:
        """Give 1 for the bare number, and 0.5 for a sentence that names no other."""
        words = re.findall(r"\w+", completion.lower())
        digits = (str(_NUMBERS.index(word)) if word in _NUMBERS else word for word in words)
        correct = {word for word in digits if word.isdigit()} == {problem.answer}
        brevity = (1 - _SENTENCE_REWARD) * (correct and len(words) == 1)
        return Grade.of(correct, correct=_SENTENCE_REWARD * correct, brevity=brevity)


def _scene(seed: bytes) -> list[_Shape]:
    """Put shapes into cells of their own. The first has the colour that is asked for."""
    draws = (tagged_int("shapes-draw", seed, number) for number in count())
    asked, *others = (list(_COLORS)[index] for index in shuffled(len(_COLORS), seed))
    colors = [asked] * (1 + next(draws) % _MOST_COUNTED)
    colors += [others[next(draws) % len(others)] for _ in range(next(draws) % (_MOST_OTHERS + 1))]
    shapes = []
    for color, cell in zip(colors, shuffled(_GRID**2, seed + b"cells"), strict=False):
        shifts = (draw % (2 * _JITTER + 1) - _JITTER for draw in islice(draws, 2))
        x, y = (n * _CELL + _CELL // 2 + next(shifts) for n in divmod(cell, _GRID))
        shapes.append(_Shape(_KINDS[next(draws) % len(_KINDS)], color, x, y))
    return shapes


def _drawn(shapes: list[_Shape]) -> Image.Image:
    """Draw in whole numbers, since a library's circles may change with its release."""
    rows, columns = np.ogrid[: _GRID * _CELL, : _GRID * _CELL]
    pixels = np.full((rows.size, columns.size, 3), 255, np.uint8)
    for kind, color, x, y in shapes:
        across, down = abs(columns - x), rows - y
        if kind == "circle":
            inside = across**2 + down**2 <= _RADIUS**2
        elif kind == "square":
            inside = np.maximum(across, abs(down)) < _RADIUS
        else:
            inside = (2 * across <= down + _RADIUS) & (down < _RADIUS)
        pixels[inside] = _COLORS[color]
    return Image.fromarray(pixels)


def _split_of(shapes: list[_Shape]) -> Split:
    return "train" if tagged_int("shapes-split", repr(shapes)) % _HELD_OUT_ONE_IN else "held_out"
