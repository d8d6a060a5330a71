"""The real miner on this device under each revision, with a real audit of what it seals."""

import os
import shutil
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from grail.bench.stand_in import StandInNetwork
from grail.bench.timing import Figures
from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.generate.launch import EnginePlan
from grail.miner.config import MinerConfig
from grail.miner.miner import Miner
from grail.miner.rig import Rig
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.revision import Tally
from grail.runtime import loop
from grail.telemetry.events import Events
from grail.trainer.run import Run
from grail.validator.audit import Audit
from grail.verifier import Verifier
from grail.window import WindowContext

_WINDOW = MAINNET.window_blocks


@dataclass(frozen=True)
class MineBench:
    """Mines one window of so many groups, on a chain whose time stands still."""

    scratch: Path
    model: Path
    config: MinerConfig
    device: DeviceConfig
    groups: int

    def measure(self, baseline: Run, ours: Run, repeats: int) -> Figures:
        """Let the two runs take turns, and compare their accepted tokens a second.

        On a CPU the baseline has an engine and a prover, so it gets the better of two ways to
        share the cores: each process has all the threads, or half of them.
        """
        most = self.device.threads or torch.get_num_threads()
        is_cpu = self.device.device == "cpu"
        choices = sorted({most, max(1, most // 2)} if is_cpu else {most})
        turns = [(baseline, threads) for threads in choices] + [(ours, most)]
        rounds = [[self._rate(*turn) for turn in turns] for _ in range(repeats)]
        *baselines, rate = (median(rates) for rates in zip(*rounds, strict=True))
        best, threads = max(zip(baselines, choices, strict=True))
        return {
            "ratio": rate / best if best else None,
            "tokens_per_second": rate,
            "baseline_tokens_per_second": best,
            "threads": most,
            "baseline_threads": threads,
        }

    def _rate(self, run: Run, threads: int) -> float:
        """Time a window from its loaded checkpoint to its seal. The audit is not timed."""
        folder, device = self.scratch / "turn", self.device.model_copy(update={"threads": threads})
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        network = StandInNetwork(folder, run, others=1, model=self.model)
        subnet, events = network.connect(network.others[0]), Events(folder)
        network.ledger.advance(_WINDOW)
        plan = EnginePlan.of(self.config, device)
        plan.require_provable()
        loop.run(loop.in_compute_thread(device.activate))  # the embedded engine's own thread
        with closing(CheckpointCache(folder / "cache")) as cache:
            feed, safety = CheckpointFeed(subnet, cache), self.config.miner_safety_blocks
            with closing(Rig(plan, self.config, folder)) as rig:
                miner = Miner(
                    subnet, feed, rig.engine, rig.provers, events, safety, self.groups, rig
                )
                context = miner.prepare(_WINDOW)
                os.sync()  # or writing the checkpoint out would be timed
                began = time.perf_counter()
                miner.mine(_WINDOW)
                seconds = time.perf_counter() - began
            if not events.read("sealed"):
                raise ConfigError("the miner sealed nothing: see its errors above")
            network.ledger.advance(_WINDOW + MAINNET.audit_offset)
            tokens: int = events.read("mined")[0]["tokens"]
            return tokens * _paid_share(subnet, context, plan.audit_device) / seconds


def _paid_share(subnet: Subnet, context: WindowContext, device: DeviceConfig) -> float:
    """Return the share of the sealed work that a validator's audit credits."""
    verifier = Verifier.load(LanguageModel(device), context)
    records, challenge = subnet.sealed_miners(_WINDOW), subnet.challenge_randomness(_WINDOW)
    [audit] = Audit(subnet, context, records, [verifier], challenge).run()
    if not audit.credit or context.find_failure(audit.verdicts, Tally()):
        return 0
    return context.revision.window_credit(1, audit.verdicts, context.policy) or 0
