"""The checks of a node's set-up, at its start and in `grail doctor`."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from grail.checkpoint.manifest import Link
from grail.cli import roles
from grail.cli.settings import Settings
from grail.node import checks
from grail.node.lifecycle import open_node
from grail.protocol.errors import ConfigError
from tests.support.commands import grail
from tests.support.live.node import Limiter


@pytest.fixture
def doctor(live, monkeypatch):
    """The checks that did not pass or that warn, by name."""

    def run(role, settings, *flags):
        def load(*_, **given):
            return Settings(**settings | {k: v for k, v in given.items() if v is not None})

        monkeypatch.setattr(roles, "load_settings", load)
        command = ["doctor", role, "--json", *flags]
        result = CliRunner().invoke(roles.app, command, catch_exceptions=False)
        healthy, output = result.exit_code == 0, result.stdout
        assert not live.leaks(output)
        rows = json.loads(output)["checks"]
        assert healthy == all(row["status"] != "failed" for row in rows)
        found = {row["check"]: f"{row['status']}: {row['detail']}" for row in rows}
        return {k: v for k, v in found.items() if not v.startswith("ok") or "ok: warning" in v}

    return run


def test_each_fault_fails_its_own_check_with_a_remedy(live, doctor, tiny):
    good = live.enrol("trainer", 0, train_model_id=str(tiny), gen_max_tokens=16)
    assert doctor("trainer", good) == {}
    for change, check, remedy in [
        ({"netuid": None}, "settings", "set NETUID"),
        ({"train_model_id": None}, "settings", "GRAIL_TRAIN_MODEL_ID"),
        ({"preset": "mainnet"}, "settings", "key is pinned"),
        ({"device": "cuda:99"}, "gpu", "--device cpu"),
        ({"wallet_hot": "absent"}, "wallet", "btcli"),
        ({"r2_read_access_key_id": None}, "bucket", "set R2_READ_ACCESS_KEY_ID"),
        ({"r2_read_access_key_id": good["r2_write_access_key_id"]}, "bucket", "only read"),
        ({"r2_bucket_id": "other"}, "bucket", "create a bucket named"),
        ({"r2_account_id": "f" * 32}, "keys", "create a bucket"),
        ({"netuid": 8}, "chain", "check NETUID"),
        ({"drand_public_key": None}, "beacon", "GRAIL_DRAND_RELAYS"),
        ({"cache_dir": live.folder / "wallets/test/hotkeys/trainer"}, "disk", "GRAIL_CACHE_DIR"),
    ]:
        found = doctor("trainer", good | change)
        assert [name for name, text in found.items() if text.startswith("failed")] == [check]
        assert remedy in found[check]


def test_a_newcomer_hears_of_registration_permit_clock_and_checkpoint(live, doctor):
    live.enrol("trainer", 0)
    assert "btcli" in doctor("validator", live.enrol("validator"))["registration"]
    live.chain.start_time += 3600
    found = doctor("validator", live.enrol("validator", 1))
    assert found.keys() == {"clock", "checkpoint", "audit", "memory", "permit"}
    assert "NTP" in found["clock"] and "stake" in found["permit"]


def test_the_subnets_limits_and_a_trainer_that_can_be_evicted(live, doctor, tiny):
    model = {"train_model_id": str(tiny), "gen_max_tokens": 16}
    live.chain.set(Tempo=540)
    owner = live.enrol("owner", 0, **model)
    assert doctor("validator", owner).keys() == {"checkpoint", "audit", "memory"}  # and no permit

    live.chain.set(MaxWeightsLimit=32768)
    other = live.enrol("other", 1, **model)
    found = doctor("trainer", other)
    assert found.keys() == {"weights", "owner"}
    assert "50.0%" in found["weights"] and "set GRAIL_TRAINER_HOTKEY" in found["owner"]
    other["trainer_hotkey"] = live.addresses["other"]
    assert doctor("trainer", other)["owner"].startswith("ok: warning: a trainer earns nothing")

    live.chain.set(Tempo=541, MinAllowedWeights=2, MaxAllowedUids=2)
    live.make_blocks(1)
    found = doctor("trainer", other)
    assert "only 18 records" in found["quota"] and "540 or less" in found["quota"]
    assert "min_allowed_weights" in found["weights"]
    assert found["owner"].startswith("failed: all 2 UIDs are taken")


def test_a_public_endpoint_and_a_jurisdiction_are_seen_without_a_dial(live, doctor):
    def offline(check, **changes):
        return doctor("miner", live.enrol("miner", **changes), "--offline").get(check, "")

    assert offline("endpoint", chain_endpoint=None, network="finney").startswith("ok: warning")
    assert offline("endpoint", chain_endpoint="wss://test.finney.opentensor.ai")
    assert not offline("endpoint", network="finney")
    url = "https://account{}.r2.cloudflarestorage.com".format
    assert "failed" in (found := offline("jurisdiction", r2_endpoint_url=url(".eu")))
    assert "jurisdiction eu" in found and not offline("jurisdiction", r2_endpoint_url=url(""))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"model_type": "t5"}, "architecture"), ({"num_hidden_layers": 3}, "do not fit")],
)
def test_a_model_that_the_trainer_refuses_fails(live, doctor, tiny, change, cause):
    folder = shutil.copytree(tiny, live.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    settings = live.enrol("trainer", gen_max_tokens=16)
    assert cause in doctor("trainer", settings, "--offline", "--model", str(folder))["model"]


def test_a_trainers_disk_has_room_for_its_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=17e9))
    cache, state = tmp_path / "cache", tmp_path / "state"
    assert checks.disk(cache, 10**9, (state, checks.trainer_checkpoints(False, False)))
    with_saves = state, checks.trainer_checkpoints(True, False)
    with pytest.raises(ConfigError, match=r"21\.0 GB needed.*GRAIL_STATE_DIR"):
        checks.disk(cache, 10**9, with_saves)
    state.mkdir()
    with (state / "save").open("wb") as file:
        file.truncate(4 * 10**9)  # sparse
    assert checks.disk(cache, 10**9, with_saves)


def test_a_node_that_is_refused_at_its_start_waits_and_does_not_exit(live, monkeypatch):
    monkeypatch.setattr("grail.network.live.backoff._MAX_GAP_SECONDS", 0.01)
    subnet = live.join("miner", 0, chain_timeout=0.5)
    live.node.limiter = Limiter(per_second=100, burst=20)
    live.node.limiter.closed_until = time.monotonic() + 2.5  # longer than one call waits
    checks.patiently(lambda: checks.chain(subnet))
    assert live.node.seen[0].retry_after and not live.node.early_dials()


def test_no_other_role_may_replace_a_trainers_announcement(live):
    live.join("trainer", 0).commit(Link(window=0, digest="0" * 64).seal)
    settings = Settings(**live.enrol("trainer", r2_account_id=live.minio.new_bucket()))
    for role, message in ("miner", "another hotkey"), ("validator", "another bucket"):
        with pytest.raises(ConfigError, match=message), open_node(settings, role):
            pass


def test_offline_dials_nothing_and_a_failure_exits_1(live):
    home = live.home("miner")
    result = grail("doctor", "miner", "--offline", cwd=home)
    assert result.returncode == 0 and "needs the network" in result.stdout
    assert not live.node.counts and not live.proxy.seen
    broken = grail("doctor", "miner", "--json", cwd=home, env=os.environ | {"NETUID": "x"})
    [finding] = json.loads(broken.stdout)["checks"]
    assert broken.returncode == 1 and "NETUID" in finding["detail"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_a_missing_gpu_stops_a_role_before_anything_else(live):
    settings = Settings(**live.enrol("miner", device="cuda", wallet_hot="absent"))
    with pytest.raises(ConfigError, match="--device cpu"), open_node(settings, "miner"):
        pass
    assert not live.node.counts and not live.proxy.seen
