"""What only a server can do wrong."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from functools import cache

import numpy as np
import psutil
import pytest

from grail.cli.settings import LocalnetSettings
from grail.generate import endpoint, server_api
from grail.generate.endpoint import Endpoint
from grail.generate.engine import EngineError
from grail.generate.rollouts import GroupRequest, generate_groups
from grail.generate.server import ServerProcess
from grail.generate.server_api import LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.protocol.errors import GrailError, OutageError
from grail.runtime.loop import run
from grail.runtime.process import python_module
from grail.trainer.run import Run
from tests.support.engine_server import APIS, RECORDED, EngineServer, attached, stand_in_python
from tests.support.generation import Request, assert_seeded, generate, params, requests
from tests.support.models import VOCABULARY, write_tiny_model
from tests.support.processes import survivors


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture(params=APIS)
def server(request, tiny, stack):
    return stack(EngineServer(request.param, tiny))


@pytest.fixture
def engine(server, tiny, stack):
    engine = stack(attached(server))
    engine.load(tiny)
    return engine


def test_every_value_is_sent_and_nothing_greedy(server, engine):
    list(generate(engine, requests(4)))
    for body in server.asked():
        values = body["sampling_params"]
        assert (values["temperature"], values["top_k"], values["top_p"]) == (0.8, -1, 1)
        assert (values["min_p"], values["repetition_penalty"], values["n"]) == (0, 1, 1)
    assert len(server.asked()) == 3
    assert server.kind == "vllm" or "/health" not in dict(server.requests)


def test_an_aborted_request_goes_on_with_the_rest_of_its_budget(server, engine, tiny):
    server.abort_after = 1
    lengths = assert_seeded(generate(engine, requests(4), 20), tiny, engine.noise, 20)
    assert len(server.asked()) == sum(lengths) > 20
    for body in server.asked():
        values, tokens = body["sampling_params"], body.get("input_ids") or body["token_ids"]
        assert len(tokens) + values.get("max_new_tokens", values.get("max_tokens")) == 4 + 20


def test_aborted_completions_keep_their_room(server, tiny, stack):
    engine = stack(attached(server, max_running=2))
    engine.load(tiny)
    server.abort_after = 1
    assert len(list(generate(engine, requests(4, 5), 6))) == 2
    bodies = [body.get("input_ids") or body["token_ids"] for body in server.asked()]
    in_second_group = [body[:4] != bodies[0][:4] for body in bodies]
    # Of the first group's three, one must end before the second has room.
    assert in_second_group.index(True) > 3


def test_a_short_context_is_an_error_and_never_a_short_completion(server, engine):
    server.context = 6
    with pytest.raises(EngineError, match="context"):
        list(generate(engine, requests(4)))


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_foreign_id_is_never_sent(server, engine, token):
    with pytest.raises(EngineError, match="vocabulary"):
        list(generate(engine, [Request(0, np.array([7, token], np.int32), [1])]))
    assert not server.asked()


def test_a_few_errors_are_retried_and_endless_ones_are_an_outage(server, engine, tiny, monkeypatch):
    server.failures = 5
    assert_seeded(generate(engine, requests(4)), tiny, engine.noise)
    server.failures = 10**6
    monkeypatch.setattr("grail.generate.server_engine.HOPELESS_SECONDS", 0.5)
    with pytest.raises(OutageError, match="no engine has given a token"):
        list(generate(engine, requests(4)))


def test_tokens_of_other_weights_are_never_used(server, engine, tiny, tmp_path):
    other = write_tiny_model(tmp_path, seed=1)
    server.abort_after, server.seconds_per_request = 2, 0.01
    results = generate(engine, requests(4, 4, 4))
    first = next(results)
    with server.lock:  # as if restarted by hand
        server.model.load(other)
        server.version = "default"
    assert_seeded([first, *results, *generate(engine, requests(5))], tiny, engine.noise)


def test_a_failed_update_still_resumes(server, engine, tiny, tmp_path):
    broken = write_tiny_model(tmp_path)
    (broken / "model.safetensors").write_bytes(b"")
    with pytest.raises(GrailError):
        engine.load(broken)
    paths = [path for path, _ in server.requests]
    assert sum("resume" in path or "continue" in path for path in paths) >= 2
    engine.load(tiny)
    assert not server.paused
    assert_seeded(generate(engine, requests(4)), tiny, engine.noise)


def test_a_server_that_was_left_paused_is_resumed(server, engine, tiny, stack, monkeypatch):
    monkeypatch.setattr("grail.generate.server.PAUSED_SECONDS", 0.3)
    server.paused = True
    stack(attached(server)).load(tiny)
    assert not server.paused


def test_a_wrong_key_and_a_dead_address_are_named(tiny, stack):
    server = EngineServer("sglang", tiny)
    with pytest.raises(EngineError, match="GRAIL_PIPELINE_ADMIN_KEY"):
        stack(attached(server, key="wrong")).load(tiny)
    server.close()
    with pytest.raises(EngineError, match=f"{server.url} gave no answer: ConnectionRefused"):
        stack(attached(server)).load(tiny)


def test_groups_are_balanced_and_move_off_a_dead_server(tiny, stack):
    servers = [stack(EngineServer("sglang", tiny)) for _ in range(2)]
    engine = stack(attached(*servers))
    engine.load(tiny)
    for server in servers:
        server.gate.clear()
    results = []
    thread = threading.Thread(target=lambda: results.extend(generate(engine, requests(4, 5, 6, 7))))
    thread.start()
    while sum(len(server.asked()) for server in servers) < 3 + 4 + 5 + 6:
        time.sleep(0.01)
    assert [{len(body["input_ids"]) for body in s.asked()} for s in servers] == [{4, 6}, {5, 7}]
    servers[0].failures = 10**6
    servers[0].close()
    servers[1].gate.set()
    thread.join()
    assert len(assert_seeded(results, tiny, "sglang")) == 18
    engine.load(tiny)  # one server is enough from now on


def test_an_episodes_calls_go_to_the_server_that_has_its_prefix(tiny, stack):
    servers = [stack(EngineServer("sglang", tiny)) for _ in range(2)]
    engine = stack(attached(*servers))
    engine.load(tiny)
    settings = LocalnetSettings(train_model_id=str(tiny), env_id="boxes", gen_max_tokens=8)
    task = Run.of(settings).task(tiny)
    asked = [GroupRequest(n, task.prompt(lambda _, n=n: n, "train"), [n, 9 + n]) for n in range(6)]
    groups = [group for _, group in generate_groups(engine, task, asked)]
    seeds = [{body["sampling_params"]["sampling_seed"] for body in s.asked()} for s in servers]
    places = [{call.seed in seeds[0] for call in group.calls} for group in groups]
    assert all(seeds) and all(len(place) == 1 for place in places)


@pytest.mark.parametrize("fault", ["errs", "hangs"])
def test_a_server_that_only_looks_healthy_loses_no_group(tiny, stack, monkeypatch, fault):
    monkeypatch.setattr("grail.generate.server.QUIET_SECONDS", 0.2)
    bad, good = (stack(EngineServer("sglang", tiny)) for _ in range(2))
    engine = stack(attached(bad, good))
    engine.load(tiny)
    if fault == "errs":
        bad.failures = 10**6
    else:
        bad.is_hung = True
        bad.gate.clear()
    for _ in range(2):
        assert len(assert_seeded(generate(engine, requests(4, 5)), tiny, "sglang")) == 7
        engine.load(tiny)


def launched(kind, tmp_path, *arguments, gpus=("3", "5")):
    options = LaunchOptions(str(stand_in_python(tmp_path / "env")), gpus, 0.88, 512, arguments)
    return ServerEngine([(APIS[kind](Endpoint("")), ServerProcess(options, tmp_path / "log"))], 8)


def server_pids():
    children = psutil.Process().children(recursive=True)
    return {p.pid for p in children if "--host=127.0.0.1" in p.cmdline()}


@pytest.mark.parametrize("kind", APIS)
@pytest.mark.slow
def test_a_launched_server_takes_new_weights_and_is_rebuilt_for_a_new_model(
    kind, tiny, tmp_path, stack, monkeypatch
):
    monkeypatch.setenv("R2_WRITE_SECRET_ACCESS_KEY", "very-secret")
    engine = stack(launched(kind, tmp_path, "--disable-piecewise-cuda-graph"))
    engine.load(tiny, 100)
    first = server_pids()
    engine.load(write_tiny_model(tmp_path / "next", seed=1), 100)
    assert server_pids() == first
    engine.load(other := write_tiny_model(tmp_path / "other", "qwen2"), 100)
    assert not server_pids() & first
    assert_seeded(generate(engine, requests(4)), other, kind)
    family = [psutil.Process(pid) for pid in server_pids()]
    engine.close()
    assert family and not survivors(family, 10)

    log = (tmp_path / "log").read_text()
    expected = {
        "sglang": ["tp-size=2", "fraction-static=0.88", "requests=512", "length=108", "key=***"],
        "vllm": ["parallel-size=2", "utilization=0.88", "seqs=512", "len=100", "KEY': '***"],
    }
    for part in (*expected[kind], "DEVICES': '3,5'", "--disable-piecewise-cuda-graph"):
        assert part in log
    assert "very-secret" not in log
    assert ("--enable-fp32-lm-head" in log) == (kind == "sglang")


def test_a_server_that_cannot_start_says_why(tiny, tmp_path, stack):
    with pytest.raises(EngineError, match="sglang did not start: CUDA graph capture failed"):
        stack(launched("sglang", tmp_path / "a", "--crash")).load(tiny)
    with pytest.raises(EngineError, match=r"parallelism of 3 does not fit .* 4 attention heads"):
        stack(launched("sglang", tmp_path / "b", gpus=("0", "1", "2"))).load(tiny)


def test_the_watchdog_ends_the_servers_children_when_its_parent_is_gone():
    server = ["sh", "-c", "sleep 600 & echo started; wait"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = python_module("grail.generate.watchdog", *server)
    with subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes) as process:
        process.stdin.write(b"key\n")
        assert process.stdout.readline() == b"started\n"
        family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 2 and not survivors(family, 10)


def test_sglangs_recorded_replies_are_read(tiny, stack):
    server = stack(EngineServer("sglang", tiny))
    for name, length, aborted in (("stop", 9, False), ("seeded", 32, False), ("abort", 16, True)):
        server.answer = lambda *_, name=name: (200, RECORDED[f"sglang-{name}"])
        api = SGLang(Endpoint(server.url))
        reply = run(api.complete(server_api.Request([1], 1, 1, params())))
        assert (len(reply.tokens), reply.aborted, reply.versions) == (length, aborted, {"default"})


def test_groups_with_an_equal_prompt_are_balanced_too(tiny, stack):
    servers = [stack(EngineServer("sglang", tiny)) for _ in range(2)]
    engine = stack(attached(*servers))
    engine.load(tiny)
    for server in servers:
        server.gate.clear()
    list(generate(engine, requests(4) * 2, is_over=lambda: all(s.asked() for s in servers)))


def test_cancelling_a_call_closes_its_connection(server, engine):
    server.gate.clear()
    server.handlers.clear()
    assert not list(generate(engine, requests(4), is_over=lambda: len(server.asked()) == 3))
    for handler in server.handlers:
        handler.connection.settimeout(10)
    assert [handler.connection.recv(1) for handler in server.handlers] == [b""] * 3


@pytest.mark.parametrize(("drops_reused", "connections"), [(False, 4), (True, 12)])
def test_connections_are_reused_and_a_stale_one_is_no_fault(
    tiny, stack, monkeypatch, drops_reused, connections
):
    # A client of our own, whose connections outlast any pause of the machine.
    monkeypatch.setattr(endpoint, "_POOLS", 4)
    monkeypatch.setattr(endpoint, "_IDLE_SECONDS", None)
    monkeypatch.setattr(endpoint, "_client", cache(endpoint._client.__wrapped__))
    server = stack(EngineServer("sglang", tiny))
    server.drops_reused = drops_reused
    for _ in range(12):
        run(Endpoint(server.url).call("/ready", seconds=10))
    assert (len(server.requests), len(server.handlers)) == (12, connections)


def test_an_error_hides_the_key_and_a_reply_has_a_limit(tiny, stack, monkeypatch):
    server = stack(EngineServer("sglang", tiny))
    server.answer = lambda path, body, authorization: (400, authorization)
    with pytest.raises(EngineError, match=r'with 400: "Bearer \*\*\*"'):
        run(Endpoint(server.url, "secret").call("/ready", seconds=10))
    monkeypatch.setattr("grail.generate.endpoint._MAX_REPLY_BYTES", 5)
    with pytest.raises(OutageError, match="too long"):
        run(Endpoint(server.url, "secret").call("/ready", seconds=10))


def test_a_proxy_in_the_environment_is_not_used(tiny, stack):
    server, proxy = (stack(EngineServer("sglang", tiny)) for _ in range(2))
    code = (
        "from grail.generate.endpoint import Endpoint; from grail.runtime.loop import run; "
        f"run(Endpoint({server.url!r}).call('/ready', seconds=10))"
    )
    env = os.environ | {"http_proxy": proxy.url, "all_proxy": proxy.url, "no_proxy": ""}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=60)
    assert server.requests and not proxy.requests
