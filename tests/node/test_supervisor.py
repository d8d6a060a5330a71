"""Stalls, in processes of their own since they must end. Leases and pruning on both networks."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from unittest.mock import Mock

import pytest

from grail.network.lease import LIFE_BLOCKS, Lease
from grail.node.supervisor import holding
from grail.protocol.errors import ConfigError
from grail.reports import prune_reports
from grail.submissions.manifest import submission_prefix
from grail.submissions.writer import prune_submissions

FIRST, SECOND = "1" * 64, "2" * 64
PRELUDE = """
import ctypes, os, signal, threading, time
from pathlib import Path
from grail.node.supervisor import Heartbeat, Supervisor
heartbeat = Heartbeat()
def poll():
    while True:
        heartbeat.beat_if_main()
        time.sleep(0.01)
with Supervisor(heartbeat, Path(), stall_seconds={}):
"""


def supervise(folder, body, stall_seconds=2):
    code = PRELUDE.format(stall_seconds) + "".join(f"    {line}\n" for line in body)
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    return result, json.loads((folder / "health.json").read_text())["status"]


def test_a_stalled_loop_turns_unhealthy_and_exits_though_a_helper_polls(tmp_path):
    body = ["threading.Thread(target=poll).start()", "threading.Event().wait()"]
    result, status = supervise(tmp_path, body)
    assert (result.returncode, status) == (1, "stalled")
    assert "unhealthy" in result.stderr and "GRAIL_STALL_SECONDS" in result.stderr


def test_an_idle_node_says_so_in_its_file_and_runs_on(tmp_path):
    body = [
        "with Supervisor(heartbeat, Path(), 600, lambda: 'it has sealed nothing'):",
        "    print(Path('health.json').read_text())",
    ]
    result, _ = supervise(tmp_path, body, stall_seconds=600)
    health = json.loads(result.stdout)
    assert (health["status"], health["reason"]) == ("idle", "it has sealed nothing")
    assert result.returncode == 0 and "unhealthy: it has sealed nothing" in result.stderr


def test_native_code_that_holds_the_interpreters_lock_cannot_prevent_the_exit(tmp_path):
    body = ["while not Path('health.json').exists(): pass", "ctypes.PyDLL(None).sleep(1000)"]
    result, _ = supervise(tmp_path, body)
    assert result.returncode == 1 and "most recent call first" in result.stderr


@pytest.mark.parametrize(("cleanup", "code"), [("print('clean')", 143), ("time.sleep(1000)", 1)])
def test_sigterm_unwinds_the_loop_and_a_cleanup_that_hangs_is_cut(tmp_path, cleanup, code):
    body = [
        "while not Path('health.json').exists(): pass",
        "try: os.kill(os.getpid(), signal.SIGTERM); poll()",
        f"finally: {cleanup}",
    ]
    result, status = supervise(tmp_path, body, stall_seconds=60 if code == 143 else 2)
    assert result.returncode == code
    assert (status == "stopped") == ("clean" in result.stdout) == (code == 143)


@pytest.mark.parametrize("same_bucket", [True, False])
def test_a_second_node_on_a_hotkey_is_refused_until_the_first_is_gone(world, same_bucket):
    node = world.join("a", 0)
    twin = node if same_bucket else replace(node, store=world.join("other").store)
    first, second = Lease(node, "miner", FIRST), Lease(twin, "trainer", SECOND)
    renewed = node.chain.head()
    first.acquire()
    node.commit(None)
    Lease(node, "miner", FIRST).acquire()  # its own restart waits for no block
    with pytest.raises(ConfigError, match="another miner is running"):
        second.renew()

    with ThreadPoolExecutor() as thread:
        taking_over = thread.submit(second.acquire)
        while not wait([taking_over], timeout=0.05).done:
            world.make_blocks(1)
        taking_over.result()
    assert node.chain.head() >= renewed + LIFE_BLOCKS
    twin.commit(None)
    with pytest.raises(ConfigError, match="another trainer is running"):
        first.renew()
    first.release()
    assert twin.store.keys("leases/")
    second.release()
    first.renew()


def test_a_role_prunes_only_its_own_old_objects(world):
    node = world.join("a")
    us, now = node.hotkey.address, 30_000
    old = [submission_prefix(us, now - 15 * 30) + "x", f"reports/{us}/{now - 241 * 30:010}.json"]
    kept = [
        submission_prefix(us, now - 14 * 30) + "x",
        submission_prefix("another-hotkey", 0) + "x",
        f"submissions/{us}/notes",
        f"reports/{us}/{now - 240 * 30:010}.json",
    ]
    for key in old + kept:
        node.store.write(key, b"")
    prune_submissions(node, now)
    prune_reports(node, now)
    assert node.store.keys("reports/") + node.store.keys("submissions/") == sorted(kept)


def test_a_renewal_under_way_cannot_undo_the_release():
    renewing, released, calls = threading.Event(), threading.Event(), []

    def renew():
        renewing.set()
        released.wait(0.5)  # a release that does not wait for us comes now
        calls.append("renew")

    def release():
        calls.append("release")
        released.set()

    lease = Mock(renew=renew, release=release)
    lease.subnet.chain.block_seconds = 0.01
    with holding(lease, Mock()):
        assert renewing.wait(60)
    assert calls[-2:] == ["renew", "release"]
