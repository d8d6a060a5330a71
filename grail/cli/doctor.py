"""`grail doctor`: every check that the settings allow, each with its remedy."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Literal

from grail.cli import connect
from grail.cli.method import build_method
from grail.cli.node import role_devices
from grail.cli.options import Role
from grail.cli.settings import Settings
from grail.envs.sandbox import require_sandbox
from grail.network.subnet import Subnet
from grail.ops import checks
from grail.protocol.errors import GrailError
from grail.telemetry.logs import printable


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str  # of a failure: its cause and its remedy


def run_doctor(load: Callable[[], Settings], role: Role, offline: bool, as_json: bool) -> bool:
    """Whether no check failed."""
    findings = []
    for finding in _Doctor(load, role, offline).findings():
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8}{finding.check:<14}{printable(finding.detail)}", flush=True)
    healthy = all(finding.status != "failed" for finding in findings)
    if as_json:
        print(json.dumps({"role": role, "ok": healthy, "checks": list(map(asdict, findings))}))
    return healthy


class _Doctor:
    def __init__(self, load: Callable[[], Settings], role: Role, offline: bool) -> None:
        self._load, self._role, self._offline = load, role, offline
        self._passed: set[str] = set()
        self._checkpoint_bytes = 0

    def findings(self) -> Iterator[Finding]:
        role, run, online = self._role, self._run, self._online
        yield run("settings", self._check_settings)
        if "_settings" not in vars(self):
            return  # they did not even load
        settings = self._settings
        yield run("gpu", lambda: checks.devices(role_devices(settings, role)))
        if role == "miner":
            yield run("engine", self._check_engine)
        yield run("wallet", lambda: connect.open_wallet(settings).address)
        yield run("bucket", self._check_bucket)
        yield run("sandbox", self._check_sandbox)
        yield online("chain", lambda: checks.chain(self._reader), "settings")
        yield online("clock", lambda: checks.clock(self._reader), "chain")
        yield online("beacon", lambda: checks.beacon(self._reader), "chain")
        yield online("checkpoint", self._check_checkpoint, "chain")
        yield online("registration", lambda: checks.registration(self._us), "chain", "wallet")
        if role == "validator":
            yield online("permit", lambda: checks.permit(self._us), "registration")
        yield online("keys", lambda: checks.bucket_keys(self._node), "settings", "wallet", "bucket")
        yield online("record", lambda: checks.record(self._node, role), "registration", "keys")
        yield run("disk", lambda: checks.disk(settings.cache_dir, role, self._checkpoint_bytes))

    def _run(self, name: str, check: Callable[[], str]) -> Finding:
        try:
            detail = check()
        except GrailError as error:
            return Finding(name, "failed", str(error))
        self._passed.add(name)
        return Finding(name, "ok", detail)

    def _online(self, name: str, check: Callable[[], str], *needs: str) -> Finding:
        if self._offline:
            return Finding(name, "skipped", "needs the network")
        if missing := [need for need in needs if need not in self._passed]:
            return Finding(name, "skipped", f"needs {' and '.join(missing)}")
        return self._run(name, check)

    @cached_property
    def _settings(self) -> Settings:
        return self._load()

    @cached_property
    def _reader(self) -> Subnet:
        """Needs no wallet and no bucket, so that their faults hide no others."""
        return connect.connect_reader(self._settings)

    @cached_property
    def _us(self) -> Subnet:
        return replace(self._reader, hotkey=connect.open_wallet(self._settings))

    @cached_property
    def _node(self) -> Subnet:
        return connect.connect(self._settings)

    def _check_settings(self) -> str:
        settings = self._settings
        connect.require_network(settings)
        if self._role == "trainer":
            from grail.cli.recipe import build_recipe

            build_recipe(settings)
            build_method(settings)
        if settings.local_dir:
            return f"the local network in {settings.local_dir}"
        where = "BT_CHAIN_ENDPOINT" if settings.chain_endpoint else settings.network
        return f"subnet {settings.netuid} on {where}"

    def _check_engine(self) -> str:
        from grail.cli.engines import EnginePlan

        plan = EnginePlan.of(self._settings)
        if plan.layout is None:
            return f"{plan.name} on the CPU"
        return f"{plan.name} on GPUs {plan.layout.servers}, proofs on {plan.layout.provers}"

    def _check_bucket(self) -> str:
        if self._settings.local_dir:
            return "a local network has its own"
        return connect.read_credentials(self._settings).account

    def _check_sandbox(self) -> str:
        require_sandbox()
        return "it can run generated code"

    def _check_checkpoint(self) -> str:
        feed = connect.open_feed(self._settings, self._reader)
        found, self._checkpoint_bytes = checks.checkpoint(self._reader, feed, self._role)
        return found
