"""Run a local network on a tiny random model of each family, and check how it went.

python -m tools.families [FAMILY ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch

from grail.checkpoint.weights import Weights
from tests.support.commands import grail
from tests.support.families import MAIN, write_family
from tests.support.models import reference_model

WINDOWS = 4  # the last two are mined on new weights


def run(*arguments: object, folder: Path) -> None:
    """Run a command, and exit if it fails."""
    if (result := grail(*arguments, cwd=folder, timeout=900)).returncode:
        sys.exit(f"grail {' '.join(map(str, arguments))} failed: {result.stderr}")


def check(family: str, folder: Path) -> dict[str, bool]:
    """Print a family's figures, and return what must hold of them."""
    origin = write_family(folder / "origin", family)
    flags = ("--revision", 2, "--env", "open_ended", "--miners", 1, "--windows", WINDOWS)
    run("localnet", "--dir", "run", "--model", origin, *flags, folder=folder)
    run("checkpoint", "export", "--local-dir", "run", "-o", "trained", folder=folder)
    summary = json.loads((folder / "run" / "summary.json").read_text())
    honest, cheat = summary["miners"]
    mined = {c["weights_hash"] for c in summary["checkpoints"] if c["window"] <= 30 * WINDOWS}
    before, after = (reference_model(path) for path in (origin, folder / "trained"))
    with torch.no_grad():
        moved = (after(tokens := torch.arange(30)[None]).logits - before(tokens).logits).abs().max()
    print(
        f"{family}: mined on {len(mined)} weights; honest {honest['accepted']} accepted, "
        f"{honest['rejected']} rejected, weight {honest['weight']:.2g}; best-of-n "
        f"{cheat['rejected']} rejected, weight {cheat['weight']:.2g}",
        end="",
    )
    names = [Weights.open(path).tensors.keys() for path in (origin, folder / "trained")]
    return {
        "two weight changes": len(mined) >= 3,
        "honest miner paid": honest["weight"] > 0 and not honest["failed_windows"],
        "best-of-n caught": cheat["weight"] == 0 and "draw" in cheat["reasons"],
        "export loads, trained": names[0] == names[1] and 0 < float(moved) < 5,
    }


def main() -> None:
    failed = []
    for family in sys.argv[1:] or MAIN:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            failed += [f"{family}: {n}" for n, ok in check(family, Path(folder)).items() if not ok]
        print(f" ({time.monotonic() - started:.0f} s)", flush=True)
    if failed:
        sys.exit(f"not shown: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
