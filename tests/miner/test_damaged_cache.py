"""A miner never seals what it mined on a damaged checkpoint, and fetches that again."""

import shutil

import pytest

from grail.protocol.commitment import SealKind
from tests.support.weights import flip_a_bit, zero_a_block


@pytest.mark.parametrize(
    ("damage", "is_sealed"),
    [
        (lambda folder: flip_a_bit(folder / "model.safetensors"), True),
        (shutil.rmtree, True),
        # These leave the files' sizes and times, so only reading them shows it.
        (lambda folder: zero_a_block(folder / "model.safetensors"), False),
        (lambda folder: zero_a_block(folder / "tokenizer.json"), True),  # it fails to load
    ],
)
def test_it_costs_one_window_at_most_and_no_failure(net, damage, is_sealed, caplog):
    miner, validator = net.miner("miner"), net.validator()
    damage(miner.feed.for_window(30).folder)
    miner.mine(30)
    window = 30 if is_sealed else 60
    if not is_sealed:
        assert miner.subnet.own_seal(SealKind.SUBMISSION) is None
        assert "the cached checkpoint was damaged" in caplog.text
        miner.mine(60)
    assert net.audit_of(net.report(validator, window), "miner").credit == 32
