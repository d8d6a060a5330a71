"""A miner under revision 2, and on its way there and back."""

import os
import re
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from threading import Event
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from grail.envs.task import Task
from grail.generate.endpoint import Endpoint
from grail.generate.launch import EnginePlan
from grail.generate.server import ServerProcess
from grail.miner.config import MinerConfig
from grail.miner.feedback import Feedback, Sealed, find_losses
from grail.miner.miner import Miner
from grail.miner.prover import ProofJob, run_job
from grail.miner.prover_pool import ProverPool
from grail.miner.rig import Rig
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.node.dry_run import SelfAudit
from grail.protocol.commitment import SealKind
from grail.protocol.errors import SetUpError
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.reports import MinerAudit
from tests.support.engine_server import KEY, EngineServer, attached
from tests.support.models import CPU, write_tiny_model
from tests.support.net import Net
from tests.support.weights import zero_a_block


@pytest.fixture
def second(tmp_path, tiny):
    """A subnet of revision 2, whose miners have no proof worker."""
    return Net(tmp_path, tiny, None, revision=2, group_size=4)


def rigged(net, rig):
    return replace(
        net.miner("miner"), engine=rig.engine, provers=rig.provers, rig=rig, max_groups=2
    )


def is_paid_in_full(net, validator, window, revision):
    report = net.report(validator, window)
    audit = net.audit_of(report, "miner")
    assert report.revision == revision and audit.claimed == 32
    return audit.credit == (audit.work or audit.claimed)


class Machine:
    """GPUs whose servers and provers run in this process, on the CPU."""

    def __init__(self, monkeypatch, stack, gpus):
        self.servers, self.proving, self.may_start = {}, [], Event()
        self.may_start.set()
        memory = SimpleNamespace(total_memory=80e9)
        for name, stand_in in {
            "torch.cuda.device_count": lambda: gpus,
            "torch.cuda.get_device_capability": lambda _: (9, 0),
            "torch.cuda.get_device_properties": lambda _: memory,
            "grail.generate.launch._require_installed": lambda *_: None,
            "grail.miner.rig.ProverPool": lambda devices: ProverPool(devices, self.prover),
        }.items():
            monkeypatch.setattr(name, stand_in)

        def start(process, api, model):
            assert self.may_start.wait(60)
            assert not set(process.options.gpus) & set("".join(self.running))
            server = stack.enter_context(closing(EngineServer("sglang", model.folder)))
            self.servers[process], api.endpoint = server, Endpoint(server.url, KEY)

        monkeypatch.setattr(ServerProcess, "start", start)
        monkeypatch.setattr(ServerProcess, "stop", lambda p: self.servers.pop(p, None))
        monkeypatch.setattr(ServerProcess, "is_alive", property(lambda p: p in self.servers))

    @property
    def running(self):
        return sorted("".join(process.options.gpus) for process in list(self.servers))

    def prover(self, device):
        model = LanguageModel(CPU)
        self.proving.append(device.device)
        return SimpleNamespace(
            run=lambda job: run_job(model, job) if isinstance(job, ProofJob) else [],
            close=lambda: self.proving.remove(device.device),
        )


@pytest.fixture
def machine(monkeypatch, tmp_path):
    with ExitStack() as stack:

        def build(gpus, **settings):
            built, config = Machine(monkeypatch, stack, gpus), MinerConfig(**settings)
            rig = Rig(EnginePlan.of(config, DeviceConfig()), config, tmp_path)
            return built, stack.enter_context(closing(rig))

        yield build


@pytest.mark.slow
def test_the_gpus_follow_the_policy_and_no_window_waits_for_a_server(net, machine, caplog):
    gpus, rig = machine(4, pipeline_proof_gpu="2,3")
    miner, validator = rigged(net, rig), net.validator()

    def mine(window, revision):
        miner.mine(window)
        net.trainer = net.new_trainer(revision=revision)  # for the next window

    def let_start(servers):
        gpus.may_start.set()
        for _ in range(3000):
            if sum(map(rig.engine.is_ready, list(gpus.servers))) == servers:
                break
            time.sleep(0.02)
        gpus.may_start.clear()

    mine(30, 2)
    assert (gpus.running, gpus.proving) == (["01"], ["cuda:2", "cuda:3"])
    assert is_paid_in_full(net, validator, 30, 1) and "no proof pass" not in caplog.text
    gpus.may_start.clear()
    mine(60, 2)
    assert (gpus.running, gpus.proving) == (["01"], []) and is_paid_in_full(net, validator, 60, 2)
    let_start(3)
    mine(90, 2)
    assert gpus.running == ["2", "3"] and is_paid_in_full(net, validator, 90, 2)
    let_start(4)
    mine(120, 1)
    assert rig.engine.replicas == 4 and is_paid_in_full(net, validator, 120, 2)
    miner.mine(150)
    assert (gpus.running, gpus.proving) == (["0", "1"], ["cuda:2", "cuda:3"])
    assert is_paid_in_full(net, validator, 150, 1)
    assert caplog.text.count("GRAIL_PIPELINE_PROOF_GPU are free to generate") == 1


def test_one_gpu_needs_a_setting_only_to_start_under_revision_one(net, machine, caplog):
    with pytest.raises(SetUpError, match="GRAIL_PIPELINE_SHARE_GPU=true"):
        rigged(net, machine(1)[1]).mine(30)
    net.trainer = net.new_trainer(revision=2)
    gpus, rig = machine(1)
    miner = rigged(net, rig)
    miner.mine(60)
    assert [process.options.memory_fraction for process in gpus.servers] == [0.88]
    assert not gpus.proving
    net.trainer = net.new_trainer(revision=1)
    miner.mine(90)
    assert [process.options.memory_fraction for process in gpus.servers] == [0.5]
    assert gpus.proving == ["cuda:0"] and "GPU 0 now also proves" in caplog.text
    assert miner.subnet.own_seal(SealKind.SUBMISSION).window == 90


def test_it_grades_nothing_and_a_dry_run_prices_its_work(second, monkeypatch, capsys):
    monkeypatch.setattr(Task, "grade", Mock(side_effect=AssertionError))
    miner, validator = replace(second.miner("miner"), max_groups=3), second.validator()
    miner.mine(30)
    assert miner.events.read("sealed")[0]["rollouts"] == 12
    SelfAudit(miner.subnet, miner.feed, CPU)(miner.subnet.chain.own_commitment())
    expected = float(re.search(r"expected weight (\S+)", capsys.readouterr().out)[1])
    share = second.audit_of(second.report(validator), "miner").share
    assert expected == pytest.approx(share, rel=1e-3) and share > 0


def test_the_probe_needs_no_worker(second, tiny):
    with closing(EngineServer("sglang", tiny)) as server, closing(attached(server)) as engine:
        server.ignores_seeds = True
        with pytest.raises(SetUpError, match="ignores seeds"):
            replace(second.miner("miner"), engine=engine).mine(30)


def test_what_was_mined_on_a_damaged_cache_is_not_sealed(second, caplog):
    class Unlucky(Miner):
        def prepare(self, window):
            context = super().prepare(window)  # which would find damage that is there already
            zero_a_block(context.checkpoint.folder / "model.safetensors")
            return context

    miner = second.miner("miner", Unlucky)
    miner.mine(30)
    assert miner.subnet.own_seal(SealKind.SUBMISSION) is None and "was damaged" in caplog.text


def test_a_miner_hears_once_of_what_a_validator_found(second, tmp_path, caplog):
    other = write_tiny_model(tmp_path / "other", seed=1)

    class Misconfigured(Miner):
        def prepare(self, window):
            context = super().prepare(window)
            self.engine.load(other)
            return context

    validator = second.validator()
    honest, bad = second.miner("honest"), second.miner("bad", Misconfigured)
    for miner in (honest, bad):
        miner.feedback = Feedback(miner.subnet)
        miner.feedback.poll = Mock()
        miner.mine(30)
        miner.feedback.poll.assert_called()
    second.ledger.advance(63)
    bad.feedback.read()  # before there is a report
    validator.validate(30)
    caplog.clear()
    honest.feedback.read()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    bad.feedback.read()
    bad.feedback.read()
    assert len(re.findall("window 30: we FAILED .draw: .*bfloat16", caplog.text)) == 1
    assert "no weight until window" in caplog.text


def test_each_loss_has_its_remedy(second):
    checkpoint, hotkey = second.feed(second.owner).for_window(30), second.address("miner")
    sealed = Sealed(30, checkpoint.revision, checkpoint.manifest.policy)
    sound = Verdict(group=0, slot=0, outcome=Outcome.ACCEPTED, tokens=10_000)

    def losses(**found):
        miners = [MinerAudit(**{"hotkey": hotkey, "credit": 1} | found)] if found else []
        return "\n".join(find_losses(SimpleNamespace(miners=miners, gated={}), hotkey, sealed))

    assert losses(verdicts=(sound,)) == losses(credit=None) == ""
    assert "GRAIL_MINER_SAFETY_BLOCKS" in losses()
    assert re.search("void.*gone.*read keys", losses(void=Breach(check="seal", detail="gone")))
    assert "read keys" in losses(shortfall=Breach(check="delivery", detail="group 3"))
    rejected = Verdict.rejected(1, 0, Breach(check="prompt", detail="another"))
    assert re.fullmatch("1 of 2 .* rejected .*upgrade grail.*", losses(verdicts=(sound, rejected)))
    drifted = sound.model_copy(update={"margin_sum": 130})  # as fp8's
    assert re.search(r"credit by 0\.2.*quantised", losses(verdicts=(drifted,)))


@pytest.mark.engines
def test_a_miner_on_a_real_sglang_server_crosses_from_revision_one_to_two(tmp_path, smol):
    net = Net(tmp_path, smol, None, gen_max_tokens=8, trainer_max_length=1024)
    python = os.environ["GRAIL_TEST_SGLANG"]
    config = MinerConfig(pipeline_backend="sglang", pipeline_python=python, pipeline_max_running=32)
    with closing(Rig(EnginePlan.of(config, CPU), config, tmp_path)) as rig:
        miner, validator = rigged(net, rig), net.validator()
        miner.mine(30)
        assert len(rig.provers.pids) == 1
        net.trainer = None  # two would not fit a small machine's memory
        net.trainer = net.new_trainer(revision=2)
        assert is_paid_in_full(net, validator, 30, 1)
        miner.mine(60)
        assert not rig.provers.pids and is_paid_in_full(net, validator, 60, 2)
        # As after a restart under revision 2, whose probe has no worker.
        rigged(net, rig).prepare(90)
    assert (tmp_path / "engine-0.log").read_text().count("server_args=") == 1
