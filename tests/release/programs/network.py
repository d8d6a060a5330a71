"""Drives a local network whose nodes run different source trees.

It runs on the oldest release, whose private names never change. The nodes are real commands.
"""

import json
import socket
import sys
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

from grail.localnet.processes import Processes

from grail.localnet.driver import next_block
from grail.localnet.plan import TRAINER, Node, Plan, RunFolder
from grail.network.local.chain import LocalChain
from grail.protocol.constants import LOCAL

request = json.loads(Path(sys.argv[1]).read_text())
others = {Node(name, node["command"]): node["variables"] for name, node in request["nodes"].items()}


class Mixed(Plan):
    @property
    def nodes(self):
        return [TRAINER, *others]


plan = Mixed(seed=0, model="", model_folder="", env="", recipe={}, miners=0, cheats=())
folder = RunFolder(Path(request["folder"]))
folder.path.mkdir()
ledger = folder.set_up(plan)
addresses = {node: folder.hotkey(node).address for node in plan.nodes}
with ExitStack() as stack:
    spare = {
        node: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for node in addresses
    }
    ports = {node: server.getsockname()[1] for node, server in spare.items()}
shared = {}
processes = Processes(folder, shared)


def start(node, variables):
    shared.clear()
    shared.update(variables, GRAIL_METRICS_HOST="127.0.0.1", GRAIL_METRICS_PORT=str(ports[node]))
    ledger.forget_waiters(addresses[node])
    processes.start(node)


def wait_for_all():
    while len(awaited := ledger.waiters()) < len(addresses):
        processes.require_alive()
        time.sleep(0.05)
    return min(awaited.values())


def get(node, path):
    with closing(HTTPConnection("127.0.0.1", ports[node], timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def retire(node):
    """Returns its telemetry. A node that takes its place starts with no events."""
    file = folder.state(node) / "events.jsonl"
    found = {"metrics": get(node, "/metrics"), "health": get(node, "/healthz")}
    processes.stop([node])
    found["events"] = [json.loads(line) for line in file.read_text().splitlines()]
    file.unlink()
    return found


nodes = {}
with closing(processes):
    for node, variables in others.items():
        start(node, variables)
    for name, turn in request["trainers"].items():
        start(TRAINER, turn["variables"])
        awaited = wait_for_all()
        while ledger.head() < turn["through"] + LOCAL.audit_offset:
            if LOCAL.window_at(ledger.head()) == request["weights_vanish_in"]:
                ledger.query("DELETE FROM weights")
            ledger.advance(next_block(ledger.head(), awaited))
            awaited = wait_for_all()
        nodes[name] = retire(TRAINER)
    for node in others:
        weights = LocalChain(ledger, addresses[node]).weights(addresses[node])
        nodes[node.name] = retire(node) | {
            "hotkey": addresses[node],
            "weights": {plan.nodes[uid].name: weight for uid, weight in weights.items()},
        }
Path(sys.argv[2]).write_text(json.dumps(nodes))
