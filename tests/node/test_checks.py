"""The checks of a node's set-up, at its start and in `grail doctor`."""

import json
import os

import pytest
import torch
from typer.testing import CliRunner

from grail.checkpoint.manifest import Link
from grail.cli import roles
from grail.cli.settings import Settings
from grail.node.lifecycle import open_node
from grail.protocol.errors import ConfigError
from tests.support.commands import grail


@pytest.fixture
def doctor(live, monkeypatch):
    """The checks that did not pass, by name."""

    def run(role, settings):
        monkeypatch.setattr(roles, "load_settings", lambda *_, **__: Settings(**settings))
        result = CliRunner().invoke(roles.app, ["doctor", role, "--json"], catch_exceptions=False)
        healthy, output = result.exit_code == 0, result.stdout
        assert not live.leaks(output)
        checks = json.loads(output)["checks"]
        assert healthy == all(check["status"] != "failed" for check in checks)
        return {c["check"]: f"{c['status']}: {c['detail']}" for c in checks if c["status"] != "ok"}

    return run


def test_each_fault_fails_its_own_check_with_a_remedy(live, doctor):
    good = live.enrol("trainer", 0, train_model_id="any/model")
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
    assert found.keys() == {"clock", "checkpoint", "permit"}
    assert "NTP" in found["clock"] and "stake" in found["permit"]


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
