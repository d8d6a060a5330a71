import math

import numpy as np
import pytest
import torch

from grail.proof.base import logprob_error
from grail.proof.v6 import (
    challenged_positions,
    compare_sketch,
    logprob_limit,
    make_sketch,
    sketch_positions,
)
from grail.protocol.errors import MalformedError


def states(length, seed=0):
    return torch.randn(length, 256, generator=torch.Generator().manual_seed(seed))


def test_a_sketch_covers_the_last_position_within_8_bytes_a_token():
    for length in range(1, 200):
        assert sketch_positions(length)[-1] == length - 1
        assert len(make_sketch(states(length))) <= max(64, 8 * length)


def test_the_order_of_entries_does_not_matter():
    own = states(40)
    entries = np.frombuffer(make_sketch(own), "<u4").reshape(-1, 16)
    match = compare_sketch(entries[:, ::-1].tobytes(), own)
    assert match.error < 1e-3
    assert match.overlap == 1


def test_the_sketchs_error_is_relative():
    assert compare_sketch(make_sketch(1.05 * states(40)), states(40)).error == pytest.approx(
        0.05, abs=1e-3
    )


def test_other_states_do_not_match():
    match = compare_sketch(make_sketch(states(40, seed=1)), states(40))
    assert match.error > 1
    assert match.overlap < 0.5


def test_true_values_at_small_activations_do_not_overlap():
    own = states(1)
    smallest = torch.where(own.abs() <= own.abs().kthvalue(16).values, own, 0)
    match = compare_sketch(make_sketch(smallest), own)
    assert match.error < 1e-3
    assert match.overlap == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: bytes(len(s)), "repeated"),
        (lambda s: s[:-4], "bytes"),
        (lambda s: b"\xff\xff" + s[2:], "out of range"),
        (lambda s: s[:2] + b"\x00\x7e" + s[4:], "finite"),
    ],
)
def test_a_malformed_sketch_is_refused(damage, message):
    with pytest.raises(MalformedError, match=message):
        compare_sketch(damage(make_sketch(states(20))), states(20))


def test_short_completions_are_challenged_everywhere_and_long_ones_at_32_places():
    assert challenged_positions(3, b"c", b"r") == [0, 1, 2]
    positions = challenged_positions(1000, b"c", b"r")
    assert len(set(positions)) == 32
    assert positions not in (
        challenged_positions(1000, *key) for key in [(b"d", b"r"), (b"c", b"s")]
    )


def test_the_logprob_error_is_a_median():
    claimed = np.array([0.05, -0.1, 9], np.float32)
    assert logprob_error(claimed, np.zeros(3, np.float32), [0, 1, 2]) == pytest.approx(
        0.10517, 1e-4
    )


@pytest.mark.parametrize("claimed", [[0, 0], [0, 0, math.nan], [0, 0, -math.inf]])
def test_the_logprob_error_fails_closed(claimed):
    assert logprob_error(np.array(claimed, np.float32), np.zeros(3, np.float32), [0, 1]) == math.inf


def test_only_completions_under_eight_tokens_get_more_room():
    assert [logprob_limit(n) for n in (1, 4, 8, 32)] == [0.8, 0.2, 0.1, 0.1]
