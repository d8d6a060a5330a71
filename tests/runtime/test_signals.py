import signal
import subprocess
import sys
from signal import Signals

import pytest

from grail.runtime import signals

PRELUDE = "import signal, time; from grail.runtime import signals, threads\n"
UNWINDS = """
signals.exit_on_sigterm()
try:
    {}
    time.sleep(120)
except Exception:
    print("caught")
finally:
    print("unwound")
"""


def run(code):
    command = [sys.executable, "-c", PRELUDE + code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    return result.returncode, result.stdout


def test_a_handler_lasts_for_its_block_however_that_ends():
    before, seen = signal.getsignal(Signals.SIGUSR2), []
    with pytest.raises(KeyError), signals.handling(seen.append, Signals.SIGUSR2):
        with signals.handling(lambda _: seen.append("inner"), Signals.SIGUSR2):
            signal.raise_signal(Signals.SIGUSR2)
        signal.raise_signal(Signals.SIGUSR2)
        raise KeyError
    assert seen == ["inner", Signals.SIGUSR2] and seen[1].name == "SIGUSR2"
    assert signal.getsignal(Signals.SIGUSR2) == before


@pytest.mark.parametrize(
    "cause",
    [
        "signal.raise_signal(signal.SIGTERM)",
        "threads.in_background(lambda: (time.sleep(0.2), signals.interrupt_main_thread()))",
    ],
    ids=["from outside", "from a thread"],
)
def test_sigterm_unwinds_past_error_handlers_with_a_shells_status(cause):
    assert run(UNWINDS.format(cause)) == (143, "unwound\n")


def test_ignored_signals_do_nothing():
    code = "signals.ignore(*signals.STOP_SIGNALS); *map(signal.raise_signal, signals.STOP_SIGNALS),"
    assert run(code) == (0, "")
