import math

import numpy as np
import pytest
from grail.protocol.logprobs import challenged_positions, logprob_error, logprob_limit


def test_short_completions_are_challenged_everywhere_and_long_ones_at_32_places():
    assert challenged_positions(3, b"c", b"r") == [0, 1, 2]
    positions = challenged_positions(1000, b"c", b"r")
    assert len(set(positions)) == 32
    assert positions not in (
        challenged_positions(1000, *key) for key in [(b"d", b"r"), (b"c", b"s")]
    )


def test_the_error_is_a_median():
    claimed = np.array([0.05, -0.1, 9], np.float32)
    assert logprob_error(claimed, np.zeros(3, np.float32), [0, 1, 2]) == pytest.approx(
        0.10517, 1e-4
    )


@pytest.mark.parametrize("claimed", [[0, 0], [0, 0, math.nan], [0, 0, -math.inf]])
def test_it_fails_closed(claimed):
    assert logprob_error(np.array(claimed, np.float32), np.zeros(3, np.float32), [0, 1]) == math.inf


def test_only_completions_under_eight_tokens_get_more_room():
    assert [logprob_limit(n) for n in (1, 4, 8, 32)] == [0.8, 0.2, 0.1, 0.1]
