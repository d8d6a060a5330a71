"""Inference servers as one `Engine`, kept full with one request per completion."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from threading import Condition, Event

from grail.generate.engine import EngineError, Request
from grail.generate.servers.api import Api
from grail.generate.servers.completions import Completions
from grail.generate.servers.host import Host, Served
from grail.generate.servers.process import ServerProcess
from grail.protocol.episode import Tokens
from grail.protocol.errors import ProtocolViolationError
from grail.protocol.policy import Sampling

_QUEUED_SHARE = 0.125  # of a server's running requests, waiting there so that it never runs dry
_POLL_SECONDS = 0.05


class ServerEngine:
    needs_probe = True

    def __init__(
        self, servers: Sequence[tuple[Api, ServerProcess | None]], max_running: int
    ) -> None:
        """A server without a process is somebody else's to run."""
        self.noise = servers[0][0].NAME
        self._changed = Condition()
        self._hosts = [Host(api, process, self._changed) for api, process in servers]
        self._room = max_running * (1 + _QUEUED_SHARE)
        self._served: Served | None = None

    def load(self, folder: Path, context_length: int | None = None) -> None:
        """At first all servers must work. Later, one is enough while the others are repaired."""
        served, is_first = Served.of(folder, context_length), self._served is None
        with self._changed:
            for host in self._hosts:
                host.want(served)
            self._changed.wait_for(
                lambda: (
                    all(host.is_ready or host.failure for host in self._hosts)
                    or (not is_first and any(host.is_ready for host in self._hosts))
                )
            )
            failures = [host.failure for host in self._hosts if host.failure]
        if failures and is_first:
            raise EngineError(str(failures[0]))
        if len(failures) == len(self._hosts):
            raise failures[0]
        self._served = served

    def generate(
        self,
        requests: Iterable[Request],
        sampling: Sampling,
        stop_ids: frozenset[int],
        cancel: Event,
    ) -> Iterator[tuple[Request, list[Tokens]]]:
        if self._served is None:
            raise ProtocolViolationError("the engine was asked to generate before any load")
        run = Completions(self._hosts, self._changed, self._served, sampling, stop_ids)
        waiting: Iterator[Request] | None = iter(requests)
        try:
            while True:
                with self._changed:
                    done, host = run.take_finished(), run.least_busy()
                    has_room = waiting and host and host.in_flight < self._room
                    if not (done or has_room):
                        if run.error:
                            raise run.error
                        if cancel.is_set() or not (waiting or run.groups):
                            return
                        run.keep_watch()
                        self._changed.wait(_POLL_SECONDS)
                        continue
                yield from done
                if waiting and host and has_room:
                    if not (cancel.is_set() or run.error) and (request := next(waiting, None)):
                        run.start(request, host)
                    else:
                        waiting = None
        finally:
            run.stop()

    def close(self) -> None:
        for host in self._hosts:
            host.close()
