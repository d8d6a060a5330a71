import random

import pytest

from grail.model.batch import Row


@pytest.mark.parametrize("seed", range(20))
def test_each_beginning_stands_once_and_attends_to_itself_alone(seed):
    rng, row = random.Random(seed), Row()
    sequences = [rng.choices(range(3), k=rng.randint(0, 8)) for _ in range(16)]
    places = [row.add(sequence) for sequence in sequences]
    assert len(row.tokens) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})

    wholes, visible = [], []  # as attention builds them
    for segment in row.segments:
        whole = [] if segment.parent is None else wholes[segment.parent][: segment.position]
        for token in row.tokens[len(visible) :][: segment.length]:
            visible.append(whole := [*whole, token])
        wholes.append(whole)
    for sequence, own in zip(sequences, places, strict=True):
        assert [row.positions[place] for place in own] == list(range(len(sequence)))
        assert [visible[place] for place in own] == [
            sequence[: n + 1] for n in range(len(sequence))
        ]
