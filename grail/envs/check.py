"""Whether an environment repeats on another node, and if it does not, why."""

import json
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from subprocess import TimeoutExpired

from grail.envs.base import Environment, Split, defines_play
from grail.envs.data.rows import Dataset, without_columns
from grail.envs.faults import describe_fault
from grail.envs.registry import is_built_in
from grail.envs.trial import PROBLEMS, SLOTS, Record, Trial
from grail.model.messages import common_start
from grail.protocol.errors import ConfigError, GrailError
from grail.protocol.policy import EnvSpec, EpisodeLimits
from grail.runtime.process import Child, last_line, python_module
from grail.runtime.threads import in_parallel

_ROWS = 64  # that a trial is given
_START_SECONDS = 300  # of a trial, beside its episodes' time
_EXCERPT = 40
# What a trial can vary, in the order in which they are tried, and what a difference then means.
_CAUSES = {
    "clock": "it reads the clock{where}: take any time from the seed",
    "random": "it uses the global random: give each problem and episode a random.Random(seed)",
    "hash": "it depends on Python's hash seed, as a set's order does: sort it",
    "state": "it keeps state between episodes or problems: hold that in local variables",
    "concurrency": "it depends on concurrency, on which call ends first or on what runs beside it",
}
_OUTSIDE = "it differs in each process: look for an unseeded generator, a uuid, a file or a service"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """The result of checking one environment."""

    refusal: str | None  # why no network could run it
    faults: list[str]  # which a network survives
    notes: list[str]


def check_env(
    env: Environment, limits: EpisodeLimits, varied: Collection[str] = _CAUSES
) -> Findings:
    """Try a few problems and episodes in two processes that are unlike, and compare them."""
    spec = EnvSpec(id=env.id, version=env.version, variant=env.variant)
    whole = Dataset(list(env.data.train[:_ROWS]))
    shown = (
        Dataset(list(without_columns(whole, env.private_columns)[0].train))
        if whole.train
        else whole
    )
    trial = Trial(spec, env.thinking_mode, limits, whole, shown)
    first, other = in_parallel(_run, [trial, replace(trial, varied=frozenset(varied))], 2)
    if failure := first.failure or other.failure:
        return Findings(failure, [], [])

    notes, refusal = [f"a problem takes {1000 * first.problem_seconds:.2g} ms"], None
    if defines_play(type(env)):
        notes.append(
            f"an episode takes {first.play_seconds:.2g} s, with {first.calls:.2g} made-up replies"
        )
    elif callable(getattr(env, "step", None)):
        notes.append("it runs as one turn, and its step is never called: define play")
    errors = {error: name for name, error in reversed(first.errors.items())}
    faults = [f"{name}: {error}" for error, name in reversed(errors.items())]
    episodes = [name for name in first.texts if name.startswith("episode")]
    if episodes and first.errors.keys() >= set(episodes):
        refusal = faults.pop(0)
    elif difference := _first_difference(first, other):
        refusal = _explained(trial, first) or f"it does not always repeat, as in {difference}"
    elif other.clock:
        notes.append(f"it reads the clock ({other.clock}), which must not reach a prompt")
    return Findings(refusal, faults, notes)


def empty_splits(env: Environment) -> Iterator[str]:
    """Describe each split in which a started environment has no problem."""
    splits: tuple[Split, ...] = ("train", "held_out")
    for split in splits:
        try:
            env.problem(0, split)
        except Exception as error:  # noqa: BLE001 (it is another package's)
            why = str(error) if isinstance(error, GrailError) else describe_fault(error)
            yield f"the split {split} has no problem: {why}"


def require_repeatable(envs: Sequence[Environment], limits: EpisodeLimits) -> None:
    """Raise `ConfigError` for an environment whose honest miners validators would reject."""
    for env in envs:
        if defines_play(type(env)) or not is_built_in(env.id):
            # A plug-in of one turn that threads can disturb has always been let run.
            varied = _CAUSES.keys() - (() if defines_play(type(env)) else {"concurrency"})
            found = check_env(env, limits, varied)
            if found.refusal:
                raise ConfigError(f"{env.id} fails grail env check: {found.refusal}")
            for fault in found.faults:
                log.warning("%s has a fault in %s", env.id, fault)


def _explained(trial: Trial, first: Record) -> str | None:
    """Vary one condition at a time, and name the first that makes a difference."""
    for condition, cause in _CAUSES.items():
        other = _run(replace(trial, varied=frozenset([condition])))
        if difference := _first_difference(first, other):
            if condition == "clock" and not other.clock:  # time passes in every trial
                cause = _OUTSIDE
            cause = cause.format(where=f" ({other.clock})")
            return f"{cause}. The first difference is in {difference}"
    return None


def _first_difference(first: Record, other: Record) -> str | None:
    for name, texts in first.texts.items():
        pairs = zip_longest(texts, other.texts.get(name, texts), fillvalue="")
        for number, (one, two) in enumerate(pairs, start=1):
            if one != two:
                at = common_start(one, two)
                shown = (repr(t[max(0, at - _EXCERPT) : at + _EXCERPT] or None) for t in (one, two))
                where = f"call {number} of {name}" if name.startswith("episode") else name
                return f"{where}: {' against '.join(shown)}"
    return None


def _run(trial: Trial) -> Record:
    env = os.environ | {
        "PYTHONHASHSEED": "2" if "hash" in trial.varied else "1",
        "TZ": "EAST-14" if "clock" in trial.varied else "WEST+11",  # never the same day or hour
        "PYTHONPATH": os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *sys.path]),
    }
    seconds = _START_SECONDS + PROBLEMS * SLOTS * trial.limits.tool_seconds
    with tempfile.TemporaryDirectory(prefix="grail-check-") as scratch:
        given, written, output = (Path(scratch, name) for name in ("trial", "record", "log"))
        given.write_bytes(pickle.dumps(trial))
        command = python_module("grail.envs.trial", str(given), str(written))
        child = Child(command, env=env, log=output, own_group=True)
        try:
            child.wait(seconds)
        except TimeoutExpired:
            return Record(failure=f"{PROBLEMS} problems and their episodes take over {seconds:g} s")
        finally:
            child.stop()
        if not written.exists():
            return Record(failure=f"it ends its process: {last_line(output)}")
        return Record(**json.loads(written.read_text(encoding="utf-8")))
