"""All that a release made public is still there. The release itself says what that is."""

import json
import re

import pytest

from tests.support.release import TODAY, differences, unpack

ROLES = ("miner", "validator", "trainer")
FOR_ROWS = ("Row", "Columns", "Fields")
# For settings that name neither choices nor bounds.
OFFERED = [
    *(
        "2",
        "0.5",
        "true",
        "false",
        "cpu",
        "cuda:1",
        "test",
        "local",
        "ws://127.0.0.1:9",
        "http://127.0.0.1:9",
    ),
    *("127.0.0.1", "ab" * 16, "ab" * 32, "ab" * 96),
    "5ERoVkkbU3WydyQhpBHtkchPs3XzG4MfwkXmupNAqGc49zjC",
]
# As the released docs say to write one: like the built-in environments, with their imports.
ROW_ENVIRONMENT = """
from grail.envs.base import Grade, Problem, Row, RowEnvironment
from grail.envs.data.tables import Columns, Fields
from grail.envs.tags import chat, read_reply


class Echo(RowEnvironment):
    id = "echo"
    version = 1
    columns = Columns({"question": ("prompt",), "answer": ("answer",)}, {"hints": ("hints",)})

    @classmethod
    def read_row(cls, fields: Fields, variant):
        details = {"hints": fields.texts("hints")}
        return Row(prompt=fields.text("question"), answer=fields.text("answer"), details=details)

    def problem_of(self, row):
        return Problem(chat(self.thinking_mode, row.prompt, "it"), row.answer, row.details)

    def grade(self, problem, completion):
        correct = read_reply(self.thinking_mode, completion).plain == problem.answer
        return Grade.of(correct, correct=1.0 * correct, hints=0.1 * len(problem.details["hints"]))
"""


def public_names(tree):
    rows = re.findall(r"(?m)^\| `(grail\.[\w.]+)` \|(.*)\|$", tree.read("CONTRIBUTING.md"))
    return [f"{module}.{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)]


def on_both(released, program, request, folder, **where):
    return [tree.program(program, request, cwd=folder, **where) for tree in (released, TODAY)]


def assert_same_json(released, today):
    """Of commands that print JSON, or JSON lines."""
    found = [f"{n}: {r['error']}" for rs in (released, today) for n, r in rs.items() if r["status"]]
    assert not found
    old, new = (
        {name: list(map(json.loads, result["stdout"].splitlines())) for name, result in rs.items()}
        for rs in (released, today)
    )
    assert all(old.values()) and not differences(old, new)
    return old


@pytest.fixture(scope="module")
def surfaces(released, tmp_path_factory):
    homes = ("grail.envs.base", "grail.envs.data.tables")
    names = public_names(released) + [f"{home}.{name}" for home in homes for name in FOR_ROWS]
    return on_both(released, "surface", names, tmp_path_factory.mktemp("surface"))


def test_every_command_argument_and_flag_is_there(surfaces):
    released, today = (surface["commands"] for surface in surfaces)
    assert "-o" in released["grail checkpoint export"]["flags"]
    for name in released.keys() & today.keys():
        old, new = released[name], today[name]
        known = len(old["arguments"])
        added = [p for flag, p in new["flags"].items() if flag not in old["flags"]]
        was_required = [p for p in old["flags"].values() if p["required"]]
        assert all(p in was_required for p in added if p["required"]), name  # another spelling
        assert not any(p["required"] for p in new["arguments"][known:]), name
        new["arguments"] = new["arguments"][:known]
        for flag in old["flags"].keys() & new["flags"].keys():
            if None not in (was := old["flags"][flag].get("range", [None])):
                low, high = new["flags"][flag]["range"]  # which may be wider
                new["flags"][flag]["range"] = [max(low, was[0]), min(high, was[1])]
    # It now follows --revision, and tests/bench holds that of revision 1.
    del released["grail bench pipeline"]["flags"]["--speed"]["default"]
    assert not differences(released, today)


def test_every_python_name_is_there_and_is_called_as_before(released, surfaces):
    def new_demands(old, new, path):
        added = new.get("parameters", {}).keys() - old.get("parameters", {}).keys()
        for name in added:
            if not (new["parameters"][name]["default"] or "VAR" in new["parameters"][name]["kind"]):
                yield f"{path} now needs {name}"
        for name, member in old.get("members", {}).items():
            yield from new_demands(member, new["members"][name], f"{path}.{name}")

    old, new = (surface["python"] for surface in surfaces)
    assert old.keys() >= set(public_names(released)) > {"grail.envs.base.Environment"}
    assert not differences(old, new)
    assert not [line for name in old for line in new_demands(old[name], new[name], name)]
    assert set(public_names(released)) <= set(public_names(TODAY))


def test_what_a_row_environment_needs_is_public(surfaces):
    today = surfaces[1]["python"]
    for name in FOR_ROWS:
        assert f"grail.envs.base.{name}" in today
        assert f"grail.envs.base.{name}" in public_names(TODAY), "list it in CONTRIBUTING.md"
    for name in ("Columns", "Fields"):
        assert today[f"grail.envs.base.{name}"] == today[f"grail.envs.data.tables.{name}"]


def test_every_setting_keeps_its_names_its_default_and_its_values(released, tmp_path):
    settings = released.program("settings", OFFERED, cwd=tmp_path)
    assert [name for name, setting in settings.items() if not setting["values"]] == []
    # Two names of one setting cannot be given together.
    layers = []
    for name, setting in settings.items():
        layer = next((x for x in layers if setting["key"] not in x), None)
        if layer is None:
            layers.append(layer := {})
        layer[setting["key"]] = name
    assert len(layers) > 1

    trials = {"defaults": ([], {})}
    for number, layer in enumerate(layers):
        for turn in range(max(len(settings[name]["values"]) for name in layer.values())):
            values = {n: v for n in layer.values() for v in settings[n]["values"][turn : turn + 1]}
            trials[f"variables {number}.{turn}"] = ([], values)
            keys = {n if number else settings[n]["key"]: value for n, value in values.items()}
            file = tmp_path / f"{number}.{turn}.toml"
            file.write_text("".join(f'{key} = "{value}"\n' for key, value in keys.items()))
            trials[file.name] = (["--config", file.name], {})
    jobs = {
        f"{role} {name}": {"arguments": ["config", role, "--json", *flags], "settings": variables}
        for name, (flags, variables) in trials.items()
        for role in ROLES
    }
    shown = assert_same_json(*on_both(released, "commands", jobs, tmp_path))
    assert {name for role in ROLES for name in shown[f"{role} defaults"][0]} == {
        *layers[0].values()
    }


def test_a_local_network_keeps_its_own_defaults(released):
    """No command prints them, but the page is held to the code by tests/test_docs.py."""
    row = r"(?m)^\| `(\w+)` \| [^|]*\(`([^`]*)`\) \|"
    old, new = (dict(re.findall(row, tree.read("docs/settings.md"))) for tree in (released, TODAY))
    assert old and not differences(old, new)


def test_environments_pose_and_grade_as_before_and_so_do_those_of_other_packages(
    released, tmp_path
):
    [example] = re.findall(r"(?s)```python\n(.*?)```", released.read("docs/environments.md"))
    package = tmp_path / "package"
    (package / "mine-1.dist-info").mkdir(parents=True)
    for name, text in {
        "reverse_env.py": example,
        "echo_env.py": ROW_ENVIRONMENT,
        "mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        "mine-1.dist-info/entry_points.txt": (
            "[grail.environments]\nreverse = reverse_env:Reverse\necho = echo_env:Echo\n"
        ),
    }.items():
        (package / name).write_text(text)
    rows = [{"prompt": f"Say {n}.", "answer": str(n), "hints": ["none"]} for n in range(20)]
    texts = ["<SOLUTION>1</SOLUTION>", "So</end_working_out><SOLUTION>0 1</SOLUTION> then", "No."]
    answers = [{"index": 1, "completion": text} for text in texts]
    for name, lines in (("rows.jsonl", rows), ("answers.jsonl", answers)):
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))

    commands = {"list": ["list", "--json"]}
    for env in ("reverse", "last_word", "open_ended", "sat", "echo", "custom", "gsm8k"):
        data = ["--data", "rows.jsonl"] if env in ("echo", "custom", "gsm8k") else []
        commands[f"show {env}"] = ["show", env, *data, "--seed", 7, "--json"]
        commands[f"held out {env}"] = ["show", env, *data, "--held-out", "--json"]
        commands[f"grade {env}"] = ["grade", env, *data, "--answers", "answers.jsonl"]
    jobs = {name: {"arguments": ["env", *arguments]} for name, arguments in commands.items()}
    results = on_both(released, "commands", jobs, tmp_path, paths=[package])
    for result in results:  # more may be installed today
        listed = json.loads(result["list"]["stdout"])
        changing = {"summary": None, "version": None}  # a corrected grader has a new version
        result["list"]["stdout"] = json.dumps({e["id"]: e | changing for e in listed})
    shown = assert_same_json(*results)
    assert [line["success"] for line in shown["grade echo"]] == [True, False, False]


def test_a_missing_history_is_a_failure_that_says_what_to_do(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="git fetch --unshallow"):
        unpack("0" * 40, tmp_path)
