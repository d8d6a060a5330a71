"""The miner on an inference server."""

import asyncio
import os
import signal
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest

from grail.generate.endpoint import Endpoint
from grail.generate.server import ServerProcess
from grail.generate.server_api import LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.miner.miner import Miner
from grail.miner.prover_pool import ProverPool
from grail.protocol.errors import SetUpError
from tests.support.engine_server import APIS, EngineServer, attached, stand_in_python
from tests.support.models import CPU, loaded, write_tiny_model


@pytest.mark.parametrize("kind", APIS)
@pytest.mark.slow
def test_its_rollouts_are_accepted_across_weight_changes(net, tiny, kind):
    with closing(EngineServer(kind, tiny)) as server, closing(attached(server)) as engine:
        miner, validator = replace(net.miner("miner"), engine=engine), net.validator()
        used = set()
        for window in range(30, 360, 30):
            if len(used) == 3:  # not every window has rewards that differ
                break
            miner.mine(window)
            report = net.report(validator, window)
            assert net.audit_of(report, "miner").credit == 32
            used.add((report.checkpoint, server.version))
            net.train(window)
    assert len(used) == len(dict(used)) == len({version for _, version in used}) >= 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("seeds", "ignores seeds.*Turn speculative decoding off"),
        ("noise", "--engine vllm"),
        ("model", "another tokenizer.*Turn speculative decoding off"),
    ],
)
def test_the_probe_names_the_cause_and_the_miner_exits(net, tiny, tmp_path, fault, message):
    with closing(EngineServer("sglang", tiny)) as server, closing(attached(server)) as engine:
        server.ignores_seeds, server.noise = (
            fault == "seeds",
            "vllm" if fault == "noise" else "sglang",
        )
        if fault == "model":
            server.model = loaded(write_tiny_model(tmp_path / "other", seed=1))
            server.model.load = lambda folder: None
        with pytest.raises(SetUpError, match=f"cannot start.*not the seeded draw.*{message}"):
            replace(net.miner("miner"), engine=engine).mine(30)


@pytest.mark.slow
def test_killing_the_engine_and_a_proof_worker_mid_window_loses_nothing(net, tmp_path):
    killed = []

    class Unlucky(Miner):
        async def finish(self, context, request, playing):
            await asyncio.gather(*playing)
            if not killed:  # the other group is still being generated
                children = psutil.Process().children(recursive=True)
                [*_, server] = (p for p in children if "--delay=0.05" in p.cmdline())
                killed.extend([server.pid, *self.provers.pids])
                for pid in killed:
                    os.kill(pid, signal.SIGKILL)
            return await super().finish(context, request, playing)

    options = LaunchOptions(str(stand_in_python(tmp_path / "env")), (), 1, 16, ("--delay=0.05",))
    engine = ServerEngine([(SGLang(Endpoint("")), ServerProcess(options, tmp_path / "log"))], 8)
    with closing(engine), closing(ProverPool([CPU])) as provers:
        replace(net.miner("miner", Unlucky), engine=engine, provers=provers).mine(30)
    assert (tmp_path / "log").read_text().count("--model-path") == 2
    assert net.audit_of(net.report(net.validator()), "miner").credit == 32


def test_a_checkpoint_of_another_model_is_mined_unaided(net, tmp_path):
    miner, validator = net.miner("miner"), net.validator()
    miner.mine(30)
    other = write_tiny_model(tmp_path / "other", "qwen3", hidden_size=32)
    net.trainer = net.new_trainer(train_model_id=str(other))
    miner.mine(60)
    assert len(miner.engine.model.head[0]) == 32
    assert net.audit_of(net.report(validator, 60), "miner").credit == 32


def test_completions_are_proved_before_their_group_ends(net, tiny, monkeypatch, caplog):
    monkeypatch.setattr("grail.miner.prover_pool._LEAST_TOKENS", 40)
    monkeypatch.setattr("grail.miner.prover_pool._PROMPTS_WORTH", 0)
    with closing(EngineServer("sglang", tiny)) as server, closing(attached(server)) as engine:
        provers = Mock(wraps=net.provers)
        replace(net.miner("miner"), engine=engine, provers=provers).mine(30)
    _probe, *sizes = (len(call.args[0].calls) for call in provers.submit.call_args_list)
    assert sum(sizes) == 32 and len(sizes) > 4 and "would reject" not in caplog.text
    assert net.audit_of(net.report(net.validator()), "miner").credit == 32
