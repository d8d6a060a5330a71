import json
import logging
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import Mock

import pytest

from grail.protocol.errors import ConfigError
from grail.telemetry.config import TelemetryConfig
from grail.telemetry.events import EVENTS_FILE, Events
from grail.telemetry.logs import choose_log_outputs, configure_logging, now_working_on, printable
from grail.telemetry.sinks import open_events


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"


def test_events_survive_a_cut_line(tmp_path):
    events = Events(tmp_path)
    events.emit("mined", window=30)
    events.emit("sealed", window=30)
    with (tmp_path / EVENTS_FILE).open("a") as file:
        file.write('{"event": "mi')
    assert [event["window"] for event in events.read("mined")] == [30]


def test_a_failing_sink_only_warns(tmp_path, caplog):
    (tmp_path / "a file").touch()
    Events(tmp_path / "a file").emit("mined", window=30)
    assert "cannot write" in caplog.text


@pytest.fixture
def logs(capsys):
    configure_logging("mine", logging.INFO)
    now_working_on(1620)
    yield logging.getLogger("grail")
    choose_log_outputs(False, None)


def test_logs_carry_role_and_window_as_text_or_json(logs, capsys, tmp_path):
    choose_log_outputs(False, tmp_path / "logs" / "node.log")
    logs.error("bad %s", "\x1b[2J\nfake", exc_info=ValueError("\x1b]0;title\x07"))
    first, cause = (tmp_path / "logs" / "node.log").read_text().splitlines()
    assert first.endswith("mine w1620 ERROR bad \\x1b[2J\\nfake") and "\x1b" not in cause
    choose_log_outputs(True, None)
    logs.info("two\nlines")
    last = json.loads((tmp_path / "logs" / "node.log").read_text().splitlines()[-1])
    assert last.items() >= {"role": "mine", "window": 1620, "message": "two\nlines"}.items()


def test_a_log_file_on_a_full_disk_is_reported_once(logs, capsys):
    configure_logging("mine", logging.INFO)  # on the stderr that this phase captures
    choose_log_outputs(False, Path("/dev/full"))
    logs.info("one")
    logs.info("two")
    said = capsys.readouterr().err
    assert said.count("No space left") == 1 and "two" in said and "Traceback" not in said


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_metrics_and_health_are_served_and_a_taken_port_stops_nothing(tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        config = TelemetryConfig(metrics_port=spare.getsockname()[1])
    port, health = config.metrics_port, [True]
    with open_events(
        config, "trainer", tmp_path, True, lambda: health[0], lambda: "idle"
    ) as events:
        events.emit("evaluated", **{"pass@4": 0.5, "why": "text"})
        assert "\ngrail_evaluated_pass_at_4 0.5\n" in get(port, "/metrics")[1]
        assert (get(port, "/healthz")[0], get(port, "/")[0]) == (200, 404)
        health[0] = False
        assert get(port, "/healthz") == (503, "idle\n")
        assert "grail_healthy 0" in get(port, "/metrics")[1]
        with open_events(config, "miner", tmp_path, True, lambda: True) as second:
            second.emit("mined")
    assert "change GRAIL_METRICS_PORT" in caplog.text and events.read("mined")


def test_a_failing_sink_stops_neither_the_node_nor_the_others(tmp_path):
    taken = []
    events = Events(
        tmp_path / "absent", [Mock(side_effect=RuntimeError), lambda *a: taken.append(a)]
    )
    events.emit("mined", groups=2)
    assert taken == [("mined", {"groups": 2})]


def test_the_events_file_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("grail.telemetry.events._FILE_BYTES", 500)
    for number in range(100):
        Events(tmp_path).emit("mined", window=number)
    assert 500 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 1100


def test_wandb_gets_events_and_its_failure_is_only_logged(tmp_path, monkeypatch, caplog):
    config = TelemetryConfig(monitoring_backend="wandb", wandb_mode="offline")
    monkeypatch.setattr("grail.telemetry.sinks.find_spec", lambda _: None)
    with (
        pytest.raises(ConfigError, match="extra"),
        open_events(config, "miner", tmp_path, False, bool),
    ):
        pass
    monkeypatch.setattr("grail.telemetry.sinks.find_spec", bool)
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    wandb.init.return_value.log.side_effect = [None, OSError]
    with open_events(config, "miner", tmp_path, False, bool) as events:
        for _ in range(3):
            events.emit("mined", groups=2)
    wandb.init.return_value.log.assert_called_with({"mined/groups": 2})
    assert "gets no more events" in caplog.text and len(events.read("mined")) == 3
