"""Runs each cheat against the real validator, and records the verdicts on all its rollouts.

    .venv/bin/python -m research.detection v6 > research/results/verdicts-v6.json

`research.tables` turns the records into detection rates. Each rollout is audited, so that audits
of any size can be drawn from them afterwards.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from grail.localnet.catalogue import cheats_under
from grail.localnet.cheats import MINERS
from grail.miner.prover_pool import ProverPool
from grail.model.files import resolve_model
from tests.support.models import CPU_BF16, SMOL
from tests.support.net import Net

SETTINGS = {
    "v6": {},
    "v5": {"gen_top_k": 50, "gen_top_p": 0.9},  # the public network's defaults
}
COMMON = {"env_id": "open_ended", "gen_max_tokens": 64, "gen_temperature": 0.7}
# Cheats whose fate is a matter of degree get more windows. The rest are caught or not, always.
WINDOWS = {"honest": 4, "early-eos": 4, "nudge-eos": 3} | dict.fromkeys(
    ("best-of-n", "int4", "int8", "cold", "edit", "no-eos"), 2
)
STALE_LEARNING_RATES = (1e-6, 4e-5)


def observe(net: Net, name: str, windows: list[int]) -> list[dict]:
    """Mine these windows, and return the validator's verdicts on each."""
    miner = net.miner(name, MINERS[name]) if name in MINERS else net.miner(name)
    validator, records = net.validator(), []
    for window in windows:
        net.ledger.advance(window)
        if name == "copy":
            net.miner("victim").mine(window)
        miner.mine(window)
        audits = [a for a in net.report(validator, window).miners if a.hotkey == net.address(name)]
        records.append(compact(audits[0]) if audits else {"claimed": 0, "verdicts": []})
    if saved := miner.events.read("nudged"):
        records[0]["tokens_sent"] = sum(e["tokens"] for e in saved) / sum(
            e["honest_tokens"] for e in saved
        )
    return records


def compact(audit) -> dict:
    """Return what `research.records` needs of an audit."""
    verdicts = [
        [
            v.group,
            v.tokens,
            round(v.margin_sum, 4),
            {b.check: b.conclusive for b in v.breaches},
            int(v.strained_stop),
        ]
        for v in audit.verdicts
    ]
    return {"claimed": audit.claimed, "void": audit.void is not None, "verdicts": verdicts}


def measure(proof: str, name: str, provers: ProverPool, model: Path, **settings) -> list[dict]:
    """Record one kind of miner on a subnet of its own."""
    with tempfile.TemporaryDirectory() as folder:
        settings = COMMON | SETTINGS[proof] | settings
        net = Net(Path(folder), model, provers, CPU_BF16, proof=proof, **settings)
        if name != "stale":
            net.trainer = None  # its optimizer state is most of our memory
            return observe(net, name, [30 * n for n in range(1, WINDOWS.get(name, 1) + 1)])
        net.miner("teacher").mine(30)
        net.train(30)
        if net.owner.own_commitment().seal.window != 90:
            raise SystemExit("the trainer took no step, so nothing is stale")
        return observe(net, name, [90, 120])


def main(proof: str) -> None:
    model, results = resolve_model(SMOL), {}
    CPU_BF16.activate()
    # Few completions reach a natural end within 64 tokens, and this cheat needs one.
    longer = {"nudge-eos": {"gen_max_tokens": 256}} if proof == "v6" else {}
    names = ("honest", *cheats_under(1))
    runs = [(name, name, longer.get(name, {})) for name in names if name != "stale"]
    runs += [(f"stale, lr {lr:g}", "stale", {"trainer_lr": lr}) for lr in STALE_LEARNING_RATES]
    with closing(ProverPool([CPU_BF16])) as provers:
        for label, name, settings in runs:
            print(label, file=sys.stderr, flush=True)
            results[label] = measure(proof, name, provers, model, **settings)
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in results.items())
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main(sys.argv[1])
