"""Writes one sample of each stored format, which every later release must still open.

    .venv/bin/python -m tools.format_samples tests/samples/NAME [REVISION [agent]]

Add a folder when a format's version changes. Never write over one.
"""

import json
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
    revision = int(sys.argv[2]) if sys.argv[2:] else 1
    os.chdir(folder)  # so that no file names a path of this machine
    Path("quiz.csv").write_text("prompt,answer\nOne?,1\nTwo?,2\nThree?,3\n")
    mix.MAX_INLINE_BYTES = 0  # so that the rows are published apart
    small = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    model = write_tiny_model(Path("model"), tie_word_embeddings=True, **small)
    if sys.argv[3:]:  # the model must be able to name a box, for rewards to differ
        SETTINGS |= {"env_id": "boxes=1000,quiz:custom", "gen_temperature": 2}
        tokenizer = json.loads((model / "tokenizer.json").read_text())
        words, colours = tokenizer["model"]["vocab"], "red blue green yellow white black pink brown"
        named = f"{colours} {colours.upper()} {colours.title()}".split()
        words |= {new: words.pop(old) for new, old in zip(named, list(words)[::-1], strict=False)}
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with closing(ProverPool([CPU])) as provers:
        net = Net(
            Path(),
            model,
            provers,
            trainer_steps_per_window=2,
            trainer_max_uses=3,
            revision=revision,
            **SETTINGS,
        )
        validator = net.validator()
        cheat = net.miner("cheat", MINERS["fake-reward" if revision == 1 else "best-of-n"])
        for miner in (net.miner("miner"), cheat):
            miner.max_groups = 2
            miner.mine(30)
        for streaks in net.trainer._resting._streaks.values():  # so that a row rests
            streaks[-1] = 255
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
