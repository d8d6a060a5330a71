"""Each cheat against the real validator, beside an honest miner."""

import pytest

from grail.localnet.catalogue import CHEATS, cheats_under
from grail.localnet.cheats import MINERS
from tests.support.models import write_tiny_model
from tests.support.net import Net

FAILS, VOID, LESS, SAME = "fails", "earns nothing", "earns less", "uncaught"
V6 = {
    "best-of-n": (FAILS, "draw"),
    "wrong-model": (FAILS, "sketch"),
    "int4": (FAILS, "draw"),
    "int8": (SAME, None),
    "cold": (FAILS, "draw"),
    "stale": (FAILS, "draw"),
    "edit": (FAILS, "draw"),
    "early-eos": (FAILS, "draw"),
    "nudge-eos": (SAME, None),  # in one window
    "no-eos": (FAILS, "termination"),
    "zero-sketch": (FAILS, "sketch"),
    "fake-logprobs": (VOID, "logprobs"),
    "fake-reward": (LESS, "reward"),
    "copy": (FAILS, "prompt"),
    "replay": (FAILS, "prompt"),
    "skip-long": (LESS, None),
    "pad": (FAILS, "draw"),
    "late": (VOID, None),
    "swap": (VOID, "seal"),
    "withhold": (VOID, "seal"),
    "duplicate": (FAILS, "prompt"),
    "fork": (SAME, None),
    "fp8": (SAME, None),
}


def test_the_catalogue_is_whole():
    assert list(MINERS) == list(CHEATS) and cheats_under(1) == list(V6)


@pytest.mark.parametrize("cheat", V6)
def test_under_v6(tmp_path, tiny, provers, cheat):
    env = "open_ended" if cheat == "stale" else "last_word"  # only that one needs a training step
    net = Net(tmp_path, tiny, provers, env_id=env, trainer_lr=0.01, gen_max_tokens=32)
    honest, cheater, window = net.miner("honest"), net.miner("cheat", MINERS[cheat]), 30
    validator = net.validator()
    if cheat == "stale":
        honest.mine(30)
        net.train(30)
        window = 90
    honest.mine(window)
    cheater.mine(window)
    report = net.report(validator, window)

    assert net.audit_of(report, "honest").credit == 32
    outcome, check = V6[cheat]
    if cheat == "late":
        assert [audit.hotkey for audit in report.miners] == [net.address("honest")]
        return
    audit = net.audit_of(report, "cheat")
    assert (
        check in {breach.check for breach in audit.breaches()} if check else not [*audit.breaches()]
    )
    assert (audit.failure is not None) == (outcome == FAILS)
    assert audit.credit in {LESS: range(17), SAME: (32,)}.get(outcome, (0,))


def test_false_claims_that_never_stop_end_in_failure(net):
    cheater, validator, failures = net.miner("cheat", MINERS["fake-logprobs"]), net.validator(), []
    for window in (30, 60):
        cheater.mine(window)
        failures.append(net.audit_of(net.report(validator, window), "cheat").failure)
    assert failures[0] is None and failures[1].check == "rejections"


@pytest.mark.slow
def test_a_habit_of_nudged_stops_ends_in_failure(tmp_path, provers):
    model = write_tiny_model(tmp_path / "model", eos_token_id=0, initializer_range=0.05)
    net = Net(tmp_path, model, provers, gen_max_tokens=400)
    cheater, validator, failures = net.miner("cheat", MINERS["nudge-eos"]), net.validator(), []
    for window in range(30, 390, 30):
        cheater.mine(window)
        audit = net.audit_of(net.report(validator, window), "cheat")
        assert not [*audit.breaches()]
        if audit.failure:
            failures.append(audit.failure.check)
            break
    assert failures in (["rejections"], ["draw"])
