import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from filelock import FileLock

GUARD = Path(__file__).parent / "support" / "guard"
# xdist's workers inherit the guard, which the download of a model must not.
GIVEN = [Path(__file__).parents[1], *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
GIVEN_PATH = [*dict.fromkeys(str(Path(path).absolute()) for path in GIVEN if path != str(GUARD))]
DOWNLOAD_ENV = os.environ | {"PYTHONPATH": os.pathsep.join(GIVEN_PATH)}

runpy.run_path(str(GUARD / "sitecustomize.py"))
for name in [name for name in os.environ if name.startswith(("GRAIL_", "BT_", "R2_"))]:
    if not name.startswith("GRAIL_TEST_"):
        del os.environ[name]
os.environ.update(
    PYTHONPATH=os.pathsep.join([str(GUARD), *GIVEN_PATH]),
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # over a hundred processes import the package
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and would pass that on to the processes under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:  # a file stays on one worker, which builds its fixtures once
        group = "serial" if item.get_closest_marker("serial") else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("engines") and "GRAIL_TEST_SGLANG" not in os.environ:
        pytest.skip("run make test-engines")


@pytest.fixture(scope="session", autouse=True)
def _own_state_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state-home"))


@pytest.fixture(autouse=True)
def _logging_as_found():
    """A command that runs in this process configures the logger, which would blind `caplog`."""
    logger = logging.getLogger("grail")
    handlers, level, propagate = [*logger.handlers], logger.level, logger.propagate
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


def downloaded(model):
    """The folder of a model of the hub, downloaded by one worker at a time."""
    code = f"from grail.model.files import resolve_model; print(resolve_model({model!r}))"
    with FileLock(Path(tempfile.gettempdir()) / "grail-tests-download.lock", timeout=900):
        output = subprocess.check_output(
            [sys.executable, "-c", code], env=DOWNLOAD_ENV, timeout=900
        )
    return Path(output.decode().splitlines()[-1])


@pytest.fixture(scope="session")
def smol():
    from tests.support.models import SMOL

    return downloaded(SMOL)


@pytest.fixture(scope="session")
def smol_vlm():
    return downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    from tests.support.vision import write_vision_model

    return write_vision_model(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def provers():
    from grail.miner.prover_pool import ProverPool
    from tests.support.models import CPU

    with closing(ProverPool([CPU])) as pool:
        yield pool


@pytest.fixture
def net(tmp_path, tiny, provers):
    """A subnet whose first checkpoint is published, at the start of window 30."""
    from tests.support.net import Net

    return Net(tmp_path, tiny, provers)
