"""Runs every check of a role's set-up that its settings allow, each with its remedy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

from pydantic import RootModel

from grail.checkpoint.feed import NoCheckpointError
from grail.checkpoint.manifest import CheckpointManifest, Lineage
from grail.checkpoint.weights import Weights
from grail.envs.registry import require_runnable
from grail.envs.sandbox import require_sandbox
from grail.generate.config import EngineConfig
from grail.model.device import require_devices
from grail.model.files import CONFIG_FILE, resolve_model
from grail.network.live.chain import LiveChain, SubnetLimits
from grail.network.live.rpc import is_public
from grail.network.subnet import Subnet
from grail.node import checks, connect
from grail.node.config import NodeConfig, Role
from grail.node.state import state_folder
from grail.protocol.commitment import Commitment
from grail.protocol.errors import ConfigError, GrailError, MalformedError, OutageError
from grail.protocol.hashing import sha256_hex
from grail.protocol.schema import parse_json
from grail.rl.config import TrainConfig
from grail.runtime.files import expand_home
from grail.trainer.config import RunConfig
from grail.validator.config import ValidatorConfig

if TYPE_CHECKING:
    from grail.trainer.run import Run

_WARNING = "warning: "
_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str  # of a failure: its cause and its remedy. That of a pass may be a warning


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
    _has_checkpoint: bool = field(default=False, init=False)
    _checkpoint_bytes: int = field(default=0, init=False)

    def findings(self) -> Iterator[Finding]:
        """Run the checks in turn. One that needs another which failed is skipped."""
        role, config, check, online = self.role, self.node, self._check, self._check_online
        yield check("settings", self._settings)
        yield check("gpu", self._devices)
        if role == "miner":
            yield check("engine", self._engine)
        if role == "trainer":
            is_here = expand_home(self.run.train_model_id or ".").is_dir()
            yield (self._check_after if is_here else online)("model", self._model, "settings")
        yield check("wallet", lambda: connect.open_wallet(config).address)
        yield check("bucket", self._bucket)
        yield check("sandbox", self._sandbox)
        if is_live := not config.local_dir:
            yield check("endpoint", self._endpoint)
        yield online("chain", lambda: checks.chain(self._reader), "settings")
        yield online("clock", lambda: checks.clock(self._reader), "chain")
        yield online("beacon", self._beacon, "chain")
        yield online("checkpoint", self._checkpoint, "chain")
        if role == "validator":
            yield online("audit", self._audit, "gpu", "checkpoint")
        if role == "miner" and config.device != "cpu":
            yield online("split", self._split, "engine", "checkpoint")
        if is_live:
            yield check("jurisdiction", self._jurisdiction)
        if is_live and role != "validator":
            yield online("quota", self._quota, "chain", "bucket")
        if is_live and role != "miner":
            yield online("weights", lambda: checks.weight_limits(self._limits), "chain")
        yield online("registration", lambda: checks.registration(self._us), "chain", "wallet")
        if role == "validator":
            yield online("permit", lambda: checks.permit(self._us), "registration")
        if role == "trainer":
            yield online("owner", self._owner, "registration")
        yield online(
            "keys", lambda: checks.bucket_keys(self._writer), "settings", "wallet", "bucket"
        )
        yield online("record", lambda: checks.record(self._writer, role), "registration", "keys")
        yield check("disk", self._disk)
        needs = ["gpu", "model" if role == "trainer" else "checkpoint"]
        if role == "miner":
            needs.append("engine")
        is_named = role == "trainer" and "model" in self._passed and self._checkpoint_bytes
        yield (self._check_after if is_named else online)("memory", self._memory, *needs)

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
        return self._check_after(name, check, *needs)

    def _check_after(self, name: str, check: Callable[[], str], *needs: str) -> Finding:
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

    @cached_property
    def _limits(self) -> SubnetLimits:
        return cast(LiveChain, self._reader.chain).limits()  # asked only on the live network

    @cached_property
    def _lineage(self) -> Lineage:
        subnet = self._reader
        return connect.open_feed(self.node, subnet).as_of(subnet.chain.finalized())

    @cached_property
    def _manifest(self) -> CheckpointManifest:
        return next(iter(self._lineage)).manifest

    @cached_property
    def _model_config(self) -> dict[str, Any]:
        """The newest anchor's `config.json`. Deltas have none to read alone, and keep its shape."""
        lineage = self._lineage
        anchors = (each for each in lineage if each.manifest.is_anchor)
        if not (anchor := next(anchors, None)):
            raise OutageError(
                "no anchor that the checkpoint rests on is published: tell the trainer"
            )
        data = lineage.bucket.read(anchor.link.prefix + CONFIG_FILE, _CONFIG_BYTES)
        if sha256_hex(data) != anchor.manifest.files[CONFIG_FILE].sha256:
            raise MalformedError(
                f"{CONFIG_FILE} does not have its manifest's hash: tell the trainer"
            )
        return parse_json(RootModel[dict[str, Any]], data, CONFIG_FILE).root

    @cached_property
    def _run(self) -> "Run":
        from grail.trainer.run import Run

        return Run.of(self.run, offline=self.offline)

    def _settings(self) -> str:
        config = self.node
        connect.require_network(config)
        if self.role == "trainer":
            self._run.require_publishable()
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
        try:
            plan.require_provable()
        except ConfigError as error:
            return f"{_WARNING}{plan.name} can mine revision 2 only. Under revision 1, {error}"
        layout = plan.layout
        return f"{plan.name} on GPUs {layout.servers}, proofs on {layout.provers} under revision 1"

    def _audit(self) -> str:
        """Time a pass of the checkpoint's shape, and hold that against the policy's audit."""
        import torch

        from grail.ops.capacity import audit_advice, audit_rate

        chain, policy = self._reader.chain, self._manifest.policy
        try:
            rate = audit_rate(self.validator.devices(self.node), self._model_config, policy)
        except torch.OutOfMemoryError:
            return f"{_WARNING}not timed, for lack of memory: stop whatever else uses the GPUs"
        miners = len(chain.metagraph(chain.finalized()).neurons)
        advice = audit_advice(rate, policy, self._reader.constants, miners)
        return _WARNING * advice.is_warning + advice.text

    def _split(self) -> str:
        from grail.generate.launch import EnginePlan
        from grail.generate.layout import Footprint
        from grail.ops.capacity import split_advice

        manifest, policy = self._manifest, self._manifest.policy
        if policy.market:
            return "the subnet's revision has no proof pass"
        size = self._reader.constants.group_size
        model = Footprint(self._model_config, manifest.size, policy.context_length, size)
        advice = split_advice(EnginePlan.of(self.engine, self.node), model)
        return _WARNING * advice.is_warning + advice.text

    def _model(self) -> str:
        """Open the model's task and admit the model, as the trainer would."""
        from grail.generate.admission import admit
        from grail.model.adapter import resolve_base
        from grail.rl.lora import going_on_from
        from grail.rl.teacher import resolve_teacher

        run, reference = self._run, self.train.trainer_kl_coef and self.train.ref_model_id
        if not isinstance(run.origin, str):
            return "one of our own checkpoints"
        folder = resolve_base(run.origin)
        going_on_from(run.adapter, self.train)
        if run.named_mix or not self.offline:  # the data may be on the hub
            run.on(folder).policy(folder)
        weights = Weights.open(folder)
        self._checkpoint_bytes = sum(
            2 * t.entry.size // t.entry.width for t in weights.tensors.values()
        )
        gap = admit(folder)
        if reference and not self.offline:
            admit(resolve_model(reference))
        if not self.offline and (teacher := resolve_teacher(self.train, folder, 0)):
            admit(teacher)
        size = f"{self._checkpoint_bytes / 1e6:,.1f} MB"
        return f"{run.origin}, {size}, scored within {gap:.0e} of its own forward pass"

    def _endpoint(self) -> str:
        url = self.node.chain_endpoint
        if is_public(url.get_secret_value()) if url else self.node.network != "local":
            return (
                f"{_WARNING}a public endpoint allows about 1 request a second for all nodes at "
                "this address, and a refusal can cost a seal: set BT_CHAIN_ENDPOINT to your own"
            )
        return "not a public one"

    def _jurisdiction(self) -> str:
        from grail.network.live.store import jurisdiction_of

        url = self.node.r2_endpoint_url
        if not (place := url and jurisdiction_of(url.get_secret_value())):
            return "none"
        found = f"only nodes whose R2_ENDPOINT_URL names jurisdiction {place} can read our bucket"
        if self._has_checkpoint:  # so the trainer's bucket is there too
            return _WARNING + found
        raise ConfigError(
            f"{found}: unless all the subnet's do, make a bucket without one, and unset that"
        )

    def _quota(self) -> str:
        record = Commitment(connect.read_credentials(self.node)).encode()
        return checks.quota(self._reader, self._limits, len(record))

    def _owner(self) -> str:
        """Check that nodes follow this trainer, and that it cannot lose its UID."""
        chain, us = self._reader.chain, self._us.hotkey.address
        graph = chain.metagraph(chain.head())
        if (followed := self.node.trainer_hotkey or graph.owner_hotkey) != us:
            raise ConfigError(
                f"nodes use the checkpoints of {followed}: train with that hotkey, or set "
                f"GRAIL_TRAINER_HOTKEY={us} on every node"
            )
        if us == graph.owner_hotkey or self.node.local_dir:
            return "this hotkey cannot be evicted"
        risk = (
            "a trainer earns nothing, so a full subnet evicts it once its immunity ends, and all "
            "nodes stop: train with the owner's hotkey"
        )
        if len(graph.neurons) >= self._limits.max_uids:
            raise ConfigError(f"all {len(graph.neurons)} UIDs are taken, and {risk}")
        return _WARNING + risk

    def _disk(self) -> str:
        state = None
        if self.role == "trainer":
            address = connect.open_wallet(self.node).address if "wallet" in self._passed else ""
            train = self.train
            keeps_reference = bool(train.trainer_kl_coef) and not train.ref_model_id
            size = checks.trainer_checkpoints(
                bool(train.trainer_save_steps),
                keeps_reference and self.run.train_checkpoint_window is not None,
            )
            state = state_folder(self.node, self.role, address), size
        return checks.disk(self.node.cache_dir, self._checkpoint_bytes, state)

    def _memory(self) -> str:
        from grail.ops.memory import check_memory

        configs = (self.node, self.engine, self.validator, self.run, self.train)
        return check_memory(
            self.role, *configs, lambda: (self._model_config, self._manifest.policy)
        )

    def _bucket(self) -> str:
        if self.node.local_dir:
            return "a local network has its own"
        return connect.read_credentials(self.node).account

    def _sandbox(self) -> str:
        try:
            require_sandbox()
        except GrailError as error:
            if self.role == "trainer" or self.run.revision == 1:
                raise
            return f"{_WARNING}only needed if the check `checkpoint` fails too: {error}"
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
        preset = self._reader.constants.preset
        try:
            manifest = self._manifest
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
            require_runnable(env, grades=self.role == "trainer" or not manifest.policy.market)
        self._has_checkpoint = True
        self._checkpoint_bytes = max(self._checkpoint_bytes, manifest.size)
        envs = ", ".join(env.id for env in manifest.policy.envs)
        return f"step {manifest.step} on {envs}, {manifest.size / 1e6:,.1f} MB"
