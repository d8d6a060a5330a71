"""Under revision 2, what only a grader needs stays with the trainer."""

import pytest

from grail.cli.settings import Settings
from grail.envs import registry
from grail.envs.base import Columns, Grade, Problem, Row, RowEnvironment
from grail.envs.task import Task
from grail.protocol.errors import ConfigError
from grail.trainer.run import Run
from grail.window import open_task
from tests.support.envs import write_lines
from tests.support.net import Net

SECRET = "7654321"
KERNEL = "class Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ..."
CHAT = [{"role": role, "content": "the list"} for role in ("system", "user", "assistant")]
ROWS = {
    "gsm8k": lambda n: {"question": f"What is {n}?", "answer": f"#### {SECRET}"},
    "math": lambda n: {"problem": f"What is {n}?", "solution": rf"\boxed{{{SECRET}}}"},
    "mbpp": lambda n: {
        "text": f"Add {n}.",
        "code": f"def add(x):\n    return {SECRET}",
        "test_list": [f"assert add(1) == {SECRET}"],
        "test_setup_code": f"y = {SECRET}",
    },
    "humaneval": lambda n: {
        "prompt": f"def f{n}():\n    pass",
        "entry_point": f"f{n}",
        "canonical_solution": f"    return {SECRET}",
        "test": f"def check(f): assert f() == {SECRET}",
    },
    "triton_kernel/cpu": lambda n: {"code": f"{KERNEL}\n# {n}", "solution": SECRET},
    "custom": lambda n: {
        "messages": [*CHAT, {"role": "user", "content": f"What is {n}?"}],
        "answer": [SECRET, f"{SECRET}0"],
    },
    "judge": lambda n: {"prompt": f"What is {n}?", "answer": SECRET},
}
JUDGE = {"judge_url": "http://127.0.0.1:9/v1", "judge_model": "judge"}


def run_on(model, folder, env, row, **given):
    data = write_lines(folder / "data.jsonl", map(row, range(12)))
    task = {"env_id": env, "env_data": str(data), "gen_max_tokens": 4, "revision": 2}
    return Run.of(Settings(train_model_id=str(model), **task | given))


def as_a_miner(run, model, folder):
    policy = run.policy(model)
    for name, content in run.side_files(model).items():
        (folder / name).write_bytes(content)
    return lambda: Task.open(policy, folder)


@pytest.mark.parametrize("env", ROWS)
def test_miners_get_the_same_prompts_with_no_answer_and_no_grader(env, tiny, tmp_path, monkeypatch):
    kind, starts = registry.find_env(env.partition("/")[0]), []
    monkeypatch.setattr(kind, "start", lambda self: starts.append(self))
    run = run_on(tiny, tmp_path, env, ROWS[env], **JUDGE)
    assert SECRET.encode() in b"".join(run.mix.files().values())
    assert SECRET.encode() not in b"".join(run.side_files(tiny).values())
    trainers, open_miners = run.published_task(tiny), as_a_miner(run, tiny, tmp_path)
    assert starts

    whole = run.task(tiny).envs[kind.id]
    starts.clear()
    miners = open_miners()
    for row in range(len(whole.data.train)):
        ours, theirs = (t.prompt(lambda _, r=row: r, "train") for t in (trainers, miners))
        assert ours.messages == theirs.messages == whole.problem(row, "train").messages
        assert SECRET in ours.problem.answer and SECRET not in repr(theirs.problem)
    assert not starts
    with pytest.raises(ConfigError, match="only its trainer can grade"):
        miners.grade_all(theirs, [None, None])


class Released(RowEnvironment):
    """A plug-in from before private columns, whose prompts need its start."""

    id, version = "plugged", 1
    columns = Columns({"question": ("prompt",), "gold": ("answer",)})

    @classmethod
    def read_row(cls, fields, variant):
        hint = {"hint": ("the list",)}
        return Row(prompt=fields.text("question"), answer=fields.text("gold"), details=hint)

    def start(self):
        type(self).ending = self.own_ending = "?"

    def problem_of(self, row):
        ending = self.ending if self.private_columns else self.own_ending
        text = "".join([row.prompt, *row.details["hint"], ending])
        return Problem([{"role": "user", "content": text}], row.answer)

    def grade(self, problem, completion):
        return Grade(0, False)


@pytest.mark.parametrize(
    ("private", "refusal"),
    [((), None), (("hint",), "gives another prompt"), (("gold",), "no column of the file")],
)
def test_a_plug_in_publishes_all_that_it_does_not_name(
    private, refusal, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "_plugged_in", lambda _: Released)
    monkeypatch.setattr(Released, "private_columns", private)
    run = run_on(tiny, tmp_path, "plugged", ROWS["judge"])
    if refusal:
        with pytest.raises(ConfigError, match=refusal):
            run.policy(tiny)
    else:
        assert as_a_miner(run, tiny, tmp_path)().prompt(int, "train").problem.answer == SECRET


@pytest.mark.parametrize("is_large", [False, True])
def test_a_trainer_keeps_the_answers_for_its_restarts(is_large, tiny, tmp_path, monkeypatch):
    def write(answer):
        rows = ({"prompt": f"What is {n}?", "answer": answer} for n in range(12))
        return str(write_lines(tmp_path / "data.jsonl", rows))

    def answer(window):
        net.ledger.advance(window)
        context = net.trainer._run.open_window(net.owner, net.feed(net.owner), window)
        return context.task.prompt(int, "train").problem.answer

    def announced():
        return (feed := net.feed(net.owner)).fetch(feed.own())

    if is_large:
        monkeypatch.setattr("grail.envs.mix.MAX_INLINE_BYTES", 10)
    net = Net(tmp_path, tiny, None, env_id="custom", env_data=write("1"))
    net.settings = Settings(train_model_id=str(tiny))
    (tmp_path / "data.jsonl").unlink()

    net.trainer = net.new_trainer(revision=2)  # from the rows that revision 1 published
    crossed = announced()
    assert bool(crossed.manifest.policy.envs[0].data_bytes) == is_large
    assert open_task(crossed).prompt(int, "train").problem.answer == ""
    net.trainer = net.new_trainer()
    assert announced().link == crossed.link and answer(30) == answer(60) == "1"

    net.trainer = net.new_trainer(env_data=write(SECRET))
    assert (answer(60), answer(90)) == ("1", SECRET)
    stored = (path for path in (tmp_path / "store").rglob("data-*") if path.is_file())
    assert not any(SECRET.encode() in path.read_bytes() for path in stored)

    for path in (tmp_path / "trainer" / "private").iterdir():
        path.write_bytes(path.read_bytes().replace(b"7", b"8"))
    with pytest.raises(ConfigError, match=r"never published.*gone or damaged.*--data"):
        net.new_trainer()
    net.new_trainer(env_data=write(SECRET))
    net.trainer = net.new_trainer()
    assert answer(90) == SECRET and len([*(tmp_path / "trainer" / "private").iterdir()]) == 1
