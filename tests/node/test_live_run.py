"""One subnet of real processes, each set up by its `.env` alone. The tests take turns with it."""

import json
import math
import re
import signal
import time
from collections import Counter
from contextlib import closing
from statistics import mean, median

import pytest

from grail.protocol.commitment import Seal, SealKind
from grail.protocol.constants import LOCAL
from grail.submissions.manifest import MANIFEST_FILE, submission_prefix
from tests.support.commands import grail
from tests.support.live import node, s3
from tests.support.live.run import BLOCK_SECONDS, SECOND, Run
from tests.support.live.world import LiveWorld

pytestmark = [pytest.mark.serial, pytest.mark.slow]

WEIGHTS = "set_mechanism_weights"
KEYS = ("access_key_id", "secret_access_key")


@pytest.fixture(scope="module")
def run(tmp_path_factory, minio, tiny):
    folder = tmp_path_factory.mktemp("live")
    world = LiveWorld(folder, minio, BLOCK_SECONDS)
    with pytest.MonkeyPatch.context() as patch, closing(world) as live:
        patch.setenv("BITTENSOR_RUNTIME_CACHE_DIR", str(folder / "sdk"))
        patch.setenv("NO_PROXY", "*")
        with closing(Run(live, tiny)) as running:
            running.paid_through(0)
            yield running


def current_window(run):
    return LOCAL.window_at(run.live.chain.head)


def test_behind_a_limiter_three_windows_lose_nothing(run):
    """With GRAIL_TEST_BLOCK_SECONDS=12 and -s, this runs in real time and prints its figures."""
    server, first = run.live.node, run.sealed()[0]
    run.until("the middle of a window", lambda: 8 <= run.live.chain.head % 30 < 15)
    server.limiter.closed_until = time.monotonic() + 45 * SECOND
    server.go_down(None)

    run.until("three seals", lambda: len(run.sealed()) >= 3)
    windows = run.paid_through(run.sealed()[2])
    run.until("the trainer", lambda: max([0, *run.windows("trainer", "collected")]) >= windows[-1])
    minutes = range(first // 5, run.live.chain.head // 5)  # of 5 blocks
    figures = {"windows": windows, "early_dials": len(server.early_dials())}
    for name in run.processes:
        own = [seen for seen in server.seen if seen.client == name]
        counts = Counter(seen.block // 5 for seen in own)
        figures[name] = {
            "idle_requests_a_minute": median(counts[minute] for minute in minutes),
            "mean_requests_a_minute": round(mean(counts[minute] for minute in minutes), 1),
            "dials": sum(seen.method == "dial" for seen in own),
            "refused": sum(bool(seen.retry_after) for seen in own),
        }
    print(json.dumps(figures))

    assert all(figures[name]["idle_requests_a_minute"] < 15 for name in run.processes)
    assert any(seen.method == "dial" and seen.retry_after for seen in server.seen)
    assert not server.early_dials()
    if SECOND == 1:  # a busy machine can miss a window of 7 s
        assert windows == [first, first + 30, first + 60]
        assert set(windows) <= set(run.windows("trainer", "collected"))


def test_windows_end_with_weights_on_chain_and_a_new_checkpoint_in_use(run):
    first = run.report(run.sealed()[0]).checkpoint
    run.until("a new checkpoint", lambda: moved_on(run, first))
    assert len(run.paid_through(run.sealed()[0] + 60)) >= 2
    run.until("weights read back", lambda: run.windows("validator", "weights_confirmed"))
    weights = run.reader.chain.weights(run.live.addresses["validator"])
    assert weights.keys() == {0, 2} and 0.9 - 1e-4 <= weights[0] < 1
    assert json.loads((run.state("miner") / "health.json").read_text())["status"] == "ok"


def moved_on(run, first):
    audited = set(run.windows("validator", "audited")).intersection(run.sealed())
    return run.report(max(audited)).checkpoint != first


def test_faults_of_all_three_servers_lose_nothing_that_was_sealed(run):
    live, chain = run.live, run.live.chain
    bad = {name: live.join(name, uid) for uid, name in enumerate(["trickler", "refuser"], start=3)}
    for subnet in bad.values():
        subnet.commit(None)  # the first proves its keys, which a deadline leaves no time for
    live.node.faults += [
        node.Fault("state_queryStorageAt", "silent", "validator"),
        node.Fault("chain_getFinalizedHead", "drop", "miner"),
        node.Fault(node.SUBMIT, "silent", "miner", lands_after=0),
        node.Fault(node.SUBMIT, "silent", "validator"),
        node.Fault(node.SUBMIT, "drop", "trainer", lands_after=6),
    ]
    live.proxy.faults += (passing := [
        s3.Fault("PUT", "part-", 429),
        s3.Fault("PUT", "reports/", 500),
        s3.Fault("GET", "part-", 500, times=2),
        s3.Fault("GET", "part-", 429),
        s3.Fault("GET", "delta.bin", "cut", times=2),
    ])  # fmt: skip
    live.relays[0].mode = "forged"

    window = current_window(run) + 30
    run.until("the next window", lambda: chain.head >= window)
    for (name, subnet), kind in zip(bad.items(), ["trickle", 403], strict=True):
        prefix = submission_prefix(subnet.hotkey.address, window)
        subnet.store.write(prefix + MANIFEST_FILE, bytes(10_000))
        subnet.commit(Seal(SealKind.SUBMISSION, window, "0" * 64, groups=2))
        live.proxy.faults.append(s3.Fault("GET", live.buckets[name], kind, times=math.inf))
    run.until("each fault", lambda: not live.node.faults and not any(f.times for f in passing))

    live.relays[1].mode = "down"
    run.until("an audit without a beacon", lambda: "neither a relay" in run.log("validator"))
    live.relays[1].mode = "honest"
    run.paid_through(window)  # on a slow machine, both outages in a row would outlast its deadline
    live.node.go_down(429)
    time.sleep(2)
    live.node.refusal = None

    run.paid_through(current_window(run))
    for name in bad:
        audit = run.audit(window, name)
        assert audit.credit == 0 and "unreadable" in audit.void.detail
    assert "forged drand round" in run.log("miner") + run.log("validator")
    assert "another checkpoint was announced" not in run.log("trainer")
    live.relays[0].mode = "honest"


def test_three_restarts_within_one_rate_limit_period(run):
    chain, validator = run.live.chain, run.live.addresses["validator"]
    run.until("weights", lambda: chain.calls_of(validator, WEIGHTS))
    chain.set(WeightsSetRateLimit=10**6)
    run.until("the limit", lambda: "rate limit allows weights again" in run.log("validator"))
    sent = chain.calls_of(validator, WEIGHTS)

    for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        assert run.stop("validator", how) == (143 if how == signal.SIGTERM else -9)
        limited = run.log("validator").count(f"again at block {sent[-1][0] + 10**6}")
        run.start("validator")
        if how == signal.SIGKILL:
            run.stop("miner", how)
            run.start("miner")
        run.until("an audit", lambda n=limited: run.log("validator").count("again at block") > n)
    assert chain.calls_of(validator, WEIGHTS) == sent
    assert len(chain.calls_of(validator, "set_commitment")) == 1

    chain.set(WeightsSetRateLimit=0)
    run.paid_through(current_window(run))
    run.until("new weights", lambda: chain.calls_of(validator, WEIGHTS) != sent)


def test_a_second_miner_is_refused_and_the_first_passes_the_doctor(run):
    run.live.home("twin", wallet_hot="miner")
    run.start("twin", "mine")
    assert run.stop("twin", how=None) == 2
    assert "another miner is running" in run.log("twin")

    report = json.loads(grail("doctor", "miner", "--json", cwd=run.live.folder / "miner").stdout)
    status = {check["check"]: check["status"] for check in report["checks"]}
    assert status["checkpoint"] == status["keys"] == status["record"] == "ok"


def test_dry_runs_print_their_results_and_write_nothing(run):
    live = run.live
    keyless = dict.fromkeys(f"r2_{use}_{key}" for use in ("read", "write") for key in KEYS)
    verdict = r"(\d+) rollouts, of the audited \1 accepted, 0 rejected.*expected weight 0\.0*[1-9]"
    expected = {"mine": verdict, "validate": r"would set weights: UID 0 0\.9\d+, UID 2 0\.\d+"}
    for name in expected:
        live.home(name, wallet_hot="absent", r2_account_id=None, threads=1, **keyless)
        run.start(name, name, "--dry-run")
    for name, line in expected.items():
        run.until(line, lambda name=name, line=line: re.search(line, run.log(name)))
        assert run.stop(name) == 143
        hotkey = re.search(r"dry run, as (\w+)", run.log(name))[1]
        assert hotkey not in live.chain.nonces
        assert not [request for request in live.proxy.seen if hotkey in request.path]
        assert not list(live.folder.glob(f"{name}/cache/dry-run-*"))


def test_nodes_stop_cleanly_and_have_leaked_no_secret(run):
    live = run.live
    reports = [run.report(window) for window in run.windows("validator", "audited")]
    for name in list(run.processes):
        assert run.stop(name) == (0 if name == "trainer" else 143)  # a trainer saves, and returns
        assert "Traceback" not in run.log(name)
        assert not live.minio.objects(live.buckets[name], "leases/")
    files = [path for path in live.folder.rglob("*") if path.is_file() and path.name != ".env"]
    assert not live.leaks(" ".join(path.read_text("latin-1") for path in files))
    assert reports and not live.leaks(" ".join(report.model_dump_json() for report in reports))
    on_chain = " ".join(
        data.decode("latin-1") for data in run.reader.chain.commitments(live.chain.head).values()
    )
    assert live.leaks(on_chain) == list(live.minio.keys["read"])
