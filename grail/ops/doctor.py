"""Runs every check of a role's set-up that its settings allow, each with its remedy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from grail.checkpoint.feed import NoCheckpointError
from grail.envs.registry import require_gradable
from grail.envs.sandbox import require_sandbox
from grail.generate.config import EngineConfig
from grail.model.device import require_devices
from grail.network.subnet import Subnet
from grail.node import checks, connect
from grail.node.config import NodeConfig, Role
from grail.protocol.errors import ConfigError, GrailError, OutageError
from grail.rl.config import TrainConfig
from grail.trainer.config import RunConfig
from grail.validator.config import ValidatorConfig


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str  # of a failure: its cause and its remedy


@dataclass
class Doctor:
    """Checks one role. Of the configs after `node`, it reads only that role's."""

    role: Role
    offline: bool
    node: NodeConfig
    engine: EngineConfig
    validator: ValidatorConfig
    run: RunConfig
    train: TrainConfig
    _passed: set[str] = field(default_factory=set, init=False)
    _checkpoint_bytes: int = field(default=0, init=False)

    def findings(self) -> Iterator[Finding]:
        """Run the checks in turn. One that needs another which failed is skipped."""
        role, config, check, online = self.role, self.node, self._check, self._check_online
        yield check("settings", self._settings)
        yield check("gpu", self._devices)
        if role == "miner":
            yield check("engine", self._engine)
        yield check("wallet", lambda: connect.open_wallet(config).address)
        yield check("bucket", self._bucket)
        yield check("sandbox", self._sandbox)
        yield online("chain", lambda: checks.chain(self._reader), "settings")
        yield online("clock", lambda: checks.clock(self._reader), "chain")
        yield online("beacon", self._beacon, "chain")
        yield online("checkpoint", self._checkpoint, "chain")
        yield online("registration", lambda: checks.registration(self._us), "chain", "wallet")
        if role == "validator":
            yield online("permit", lambda: checks.permit(self._us), "registration")
        yield online(
            "keys", lambda: checks.bucket_keys(self._writer), "settings", "wallet", "bucket"
        )
        yield online("record", lambda: checks.record(self._writer, role), "registration", "keys")
        yield check("disk", lambda: checks.disk(config.cache_dir, role, self._checkpoint_bytes))

    def _check(self, name: str, check: Callable[[], str]) -> Finding:
        try:
            detail = check()
        except GrailError as error:
            return Finding(name, "failed", str(error))
        self._passed.add(name)
        return Finding(name, "ok", detail)

    def _check_online(self, name: str, check: Callable[[], str], *needs: str) -> Finding:
        if self.offline:
            return Finding(name, "skipped", "needs the network")
        if missing := [need for need in needs if need not in self._passed]:
            return Finding(name, "skipped", f"needs {' and '.join(missing)}")
        return self._check(name, check)

    @cached_property
    def _reader(self) -> Subnet:
        """The network without a wallet or a bucket, so that their faults hide no others."""
        return connect.connect_reader(self.node)

    @cached_property
    def _us(self) -> Subnet:
        return replace(self._reader, hotkey=connect.open_wallet(self.node))

    @cached_property
    def _writer(self) -> Subnet:
        return connect.connect(self.node)

    def _settings(self) -> str:
        config = self.node
        connect.require_network(config)
        if self.role == "trainer":
            from grail.trainer.run import Run

            Run.of(self.run).require_publishable()
            self.train.check()
        if config.local_dir:
            return f"the local network in {config.local_dir}"
        where = "BT_CHAIN_ENDPOINT" if config.chain_endpoint else config.network
        return f"subnet {config.netuid} on {where}"

    def _devices(self) -> str:
        others = self.validator.validator_devices if self.role == "validator" else ()
        require_devices(names := [self.node.device, *others])
        if set(names) == {"cpu"}:
            return "cpu, as asked for"
        import torch

        return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))

    def _engine(self) -> str:
        from grail.generate.launch import EnginePlan

        plan = EnginePlan.of(self.engine, self.node)
        if plan.layout is None:
            return f"{plan.name} on the CPU"
        return f"{plan.name} on GPUs {plan.layout.servers}, proofs on {plan.layout.provers}"

    def _bucket(self) -> str:
        if self.node.local_dir:
            return "a local network has its own"
        return connect.read_credentials(self.node).account

    def _sandbox(self) -> str:
        require_sandbox()
        return "it can run generated code"

    def _beacon(self) -> str:
        subnet = self._reader
        if not subnet.constants.uses_beacon:
            return "not used, as asked for"
        block = subnet.chain.wait_for(subnet.chain.finalized())
        subnet.pulse(block.timestamp)
        return f"verified the round of block {block.number}"

    def _checkpoint(self) -> str:
        """Check the newest checkpoint by its manifest alone, and note its size."""
        subnet, preset = self._reader, self._reader.constants.preset
        feed = connect.open_feed(self.node, subnet)
        try:
            manifest = next(iter(feed.as_of(subnet.chain.finalized()))).manifest
        except NoCheckpointError as error:
            if self.role == "trainer":
                return "none yet"
            raise ConfigError(f"{error}: wait for one, or set GRAIL_TRAINER_HOTKEY") from None
        except OutageError as error:
            raise OutageError(f"{error}: check R2_ENDPOINT_URL, or tell the trainer") from None
        if manifest.preset != preset:
            raise ConfigError(
                f"the trainer runs preset {manifest.preset}, and this node {preset}: "
                "match GRAIL_PRESET and --no-drand to the trainer's"
            )
        for env in manifest.policy.envs:
            require_gradable(env)
        self._checkpoint_bytes = manifest.size
        envs = ", ".join(env.id for env in manifest.policy.envs)
        return f"step {manifest.step} on {envs}, {manifest.size / 1e6:,.1f} MB"
