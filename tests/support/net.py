"""The real roles on a real local network, in one process, stepped by the test."""

from concurrent.futures import Future
from dataclasses import replace

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.cli.settings import LocalnetSettings
from grail.generate.torch_engine import TorchEngine
from grail.miner.miner import Miner
from grail.model.language_model import LanguageModel
from grail.network.local.chain import Ledger, LocalChain
from grail.network.local.network import LEDGER_FILE, connect_local
from grail.network.wallet import write_hotkey
from grail.protocol.constants import LOCAL
from grail.protocol.hashing import tagged_hash
from grail.reports import read_report
from grail.runtime.loop import settle
from grail.telemetry.events import Events
from grail.validator.history import History
from grail.validator.validator import Validator
from tests.support.models import CPU
from tests.support.training import start_trainer


class ImpatientChain(LocalChain):
    """Makes the block that it would have waited for."""

    def wait_for(self, number):
        self._ledger.advance(number)
        return super().wait_for(number)


class Net:
    def __init__(self, folder, model, provers, device=CPU, **settings):
        self.folder, self.provers, self.device = folder, provers, device
        self.settings = LocalnetSettings(train_model_id=str(model), **settings)
        self.uids = {}
        self.ledger = Ledger.create(folder / LEDGER_FILE, b"test", owner=self.address("trainer"))
        self.owner = self.subnet("trainer")
        self.trainer = self.new_trainer()
        self.ledger.advance(30)

    def hotkey(self, name):
        return write_hotkey(self.folder / "wallets", "test", name, tagged_hash("test-key", name))

    def address(self, name):
        return self.hotkey(name).address

    def subnet(self, name, stake=0):
        """Registers the hotkey on first use, which takes a block."""
        hotkey = self.hotkey(name)
        if name not in self.uids:
            self.uids[name] = len(self.uids)
            self.ledger.register(self.uids[name], hotkey.address, stake=stake, permit=stake > 0)
            self.ledger.advance(self.ledger.head() + 1)
        chain = ImpatientChain(self.ledger, hotkey.address)
        return replace(connect_local(self.folder, hotkey), chain=chain)

    def feed(self, subnet):
        return CheckpointFeed(subnet, CheckpointCache(self.folder / "cache"))

    def state(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def new_trainer(self, limits=None, workers=None, **changes):
        """A trainer that has published, under our settings with these changes."""
        settings = self.settings.model_copy(update=changes)
        feed, state = self.feed(self.owner), self.state("trainer")
        trainer = start_trainer(self.owner, feed, settings, self.device, state, limits, workers)
        trainer.publish()
        trainer.publisher.wait()
        return trainer

    def train(self, window):
        self.trainer.train(window)
        self.trainer.publisher.wait()

    def miner(self, name, kind=Miner):
        subnet, engine = self.subnet(name), TorchEngine(LanguageModel(self.device), batch_groups=4)
        events = Events(self.state(name))
        return kind(subnet, self.feed(subnet), engine, self.provers, events, 3, max_groups=4)

    def validator(self, name="validator", stake=1):
        subnet, state = self.subnet(name, stake), self.state(name)
        subnet.commit(None)
        history = History(state / "history.sqlite", LOCAL)
        return Validator(
            subnet, self.feed(subnet), [LanguageModel(self.device)], history, Events(state)
        )

    def honest_work(self, name, window=30):
        """A miner, its window's context, and its proved but unsigned groups."""
        miner = self.miner(name)
        context = miner.prepare(window)
        return miner, context, sorted(miner.groups(context), key=lambda group: group.number)

    def submit(self, miner, context, groups):
        writer = miner.writer(context)
        for group in groups:
            writer.add(group)
        miner.seal(context, writer)

    def report(self, validator, window=30):
        """Audit the window, and read back the published report."""
        validator.validate(window)
        return read_report(validator.subnet.store, validator.subnet.hotkey.address, window)

    def audit_of(self, report, name):
        [audit] = [audit for audit in report.miners if audit.hotkey == self.address(name)]
        return audit


def set_lateness(monkeypatch, was_late):
    """Decide whether miners' data counts as having kept the audit waiting, which is else a race.

    A miner whose data did is verified even out of time.
    """

    def at_once(work):
        settle(work, future := Future())
        future.done = lambda: not was_late
        return future

    monkeypatch.setattr("grail.validator.audit.in_background", at_once)


def changed(episode, **changes):
    """The episode with other fields, be they its own, its call's or its evidence's."""
    call = {name: changes.pop(name) for name in ("prompt", "completion") if name in changes}
    evidence = {name: changes.pop(name) for name in ("logprobs", "sketch") if name in changes}
    if evidence:
        changes["evidence"] = replace(episode.evidence, **evidence)
    if call:
        changes["calls"] = (replace(episode.call, **call),)
    return replace(episode, **changes)


def with_episode(group, slot, **changes):
    episodes = list(group.episodes)
    episodes[slot] = changed(episodes[slot], **changes)
    return replace(group, episodes=tuple(episodes))
