"""Repeats an action, with a SIGKILL before its first change to the disk, then its second, and on.

It is a process of its own, since forking needs one without threads. It prints the number of kills.
"""

import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from grail.checkpoint.manifest import FileEntry
from tests.support.weights import Run

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.utime")


def survives(action, changes_allowed):
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code == 0
    changes, pwrite = count(), os.pwrite

    def before(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and next(changes) == changes_allowed:
            os.kill(os.getpid(), signal.SIGKILL)

    os.pwrite = lambda *arguments: (before("os.rename", ()), pwrite(*arguments))[1]
    sys.addaudithook(before)
    action()
    os._exit(0)


def check_and_recover(run, stage):
    files = {p.link.digest[:56]: p.manifest.files for p in run.feed().own()}
    for folder in run.folder.glob("*/checkpoints/" + "?" * 64):
        assert FileEntry.of_folder(folder) == files[folder.name[:56]]
    if stage == "publishing":
        assert run.newest("witness").manifest.step in (19, 20)
        run.publish(20, keep=4)
    for node in ("cache", "newcomer"):
        newest = run.newest(node)
        assert FileEntry.of_folder(newest.folder) == newest.manifest.files
        assert newest.manifest.step == (20 if stage == "publishing" else 19)


def prepare(folder):
    """A full cache that is three deltas behind."""
    run = Run(folder)
    for step in range(20):
        run.publish(step)
        if step < 17:
            run.newest()


def main(stage, root):
    start, work = root / "start", root / "work"
    start.mkdir()
    assert survives(lambda: prepare(start), -1)
    action = {
        "publishing": lambda: Run(work).publish(20, keep=4),
        "patching": lambda: Run(work).newest(),
        "joining": lambda: Run(work).feed("newcomer").for_window(390),
    }[stage]
    for kills in count():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(start, work)
        finished = survives(action, kills)
        assert survives(lambda: check_and_recover(Run(work), stage), -1)
        if finished:
            break
    return kills


if __name__ == "__main__":
    print(main(sys.argv[1], Path(sys.argv[2])))
