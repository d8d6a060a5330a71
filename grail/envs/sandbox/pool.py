"""A pool of warm workers, the jobs that they run, and the bubblewrap command of their jail."""

import atexit
import json
import os
import shutil
import socket
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grail.envs.sandbox.guest.channel import Channel, ChannelError
from grail.envs.sandbox.guest.worker import SCRATCH
from grail.protocol.errors import ConfigError, OutageError
from grail.runtime.process import Child, last_line

MIB = 1 << 20

# A job that sleeps, or that waits for a busy core, ends at this multiple of its CPU limit.
_WALL_FACTOR = 4

_START_SECONDS = 180  # torch may load from a cold disk
_GRACE_SECONDS = 30
_REPORT_BYTES = 4096

_REMEDY = (
    "install bubblewrap (`apt install bubblewrap libseccomp2`, or the same from dnf or "
    "conda-forge) on Linux, and allow user namespaces. See Sandbox in the manual"
)

_GUEST = Path(__file__).parent / "guest"
_GUEST_HOME = "/grail"
_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); from guest.worker import serve; serve(sys.argv[2])"
)
# Not the whole of /usr: images keep applications, with their settings, under /usr/src.
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_COMPILER = ("/bin", "/sbin", "/usr/bin", "/usr/include", "/usr/libexec", "/etc/alternatives")
_SCRATCH_BYTES = 512 * MIB
_VARIABLES = {
    "LC_ALL": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",  # the header of a set must not differ between nodes
    "TZ": "UTC",
}


@dataclass(frozen=True)
class Limits:
    """What one job may use."""

    cpu_seconds: float
    memory_bytes: int
    output_bytes: int = MIB

    @property
    def wall_seconds(self) -> float:
        return _WALL_FACTOR * self.cpu_seconds


@dataclass(frozen=True)
class Profile:
    """A kind of worker: the module that it runs, and what it may see."""

    module: str  # in `guest`. The worker imports it once, and forks for each job
    packages: tuple[str, ...] = ()  # if any, the folders that they are installed in are visible
    variables: dict[str, str] = field(default_factory=dict)
    jailed: bool = True  # False only where a stranger's text is parsed, and never run
    scratch: bool = False  # adds a small folder to write in
    gpu: bool = False  # adds the devices, a compiler and a few processes. It needs `scratch`
    max_runs: int = 16  # at once
    alone: bool = False  # only `packages` themselves are visible, not all of their folders


@dataclass(frozen=True)
class Job:
    """A call of a function in a worker."""

    function: str  # of the profile's module
    request: Mapping[str, Any]
    limits: Limits


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    result: Any  # None if a limit or a crash ended the run
    exceeded: str | None  # "time", "output", "memory" or "processes"
    clock_share: float  # the most that a job used of its time limits


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


class Sandbox:
    """A pool of workers of one profile, which start when first needed. Threads may share it."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(min(usable_cores(), profile.max_runs))
        self._has_started = False
        atexit.register(self.close)

    def start(self) -> None:
        """Start a first worker. Raises `ConfigError` if this machine cannot run one."""
        if not self._has_started:
            with self._worker():
                self._has_started = True

    def close(self) -> None:
        """End the idle workers."""
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.kill()

    def run(self, job: Job, untrusted: Job | None = None) -> Outcome:
        """Run `job` for its result. `untrusted` runs in another jail, with a channel to `job`."""
        jobs = [job, untrusted] if untrusted else [job]
        try:
            with self._slots, ExitStack() as stack:
                workers = [stack.enter_context(self._worker()) for _ in jobs]
                ends = [stack.enter_context(end) for end in socket.socketpair()]
                channels = [
                    stack.enter_context(worker.begin(each, end))
                    for worker, each, end in zip(workers, jobs, ends, strict=False)
                ]
                try:
                    reply = channels[0].receive()
                except ChannelError:
                    reply = {}
                reports = [worker.report() for worker in workers]
        except (OSError, ConfigError) as error:
            raise OutageError(f"the grader's worker failed: {error}") from error
        exceeded = next((report["exceeded"] for report in reports if report["exceeded"]), None)
        if "error" in reply and not exceeded:
            raise OutageError(f"the grader failed: {reply['error']}")
        share = max(report["clock_share"] for report in reports)
        return Outcome(None if exceeded else reply.get("result"), exceeded, share)

    @contextmanager
    def _worker(self) -> Iterator["_Worker"]:
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.is_alive()]
            worker = self._idle.pop() if self._idle else None
        worker = worker or _Worker(self._profile)
        try:
            yield worker
        except BaseException:
            worker.kill()
            raise
        with self._lock:
            self._idle.append(worker)


class _Worker:
    """The host's handle on one worker process."""

    def __init__(self, profile: Profile) -> None:
        command = _worker_command(profile)
        # The worker ends when this closes. bubblewrap's --die-with-parent follows a thread.
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with tempfile.NamedTemporaryFile() as file:
            log = Path(file.name)
            with theirs:
                self._process = Child(
                    command,
                    stdin=theirs.fileno(),
                    log=log,
                    env=_worker_variables(profile),
                    own_group=True,  # so it has no terminal to type into
                )
            self._control.settimeout(_START_SECONDS)
            try:
                self.report()
            except OSError as error:
                self.kill()
                cause = (last_line(log) or str(error))[:300]
                remedy = f": {_REMEDY}" if profile.jailed else ""
                raise ConfigError(f"the sandbox cannot start ({cause}){remedy}") from None

    @contextmanager
    def begin(self, job: Job, peer: socket.socket) -> Iterator[Channel]:
        """Start a job, and yield the channel to it.

        The request bypasses the worker, whose memory later jobs inherit.
        """
        limits = job.limits
        header = {"function": job.function, "wall_seconds": limits.wall_seconds, **vars(limits)}
        ours, theirs = socket.socketpair()
        with ours:
            for end in (ours, self._control):
                end.settimeout(limits.wall_seconds + _GRACE_SECONDS)
            with theirs, peer:
                descriptors = [theirs.fileno(), peer.fileno()]
                socket.send_fds(self._control, [json.dumps(header).encode()], descriptors)
            channel = Channel(ours)
            with suppress(ChannelError):  # the job is over already, and the report says why
                channel.send(job.request)
            yield channel

    def report(self) -> Any:
        """Wait for the worker's next message: that it is ready, or how its job ended."""
        if not (message := self._control.recv(_REPORT_BYTES)):
            raise ConnectionError("it has ended")
        report = json.loads(message)
        if report.get("must_retire"):
            self.kill()
        return report

    def is_alive(self) -> bool:
        """Return whether the worker runs, and close its socket if not."""
        if not (is_alive := self._process.is_alive):
            self._control.close()
        return is_alive

    def kill(self) -> None:
        """End the worker and its jobs."""
        self._control.close()
        self._process.stop()


def _worker_variables(profile: Profile) -> dict[str, str]:
    """Return all of a worker's environment. It inherits none of ours, which may hold secrets."""
    variables = _VARIABLES | profile.variables
    if profile.scratch:
        variables |= {"HOME": SCRATCH, "TMPDIR": SCRATCH}
    if profile.gpu:
        variables |= {"PATH": "/usr/bin:/bin:/sbin"}
        variables |= {k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"}
    return variables


def _worker_command(profile: Profile) -> list[str]:
    """Return the command that starts a worker, with the little that is mounted in its jail."""
    python = str(Path(sys.executable).resolve())
    folders = sorted({_installed_in(package) for package in profile.packages})
    setup = json.dumps(
        {
            "module": profile.module,
            "folders": folders,
            "spawns": profile.gpu,
            "scratch": profile.scratch,
        }
    )
    start = [python, "-S", "-P", "-B", "-c", _BOOT]
    if not profile.jailed:
        return [*start, str(_GUEST.parent), setup]

    bubblewrap = shutil.which("bwrap")
    if bubblewrap is None:
        raise ConfigError(f"generated code needs a sandbox, and bwrap is not on PATH: {_REMEDY}")
    visible = [*_LIBRARIES, python, f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib")]
    if profile.alone:
        homes = (f"{_installed_in(package)}/{package}" for package in profile.packages)
        folders = [f"{home}{suffix}" for home in homes for suffix in ("", ".libs")]
    if profile.gpu:
        visible += [*_COMPILER, sysconfig.get_path("include"), "/sys"]
    return [
        *(bubblewrap, "--unshare-all", "--unshare-user", "--cap-drop", "ALL"),
        *("--uid", "65534", "--gid", "65534", "--hostname", "sandbox"),
        "--as-pid-1",  # no job can signal the worker, and all jobs end with it
        *("--dev", "/dev"),
        *(("--size", str(_SCRATCH_BYTES), "--tmpfs", SCRATCH) if profile.scratch else ()),
        *(_gpu_mounts() if profile.gpu else ()),
        *(word for path in [*visible, *folders] for word in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(_GUEST), f"{_GUEST_HOME}/guest"),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"),
        *start,
        *(_GUEST_HOME, setup),
    ]


def _gpu_mounts() -> list[str]:
    devices = (str(device) for device in sorted(Path("/dev").glob("nvidia*")))
    return [
        *(word for device in devices for word in ("--dev-bind", device, device)),
        *("--proc", "/proc"),
    ]


def _installed_in(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ConfigError(f"the package {package} is not installed")
    return str(Path(spec.origin).parent.parent)
