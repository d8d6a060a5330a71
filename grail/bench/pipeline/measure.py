"""Mines simulated windows, and compares the output with what the engine makes on its own."""

import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from statistics import fmean, linear_regression

import torch

from grail.bench.pipeline.gpus import MAX_RUNNING, Batcher
from grail.bench.pipeline.server import UPDATE_SECONDS
from grail.bench.pipeline.world import TimedProver, World
from grail.bench.timing import Figures
from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.generate.servers.endpoint import Endpoint
from grail.generate.servers.engine import ServerEngine
from grail.generate.servers.sglang import SGLang
from grail.miner.miner import Miner, Shift
from grail.miner.provers import Provers
from grail.model.device import Placement
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Group
from grail.protocol.seeds import Assignment, rollout_seed
from grail.runtime.threads import in_background
from grail.telemetry.events import Events
from grail.trainer.recipe import Recipe

_PROVERS = 4
_WINDOW_SECONDS = MAINNET.window_blocks * MAINNET.block_seconds
_STEADY_SECONDS = (60, 240)  # into a window: groups are finishing, and the engine is not draining


class _TimedMiner(Miner):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.written: dict[Assignment, dict[int, float]] = {}

    def groups(self, shift: Shift) -> Generator[Group]:
        times = self.written[shift.assignment] = {}
        for group in super().groups(shift):
            yield group
            times[group.number] = time.monotonic()


def measure_pipeline(
    scratch: Path,
    recipe: Recipe,
    rate: float,
    prove_rate: float,
    speed: float,
    windows: int,
    safety_blocks: int,
) -> Figures:
    """Time runs `speed` times too fast, so the parent handles that many times the rollouts."""
    world, step = World(scratch, recipe, speed), MAINNET.window_blocks
    subnet, prover = world.subnet, prove_rate * speed / _PROVERS
    command = [sys.executable, "-P", "-m", "grail.bench.pipeline.server", str(rate), str(speed)]
    nowhere = [Placement(torch.device("cpu"), torch.float32)] * _PROVERS
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        closing(Provers(nowhere, lambda _: TimedProver(prover, UPDATE_SECONDS / speed))) as provers,
    ):
        port = int(server.stdout.readline()) if server.stdout else 0
        engine = ServerEngine([(SGLang(Endpoint(f"http://127.0.0.1:{port}")), None)], MAX_RUNNING)
        engine.needs_probe = False  # there is no model to replay on
        feed = CheckpointFeed(subnet, CheckpointCache(scratch / "cache"))
        miner = _TimedMiner(subnet, feed, engine, provers, Events(scratch), safety_blocks)

        world.ledger.advance(step - 5)
        blocks = in_background(lambda: world.make_blocks((windows + 2) * step + 3))
        began = time.process_time()
        with closing(engine):
            for number in range(1, windows + 2):
                miner.mine(number * step, overlap=True)
            miner.await_seal()
        busy = time.process_time() - began
        blocks.result()

    credited, alone, ratios = [], [], []
    for assignment, written in list(miner.written.items())[1:]:  # the first measures the drain
        record = subnet.sealed_miners(assignment.window).get(assignment.hotkey)
        credited.append(MAINNET.group_size * record.sealed_groups if record else 0)
        rollouts, finished = _engine_alone(assignment, rate)
        alone.append(rollouts)
        early, late = _STEADY_SECONDS
        steady = [number for number in written if early < finished[number] < late]
        if len(steady) > 1:
            fit = linear_regression([finished[n] for n in steady], [written[n] for n in steady])
            ratios.append(1 / (fit.slope * speed))
    rollouts = MAINNET.group_size * sum(map(len, miner.written.values()))
    return {
        "ratio": fmean(ratios) if ratios else None,
        "window_ratio": sum(credited) / sum(alone) if alone else None,
        "rollouts_per_window": round(sum(credited) / windows),
        "baseline_rollouts_per_window": round(sum(alone) / windows),
        "credited": " ".join(map(str, credited)),
        "speed": speed,
        "parent_rollouts_per_cpu_second": rollouts / busy,
    }


def _engine_alone(assignment: Assignment, rate: float) -> tuple[int, dict[int, float]]:
    """With the same groups all queued at once: rollouts done in a window, and each group's time."""
    batcher, group_of = Batcher(rate), {}
    for number in range(int(2 * rate * _WINDOW_SECONDS + 2 * MAX_RUNNING) // MAINNET.group_size):
        for slot in range(MAINNET.group_size):
            group_of[seed := rollout_seed(assignment, number, slot)] = number
            batcher.add(seed)
    in_time = batcher.advance(_WINDOW_SECONDS)
    later = batcher.advance(float("inf"))
    return len(in_time), {group_of[seed]: when for seed, when in in_time + later}
