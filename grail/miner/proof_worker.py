"""A proof worker's process. It holds a model and never the wallet, and ends with its parent."""

import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from grail.miner.proof import prove
from grail.model.device import Placement
from grail.model.language_model import LanguageModel
from grail.protocol.errors import GrailError
from grail.runtime.process import end_with_parent


def serve(parent: Connection) -> None:
    placement: Placement = parent.recv()
    placement.apply()
    model = LanguageModel(placement)
    while True:
        job = parent.recv()
        try:
            if isinstance(job, Path):
                model.load(job)
                parent.send([])
            else:
                parent.send(prove(model, job))
        except GrailError as error:
            parent.send(error)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    end_with_parent()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
