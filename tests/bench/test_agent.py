from grail.bench import agent
from grail.bench.passes import Workload
from grail.cli.settings import BenchSettings
from grail.trainer.run import Run
from tests.support.models import CPU
from tests.support.training import train_config


def test_both_sides_of_the_ratio_feed_the_same_row_and_score_as_many_tokens(tiny, monkeypatch):
    fed, accumulate = [], agent.Learner.accumulate
    monkeypatch.setattr(agent.Learner, "accumulate", lambda *a: fed.append(accumulate(*a)[0]))
    assert agent.measure_turns(Workload(tiny, CPU, 5, 3, 1, False), train_config())["train_ratio"]
    assert [(each["fed"], each["tokens"]) for each in fed] == [(63, 24)] * 2


def test_the_simulated_server_says_how_full_agents_keep_it(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "_MEASURED_SECONDS", 200)
    run = Run.of(BenchSettings(env_id="boxes", gen_max_tokens=4096, trainer_max_length=2**15))
    assert 0 < agent.measure_busy(tmp_path, run, speed=100)["busy_share"] <= 1
