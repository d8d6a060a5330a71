"""Where events go besides their file: Prometheus metrics, and Weights & Biases."""

import logging
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from grail.protocol.errors import ConfigError
from grail.runtime.threads import in_background
from grail.telemetry.config import TelemetryConfig
from grail.telemetry.events import Events, Fields, Sink

PORTS = {"miner": 9101, "validator": 9102, "trainer": 9103}

_CLIENT_SECONDS = 10
_WANDB_BACKLOG = 1000  # events, after which new ones are dropped
_WANDB_FLUSH_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def open_events(
    config: TelemetryConfig,
    role: str,
    folder: Path,
    is_live: bool,
    is_healthy: Callable[[], bool],
    explain: Callable[[], str] = lambda: "stalled",
    sinks: Sequence[Sink] = (),
) -> Iterator[Events]:
    """Open a node's events, with these sinks and those that `config` asks for.

    Only a node on the live network serves metrics without being asked to. `explain` gives the text
    of `/healthz` while the node is unhealthy.
    """
    sinks = list(sinks)
    port = PORTS[role] if config.metrics_port is None and is_live else config.metrics_port
    with ExitStack() as stack:
        if port:
            sinks.append(metrics := Metrics(is_healthy))
            stack.enter_context(serving(metrics, config.metrics_host, port, explain))
        if config.monitoring_backend == "wandb":
            sink = _wandb_sink(config.wandb_project, config.wandb_mode, role, folder)
            sinks.append(stack.enter_context(sink))
        yield Events(folder, sinks)


class Metrics:
    """A sink that keeps each number's last value in a gauge, `grail_EVENT_FIELD`."""

    def __init__(self, is_healthy: Callable[[], bool]) -> None:
        self.is_healthy = is_healthy
        self._registry, self._lock = CollectorRegistry(), threading.Lock()
        self._gauges: dict[str, Gauge] = {}
        ProcessCollector(registry=self._registry)
        self._gauge("grail_healthy").set_function(is_healthy)
        self._counts = Counter("grail_events", "Events", ["event"], registry=self._registry)
        self._times = Gauge(
            "grail_last_event_timestamp_seconds", "Its time", ["event"], registry=self._registry
        )

    def __call__(self, event: str, fields: Fields) -> None:
        self._counts.labels(event).inc()
        self._times.labels(event).set_to_current_time()
        for field, value in fields.items():
            if isinstance(value, int | float):
                self._gauge(re.sub(r"\W", "_", f"grail_{event}_{field.replace('@', '_at_')}")).set(
                    value
                )

    def text(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def _gauge(self, name: str) -> Gauge:
        with self._lock:
            if name not in self._gauges:
                self._gauges[name] = Gauge(name, "Its last value", registry=self._registry)
            return self._gauges[name]


@contextmanager
def serving(metrics: Metrics, host: str, port: int, explain: Callable[[], str]) -> Iterator[None]:
    """Serve `/metrics` and `/healthz` until the block ends. A taken port is only logged."""

    class Handler(BaseHTTPRequestHandler):
        timeout = _CLIENT_SECONDS

        def do_GET(self) -> None:
            status, body = 404, b"see /metrics and /healthz\n"
            if self.path.partition("?")[0] == "/metrics":
                status, body = 200, metrics.text()
            elif self.path == "/healthz":
                status, text = (200, "ok") if metrics.is_healthy() else (503, explain())
                body = f"{text}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        log.error("no metrics on %s:%d (%s): change GRAIL_METRICS_PORT", host, port, error.strerror)
        yield
        return
    with server:
        in_background(server.serve_forever)
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def _wandb_sink(project: str, mode: str, role: str, folder: Path) -> Iterator[Sink]:
    """Send events to Weights & Biases from a thread, so that a node never waits for it."""
    if find_spec("wandb") is None:
        raise ConfigError(
            'GRAIL_MONITORING_BACKEND=wandb needs its extra: pip install "wandb>=0.19,<1"'
        )
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    waiting: queue.Queue[tuple[str, Fields] | None] = queue.Queue(_WANDB_BACKLOG)

    def send() -> None:
        try:
            wandb = import_module("wandb")
            # It gets our events alone: not the console, the command line or the code.
            quiet = wandb.Settings(console="off", x_disable_meta=True, save_code=False, silent=True)
            run = wandb.init(project=project, mode=mode, job_type=role, dir=folder, settings=quiet)
            for event, fields in iter(waiting.get, None):
                run.log({f"{event}/{name}": value for name, value in fields.items()})
            run.finish()
        except Exception as error:  # noqa: BLE001 (no sink is worth a node)
            log.error("Weights & Biases gets no more events: %s", type(error).__name__)

    def put(item: tuple[str, Fields] | None) -> None:
        with suppress(queue.Full):
            waiting.put_nowait(item)

    sender = in_background(send)
    try:
        yield lambda event, fields: put((event, fields))
    finally:
        put(None)
        wait([sender], _WANDB_FLUSH_SECONDS)
