"""Shows on SmolLM2-135M-Instruct, on a CPU, that LoRA, a teacher and `grail sft` teach.

    .venv/bin/python -m tools.fine_tuning lora|network|distill|sft [DIR]

Each prints its figures as JSON, and exits 1 if they miss their mark. DIR keeps the runs, and
`distill` takes its teacher from the one that `lora` left there, or else trains it. A GRAIL_
variable of your own goes before the settings here.
"""

import json
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

from grail.cli.settings import DEFAULT_MODEL
from grail.envs.last_word import LastWord
from grail.envs.tags import chat
from grail.telemetry.events import Events

DEMO = Path(__file__).parents[1] / "research" / "configs" / "last_word.toml"
LORA = {"LORA_RANK": 8, "TRAINER_LR": 4e-4}
USUAL = {
    "DEVICE": "cpu",
    "TRAINER_SAVE_STEPS": 0,
    "TRAINER_EVAL_WINDOWS": 0,
    "TRAINER_WARMUP_STEPS": 0,
    "TRAINER_MICRO_BATCH_TOKENS": 300,  # as in the demo
}


def grail(*arguments: object, **settings: object) -> dict:
    """Run a command on one thread, and return its peaks of memory in GB, at 5 samples a second.

    PSS counts each page once. RSS counts a model's file again for each time that it is mapped.
    """
    settings = {"THREADS": 1, **USUAL, **settings}
    variables = {f"GRAIL_{name}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "grail", *map(str, arguments)]
    process = psutil.Popen(command, env=variables | dict(os.environ), stdout=sys.stderr)
    peaks = {"pss": 0.0, "rss": 0.0}
    while process.poll() is None:
        with suppress(psutil.Error):
            usage = process.memory_full_info()
            peaks = {kind: max(peaks[kind], round(getattr(usage, kind) / 1e9, 2)) for kind in peaks}
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return peaks


def demo(folder: Path, steps: int = 12, **settings: object) -> dict:
    """Train offline on the demo's task."""
    if folder.exists():
        sys.exit(f"{folder} exists: name another DIR")
    flags = ("--config", DEMO, "--dir", folder, "--max-steps", steps)
    peak = grail("train", "--offline", *flags, **settings)
    rewards = [round(event["reward"], 2) for event in Events(folder).read("sampled")]
    return {"peak_gb": peak, "rewards": rewards}


def lora(root: Path) -> tuple[dict, bool]:
    full, adapted = demo(root / "full"), demo(root / "lora", **LORA)
    has_learned = adapted["rewards"][-1] > adapted["rewards"][0] + 0.2
    is_small = all(peak < full["peak_gb"][kind] / 2 for kind, peak in adapted["peak_gb"].items())
    return {"full": full, "lora": adapted}, has_learned and is_small


def network(root: Path) -> tuple[dict, bool]:
    """Step a LoRA trainer, and audit what a miner that knows nothing of LoRA draws after that."""
    from grail.model.device import DeviceConfig
    from grail.protocol.verdict import Outcome
    from tests.support.net import Net

    (folder := root / "network").mkdir()
    device = DeviceConfig(device="cpu", threads=1).activate()
    settings = {name.lower(): value for name, value in LORA.items()}
    net = Net(
        folder, DEFAULT_MODEL, None, device, revision=2, trainer_groups_per_step=2, **settings
    )
    net.miner("miner").mine(30)
    net.train(30)
    validator, feed = net.validator(), net.feed(net.owner)
    net.miner("miner").mine(90)
    audit = net.audit_of(net.report(validator, 90), "miner")
    first, mined = (feed.for_window(window).manifest for window in (30, 90))
    accepted, rejected = (audit.count(each) for each in (Outcome.ACCEPTED, Outcome.REJECTED))
    figures = {"step": mined.step, "accepted": accepted, "rejected": rejected}
    return figures, mined.weights_hash != first.weights_hash and accepted > 0 and not rejected


def distill(root: Path) -> tuple[dict, bool]:
    teacher = root / "full" / "model"
    if not teacher.exists():
        demo(root / "full")
    run = demo(root / "distill", TRAINER_OBJECTIVE="distill", TEACHER_MODEL_ID=teacher)
    before, after = (exact_kl(model, teacher) for model in (DEFAULT_MODEL, root / "distill/model"))
    figures = {"kl_before": before, "kl_after": after, "rewards": run["rewards"]}
    return figures, all(after[unit] < before[unit] / 2 for unit in before)


def exact_kl(student: object, teacher: Path) -> dict:
    """Return KL(student || teacher) over the whole vocabulary, summed over a completion.

    The student draws them for 64 held-out problems. It is all `transformers`' own code.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(teacher, padding_side="left")
    env = LastWord()
    chats = [env.problem(seed, "held_out").messages for seed in range(64)]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    models = [AutoModelForCausalLM.from_pretrained(m, dtype="float32") for m in (student, teacher)]
    plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    with torch.no_grad():
        tokens = models[0].generate(**prompts, max_new_tokens=16, **plain)
        drawn = tokens[:, prompts["input_ids"].shape[1] :]
        is_stop = drawn == tokenizer.eos_token_id
        is_live = is_stop.cumsum(1) - is_stop.long() == 0
        mask = torch.cat((prompts["attention_mask"], torch.ones_like(drawn)), 1)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        ours, theirs = (
            m(tokens, **inputs, logits_to_keep=drawn.shape[1] + 1).logits[:, :-1].log_softmax(2)
            for m in models
        )
    kl = (ours.exp() * (ours - theirs)).sum(2)[is_live]
    return {"token": round(float(kl.mean()), 3), "completion": round(float(kl.sum()) / 64, 2)}


def sft(root: Path) -> tuple[dict, bool]:
    """Teach the tags on some sums, and then run RL on others."""
    pairs = [(a, b) for a in range(2, 30) for b in range(2, 30)]
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs[64:]]
    chats = []
    for a, b in pairs[:64]:
        reply = f"<start_working_out>{a} + {b}</end_working_out><SOLUTION>{a + b}</SOLUTION>"
        asked = chat("instructed", f"What is {a} + {b}?", "the answer alone")
        chats.append({"messages": [*asked, {"role": "assistant", "content": reply}]})
    for name, lines in (("rows", rows), ("chats", chats)):
        (root / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    task, warmed = ("--env", "custom", "--data", root / "rows.jsonl"), root / "sft" / "model"

    def evaluated(model: object, name: str) -> dict:
        sizes = ("--problems", 16, "-k", 2, "--max-tokens", 40)
        grail("eval", "--model", model, *task, *sizes, "-o", root / name)
        found = [json.loads(line) for line in (root / name).read_text().splitlines()]
        tagged = (all(t in r["completion"] for t in ("<SOLUTION>", "</SOLUTION>")) for r in found)
        return {"tagged": fmean(tagged), "reward": round(fmean(r["reward"] for r in found), 2)}

    before = evaluated(DEFAULT_MODEL, "before.jsonl")
    flags = ("--model", DEFAULT_MODEL, "--data", root / "chats.jsonl", "--dir", root / "sft")
    grail("sft", *flags, "--epochs", 2, TRAINER_LR=2e-4, TRAINER_MICRO_BATCH_TOKENS=512)
    after = evaluated(warmed, "after.jsonl")
    flags = ("--model", warmed, *task, "--dir", root / "rl", "--max-steps", 3)
    small = {"GEN_MAX_TOKENS": 40, "TRAINER_GROUPS_PER_STEP": 2, "TRAINER_LR": 1e-5}
    grail("train", "--offline", *flags, **small)
    losses = [round(event["loss"], 2) for event in Events(root / "sft").read("trained")]
    rl = Events(root / "rl")
    counts = {"rl_rounds": len(rl.read("sampled")), "rl_steps": len(rl.read("trained"))}
    figures = {"before": before, "losses": losses, "after": after, **counts}
    return figures, before["tagged"] < 0.1 and after["tagged"] > 0.9 and counts["rl_steps"] == 3


if __name__ == "__main__":
    parts = {part.__name__: part for part in (lora, network, distill, sft)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[2] if sys.argv[2:] else scratch).absolute()
        root.mkdir(parents=True, exist_ok=True)
        figures, has_passed = parts[sys.argv[1]](root)
    print(json.dumps(figures))
    sys.exit(not has_passed)
