"""What every engine must do."""

import os
from contextlib import ExitStack, closing
from threading import Event

import pytest

from grail.cli.settings import LocalnetSettings
from grail.generate.endpoint import Endpoint
from grail.generate.rollouts import GroupRequest, generate_groups
from grail.generate.server import ServerProcess
from grail.generate.server_api import LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.generate.torch_engine import TorchEngine
from grail.trainer.run import Run
from tests.support.engine_server import EngineServer, attached
from tests.support.generation import assert_seeded, draw_one_by_one, generate, requests
from tests.support.models import CPU, loaded, reference_model, write_tiny_model

ENGINES = [
    *("torch", "torch, vllm's noise", "sglang", "vllm"),
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("real sglang", marks=pytest.mark.engines),
]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, tiny, tmp_path_factory):
    with ExitStack() as stack:
        if request.param == "real sglang":
            options = LaunchOptions(os.environ["GRAIL_TEST_SGLANG"], (), 1, 8, ("--dtype=float32",))
            process = ServerProcess(options, tmp_path_factory.mktemp("sglang") / "log")
            engine = ServerEngine([(SGLang(Endpoint("")), process)], 8)
        elif request.param in ("sglang", "vllm"):
            server = stack.enter_context(closing(EngineServer(request.param, tiny)))
            engine = attached(server, max_running=8)
        else:
            device = CPU.on("cuda" if request.param == "cuda" else "cpu")
            noise = "vllm" if "vllm" in request.param else "sglang"
            engine = TorchEngine(loaded(tiny, device), 2, noise)
        yield stack.enter_context(closing(engine))


@pytest.mark.parametrize("max_tokens", [1, 30])
def test_it_samples_what_the_definition_does(engine, tiny, max_tokens):
    engine.load(tiny)
    results = list(generate(engine, requests(5, 23, 1, 12), max_tokens))
    assert sorted(request.number for request, _ in results) == [0, 1, 2, 3]
    lengths = set(assert_seeded(results, tiny, engine.noise, max_tokens))
    assert max_tokens in lengths and (max_tokens == 1 or len(lengths) > 4)


def test_a_completion_may_fill_the_context(engine, tiny):
    engine.load(tiny)
    assert 3 in assert_seeded(generate(engine, requests(512 - 3), 3), tiny, engine.noise, 3)


def test_new_weights_leave_nothing_of_the_old(engine, tiny, tmp_path):
    for folder in (tiny, write_tiny_model(tmp_path, seed=1), tiny):
        engine.load(folder)
        assert_seeded(generate(engine, requests(40)), folder, engine.noise)


def test_it_takes_requests_only_as_it_has_room_and_stops_when_cancelled(engine, tiny):
    engine.load(tiny)
    waiting, cancel = iter(requests(*[4] * 12)), Event()
    results = generate(engine, waiting, is_over=cancel.is_set)
    next(results)
    cancel.set()
    assert len(list(results)) <= 3
    assert 2 <= next(waiting).number <= 6
    assert_seeded(generate(engine, requests(3)), tiny, engine.noise)


def test_an_agents_calls_are_each_the_seeded_draw(engine, tiny):
    engine.load(tiny)
    settings = LocalnetSettings(
        train_model_id=str(tiny), env_id="boxes", gen_max_tokens=5, gen_temperature=0.8
    )
    task, reference = Run.of(settings).task(tiny), reference_model(tiny)
    asked = [GroupRequest(n, task.prompt(lambda _, n=n: n, "train"), [n, 9 + n]) for n in range(3)]
    calls = [call for _, group in generate_groups(engine, task, asked) for call in group.calls]
    assert len(calls) == 12
    for call in calls:
        expected = draw_one_by_one(reference, call.prompt, call.seed, 5, engine.noise)
        assert call.completion.tolist() == expected
