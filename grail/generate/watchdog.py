"""Runs a server, and ends it with all its children when the miner ends, however that happens.

It leads a new process group. The first line of input is the admin key, which servers print with
their arguments.
"""

import os
import signal
import sys
from concurrent.futures import wait
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT

from grail.runtime.process import Child, end_with_parent
from grail.runtime.threads import in_background

_LAST_OUTPUT_SECONDS = 2


def _relay(server: Child, key: bytes) -> None:
    for line in server.stdout or ():
        with suppress(OSError):  # a full disk must not block the server
            os.write(sys.stdout.fileno(), line.replace(key, b"***"))


def _end_all() -> None:
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Run the command in the arguments until it or our parent ends."""
    key = sys.stdin.buffer.readline().strip()
    server = Child(sys.argv[1:], stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    try:
        relay = in_background(lambda: _relay(server, key))
        end_with_parent(_end_all)
        server.wait()
        wait([relay], _LAST_OUTPUT_SECONDS)
    finally:
        _end_all()


if __name__ == "__main__":
    main()
