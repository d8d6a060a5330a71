import pytest
import torch

from grail.envs.triton_kernel import TritonKernel
from grail.protocol.errors import ConfigError, OutageError
from tests.support.envs import grade, started, write_lines
from tests.support.programs import program

pytest.importorskip("triton")

ADD, SOFTMAX = TritonKernel.default_data("cpu")[0], TritonKernel.default_data("cpu")[4]
LAUNCH = "kernel[(rows,)]"


def opened(tmp_path, variant, *tasks):
    program("bwrap")
    path = write_lines(tmp_path / "tasks.jsonl", [{"code": task} for task in tasks])
    return started(f"triton_kernel/{variant}", path)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def env(request, tmp_path):
    return opened(
        tmp_path, request.param, *(row.prompt for row in TritonKernel.default_data("cpu"))
    )


def test_the_solutions_of_our_own_tasks_are_correct(env):
    for number, row in enumerate(TritonKernel.default_data("cpu")):
        result = grade(env, f"```python\n{row.answer}```", number)
        assert (result.success, result.reward) == (True, 0.9)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + y", "x - y"),
        ("x + y", 'x + y + float("nan")'),
        ("x + y", "(x + y) * 1.05"),
        ("return out", "return out.flatten()"),
        ("return out", "return out[None]"),
        ("return out", "return out.double()"),
        ("return out", "return out, out"),
        ("return out", "return object()"),
        ("return out", "x.zero_(); return out"),
        (LAUNCH, "return x + y; print"),
        ("return out", "return x + y"),
        ("return out", "return vars(self).setdefault('first', out)"),
        ("ModelNew", "Model"),
    ],
)
def test_what_is_not_correct(env, old, new):
    assert old in ADD.answer
    result = grade(env, ADD.answer.replace(old, new))
    assert (result.success, result.parts["compiles"]) == (False, 0.05)


def test_zeros_do_not_pass_for_small_values(tmp_path):
    env = opened(
        tmp_path, "cpu", SOFTMAX.prompt.replace("torch.randn(6, 200)", "torch.rand(2, 999)")
    )
    assert grade(env, SOFTMAX.answer).success
    assert not grade(env, SOFTMAX.answer.replace("powers / ", "0 / ")).success


def test_parameters_and_arguments_match_the_references(tmp_path):
    start = "(torch.nn.Module):\n"
    init = "    def __init__(s, n):\n        super().__init__(); s.f = torch.nn.Linear(n, n)\n"
    task = ADD.prompt.replace(start, start + init).replace("x + y", "self.f(x + y)")
    answer = ADD.answer.replace(start, start + init).replace("return out", "return self.f(out)")
    assert grade(opened(tmp_path, "cpu", task.replace("return []", "return [200]")), answer).success


def test_a_broken_task_is_an_outage(tmp_path):
    with pytest.raises(OutageError, match="absent"):
        grade(opened(tmp_path, "cpu", ADD.prompt.replace("x + y", "absent")), ADD.answer)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a CUDA device")
def test_a_missing_gpu_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="triton_kernel/cpu"):
        opened(tmp_path, "gpu", ADD.prompt)
