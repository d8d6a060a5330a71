"""Triton kernels for PyTorch modules, in KernelBench's form.

`Model` and the answer's `ModelNew` are built under one seed, so parameters made in the same order
are equal. On each of three seeded inputs the answer must launch a Triton kernel, leave the inputs
unchanged, give the reference's shapes and dtypes and no NaN, and be within 1% of each value plus
1% of the output's root mean square. A fourth input runs with all launches switched off: an answer
that is still right does its work in torch. Outputs are compared in another jail, but launches are
watched inside the answer's own process.
"""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from grail.envs.base import Columns, Fields, Grade, Problem, Row, RowEnvironment
from grail.envs.data.hub import Hub
from grail.envs.graders.python import as_module, code_in
from grail.envs.graders.source import definitions, parse
from grail.envs.sandbox import MIB, Job, Limits, Profile, Sandbox
from grail.envs.tags import chat, read_reply
from grail.protocol.errors import ConfigError

# On the CPU the limit is on addresses, of which torch's libraries alone take several GiB.
LIMITS = {
    "gpu": Limits(cpu_seconds=120, memory_bytes=32768 * MIB),
    "cpu": Limits(cpu_seconds=30, memory_bytes=8192 * MIB),
}
_PACKAGES = ("torch", "triton")
WORKERS = {
    "gpu": Sandbox(Profile("kernels", _PACKAGES, scratch=True, gpu=True, max_runs=1)),
    "cpu": Sandbox(Profile("kernels", _PACKAGES, variables={"TRITON_INTERPRET": "1"}, max_runs=2)),
}

_DEVICES = {"gpu": "cuda", "cpu": "cpu"}
_TASK_NAMES = ("Model", "get_inputs", "get_init_inputs")
_MARKS = ("class ModelNew", "@triton.jit", "import triton", "import torch")
_QUESTION = """\
Rewrite this PyTorch module with Triton kernels.

```python
{task}
```

Define `ModelNew`, with the same arguments and outputs as `Model`. Create any parameters in the \
same order. It must launch a `@triton.jit` kernel that does the work, and leave its inputs \
unchanged. The tensors are on the device "{device}"."""

# The templates of our own small tasks.
_TASK = """\
import torch


class Model(torch.nn.Module):
    def forward(self, {inputs}):
        return {expression}


def get_inputs():
    return [{tensors}]


def get_init_inputs():
    return []
"""
# One program for each row of the matrix.
_SOLUTION = """\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel({pointers}, out_ptr, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, mask = row * width + columns, columns < width
    {loads}
    {body}


class ModelNew(torch.nn.Module):
    def forward(self, {inputs}):
        rows, width = x.shape
        out = x.new_empty({shape})
        kernel[(rows,)]({inputs}, out, width, BLOCK=triton.next_power_of_2(width))
        return out
"""
_STORE = "tl.store(out_ptr + at, {}, mask=mask)"
_SOFTMAX = """\
x = tl.where(mask, x, -float("inf"))
    powers = tl.exp(x - tl.max(x, axis=0))
    """
_ROOT_MEAN_SQUARE = "tl.sqrt(tl.sum(x * x, axis=0) / width + 1e-5)"


class TritonKernel(RowEnvironment):
    """Triton kernels that match a PyTorch module."""

    id = "triton_kernel"
    version = 2
    former_versions = (1,)
    variants = ("gpu", "cpu")
    uses_workers = True
    private_columns = ("answer",)
    columns = Columns({"code": ("code",)}, optional={"solution": ("solution",)})

    @classmethod
    def default_data(cls, variant: str | None) -> Hub | Sequence[Row]:
        if variant == "cpu":  # KernelBench's tensors are too large for the interpreter
            return _small_tasks()
        # Level 4 downloads whole models, which the jail cannot.
        return Hub("ScalingIntelligence/KernelBench", ("data/level_[1-3]-*.parquet",))

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        code = fields.text("code")
        defined = definitions(parse(code, "code"))
        if missing := [name for name in _TASK_NAMES if name not in defined]:
            raise ValueError(f"its code does not define {' or '.join(missing)}")
        return Row(prompt=code, answer=fields.text("solution", may_be_empty=True))

    def start(self) -> None:
        if not find_spec("triton"):
            raise ConfigError('triton_kernel needs an extra: run `pip install "triton>=3.7,<4"`')
        workers, limits = WORKERS[str(self.variant)], LIMITS[str(self.variant)]
        workers.start()
        if self.variant == "gpu" and not workers.run(Job("has_gpu", {}, limits)).result:
            raise ConfigError(
                "triton_kernel/gpu finds no CUDA device from inside the sandbox: use a machine "
                "that has one, or triton_kernel/cpu, which runs Triton's interpreter"
            )

    def problem_of(self, row: Row) -> Problem:
        question = _QUESTION.format(task=row.prompt.strip(), device=_DEVICES[str(self.variant)])
        messages = chat(
            self.thinking_mode, question, "the whole Python code, with its imports,", "code"
        )
        return Problem(messages, row.answer, {"task": (row.prompt,)})

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion, "code")
        code, variant = code_in(reply.answer), str(self.variant)
        result: dict[str, bool] = {}
        clock_share = None
        if reply.answered:
            limits, device = LIMITS[variant], _DEVICES[variant]
            task = {"task": problem.details["task"][0], "device": device}
            outcome = WORKERS[variant].run(
                Job("judge", task, replace(limits, cpu_seconds=2 * limits.cpu_seconds)),
                Job("answer", {"readings": as_module(code), "device": device}, limits),
            )
            result, clock_share = outcome.result or {}, outcome.clock_share
        correct = result.get("correct", False)
        return Grade.of(
            correct,
            clock_share,
            correct=0.65 * correct,
            compiles=0.05 * result.get("compiles", False),
            marks=0.025 * sum(mark in code for mark in _MARKS),
            tidy=0.1 * reply.is_tidy,
            reasoned=0.1 * reply.reasoned,
        )


def _small_tasks() -> list[Row]:
    """Return a few tasks with solutions, small enough for Triton's interpreter."""
    return [
        _task("x y", "x + y", _STORE.format("x + y")),
        _task("x", "torch.relu(x)", _STORE.format("tl.maximum(x, 0.0)")),
        _task("x y", "torch.nn.functional.silu(x) * y", _STORE.format("x / (1 + tl.exp(-x)) * y")),
        _task("x", "x.sum(dim=1)", "tl.store(out_ptr + row, tl.sum(x, axis=0))", shape="rows"),
        _task(
            "x",
            "torch.softmax(x, dim=1)",
            _SOFTMAX + _STORE.format("powers / tl.sum(powers, axis=0)"),
        ),
        _task(
            "x",
            "x / (x.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()",
            _STORE.format(f"x / {_ROOT_MEAN_SQUARE}"),
        ),
    ]


def _task(inputs: str, expression: str, body: str, shape: str = "rows, width") -> Row:
    names = inputs.split()
    fields = {
        "inputs": ", ".join(names),
        "tensors": ", ".join("torch.randn(6, 200)" for _ in names),
        "pointers": ", ".join(f"{name}_ptr" for name in names),
        "loads": "\n    ".join(f"{n} = tl.load({n}_ptr + at, mask=mask, other=0.0)" for n in names),
    }
    return Row(
        prompt=_TASK.format(expression=expression, **fields),
        answer=_SOLUTION.format(body=body, shape=shape, **fields),
    )
