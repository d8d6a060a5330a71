"""The real collector on a local network, under mainnet's constants, with a coin for a model."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from grail.bench.stand_in import StandInNetwork
from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.cli.settings import LocalnetSettings
from grail.envs.base import Grade
from grail.model.head import LogitTransform
from grail.model.language_model import LanguageModel
from grail.proof.v6 import make_sketch
from grail.protocol.constants import MAINNET
from grail.protocol.draw import draw_position, token_noise
from grail.protocol.episode import Call, Episode, Evidence, Group
from grail.reports import MinerAudit, Report, publish_report
from grail.rl.distributed import WorkerGroup
from grail.rl.limits import Limits
from grail.rl.state import Progress
from grail.rl.trainer import Trainer
from grail.submissions.proved import ProvedManifest
from grail.submissions.writer import SubmissionWriter
from grail.telemetry.events import Events
from grail.trainer.collector import Collector
from grail.trainer.run import Run
from grail.window import WindowContext
from tests.support.models import CPU
from tests.support.net import ImpatientChain

LENGTH, SLOTS, CAP = 32, range(MAINNET.group_size), MAINNET.group_cap
STOP, OTHER, WORD = range(3)
STATE = torch.arange(1.0, 33.0)
EVIDENCE = Evidence(
    np.full(LENGTH, math.log(0.5), np.float32), make_sketch(STATE.expand(LENGTH, -1))
)


class Coin(LanguageModel):
    """Gives two words even odds, so that the seed's noise alone is the draw."""

    head = torch.tensor([[-0.1], [0], [0], *[[-0.1]] * 13]) * torch.ones(len(STATE))
    context_length = 2**20
    logit_transform = LogitTransform()
    passes = 0

    def load(self, folder):
        pass

    def holds(self, folder):
        return True

    def hidden_states(self, input_ids, position_ids, attend, features=None):
        self.passes += 1
        return STATE.expand(*input_ids.shape, -1)


def first_word_wins(env, problem, text):
    return Grade(float(text.startswith("word")), text.startswith("word"))


# What miners send. `lead` is by how much WORD wins each draw, as [slot, token].


def honest(lead):
    return lead > 0


def strained(lead):
    """Takes near-ties that give a mean margin of six times the limit, and no token over its own."""
    return (lead > 0) != (lead.abs() < 0.32)


def worst_fork(lead):
    """Gives up the reward whenever the draw that decides it is a near-tie at temperature 0.25."""
    return lead > torch.tensor([2.0] + [0] * (LENGTH - 1))


def sampled(context, assignment, number, choose):
    prompt = context.task.assigned_prompt(assignment, number)
    seeds = torch.tensor([assignment.episode_seed(number, slot) for slot in SLOTS])
    positions = draw_position(len(prompt.tokens), 0) + torch.arange(LENGTH)
    noise = token_noise(seeds.repeat_interleave(LENGTH), positions.repeat(16), 3, "sglang")
    words = choose((noise[:, WORD] - noise[:, OTHER]).view(16, LENGTH)).numpy()
    episodes = (
        Episode((Call(prompt.tokens, (OTHER + row).astype(np.int32)),), float(row[0]), EVIDENCE)
        for row in words
    )
    return Group(number, tuple(episodes))


def one_token(prompt, number=0):
    call, evidence = Call(prompt, np.array([STOP], np.int32)), Evidence(np.zeros(1), b"0")
    return Group(number, (Episode((call,), 0.0, evidence, bytes(64)),) * 16)


class World:
    def __init__(self, folder, miners, size=8, temperature=1, **settings):
        settings = LocalnetSettings(
            train_model_id="coin",
            gen_max_tokens=LENGTH,
            gen_temperature=temperature,
            trainer_groups_per_step=size,
            trainer_eval_windows=0,
            **settings,
        )
        run = Run.of(settings)
        network = StandInNetwork(folder, run, 1 + miners)
        self.ledger, self.events = network.ledger, Events(folder)
        self.validator, *self.miners = (
            replace(network.connect(key), chain=ImpatientChain(self.ledger, key.address))
            for key in network.others
        )
        self.ledger.register(1, self.validator.hotkey.address, stake=1, permit=True)
        self.validator.commit(None)
        self.numbers = {miner.hotkey.address: n for n, miner in enumerate(self.miners)}
        self.subnet = network.trainer
        self.feed = CheckpointFeed(self.subnet, CheckpointCache(folder / "cache"))
        self.begin(30)
        trainer = Trainer(WorkerGroup(CPU), settings, Limits(), folder, self.events)
        run_id = self.context.policy.run_id
        trainer.progress = Progress(run_id=run_id, strategy="ddp", ranks=1, kl_coef=0)
        self.collector = Collector(self.subnet, self.feed, run, trainer)
        self.model = self.collector._sampler = Coin(CPU)

    def begin(self, window):
        self.ledger.advance(window)
        self.context = WindowContext.open(self.subnet, self.feed, window)

    def seal(self, miner, groups, choose=honest, change=lambda group: group, junk=None):
        subnet = self.miners[miner]
        writer = SubmissionWriter(subnet.store, subnet.hotkey, self.context, "sglang")
        for number in range(groups):
            if junk:
                writer.add_encoded(number, junk)
            else:
                writer.add(change(sampled(self.context, writer.assignment, number, choose)))
        subnet.commit(writer.finish())

    def flood(self, miner):
        """Seal the cap in flat, unsigned groups of one token."""
        self.seal(
            miner, CAP, junk=ProvedManifest.encode_group(one_token(np.array([WORD], np.int32)))
        )

    def credit(self, groups, work=16):
        """Report that the miners earned this many groups in the window before."""
        audits = tuple(
            MinerAudit(hotkey=self.miners[miner].hotkey.address, credit=float(work * count))
            for miner, count in groups.items()
        )
        fields = {"revision": 1, "checkpoint": "0" * 64, "challenge": "0" * 64, "weights": {}}
        if market := self.context.policy.market:
            fields |= {"format": 2, "revision": 2, "market": market}
        hotkey, window = self.validator.hotkey.address, self.context.window - 30
        report = Report(hotkey=hotkey, window=window, miners=audits, gated={}, **fields)
        publish_report(self.validator, report)

    def hide(self, miner):
        """Take a miner's parts away, and return what puts them back."""
        store = self.miners[miner].store
        parts = {key: store.read(key, 2**30) for key in store.keys("submissions/") if "part" in key}
        for key in parts:
            store.delete(key)
        return lambda: [store.write(*part) for part in parts.items()]

    def collect(self):
        self.ledger.advance(self.context.window + MAINNET.seal_offset)
        self.collected = self.collector.collect(self.context.window)
        return Counter(self.numbers[entry.hotkey] for entry in self.collected.groups)
