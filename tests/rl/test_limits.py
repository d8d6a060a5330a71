import os
import signal
import threading
import time

import pytest

from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits, parse_duration


def why_it_stops(limits, work):
    stops = []
    limits.run(work, stops.append)
    [stop] = stops
    return str(stop)


@pytest.mark.parametrize("seconds", [1e-9, 0.2])
def test_the_time_limit_ends_a_wait_even_if_it_is_over_from_the_start(seconds):
    assert "--must-save-by" in why_it_stops(Limits(seconds=seconds), lambda: time.sleep(60))


def test_a_signal_waits_for_held_work_and_never_cuts_the_finish():
    limits, done = Limits(), []

    def work():
        with limits.holding("step"):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
            done.append("step")
        threading.Event().wait(60)

    def finish(why):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)
        done.append(str(why))

    limits.run(work, finish)
    assert done == ["step", "SIGINT was received"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("3h50m", 13_800),
        (" 1.5 Hours", 5400),
        ("3:50:00", 13_800),
        ("1-00:00:01", 86_401),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["90", "1:30", "0s", "-1h", "soon", "1h tomorrow"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ConfigError, match="write it like"):
        parse_duration(text)
