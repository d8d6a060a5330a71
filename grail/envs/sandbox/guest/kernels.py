"""The reference module in one jail, the answer in another. Only tensors pass between them."""

import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from .channel import Channel, ChannelError, decode, encode
from .python_tests import first_compiled

_PARAMETER_SEED = 42
_SEEDS = (42, 43, 44)
_SEED_WITHOUT_KERNELS = 45
_TOLERANCE = 0.01  # of each value, and of the output's root mean square
_SPARE_BYTES = 1 << 20


def has_gpu(request: object, _: Channel) -> bool:
    """Return whether the jail can use a CUDA device."""
    return torch.cuda.is_available()


@torch.no_grad()
def judge(request: dict[str, Any], channel: Channel) -> dict[str, bool]:
    """Run the reference on seeded inputs, and compare the answer's outputs with it."""
    # An error of the task's own is not caught: it is the data's, and an outage.
    task, device = vars(_load("task", request["task"])), request["device"]
    torch.manual_seed(_PARAMETER_SEED)
    arguments = task["get_init_inputs"]()
    model = _build(task["Model"], arguments, device)

    def trial(seed: int, launches: bool) -> bool:
        torch.manual_seed(seed)
        inputs = task["get_inputs"]()
        given = _copied_to(device, inputs)
        torch.manual_seed(seed)
        expected = _leaves(_copied_to("cpu", _leaves(model(*given))))
        _send_values(channel, [seed, launches, inputs])
        size = sum(t.nbytes for t in [*expected, *_leaves(inputs)] if isinstance(t, torch.Tensor))
        match _receive_values(channel, 2 * size + _SPARE_BYTES):
            case [int(launched), outputs, inputs_after] if launched:
                with suppress(ValueError, RecursionError):  # values too odd to walk through
                    is_intact = _all(_is_same, _leaves(inputs_after), _leaves(inputs))
                    return is_intact and _all(_is_close, _leaves(outputs), expected)
        return False

    compiles = correct = False
    with suppress(ChannelError):
        compiles = channel.receive() is True
        _send_values(channel, arguments)
        # Right even with its kernels switched off, it only launched them for show. This trial is
        # first and has its own inputs, so that no right output lies in uninitialised memory.
        needs_kernels = not trial(_SEED_WITHOUT_KERNELS, launches=False)
        correct = needs_kernels and all(trial(seed, launches=True) for seed in _SEEDS)
    return {"compiles": compiles, "correct": correct}


@torch.no_grad()
def answer(request: dict[str, Any], judge: Channel) -> None:
    """Build the answer's module, and run it on each input that the judge sends."""
    source, device = first_compiled(request["readings"]), request["device"]
    judge.send(source is not None)
    if source is None:
        return
    launcher = _Launcher()
    kind = _load("solution", source).ModelNew
    model = _build(kind, _receive_values(judge, sys.maxsize), device)
    while True:
        seed, launcher.is_on, inputs = _receive_values(judge, sys.maxsize)
        inputs, launcher.count, outputs = _copied_to(device, inputs), 0, None
        torch.manual_seed(seed)
        with suppress(Exception):  # no output is a wrong output
            outputs = model(*inputs)
        sys.stdout.flush()
        _send_values(judge, [launcher.count, outputs, inputs])


class _Launcher:
    """Counts the launches of all kernels, and can switch them off."""

    def __init__(self) -> None:
        self.count, self.is_on = 0, True
        for kind in (InterpretedFunction, JITFunction):
            kind.run = self._watched(kind.run)

    def _watched(self, run: Callable[..., object]) -> Any:
        def watched(*arguments: object, **keywords: object) -> object:
            self.count += not keywords.get("warmup")
            return run(*arguments, **keywords) if self.is_on else None

        return watched


def _load(name: str, source: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file = f"/{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _build(kind: Any, arguments: Any, device: str) -> Any:
    torch.manual_seed(_PARAMETER_SEED)
    return kind(*arguments).to(device)


def _all(agree: Callable[[Any, Any], bool], actual: list[Any], expected: list[Any]) -> bool:
    return len(actual) == len(expected) and all(map(agree, actual, expected))


def _is_same(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor):
        return type(actual) is type(expected) and bool(actual == expected)
    return _is_alike(actual, expected) and torch.equal(actual, expected.cpu())


def _is_close(actual: Any, expected: Any) -> bool:
    if not (isinstance(expected, torch.Tensor) and expected.is_floating_point()):
        return _is_same(actual, expected)
    if not _is_alike(actual, expected):
        return False
    # A fixed allowance would let zeros pass for a wide softmax.
    expected = expected.float()
    scale = float(expected.nan_to_num(0, 0, 0).double().square().mean().sqrt().nan_to_num())
    return torch.allclose(actual.float(), expected, rtol=_TOLERANCE, atol=_TOLERANCE * scale)


def _is_alike(actual: Any, expected: torch.Tensor) -> bool:
    is_tensor = isinstance(actual, torch.Tensor)
    return is_tensor and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def _send_values(channel: Channel, values: object) -> None:
    """Send nested values with tensors in them, without pickle."""
    tensors: list[torch.Tensor] = []

    def refer(value: object) -> int:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"a {type(value).__name__} is neither a tensor nor plain data")
        tensors.append(value.detach().cpu().contiguous())
        return len(tensors) - 1

    tree = encode(values, refer)
    channel.send([tree, [[str(t.dtype).removeprefix("torch."), list(t.shape)] for t in tensors]])
    for tensor in tensors:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        channel.send_bytes(flat.view(torch.uint8).numpy().data)


def _receive_values(channel: Channel, limit: int) -> Any:
    """Receive nested values, whose tensors may have `limit` bytes in all."""
    try:
        tree, layouts = channel.receive()
        tensors = []
        for name, shape in layouts:
            data = channel.receive_bytes(limit)
            limit -= len(data)
            dtype = vars(torch)[name]
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            tensors.append(flat.reshape(shape))
        return decode(tree, tensors.__getitem__)
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError):
        raise ChannelError("not values") from None


def _leaves(values: object) -> list[Any]:
    if isinstance(values, dict):
        values = [values[key] for key in sorted(values, key=repr)]
    if isinstance(values, list | tuple):
        return [leaf for value in values for leaf in _leaves(value)]
    return [values]


def _copied_to(device: str, values: Any) -> Any:
    if isinstance(values, list | tuple):
        return type(values)(_copied_to(device, value) for value in values)
    return values.to(device, copy=True) if isinstance(values, torch.Tensor) else values
