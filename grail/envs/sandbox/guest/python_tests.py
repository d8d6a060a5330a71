"""Tests in one jail, the answer in another. The answer sees arguments, never what is expected."""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from .channel import Channel, ChannelError, decode, encode

_COMMON_MODULES = "bisect cmath copy datetime hashlib heapq math re statistics string typing"


def warm_up() -> None:
    """Import the modules that answers often use, so that every job inherits them."""
    for name in _COMMON_MODULES.split():
        importlib.import_module(name)
    # Whatever is installed beside numpy differs between nodes, and so must not be found.
    if (numpy := importlib.util.find_spec("numpy")) and numpy.origin:
        sys.path.remove(str(Path(numpy.origin).parent.parent))
        finder = SimpleNamespace(find_spec=lambda name, *_: numpy if name == "numpy" else None)
        sys.meta_path.append(finder)


def _seed_numpy(*sources: str) -> None:
    if any("numpy" in source for source in sources) and any("random" in s for s in sources):
        importlib.import_module("numpy.random").seed(0)


def answer(request: dict[str, Any], judge: Channel) -> None:
    """Run the first reading of the answer that compiles, then serve the tests' requests."""
    source = first_compiled(request["readings"])
    judge.send(source is not None)
    if source is None:
        return
    module = sys.modules["solution"] = ModuleType("solution")
    vars(module).update(exit=sys.exit, quit=sys.exit)
    _seed_numpy(source)
    exec(source, vars(module))
    objects: list[Any] = [module]

    def refer(value: object) -> int:
        objects.append(value)
        return len(objects) - 1

    while True:
        action, target, arguments, keywords = decode(judge.receive(), objects.__getitem__)
        try:
            if action == "call":
                value = target(*arguments, **keywords)
            else:
                value = _ACTIONS[action](target, *arguments)
            reply = ["returned", encode(value, refer)]
        except Exception as error:  # noqa: BLE001 (the test gets it)
            reply = ["raised", type(error).__name__]
        sys.stdout.flush()  # so that all output counts, whatever the buffer's size
        judge.send(reply)


_ACTIONS: dict[str, Any] = {"get": getattr, "set": setattr, "list": list}


def first_compiled(readings: Sequence[str]) -> str | None:
    """Return the first reading that is valid Python, if any."""
    for reading in readings:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            compile(reading, "solution.py", "exec", dont_inherit=True)
            return reading
    return None


def judge(request: dict[str, Any], channel: Channel) -> dict[str, Any]:
    """Run the tests on proxies of the answer's objects, and count those that pass."""
    # Before anything is heard from the answer: a failure here is the data's, and an outage.
    scope: dict[str, Any] = {"__name__": "tests"}
    _seed_numpy(request["preamble"], request["setup"], *request["tests"])
    exec(request["preamble"], scope)
    setup, *tests = (compile(s, "tests.py", "exec") for s in [request["setup"], *request["tests"]])

    compiles, passed = False, 0
    with suppress(Exception, _AnswerGoneError):
        compiles = channel.receive() is True
        module = _Remote(channel, 0)
        scope |= {name: getattr(module, name) for name in request["names"]}
        exec(setup, scope)
        for test in tests:
            with suppress(Exception):
                exec(test, scope)
                passed += 1
    return {"compiles": compiles, "passed": passed}


class _AnswerGoneError(BaseException):
    """The answer's process has ended or sent nonsense. No test can catch it as an `Exception`."""


class _Remote:
    """An object in the answer's process. It can be used, and never compared."""

    def __init__(self, channel: Channel, number: int) -> None:
        vars(self).update(_channel=channel, _number=number)

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._request("call", arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # numpy would read our memory wherever the answer says
            raise AttributeError(name)
        return self._request("get", [name], {})

    def __setattr__(self, name: str, value: object) -> None:
        self._request("set", [name, value], {})

    def __iter__(self) -> Any:
        return iter(self._request("list", [], {}))

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("only plain data can be compared")

    def __bool__(self) -> NoReturn:
        raise TypeError("only plain data is true or false")

    def _request(
        self, action: str, arguments: Sequence[object], keywords: dict[str, object]
    ) -> Any:
        request = encode([action, self, arguments, keywords], lambda remote: remote._number)
        try:
            self._channel.send(request)
            kind, content = self._channel.receive()
            if kind == "returned":
                return decode(content, lambda number: _Remote(self._channel, number))
            raised = getattr(builtins, content, None)
        except (ChannelError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
            raise _AnswerGoneError from None
        # StopIteration would end a test's `all(map(...))` early, and so pass it.
        if (
            isinstance(raised, type)
            and issubclass(raised, Exception)
            and raised is not StopIteration
        ):
            raise raised
        raise RuntimeError("the answer raised an error of its own")
