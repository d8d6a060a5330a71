"""A worker: loads its module once, then forks a fresh process for each job.

The job runs under resource limits and a seccomp filter, and the worker watches it from outside.
"""

import ctypes
import errno
import gc
import importlib
import json
import math
import os
import random
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .channel import Channel

_PR_SET_DUMPABLE = 4
_JOB_BYTES = 4096
_OPEN_FILES = 256

SCRATCH = "/scratch"
_MAX_TASKS = 64  # processes and threads, where a job may start any

_TICK_SECONDS = 0.02
_PIPE_BYTES = 1 << 16
_PROCESS_CPU_CLOCK = 2

_COMPUTING = """
    read readv pread64 write writev lseek close recvfrom sendto fcntl ioctl
    open openat stat lstat fstat newfstatat statx access faccessat faccessat2
    getdents64 readlink readlinkat getcwd
    brk mmap munmap mremap mprotect madvise futex
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
    clock_gettime clock_getres gettimeofday time times nanosleep clock_nanosleep
    getpid gettid getuid geteuid getgid getegid getrandom getrusage getrlimit uname sysinfo
    sched_getaffinity sched_yield exit exit_group
"""
# For CUDA's threads, and for the compilers that Triton starts.
_SPAWNING = """
    clone fork vfork execve wait4 waitid kill tgkill getppid getpgrp setsid
    arch_prctl prctl rseq set_robust_list set_tid_address membarrier getcpu
    pipe pipe2 dup dup2 dup3 close_range eventfd2 poll ppoll select pselect6
    epoll_create1 epoll_ctl epoll_wait epoll_pwait timerfd_create timerfd_settime
    socket socketpair bind listen connect getsockname getsockopt setsockopt sendmsg recvmsg
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 symlink symlinkat chdir
    chmod fchmod fchmodat umask ftruncate fallocate fsync flock pwrite64 statfs fstatfs
    get_mempolicy set_mempolicy mbind mlock munlock sched_get_priority_max sched_get_priority_min
"""
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000 | errno.ENOSYS  # which makes libraries try an older call
_MASKED_EQUAL = 7
_NEW_USER_NAMESPACE = 0x10000000
# Calls that are allowed only if these bits of their first argument are clear.
_CLEAR_BITS = {"clone": _NEW_USER_NAMESPACE, "prlimit64": 2**64 - 1}

_EVALUATORS = ("reasoning_gym", "sympy.parsing", "math_verify", "latex2sympy2_extended")


class _Watchdog:
    """Watches a job from outside its process, and ends it at a limit."""

    def __init__(
        self, pid: int, limits: dict[str, Any], output: int, control: socket.socket, spawns: bool
    ) -> None:
        self._pid, self._limits, self._output = pid, limits, output
        self._control, self._spawns = control, spawns
        self._started = time.monotonic()
        self._printed = 0
        self._is_printing = True

    def wait(self) -> dict[str, Any]:
        """Wait for the job's end, and report the limit that it exceeded and its clock share."""
        exceeded = None
        with Path(os.devnull).open("wb") as sink:
            while not exceeded and (self._is_printing or not self._has_ended()):
                self._drain(sink.fileno())
                exceeded = self._exceeded()
        share = self._clock_share()
        ended = self._has_ended()
        status = self._kill()
        # The kernel's kill for want of memory says as little about the job as a timeout does.
        if ended and os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL:
            share = 1
        return {"exceeded": exceeded, "clock_share": min(share, 1)}

    def _drain(self, sink: int) -> None:
        watched = [self._control.fileno(), *([self._output] if self._is_printing else [])]
        ready, _, _ = select.select(watched, [], [], _TICK_SECONDS if self._is_printing else 0)
        if self._control.fileno() in ready:  # it is silent during a job, so the host has gone
            self._kill()
            sys.exit()
        if ready:
            # Spliced, so that no job's output is in the memory that the next one inherits.
            count = os.splice(self._output, sink, _PIPE_BYTES)
            self._printed += count
            self._is_printing = count > 0
        elif not self._is_printing:
            signal.sigtimedwait([signal.SIGCHLD], _TICK_SECONDS)

    def _has_ended(self) -> bool:
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _clock_share(self) -> float:
        cpu = time.clock_gettime(~self._pid << 3 | _PROCESS_CPU_CLOCK)  # clock_getcpuclockid(3)
        wall = time.monotonic() - self._started
        return float(max(cpu / self._limits["cpu_seconds"], wall / self._limits["wall_seconds"]))

    def _exceeded(self) -> str | None:
        if self._printed > self._limits["output_bytes"]:
            return "output"
        if self._clock_share() >= 1:
            return "time"
        if self._spawns:
            tasks, memory = _count_usage()
            if tasks > _MAX_TASKS:
                return "processes"
            if memory > self._limits["memory_bytes"]:
                return "memory"
        return None

    def _kill(self) -> int:
        """Kill the job and all that it started, and return its wait status."""
        is_init = os.getpid() == 1  # and so all other processes that we can see are the job's
        with suppress(ProcessLookupError):
            os.kill(-1 if is_init and self._spawns else self._pid, signal.SIGKILL)
        _, status = os.waitpid(self._pid, 0)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        return status


class _Condition(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


class _SyscallFilter:
    """A seccomp filter that allows only the listed system calls."""

    def __init__(self, spawns: bool) -> None:
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = ctypes.c_void_p
        self._context = ctypes.c_void_p(self._library.seccomp_init(ctypes.c_uint32(_FAIL)))
        for name in f"prlimit64 {_COMPUTING} {_SPAWNING if spawns else ''}".split():
            number = self._library.seccomp_syscall_resolve_name(name.encode())
            if number < 0:  # this architecture has no such call
                continue
            condition = _Condition(0, _MASKED_EQUAL, _CLEAR_BITS.get(name, 0), 0)
            _require_success(
                self._library.seccomp_rule_add_array(
                    self._context,
                    ctypes.c_uint32(_ALLOW),
                    number,
                    int(name in _CLEAR_BITS),
                    ctypes.byref(condition),
                )
            )

    def apply(self) -> None:
        """Filter this process, and all that it starts, for good."""
        _require_success(self._library.seccomp_load(self._context))


def _require_success(status: int) -> None:
    if status:
        raise OSError(-status, "seccomp refused the filter")


def serve(setup_json: str) -> None:
    """Load the worker's module, then run each job that comes over the control socket."""
    setup = json.loads(setup_json)
    sys.path += setup["folders"]
    control, spawns = socket.socket(fileno=0), setup["spawns"]
    module = importlib.import_module(f".{setup['module']}", __package__)
    if warm_up := getattr(module, "warm_up", None):
        warm_up()
    syscalls = _SyscallFilter(spawns)
    _require_filtering(syscalls)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # keeps jobs out of our memory
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets only the signals that it handles
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    gc.freeze()
    control.send(b"{}")

    while True:
        message, descriptors, _, _ = socket.recv_fds(control, _JOB_BYTES, 2)
        if not message:
            return
        job = json.loads(message)
        function = getattr(module, job["function"])
        output, their_output = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(output)
            _run_job(function, job, descriptors, their_output, syscalls, spawns)
        for descriptor in (*descriptors, their_output):
            os.close(descriptor)
        report = _Watchdog(pid, job, output, control, spawns).wait()
        os.close(output)
        report["must_retire"] = setup["scratch"] and not _clear_scratch()
        control.send(json.dumps(report).encode())


def _require_filtering(syscalls: _SyscallFilter) -> None:
    if (pid := os.fork()) == 0:
        syscalls.apply()
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        sys.exit("this kernel does not allow seccomp filters")


def _run_job(
    function: Callable[[Any, Channel], object],
    job: dict[str, Any],
    descriptors: list[int],
    output: int,
    syscalls: _SyscallFilter,
    spawns: bool,
) -> NoReturn:
    try:
        host, peer = (Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors)
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # in place of the control socket
            os.dup2(output, 1)
            os.dup2(output, 2)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            _set_limits(job, spawns)
            syscalls.apply()
            random.seed(0)
            host.send({"result": function(host.receive(), peer)})
        except Exception as error:  # noqa: BLE001 (the host raises it, as an outage)
            host.send({"error": traceback.format_exception_only(error)[-1].strip()[:300]})
    finally:
        os._exit(0)


def _set_limits(job: dict[str, Any], spawns: bool) -> None:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: math.ceil(job["cpu_seconds"]) + 1,  # in case the watch fails
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_NPROC: 2 * _MAX_TASKS,
        # CUDA reserves far more addresses than it uses, so there the watch adds up real memory.
        resource.RLIMIT_DATA if spawns else resource.RLIMIT_AS: job["memory_bytes"],
    }
    for kind, limit in limits.items():
        _, ceiling = resource.getrlimit(kind)
        allowed = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(kind, (allowed, allowed))


def _count_usage() -> tuple[int, int]:
    """Count the threads and the resident bytes of all processes in the jail but ours."""
    tasks = pages = 0
    for process in Path("/proc").iterdir():
        if process.name.isdigit() and process.name != "1":
            with suppress(OSError):  # it has just ended
                fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
                tasks, pages = tasks + int(fields[17]), pages + int(fields[21])
    return tasks, pages * os.sysconf("SC_PAGE_SIZE")


def _clear_scratch() -> bool:
    """Empty the scratch folder, and return whether that worked.

    No job may leave a file, such as a compiled kernel, for the next.
    """
    try:
        _empty(Path(SCRATCH))
    except (OSError, RecursionError):
        return False
    return True


def _empty(folder: Path) -> None:
    folder.chmod(0o700)
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            _empty(entry)
            entry.rmdir()
        else:
            entry.unlink()


def forbid_eval() -> None:
    """Keep the libraries from turning an answer into code, for the rest of this process.

    `eval`, `exec` and `compile` all raise the audit event that this refuses.
    """
    sys.addaudithook(_refuse_eval)


def _refuse_eval(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "compile" and sys._getframe(1).f_globals.get("__name__", "").startswith(
        _EVALUATORS
    ):
        raise ValueError("an answer is never evaluated")
