"""Refuses sockets other than loopback. On PYTHONPATH, so every process of the suite loads it."""

import atexit
import gc
import ipaddress
import sys


def _is_loopback(host):
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refuse_outside(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_loopback(host):
        raise RuntimeError(f"the tests may use loopback only, not {host!r}")


sys.addaudithook(_refuse_outside)
gc.set_threshold(50_000)  # collecting while torch is imported is a seventh of a process's start
atexit.register(gc.freeze)  # and collecting it at the end is another
