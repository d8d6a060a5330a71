"""`doctor`'s check of memory: each process of a role, planned against its device."""

import json
from collections.abc import Callable, Iterator, Sequence

from grail.checkpoint.manifest import Lineage
from grail.generate.config import EngineConfig
from grail.generate.launch import EnginePlan
from grail.memory.plan import Need
from grail.memory.roles import Training, engine_need, scorer_need
from grail.memory.sizes import Shape, Work
from grail.model.device import DeviceConfig, FreeMemory, every_device
from grail.model.files import CONFIG_FILE, resolve_model
from grail.node.config import Role
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.policy import Policy
from grail.rl.config import TrainConfig
from grail.rl.trainer import rank_count
from grail.trainer.config import RunConfig
from grail.validator.config import ValidatorConfig

_MAX_CONFIG_BYTES = 1 << 20

_Placed = tuple[Need, Sequence[str]]  # and the devices that each have one such process


def check_memory(
    role: Role,
    device: DeviceConfig,
    engine: EngineConfig,
    validator: ValidatorConfig,
    run: RunConfig,
    train: TrainConfig,
    announced: Callable[[], Lineage],
) -> str:
    """Say what a role needs and what is free. Raises `ConfigError` if it would be refused.

    `announced` gives the subnet's checkpoints. A trainer that names a model does not ask for them.
    """
    device, names_model = DeviceConfig.of(device), run.train_model_mode in (None, "hf")
    if role == "trainer" and names_model and run.train_model_id:
        shape = Shape.of_folder(resolve_model(run.train_model_id))
        work = Work.within(run.group_size, run.trainer_max_length, run.gen_max_tokens)
        placed = [_trainer(shape, work, device, run, train)]
    else:
        shape, policy = _published(announced())
        if role == "trainer":
            placed = [_trainer(shape, Work.of(policy), device, run, train)]
        elif role == "miner":
            placed = list(_miner(shape, policy, device, engine))
        else:
            own = validator.validator_devices or every_device(device.device)
            placed = [(scorer_need("the validator", shape, device, Work.of(policy)), own)]

    lines, fits = [], True
    for need, names in placed:
        free = min((FreeMemory.of(device.on(n)) for n in names), key=lambda each: each.on_device)
        if need.is_refused(free, device.check_memory):
            raise ConfigError(need.refusal(free))
        lines.append(need.describe(free))
        fits &= need.plan.fits(free)
    return ("" if fits else "warning: ") + ("; ".join(lines) or "its servers plan their own")


def _trainer(
    shape: Shape, work: Work, device: DeviceConfig, run: RunConfig, train: TrainConfig
) -> _Placed:
    ranks, reference = rank_count(train, device), None
    if train.trainer_kl_coef:
        named = train.ref_model_id
        reference = Shape.of_folder(resolve_model(named)) if named else shape
    need = Training(
        shape, device, TrainConfig.of(train), work, ranks, 1, reference, run.evaluated_samples
    ).need
    if device.device == "cpu":
        return need, ["cpu"]
    return need, every_device("cuda")[device.torch_device.index or 0 :][:ranks]


def _miner(
    shape: Shape, policy: Policy, device: DeviceConfig, engine: EngineConfig
) -> Iterator[_Placed]:
    plan, work, proves = EnginePlan.of(engine, device), Work.of(policy), not policy.market
    layout = plan.layout
    if plan.name == "torch":
        shares = bool(proves and layout and layout.shared)
        need = engine_need(shape, device, work, engine.miner_batch_groups, shares)
        yield need, [f"cuda:{layout.generating[0]}" if layout else "cpu"]
    if proves:
        names = [f"cuda:{gpu}" for gpu in layout.provers] if layout else ["cpu"]
        yield scorer_need("a prover", shape, device), names


def _published(lineage: Lineage) -> tuple[Shape, Policy]:
    """Read the newest policy, and its model's config from the last checkpoint that is whole."""
    policy = lineage.read(lineage.newest).manifest.policy
    anchor = next((each for each in lineage if each.manifest.is_anchor), None)
    if anchor is None:
        raise MalformedError("no checkpoint is published in full: tell the trainer")
    try:
        config = json.loads(
            lineage.bucket.read(anchor.link.prefix + CONFIG_FILE, _MAX_CONFIG_BYTES)
        )
        return Shape.of(dict(config)), policy
    except (TypeError, ValueError, RecursionError):
        raise MalformedError(
            f"the checkpoint's {CONFIG_FILE} is damaged: tell the trainer"
        ) from None
