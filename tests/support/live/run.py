"""The real commands over the three servers, behind a limiter, while a wall clock makes blocks."""

import os
import signal
import threading
import time

import pytest

from grail.protocol.constants import LOCAL
from grail.reports import read_report
from grail.runtime.process import Child
from grail.telemetry.events import Events
from tests.support.commands import GRAIL
from tests.support.live.node import Limiter

BLOCK_SECONDS = float(os.environ.get("GRAIL_TEST_BLOCK_SECONDS", "0.25"))
SECOND = BLOCK_SECONDS / 12  # of the real chain, on this run's clock
_PATIENCE_SECONDS = max(300, 150 * BLOCK_SECONDS)
_COMMANDS = {"trainer": "train", "miner": "mine", "validator": "validate"}


class Run:
    def __init__(self, live, model):
        self.live, self.processes = live, {}
        timeout = max(1.5, 15 * SECOND)
        quick = {"chain_timeout": timeout, "store_timeout": timeout, "threads": 1}
        policy = {"train_model_id": model, "gen_max_tokens": 16, "gen_temperature": 1}
        live.home("trainer", 0, **quick, **policy, trainer_lr=1e-4)
        live.home("validator", 1, permit=True, **quick)
        live.home("miner", 2, **quick)
        self.reader = live.join("reader")
        live.node.instant, live.chain.lag = False, 2
        live.node.limiter = Limiter(per_second=1 / SECOND, burst=20)
        self._closed = threading.Event()
        threading.Thread(target=self._make_blocks, daemon=True).start()
        for name in _COMMANDS:
            self.start(name)

    def start(self, name, *arguments):
        command = [*GRAIL, "-vv", "--exit-with-stdin", *(arguments or [_COMMANDS[name]])]
        home = self.live.folder / name
        self.processes[name] = Child(command, cwd=home, log=home / "node.log", own_group=True)

    def stop(self, name, how=signal.SIGTERM):
        """The exit status. Without a signal, the node must end by itself."""
        process = self.processes.pop(name)
        try:
            if how:
                process.send_signal(how)
            return process.wait(_PATIENCE_SECONDS)
        finally:
            process.stop()

    def until(self, what, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (result := condition()):
            ended = [name for name, process in self.processes.items() if process.poll() is not None]
            if ended or time.monotonic() > deadline:
                logs = "".join(f"\n{name}:\n{self.log(name)[-3000:]}" for name in self.processes)
                pytest.fail(f"waiting for {what}, with {ended or 'no node'} ended{logs}")
            time.sleep(0.1)
        return result

    def log(self, name):
        return (self.live.folder / name / "node.log").read_text()

    def state(self, name):
        return self.live.folder / name / "state"

    def windows(self, name, event):
        return [record["window"] for record in Events(self.state(name)).read(event)]

    def sealed(self):
        """The windows that the chain shows the miner to have sealed in time."""
        calls = self.live.chain.calls_of(self.live.addresses["miner"], "set_commitment")
        seals = [(n, int(args["info"]["fields"][0]["Raw128"][10:18], 16)) for n, args in calls]
        return [window for block, window in seals if block <= window + LOCAL.seal_offset]

    def report(self, window):
        validator = self.live.addresses["validator"]
        record = self.reader.commitments(self.live.chain.finalized)[validator]
        return read_report(self.reader.store.open(record.credentials), validator, window)

    def audit(self, window, name="miner"):
        audits = {audit.hotkey: audit for audit in self.report(window).miners}
        return audits[self.live.addresses[name]]

    def paid_through(self, window):
        """Wait for a sealed window from this one on, and see that none before it was lost."""
        last = self.until("a seal", lambda: next((w for w in self.sealed() if w >= window), None))
        self.until(f"audit {last}", lambda: max([0, *self.windows("validator", "audited")]) >= last)
        sealed = [window for window in self.sealed() if window <= last]
        for audit in map(self.audit, sealed):
            assert audit.credit == audit.claimed > 0
        return sealed

    def close(self):
        self._closed.set()
        for name in list(self.processes):
            self.stop(name, signal.SIGKILL)

    def _make_blocks(self):
        while not self._closed.wait(BLOCK_SECONDS):
            self.live.chain.make_block()
