"""Weights that reach a server by broadcasts."""

import base64
import os
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from grail.generate import collective
from grail.generate.collective import HeldWeights
from grail.generate.config import EngineConfig
from grail.generate.endpoint import Endpoint
from grail.generate.launch import EnginePlan
from grail.generate.links import NcclLink
from grail.generate.server import ServerProcess
from grail.generate.server_api import LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.protocol.errors import ConfigError, GrailError, OutageError
from tests.support.collective_server import CollectiveServer, GlooForNccl
from tests.support.engine_server import attached
from tests.support.generation import assert_seeded, generate, requests
from tests.support.models import CPU, write_tiny_model

KINDS = ["sglang", "vllm"]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(collective, "BUCKET_BYTES", 40_000)
    monkeypatch.setattr(collective, "NcclLink", GlooForNccl)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


def send(engine, config, folder):
    held = HeldWeights(load_file(folder / "model.safetensors"), CPU.torch_device)
    engine.load_held(config, None, held)


def assert_draws_as(engine, folder):
    assert_seeded(generate(engine, requests(40, 7)), folder, engine.noise)


@pytest.mark.parametrize("kind", KINDS)
def test_servers_draw_from_what_was_broadcast_and_keep_their_groups(kind, tiny, other):
    servers = [CollectiveServer(kind, tiny) for _ in range(2)]
    with closing(servers[0]), closing(servers[1]), closing(attached(*servers)) as engine:
        for folder in (other, tiny):
            send(engine, tiny, folder)
            assert_draws_as(engine, folder)
    for server in servers:
        paths = [path for path, _ in server.requests]
        assert sum("init_weight" in path for path in paths) == 1
        assert sum("update_weights" in path for path in paths) > 4
        assert str(tiny) not in str(server.requests)


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_restarts_or_fails_halfway_gets_a_new_group(kind, tiny, other):
    first = CollectiveServer(kind, tiny)
    with closing(attached(first)) as engine:
        send(engine, tiny, other)
        first.close()
        with closing(CollectiveServer(kind, tiny, first.server_port)) as server:
            assert_draws_as(engine, other)
            server.refused_buckets = 1
            with pytest.raises(GrailError, match="update_weights"):
                send(engine, tiny, tiny)
            send(engine, tiny, tiny)
            assert_draws_as(engine, tiny)


@pytest.mark.engines
def test_real_sglang_draws_as_after_a_fresh_load(tiny, other, tmp_path):
    def drawn():
        results = sorted(generate(engine, requests(40, 7, 23)), key=lambda pair: pair[0].number)
        return [tokens.tolist() for _, completions in results for tokens in completions]

    options = LaunchOptions(os.environ["GRAIL_TEST_SGLANG"], (), 1, 8, ("--dtype=float32",))
    api, process = SGLang(Endpoint("")), ServerProcess(options, tmp_path / "log")
    with closing(ServerEngine([(api, process)], 8)) as engine:
        engine.load(other)
        fresh = drawn()
        send(engine, other, tiny)
        assert drawn() != fresh
        assert_draws_as(engine, tiny)
        # As a later run would, it attaches to a server that has the group of an earlier one.
        with closing(ServerEngine([(SGLang(api.endpoint), None)], 8)) as engine:
            send(engine, tiny, other)
            assert drawn() == fresh


@pytest.mark.gpu
def test_the_link_to_vllm_drives_nccl(monkeypatch):
    """Alone in its group, since NCCL refuses two ranks on one GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    weight = torch.arange(6, dtype=torch.bfloat16, device="cuda")
    with closing(NcclLink(1, weight.device)) as link:
        assert len(base64.b64decode(link.address["nccl_unique_id_b64"])) == 128
        with pytest.raises(OutageError, match="ncclBroadcast failed: invalid argument"):
            link.broadcast([weight])
        link.join()
        link.broadcast([weight])
    assert weight.tolist() == list(range(6))


@pytest.mark.parametrize(("name", "problem"), [("torch", "no server"), ("vllm", "only over NCCL")])
def test_an_engine_that_cannot_take_broadcasts_is_refused_first(name, problem):
    urls = () if name == "torch" else ("http://127.0.0.1:9",)
    plan = EnginePlan.of(EngineConfig(pipeline_backend=name, pipeline_url=urls), CPU)
    with pytest.raises(ConfigError, match=f"{problem}.*GRAIL_TRAINER_WEIGHT_SYNC=file"):
        plan.with_collectives()
