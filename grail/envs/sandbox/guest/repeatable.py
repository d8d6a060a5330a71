"""Makes what ordinary code prints the same on every machine: time, randomness, addresses, paths.

This is no defence. Code that goes around it only makes its own episode fail to replay.
"""

import datetime
import importlib.util
import os
import random
import re
import sys
import time
import warnings
from pathlib import Path
from typing import Any

_EPOCH_NS = 1_735_689_600 * 10**9  # the start of 2025
_TICK_NS = 10**6


def make_repeatable() -> None:
    """Replace this process's clocks, entropy and id, for good."""
    warnings.simplefilter("ignore")
    _fix_clocks()
    entropy, seed = random.Random(1), random.Random.seed

    def seeded(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, entropy.getrandbits(64) if a is None else a, version)

    # `secrets`, and so numpy's generators, read `random._urandom`.
    vars(os).update(urandom=entropy.randbytes, getpid=lambda: 2)
    random.Random.seed = seeded  # type: ignore[method-assign]
    vars(random).update(_urandom=entropy.randbytes, seed=vars(random)["_inst"].seed)


def numbering() -> Any:
    """Return an `id` that counts objects, in the order in which it is asked about them."""
    seen: dict[int, tuple[int, object]] = {}
    return lambda value: seen.setdefault(id(value), (len(seen) + 1, value))[0]


def scrubbed(text: str) -> str:
    """Remove the addresses and the installation's paths that Python's own messages hold."""
    text = re.sub(r"(?<= at )0x[0-9a-fA-F]+", "0x...", text)
    text = re.sub(r"(<module '[\w.]+') [^>\n]*>", r"\1>", text)
    text = re.sub(r"(cannot import name '\w+' from '[\w.]+') \([^\n]*\)", r"\1", text)
    numpy = importlib.util.find_spec("numpy")
    folders = [*sys.path, *([str(Path(numpy.origin).parents[1])] if numpy and numpy.origin else [])]
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(f"{folder}/", "")
    return text


def _fix_clocks() -> None:
    """Time passes only when it is read, or slept."""
    now = _EPOCH_NS

    def nanoseconds() -> int:
        nonlocal now
        now += _TICK_NS
        return now

    def sleep(seconds: float) -> None:
        nonlocal now
        now += int(seconds * 10**9)

    def or_now(convert: Any) -> Any:
        return lambda seconds=None: convert(time.time() if seconds is None else seconds)

    clocks: dict[str, Any] = {"sleep": sleep}
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"):
        clocks |= {name: lambda: nanoseconds() / 10**9, f"{name}_ns": nanoseconds}
    clocks |= {name: or_now(vars(time)[name]) for name in ("gmtime", "localtime", "ctime")}
    strftime, asctime = time.strftime, time.asctime
    clocks["strftime"] = lambda form, when=None: strftime(form, when or time.gmtime())
    clocks["asctime"] = lambda when=None: asctime(when or time.gmtime())
    vars(time).update(clocks)

    class Fixed(datetime.datetime):
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            return cls.fromtimestamp(time.time(), tz)

        @classmethod
        def utcnow(cls) -> Any:
            return cls.now()

    Fixed.__name__ = "datetime.datetime"  # as its repr has it
    vars(datetime)["datetime"] = Fixed
