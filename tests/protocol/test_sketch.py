import numpy as np
import pytest
import torch
from grail.protocol.sketch import compare_sketch, make_sketch, sketch_positions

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


def test_the_error_is_relative():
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
