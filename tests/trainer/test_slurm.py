"""The job file, with stand-ins for Slurm's two commands."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from torch.distributed.run import parse_args

from grail.rl.limits import parse_duration

JOB = Path(__file__).parents[2] / "research" / "configs" / "train.sbatch"


def submit(folder, *arguments, **variables):
    for name, body in {"scontrol": "printf 'a1\\na2\\n'", "srun": "printf '%s\\n' \"$@\""}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NODELIST": "a[1-2]", "JOB_NUM_NODES": 2, "GPUS_ON_NODE": 8}
    job["JOB_END_TIME"] = int(time.time()) + 3600
    env = {f"SLURM_{name}": str(value) for name, value in job.items()} | variables
    env["PATH"] = f"{folder}{os.pathsep}{os.defpath}"
    return subprocess.run(["bash", JOB, *arguments], env=env, capture_output=True, text=True)


def test_the_job_starts_a_rank_on_each_gpu_and_saves_before_its_end(tmp_path):
    shared = {"GRAIL_STATE_DIR": "/shared/state", "GRAIL_CACHE_DIR": "/shared/cache"}
    words = submit(tmp_path, "my run.toml", "--max-steps", "3", **shared).stdout.splitlines()
    run = parse_args(words[words.index("torchrun") + 1 :])
    assert (run.nnodes, run.nproc_per_node, run.rdzv_endpoint) == ("2", "8", "a1:29500")
    seconds = parse_duration(run.training_script_args.pop(4))
    assert seconds == pytest.approx(3300, abs=120) and run.module and run.training_script == "grail"
    flags = ["--config", "my run.toml", "--must-save-by", "--max-steps", "3"]
    assert run.training_script_args == ["train", *flags]


def test_it_refuses_folders_that_hosts_may_not_share(tmp_path):
    result = submit(tmp_path, "run.toml")
    assert result.returncode and "GRAIL_STATE_DIR: set it" in result.stderr
