"""Measures large data: refusing too much, and reading, publishing and opening 2 million rows.

    .venv/bin/python -m tools.large_data

It needs 8 GB in `TMPDIR`. Each part runs in a process of its own, for its peak memory.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from grail.checkpoint.data import DataCache
from grail.envs.data.rows import open_rows
from grail.envs.mix import read_mix
from grail.network.local.store import FolderStore
from grail.protocol.errors import ConfigError
from grail.trainer.data import DataPublisher

TEXT = "Some words come before the question, to make it long. " * 18
ACCOUNT = "0" * 32


@contextmanager
def measured(what):
    wall, cpu = time.monotonic(), time.process_time()
    yield
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{what}: {wall:.1f} s, {cpu:.1f} s of CPU, {peak:.0f} MiB at most", flush=True)


def refuse(path, header, line, count):
    with path.open("w") as file:
        file.write(header)
        file.writelines(line * 1000 for _ in range(count // 1000))
        file.truncate(None if count else 5 << 30)
    with measured(f"refusing {path.name}, of {path.stat().st_size:,} bytes"):
        try:
            read_mix("custom", str(path))
        except ConfigError as error:
            print(error, file=sys.stderr)
    path.unlink()


def publish(folder):
    with (path := folder / "rows.jsonl").open("w") as file:
        for n in range(2_000_000):
            file.write(f'{{"prompt": "{TEXT}\\nWhat is {n} + 1?", "answer": "{n + 1}"}}\n')
    with measured(f"reading {path.stat().st_size:,} bytes"):
        mix = read_mix("custom", str(path))
    path.unlink()
    publisher = DataPublisher(FolderStore(folder, ACCOUNT), folder)
    publisher.datasets, policy = mix.datasets, SimpleNamespace(envs=mix.specs)
    with measured(f"publishing {mix.specs[0].data_bytes:,} bytes"):
        publisher.publish(policy)
    return policy


def fetch(folder, policy):
    with measured("fetching and opening"):
        cached = DataCache(folder / "cache").fetch(FolderStore(folder, ACCOUNT), policy)
        open_rows(policy.envs[0].data_digest, cached)


def apart(function, *arguments):
    with ProcessPoolExecutor(1) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, text = Path(scratch), TEXT[:370]
        apart(fetch, folder, apart(publish, folder))
        apart(refuse, folder / "huge.jsonl", "", "", 0)
        apart(refuse, folder / "a.jsonl", "", f'{{"prompt": "{text}", "answer": 1}}\n', 5_100_000)
        apart(refuse, folder / "a.csv", "prompt,answer\n", f'"{text}",1\n', 5_100_000)
