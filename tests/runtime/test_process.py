import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from grail.runtime.process import Child, last_line, python_module

SLEEP = "import time; time.sleep(120)"
# Each starts a process of its own, and prints that one's id.
STARTS_A_SLEEPER = f"""
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", {SLEEP!r}]).pid, flush=True)
time.sleep(120)
"""
STARTS_A_WATCHING_CHILD = """
import sys, time
from grail.runtime.process import Child
code = '''
import os, time
from grail.runtime.process import end_with_parent
end_with_parent()
print(os.getpid(), flush=True)
time.sleep(120)
'''
child = Child([sys.executable, "-c", code])
time.sleep(120)
"""


@pytest.fixture
def python():
    """Starts code as a `Child`, which is stopped after the test."""
    with ExitStack() as stack:

        def start(code, **options):
            child = Child([sys.executable, "-c", code], **options)
            stack.callback(child.stop)
            return child

        yield start


def assert_ends(process):
    deadline = time.monotonic() + 30
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass


def test_stopping_kills_reaps_and_closes_and_may_be_repeated(python):
    child = python(SLEEP, stdout=subprocess.PIPE)
    assert child.is_alive
    child.stop()
    assert (child.is_alive, child.returncode) == (False, -9)
    assert child.stdin.closed and child.stdout.closed
    child.stop()


def test_a_child_that_has_ended_keeps_its_status_even_with_input_unsent(python):
    child = python("raise SystemExit(3)", own_group=True)
    child.wait(30)
    child.stdin.write(b"buffered")
    child.stop()
    assert child.returncode == 3


def test_stopping_a_group_ends_what_the_child_started(python):
    child = python(STARTS_A_SLEEPER, stdout=subprocess.PIPE, own_group=True)
    grandchild = psutil.Process(int(child.stdout.readline()))
    child.stop()
    assert_ends(grandchild)


def test_a_child_ends_when_its_parent_is_killed(python):
    parent = python(STARTS_A_WATCHING_CHILD, stdout=subprocess.PIPE)
    child = psutil.Process(int(parent.stdout.readline()))
    parent.kill()
    assert_ends(child)


def test_both_outputs_are_appended_to_the_log(python, tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    python("print('out', flush=True); raise SystemExit('why')", log=log).wait(30)
    assert log.read_text() == "earlier\nout\nwhy\n"


@pytest.mark.parametrize(
    ("content", "line"), [(b"", ""), (b"a\nb\n\n", "b"), (b"x" * 9000 + b"\n\xffend", "\ufffdend")]
)
def test_the_last_line_of_a_log(tmp_path, content, line):
    (tmp_path / "log").write_bytes(content)
    assert last_line(tmp_path / "log") == line


def test_a_module_is_not_taken_from_the_working_directory(tmp_path):
    (tmp_path / "platform.py").write_text("raise SystemExit(7)")
    child = Child(python_module("platform"), cwd=tmp_path, log=tmp_path / "log")
    assert child.wait(30) == 0
    child.stop()
