"""Every runaway here stops by itself well short of harm, should a limit fail."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from grail.envs.sandbox import MIB, Job, Limits, Profile, Sandbox
from grail.protocol.errors import OutageError
from tests.support.commands import grail
from tests.support.envs import adders, solution, write_lines

ROOMY = Limits(cpu_seconds=20, memory_bytes=128 * MIB)
BRIEF = replace(ROOMY, cpu_seconds=0.05)


def pool(**profile):
    return closing(Sandbox(Profile("python_tests", **profile)))


@pytest.fixture(scope="module")
def plain():
    with pool() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def spawning():
    """The jail that Triton's compiler needs. It works without a GPU."""
    with pool(scratch=True, gpu=True) as sandbox:
        yield sandbox


@pytest.fixture(params=["plain", "spawning"])
def either(request):
    return request.getfixturevalue(request.param)


def run(sandbox, body, test="assert f() == 1", limits=ROOMY):
    code = "import os, socket, time\ndef f():\n" + "".join(
        f" {line}\n" for line in body.split("\n")
    )
    request = {"preamble": "", "setup": "", "names": ["f"], "tests": [test]}
    return sandbox.run(Job("judge", request, ROOMY), Job("answer", {"readings": [code]}, limits))


def passes(sandbox, body, test="assert f() == 1"):
    return run(sandbox, body, test).result == {"compiles": True, "passed": 1}


def raises(sandbox, body, error):
    return passes(sandbox, body, f"try: f()\nexcept {error}: pass\nelse: assert False")


FORKS = "for _ in range(100):\n if not os.fork():\n  time.sleep(3); os._exit(0)\ntime.sleep(3)"


@pytest.mark.parametrize(
    ("body", "limits", "exceeded"),
    [
        ("while True: pass", BRIEF, "time"),
        ("9**9**8", BRIEF, "time"),
        ("os.closerange(1, 99); time.sleep(60)", replace(ROOMY, cpu_seconds=0.02), "time"),
        ("while True: print('x' * 1000)", ROOMY, "output"),
    ],
)
def test_runaways_end_and_the_next_answer_scores(plain, body, limits, exceeded):
    for _ in range(20):
        outcome = run(plain, body, limits=limits)
        assert (outcome.exceeded, outcome.result) == (exceeded, None)
        assert exceeded != "time" or outcome.clock_share == 1
        assert passes(plain, "return 1")


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("[bytes(1 << 20) for _ in range(256)]", "MemoryError"),
        ("import mmap; mmap.mmap(-1, 256 << 20)", "OSError"),
        ("os.memfd_create('outside the limit')", "OSError"),
        (FORKS, "OSError"),
        ("import threading; threading.Thread(target=int).start()", "RuntimeError"),
        ("import resource as r; r.prlimit(1, r.RLIMIT_NOFILE, (0, 0))", "OSError"),
    ],
    ids=["memory", "shared memory", "memory file", "processes", "threads", "the worker's limits"],
)
def test_memory_and_processes_are_refused(plain, body, error):
    for _ in range(20):
        assert raises(plain, body, error)
    assert passes(plain, "return 1")


def test_where_processes_are_allowed_they_are_counted_and_do_not_outlive_the_job(spawning):
    assert (
        run(spawning, FORKS, limits=replace(ROOMY, memory_bytes=8192 * MIB)).exceeded == "processes"
    )
    hungry = "os.fork(); os.fork(); held = b'x' * (48 << 20); time.sleep(10)"
    assert run(spawning, hungry).exceeded == "memory"
    assert passes(spawning, "return sum(map(str.isdigit, os.listdir('/proc'))) - 1")


def test_scratch_files_do_not_reach_the_next_job(spawning):
    litter = "return 1 + os.system('cd; mkdir -p a/b; echo x > a/b/c; ln -s /usr d; chmod 0 a')"
    too_deep = "os.chdir('/scratch')\nfor _ in range(3000): os.mkdir('a'); os.chdir('a')\nreturn 1"
    for body in (litter, too_deep):
        assert passes(spawning, body)
        for _ in range(2):  # the two workers swap roles
            assert passes(spawning, "return os.listdir('/scratch')", "assert f() == []")


def test_files_and_variables_outside_are_out_of_reach(either, tmp_path):
    (secret := tmp_path / "hotkey").write_text("secret")
    for path in (secret, __file__):
        assert raises(either, f"open({str(path)!r})", "FileNotFoundError")
    assert passes(either, "return int('PYTHONPATH' not in os.environ)") and os.environ["PYTHONPATH"]


def test_the_system_is_read_only(either):
    for folder in ("/", "/dev/shm/", "/grail/guest/", f"{sys.base_prefix}/lib/"):
        assert raises(either, f"open('{folder}grail-test', 'w')", "OSError")
    assert passes(either, "return len(open(os.__file__).read(1))")


def test_a_loopback_port_outside_is_out_of_reach(either):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        assert raises(either, f"socket.socket().connect({address})", "OSError")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        socket.create_connection(address).close()


def test_hashes_and_random_numbers_are_the_same_everywhere(plain):
    code = "import random; random.seed(0); print([hash('a'), random.random()])"
    expected = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": "0"})
    body = "import random; return [hash('a'), random.random()]"
    assert passes(plain, body, f"assert f() == {expected.decode()}")


def test_a_worker_that_dies_is_an_outage_and_is_replaced():
    others = set(psutil.Process().children(recursive=True))
    with pool() as sandbox:
        assert passes(sandbox, "return 1")
        ours = set(psutil.Process().children(recursive=True)) - others
        assert passes(sandbox, "return 1") and all(p.is_running() for p in ours)  # they stay warm
        killer = threading.Timer(1, lambda: [p.kill() for p in ours if p.name() != "bwrap"])
        killer.start()
        with pytest.raises(OutageError, match="worker"):
            run(sandbox, "time.sleep(60)")
        killer.join()
        assert passes(sandbox, "return 1")


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'No permissions' >&2; exit 1"])
def test_without_a_sandbox_code_is_refused(tmp_path, bwrap):
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    write_lines(tmp_path / "rows.jsonl", adders())
    write_lines(tmp_path / "answers.jsonl", [{"index": 0, "completion": solution("pass")}])
    result = grail(
        *("env", "grade", "mbpp", "--data", "rows.jsonl", "--answers", "answers.jsonl"),
        cwd=tmp_path,
        env=os.environ | {"PATH": str(tmp_path)},
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert "apt install bubblewrap" in result.stderr
    assert ("No permissions" if bwrap else "not on PATH") in result.stderr
