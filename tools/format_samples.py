"""Writes one sample of each stored format, which every later release must still open.

    .venv/bin/python -m tools.format_samples tests/samples/NAME

Add a folder when a format's version changes. Never write over one.
"""

import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

from grail.envs import mix
from grail.localnet.cheats import MINERS
from grail.localnet.plan import PLAN_FILE, Plan
from grail.miner.prover_pool import ProverPool
from tests.support.models import CPU, write_tiny_model
from tests.support.net import Net

SETTINGS = {
    "env_id": "open_ended=1000,quiz:custom",
    "env_data": "quiz.csv",
    "answer_format": "plain",
    "system_prompt": "the king",
    "gen_max_tokens": 4,
    "trainer_save_steps": 1,
    "trainer_groups_per_step": 1,
}

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    os.chdir(folder)  # so that no file names a path of this machine
    Path("quiz.csv").write_text("prompt,answer\nOne?,1\nTwo?,2\n")
    mix.MAX_INLINE_BYTES = 0  # so that the rows are published apart
    small = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    model = write_tiny_model(Path("model"), tie_word_embeddings=True, **small)
    with closing(ProverPool([CPU])) as provers:
        net = Net(
            Path(), model, provers, trainer_steps_per_window=2, trainer_max_uses=3, **SETTINGS
        )
        validator = net.validator()
        net.miner("miner").mine(30)
        net.miner("cheat", MINERS["fake-reward"]).mine(30)
        net.train(30)
        net.report(validator)
        net.ledger.advance(64)
    net.ledger.query("PRAGMA wal_checkpoint(TRUNCATE)")
    plan = Plan(
        format=2,
        seed=0,
        model="model",
        model_folder="model",
        env="open_ended",
        recipe={"answer_format": "plain"},
        miners=1,
        cheats=(),
    )
    Path(PLAN_FILE).write_text(plan.model_dump_json())
    for scratch in ("cache", "model", "wallets", "trainer/outgoing"):
        shutil.rmtree(scratch)
    for leftover in (Path("quiz.csv"), *Path().glob("chain.sqlite-*")):
        leftover.unlink()
