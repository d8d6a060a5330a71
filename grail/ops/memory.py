"""`doctor`'s check of memory: each process of a role, planned against its device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from grail.generate.config import EngineConfig
from grail.generate.launch import EnginePlan
from grail.memory.plan import Need
from grail.memory.roles import Training, engine_need, scorer_need
from grail.memory.sizes import Shape, Work
from grail.model.adapter import Adapter, resolve_base
from grail.model.device import DeviceConfig, FreeMemory, every_device
from grail.model.files import resolve_model
from grail.node.config import Role
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Policy
from grail.rl.config import TrainConfig
from grail.rl.lora import going_on_from
from grail.rl.mesh_shape import MeshShape
from grail.rl.trainer import rank_count
from grail.trainer.config import RunConfig
from grail.validator.batcher import batch_tokens
from grail.validator.config import ValidatorConfig

_Placed = tuple[Need, Sequence[str]]  # and the devices that each have one such process


def check_memory(
    role: Role,
    device: DeviceConfig,
    engine: EngineConfig,
    validator: ValidatorConfig,
    run: RunConfig,
    train: TrainConfig,
    announced: Callable[[], tuple[dict[str, Any], Policy]],
) -> str:
    """Say what a role needs and what is free. Raises `ConfigError` if it would be refused.

    `announced` gives the subnet's model config and policy. A trainer that names a model never asks.
    """
    device, names_model = DeviceConfig.of(device), run.train_model_mode in (None, "hf")
    if role == "trainer" and names_model and run.train_model_id:
        shape = Shape.of_folder(folder := resolve_base(run.train_model_id))
        train = going_on_from(Adapter.find(run.train_model_id), TrainConfig.of(train))
        MeshShape.of(train, rank_count(train, device)).require_fit(folder)
        work = Work.within(run.group_size, run.trainer_max_length, run.gen_max_tokens)
        placed = [_trainer(shape, work, device, run, train)]
    else:
        config, policy = announced()
        shape = Shape.of(config)
        if role == "trainer":
            placed = [_trainer(shape, Work.of(policy), device, run, train)]
        elif role == "miner":
            placed = list(_miner(shape, policy, device, engine))
        else:
            own = validator.devices(device)
            batch = Work.of(policy).cut_to(batch_tokens(own[0].torch_device))
            used = [name for each in own for name in each.spread]
            placed = [(scorer_need("the validator", shape, own[0], batch), used)]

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
        reference = None if train.lora_rank and not named else reference  # the base serves
    teacher = train.teacher_model_id
    need = Training(
        *(shape, device, TrainConfig.of(train), work, ranks, 1, reference, run.evaluated_samples),
        teacher=Shape.of_folder(resolve_model(teacher)) if teacher else None,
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
