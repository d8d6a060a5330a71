"""The real miner against simulated GPUs, on a chain with a fast clock."""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, linear_regression
from subprocess import PIPE

import numpy as np

from grail.bench.simulated_engine import (
    MAX_RUNNING,
    MEAN_TOKENS,
    UPDATE_SECONDS,
    Batcher,
    length_of,
)
from grail.bench.stand_in import StandInNetwork
from grail.bench.timing import Figures
from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.generate.endpoint import Endpoint
from grail.generate.layout import Footprint, Layout, servers_of, split_layout
from grail.generate.rollouts import GroupRequest
from grail.generate.server_api import SGLang
from grail.generate.server_engine import ServerEngine
from grail.miner.miner import Miner
from grail.miner.prover import ProofJob, ProofResult
from grail.miner.prover_pool import ProverPool
from grail.model.device import DeviceConfig
from grail.network.chain import Block
from grail.network.local.chain import LocalChain
from grail.proof import proof_for
from grail.proof.v6 import sketch_size
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Evidence, Group
from grail.protocol.policy import Policy
from grail.protocol.seeds import Assignment
from grail.runtime.isolation import allow_many_files
from grail.runtime.process import Child, python_module
from grail.runtime.threads import in_background
from grail.telemetry.events import Events
from grail.trainer.run import Run
from grail.window import WindowContext

_GPUS = 8
_GPU_BYTES = 0.88 * 80e9  # that a server may use
_SHAPE = {  # Qwen2.5-7B's
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
COST_LENGTH = 1800
_WEIGHT_BYTES = 15_230_000_000
_WINDOW_SECONDS = MAINNET.window_blocks * MAINNET.block_seconds
_STEADY_SECONDS = (60, 240)  # into a window: groups are finishing, and the engine is not draining
_FINALITY_BLOCKS = 2
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class _TimedProver:
    """A prover that only takes time."""

    rollouts_per_second: float
    load_seconds: float

    @property
    def pid(self) -> int:
        return os.getpid()

    def run(self, job: ProofJob | Path) -> list[ProofResult]:
        if isinstance(job, Path):
            time.sleep(self.load_seconds)
            return []
        lengths = [len(call.completion) for call in job.calls]
        tokens = len(job.calls[0].prompt) + sum(lengths)
        time.sleep(tokens / MEAN_TOKENS / self.rollouts_per_second)
        return [
            ProofResult(Evidence(np.zeros(n, np.float32), bytes(sketch_size(n)))) for n in lengths
        ]

    def close(self) -> None:
        pass


class _LaggingChain(LocalChain):
    """Finality trails the head, and a write returns when it is final, as on the real chain."""

    def finalized(self) -> int:
        return self.head() - _FINALITY_BLOCKS

    def wait_for(self, number: int) -> Block:
        while self.finalized() < number:
            time.sleep(_POLL_SECONDS)
        return super().wait_for(number)

    def commit(self, data: bytes) -> int:
        return self.wait_for(super().commit(data)).number


class _FastNetwork(StandInNetwork):
    """A chain on a fast clock, and a trainer that publishes every window."""

    def __init__(self, folder: Path, run: Run, speed: float) -> None:
        super().__init__(folder, run, others=1)
        chain = _LaggingChain(self.ledger, self.others[0].address)
        chain.block_seconds = MAINNET.block_seconds / speed
        self.subnet = replace(self.connect(self.others[0]), chain=chain)

    def make_blocks(self, last: int) -> None:
        """Make each block when it is due, up to this one."""
        began, first = time.monotonic(), self.ledger.head()
        for block in range(first + 1, last + 1):
            due = began + (block - first) * self.subnet.chain.block_seconds
            time.sleep(max(0, due - time.monotonic()))
            self.ledger.advance(block)
            if block % MAINNET.window_blocks == 10:
                self.publish()


class _TimedMiner(Miner):
    """A miner that notes when each group was written."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.written: dict[Assignment, dict[int, float]] = {}
        self.busy_seconds: dict[Assignment, float] = {}  # until the last group started

    def requests(self, context: WindowContext) -> Iterator[GroupRequest]:
        began, assignment = time.monotonic(), self.assignment(context)
        for request in super().requests(context):
            self.busy_seconds[assignment] = time.monotonic() - began
            yield request

    def groups(self, context: WindowContext) -> Generator[Group]:
        times = self.written[self.assignment(context)] = {}
        for group in super().groups(context):
            yield group
            times[group.number] = time.monotonic()


def measure_pipeline(
    scratch: Path,
    run: Run,
    rate: float,
    prove_rate: float,
    speed: float,
    windows: int,
    safety_blocks: int,
) -> Figures:
    """Mine simulated windows, and compare the output with what the engine makes on its own.

    Time runs `speed` times too fast, so the parent handles that many times the rollouts.
    """
    network, step = _FastNetwork(scratch, run, speed), MAINNET.window_blocks
    subnet = network.subnet
    feed = CheckpointFeed(subnet, CheckpointCache(scratch / "cache"))
    network.ledger.advance(step - 5)
    layout = _layout(feed.for_window(step).manifest.policy)
    sizes, nowhere = [*map(len, layout.servers)], [DeviceConfig(device="cpu")] * len(layout.provers)
    command = python_module("grail.bench.simulated_engine", *map(str, (rate, speed, *sizes)))
    allow_many_files()

    def prover(_: DeviceConfig) -> _TimedProver:
        return _TimedProver(prove_rate * speed / len(nowhere), UPDATE_SECONDS / speed)

    with Child(command, stdout=PIPE) as server, closing(ProverPool(nowhere, prover)) as provers:
        ports = map(int, server.stdout.readline().split() if server.stdout else ())
        apis = [SGLang(Endpoint(f"http://127.0.0.1:{port}")) for port in ports]
        engine = ServerEngine([(api, None) for api in apis], MAX_RUNNING)
        engine.needs_probe = False  # there is no model to replay on
        miner = _TimedMiner(subnet, feed, engine, provers, Events(scratch), safety_blocks)

        blocks = in_background(lambda: network.make_blocks((windows + 2) * step + 3))
        began = time.process_time()
        with closing(engine):
            for number in range(1, windows + 2):
                miner.mine(number * step, overlap=True)
            miner.await_seal()
        busy = time.process_time() - began
        blocks.result()

    credited, alone, ratios, tokens = [], [], [], 0
    for assignment, written in list(miner.written.items())[1:]:  # the first measures the drain
        record = subnet.sealed_miners(assignment.window).get(assignment.hotkey)
        credited.append(MAINNET.group_size * record.sealed_groups if record else 0)
        places = (divmod(n, MAINNET.group_size) for n in range(credited[-1]))
        tokens += sum(length_of(assignment.episode_seed(*place)) for place in places)
        rollouts, finished = _engines_alone(assignment, [Batcher(rate, gpus) for gpus in sizes])
        alone.append(rollouts)
        early, late = _STEADY_SECONDS
        steady = [number for number in written if early < finished[number] < late]
        if len(steady) > 1 and miner.busy_seconds[assignment] * speed > late:
            fit = linear_regression([finished[n] for n in steady], [written[n] for n in steady])
            ratios.append(1 / (fit.slope * speed))
    rollouts = MAINNET.group_size * sum(map(len, miner.written.values()))
    return {
        "ratio": fmean(ratios) if ratios else None,
        "window_ratio": sum(credited) / sum(alone) if alone else None,
        "tokens_per_window": round(tokens / windows),
        "rollouts_per_window": round(sum(credited) / windows),
        "baseline_rollouts_per_window": round(sum(alone) / windows),
        "credited": " ".join(map(str, credited)),
        "servers": len(sizes),
        "speed": speed,
        "parent_rollouts_per_cpu_second": rollouts / busy,
    }


def _layout(policy: Policy) -> Layout:
    """Lay the simulated GPUs out as a miner would."""
    if proof_for(policy, None).has_claims:
        return split_layout(_GPUS, (), None, ())
    model = Footprint(_SHAPE, _WEIGHT_BYTES, policy.context_length, MAINNET.group_size)
    return Layout(servers_of(range(_GPUS), model.server_size(_GPUS, _GPU_BYTES)), ())


def _engines_alone(assignment: Assignment, servers: list[Batcher]) -> tuple[int, dict[int, float]]:
    """With the same groups all queued at once: rollouts done in a window, and each group's time."""
    plenty = len(servers) * int(2 * servers[0].rate * _WINDOW_SECONDS + 2 * MAX_RUNNING)
    group_of = {}
    for number in range(plenty // MAINNET.group_size):
        for slot in range(MAINNET.group_size):
            group_of[seed := assignment.episode_seed(number, slot)] = number
            servers[number % len(servers)].add(seed)
    in_time = [each for server in servers for each in server.advance(_WINDOW_SECONDS)]
    later = [each for server in servers for each in server.advance(float("inf"))]
    return len(in_time), {group_of[seed]: when for seed, when in in_time + later}
