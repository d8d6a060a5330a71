"""Running a release's source, taken from git, beside today's. Nothing here imports grail."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

# Oldest first. A new release adds its commit here, and nothing else.
RELEASES = {"0.1.0": "0a9af11e6cf9f50f479bbcd4b0cdc8ae4b012016"}

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "release" / "programs"


@dataclass(frozen=True)
class Tree:
    """A source tree. A process with its variables, and any child, imports grail from no other."""

    source: Path

    def variables(self, witness, *paths):
        """Each process that imports grail notes that in the file `witness`."""
        path = os.pathsep.join(map(str, [PROGRAMS / "witness", self.source, *paths]))
        return {"PYTHONPATH": path, "TREE_SOURCE": str(self.source), "TREE_WITNESS": str(witness)}

    def python(self, *arguments, cwd, settings=None, paths=()):
        """Returns what it printed."""
        cwd.mkdir(parents=True, exist_ok=True)
        own = self.variables(cwd / "witness.jsonl", *paths) | (settings or {})
        result = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            cwd=cwd,
            env=os.environ | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, f"{arguments} of {self.source}:\n{result.stderr[-4000:]}"
        return result.stdout

    def grail(self, *arguments, **where):
        return self.python("-m", "grail", *arguments, **where)

    def program(self, name, request, cwd, **where):
        """Runs one of `PROGRAMS`. Each reads a JSON file, and writes another."""
        cwd.mkdir(parents=True, exist_ok=True)
        asked, answer = cwd / f"{name}.in.json", cwd / f"{name}.out.json"
        asked.write_text(json.dumps(request, default=str))
        self.python(PROGRAMS / f"{name}.py", asked, answer, cwd=cwd, **where)
        return json.loads(answer.read_text())

    def read(self, name):
        return (self.source / name).read_text(encoding="utf-8")


TODAY = Tree(ROOT)


def unpack(commit, folder):
    result = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if result.returncode:
        pytest.fail(
            f"the released commit {commit} is not in the git history of {ROOT}: use a full clone, "
            f"or run git fetch --unshallow ({result.stderr.decode().strip()})",
            pytrace=False,
        )
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(folder)
    return Tree(folder.resolve())


def read_json(path):
    return json.loads(path.read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def documents(run, pattern):
    """The signed files of the buckets, without their signatures."""
    return [read_json(path)["body"] for path in sorted(run.glob(f"store/*/{pattern}"))]


def named(events, name):
    return [event for event in events if event["event"] == name]


def reports(run, validator="*"):
    """By window."""
    return {report["window"]: report for report in documents(run, f"reports/{validator}/*.json")}


def witnessed(folder):
    """For each role, the sources that its processes ran, and those that their children ran."""
    processes = {p["pid"]: p for p in read_lines(folder / "witness.jsonl")}.values()
    found = {}
    for process in processes:
        for role in {"localnet", "train", "validate", "mine"} & set(process["command"]):
            children = {Path(p["source"]) for p in processes if p["parent"] == process["pid"]}
            found.setdefault(role, []).append((Path(process["source"]), children))
    return found


def key_paths(value, path=""):
    """Every key, however deep. A list has the keys of all its items."""
    if isinstance(value, list):
        return set().union(*(key_paths(item, f"{path}[]") for item in value))
    if isinstance(value, dict):
        paths = {f"{path}.{key}": item for key, item in value.items()}
        return set(paths).union(*(key_paths(item, where) for where, item in paths.items()))
    return set()


def assert_kept(released, today):
    """Of two sets."""
    assert released, "the release has none, so nothing is checked"
    assert released <= today, f"gone since the release: {sorted(released - today)}"


def differences(released, today, path=""):
    """What `today` lacks of `released`, or gives otherwise. It may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        found = [f"{path}.{key} is gone" for key in released if key not in today]
        for key in filter(today.__contains__, released):
            found += differences(released[key], today[key], f"{path}.{key}")
        return found
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        pairs = enumerate(zip(released, today, strict=True))
        return [line for n, pair in pairs for line in differences(*pair, f"{path}[{n}]")]
    same = pytest.approx(released, rel=1e-4, abs=1e-5) if type(released) is float else released
    return [] if today == same else [f"{path} was {released!r:.200}, and is {today!r:.200}"]
