"""A local network on a tiny model, with kills, outages, stalls, and files lost or damaged.

    python -m tools.soak [--windows 200] [--kills 50] [--damages 100] [--seed 0] [--dir DIR]
                         [--revision 1 | 2 | 1-2]

Prints its figures as JSON, and exits 1 if an invariant was broken.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tools.soak.invariants import Judge
from tools.soak.storm import Storm


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("windows", 200), ("kills", 50), ("damages", 100), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dir", type=Path, help="a new folder, in which the run is kept")
    parser.add_argument(
        "--revision",
        choices=("1", "2", "1-2"),
        default="1",
        help="1-2 crosses over a third of the way in",
    )
    given = parser.parse_args()
    if given.dir and given.dir.exists():
        parser.error(f"{given.dir} exists: name a new folder")
    if given.windows < 10:
        parser.error("a storm needs at least 10 windows")
    with tempfile.TemporaryDirectory() as scratch:
        revisions = [int(number) for number in given.revision.split("-")]
        storm = Storm((given.dir or Path(scratch, "run")).absolute(), given.seed, revisions)
        storm.run(given.windows, given.kills, given.damages)
        judge = Judge(storm, given.windows)
        figures = judge.figures()
    print(json.dumps({**figures, "broken": judge.broken}, indent=2))
    return bool(judge.broken)


if __name__ == "__main__":
    sys.exit(main())
