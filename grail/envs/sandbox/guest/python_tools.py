"""Runs an agent's code for the text that it is shown.

The code is in one jail, and `relay` in another. So the host hears only from code of our own, and
nothing that an agent writes can pass for a failure of the sandbox.
"""

import ast
import io
import sys
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any

from .channel import Channel, ChannelError
from .python_tests import first_compiled, warm_up
from .repeatable import make_repeatable, numbering, scrubbed

__all__ = ["relay", "run_script", "run_test", "warm_up"]

PASSED = "passed"
MAX_CHARS = 1000
_KEPT_CHARS = 64 * MAX_CHARS  # far more than is shown, so that a cut never parts an address
_FILE = "solution.py"


class _Output(io.TextIOBase):
    """Keeps the start of what is printed."""

    text = ""

    def write(self, text: str) -> int:
        if len(self.text) < _KEPT_CHARS:
            self.text += text[:_KEPT_CHARS]
        return len(text)


def relay(request: object, code: Channel) -> str | None:
    """Return the text that the other jail sends, or None if it sends none."""
    with suppress(ChannelError):
        return code.receive_bytes(8 * MAX_CHARS).decode(errors="replace")[:MAX_CHARS]
    return None


def run_script(request: dict[str, Any], channel: Channel) -> None:
    """Send what a script prints, the value of its last line, and its error."""
    scope, output = _prepare("__main__")
    failure = ""
    try:
        tree = ast.parse(_source(request), _FILE)
        body, last = tree.body[:-1], tree.body[-1:]
        exec(compile(ast.Module(body, []), _FILE, "exec"), scope)
        if last and isinstance(last[0], ast.Expr):
            exec(compile(ast.Interactive(last), _FILE, "single"), scope)
        else:
            exec(compile(ast.Module(last, []), _FILE, "exec"), scope)
    except SystemExit:
        pass
    except BaseException as error:  # noqa: BLE001 (the agent is shown it)
        failure = _described(error)
    shown = _cut(output.text.rstrip(), MAX_CHARS - len(failure) - 1)
    _send(channel, f"{shown}\n{failure}".strip("\n"))


def run_test(request: dict[str, Any], channel: Channel) -> None:
    """Send `PASSED`, or how a module fails one test."""
    scope, _ = _prepare("solution")
    try:
        exec(compile(_source(request), _FILE, "exec"), scope)
        exec(request["setup"], scope)
        result = _result_of(request["test"], scope)
    except BaseException as error:  # noqa: BLE001 (the agent is shown it)
        result = _described(error)
    _send(channel, result)


def _result_of(test: str, scope: dict[str, Any]) -> str:
    match ast.parse(test).body:
        case [ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]))]:
            got, wanted = (eval(ast.unparse(side), scope) for side in (left, right))
            return PASSED if got == wanted else _cut(f"It got {got!r}", MAX_CHARS)
    exec(test, scope)
    return PASSED


def _prepare(name: str) -> tuple[dict[str, Any], _Output]:
    make_repeatable()
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(exit=sys.exit, quit=sys.exit, id=numbering())
    output = _Output()
    vars(sys).update(stdin=io.StringIO(), stdout=output, stderr=output, argv=[_FILE])
    return vars(module), output


def _source(request: dict[str, Any]) -> str:
    return first_compiled(request["readings"]) or str(request["readings"][0])


def _described(error: BaseException) -> str:
    """Return an error with its line in the agent's code, and without any library's frames."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == _FILE]
    name, text = type(error).__name__, str(error)
    if isinstance(error, SyntaxError) and error.filename == _FILE:
        lines, text = [error.lineno or 1], error.msg
    elif isinstance(error, MemoryError | RecursionError):  # where those strike is the machine's
        return next(k.__name__ for k in (MemoryError, RecursionError) if isinstance(error, k))
    where = f" on line {lines[-1]}" if lines else ""
    return _cut(f"{name}{where}: {text}".removesuffix(": "), MAX_CHARS // 3)


def _cut(text: str, most: int) -> str:
    text, mark = scrubbed(text), "... (cut)"
    return text if len(text) <= most else text[: most - len(mark)] + mark


def _send(channel: Channel, text: str) -> None:
    channel.send_bytes(text.encode(errors="replace"))
