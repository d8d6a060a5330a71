"""One subnet with a miner and a validator of the release and of today, and trainers in turn."""

from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.release import (
    TODAY,
    assert_kept,
    differences,
    documents,
    key_paths,
    named,
    reports,
    witnessed,
)

pytestmark = [pytest.mark.serial, pytest.mark.slow]

AGES = ("released", "today")
WINDOWS = range(30, 181, 30)
V5_WINDOW = 180
# v5 judges these by likelihood, so a random model's honest samples fail them in any release.
V5_BY_CHANCE = {("termination", False), ("distribution", False), ("duplicate", False)}


@pytest.fixture(scope="module")
def mixed(releases, released, quiz, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    trees = dict(zip(AGES, (released, TODAY), strict=True))
    quiz = quiz | {"GRAIL_ENV_ID": "quiz"}  # on a corrected built-in task, a release says "upgrade"
    variables = {age: quiz | t.variables(folder / "witness.jsonl") for age, t in trees.items()}
    request = {
        "folder": folder / "run",
        "nodes": {
            f"{role}-{age}": {"command": command, "variables": variables[age]}
            for role, command in (("validator", "validate"), ("miner", "mine"))
            for age in AGES
        },
        # Each trains through that window, and its last checkpoint is mined on two windows later.
        "trainers": {
            "trainer-released": {"through": 60, "variables": variables["released"]},
            "trainer-today": {"through": 120, "variables": variables["today"]},
            "trainer-v5": {"through": 180, "variables": variables["today"] | {"GRAIL_PROOF": "v5"}},
        },
        "weights_vanish_in": 90,
    }
    nodes = next(iter(releases.values())).program("network", request, cwd=folder)
    return SimpleNamespace(run=folder / "run", nodes=nodes)


def test_each_node_ran_its_own_source(released, mixed):
    old, new, roles = released.source, TODAY.source, witnessed(mixed.run.parent)
    assert [source for source, _ in roles["train"]] == [old, new, new]
    assert sorted(source for source, _ in roles["validate"]) == sorted([old, new])
    assert len(roles["mine"]) == 2 and dict(roles["mine"]) == {old: {old}, new: {new}}


@pytest.mark.parametrize("miner", AGES)
@pytest.mark.parametrize("validator", AGES)
def test_a_miner_is_paid(mixed, validator, miner):
    judge, hotkey = mixed.nodes[f"validator-{validator}"], mixed.nodes[f"miner-{miner}"]["hotkey"]
    found = reports(mixed.run, judge["hotkey"])
    assert list(found) == list(WINDOWS)
    for window, report in found.items():
        [audit] = [audit for audit in report["miners"] if audit["hotkey"] == hotkey]
        breaches = {(b["check"], b["conclusive"]) for v in audit["verdicts"] for b in v["breaches"]}
        accepted = [verdict["outcome"] for verdict in audit["verdicts"]].count("accepted")
        assert audit["credit"] == accepted and not audit["failure"], window
        assert accepted == 32 or (window == V5_WINDOW and accepted and breaches <= V5_BY_CHANCE)
        assert report["weights"][hotkey] > 0
    paid = found[WINDOWS[-1]]["weights"][hotkey]
    assert judge["weights"][f"miner-{miner}"] == pytest.approx(paid, abs=1e-4)


def test_the_validators_agree(mixed):
    old, new = (reports(mixed.run, mixed.nodes[f"validator-{age}"]["hotkey"]) for age in AGES)
    for report in old.values():
        del report["hotkey"]
    assert old and not differences(old, new)


@pytest.mark.parametrize("miner", AGES)
def test_a_miner_worked_on_each_trainers_checkpoints_and_with_both_proofs(mixed, miner):
    hotkey = mixed.nodes[f"miner-{miner}"]["hotkey"]
    copies = documents(mixed.run, f"submissions/{hotkey}/*/checkpoint.json")
    used = [(m["step"], m["policy"]["proof"]) for m in copies[: len(WINDOWS)]]
    assert used == [(0, "v6"), (0, "v6"), (1, "v6"), (2, "v6"), (3, "v6"), (4, "v5")]


def test_each_trainer_learned_from_both_miners(mixed):
    for number, name in enumerate(["trainer-released", "trainer-today", "trainer-v5"]):
        events = mixed.nodes[name]["events"]
        assert [e["step"] for e in named(events, "trained")] == [2 * number + 1, 2 * number + 2]
        assert all(e["groups"] > 2 for e in named(events, "collected"))  # a miner has two


@pytest.mark.parametrize("role", ["miner", "validator", "trainer"])
def test_a_role_keeps_its_events_and_metrics(mixed, role):
    def events(node):
        return key_paths([{event["event"]: event} for event in node["events"]])

    def metrics(node):
        families = text_string_to_metric_families(node["metrics"])
        return {(f.type, s.name, *sorted(s.labels.items())) for f in families for s in f.samples}

    released, today = (mixed.nodes[f"{role}-{age}"] for age in AGES)
    assert_kept(events(released), events(today))
    assert_kept(metrics(released), metrics(today))
    assert released["health"] == today["health"]
    assert role != "validator" or named(released["events"], "weights_lost")
