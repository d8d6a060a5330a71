"""Times the demo's RL step in `grail train --offline` and in TRL's `GRPOTrainer`, on a CPU.

    HF_HUB_DISABLE_TELEMETRY=1 python -m research.against_trl --dtype bfloat16 --steps 12

It needs `trl==1.20.*` beside grail. TRL gets the prompts that grail drew, and its grader, loss and
optimizer. A step is all from one update of the weights to the next.
"""

import argparse
import json
import logging
import os
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

from grail.cli.settings import Settings, load_settings
from grail.envs.base import Problem
from grail.envs.last_word import LastWord
from grail.model.files import resolve_model
from grail.ops.report import line_chart
from grail.rl.limits import Limits
from grail.rl.losses import RATIO_BOUND
from grail.telemetry.events import Events
from grail.telemetry.logs import configure_logging
from grail.trainer.offline import run_offline
from grail.trainer.rounds import Round, Rounds
from grail.trainer.run import Run
from research.records import RESULTS
from research.training import CONFIG

GROUPS = 4
_MOST_STEPS = 50  # after which grail may stop for want of anything to learn


@dataclass(frozen=True)
class Step:
    """One round of sampling, and the update that followed."""

    reward: float
    tokens: int  # sampled
    ended: float


def run_grail(settings: Settings, count: int, seed: int, folder: Path) -> list[Step]:
    """Train offline. Flat groups, which grail would leave out, are trained on as in TRL."""
    events = Events(folder)
    with (
        patch("grail.trainer.offline.is_useful_by_role", return_value=True),
        patch("grail.rl.trainer.is_useful", return_value=True),
    ):
        configs = (Run.of(settings), settings, settings, settings, Limits(count))
        run_offline(*configs, folder, seed, lambda: nullcontext(events), folder)
    steps, rounds = [], Rounds(folder)
    for event, kept in zip(events.read("trained"), rounds.read(rounds.numbers()), strict=True):
        tokens = sum(len(rollout.completion_tokens) for rollout in kept.rollouts)
        if event["tokens"] != tokens:
            raise SystemExit(f"grail did not train on all of round {kept.number}: see run_grail")
        steps.append(Step(event["reward"], tokens, event["time"]))
    return steps


def run_trl(settings: Settings, rounds: list[Round], seed: int, folder: Path) -> list[Step]:
    """Take a step of TRL on each round's prompts."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    env, sampled, steps = LastWord(settings.style), list[tuple[float, int]](), list[Step]()
    firsts = [rollout for kept in rounds for rollout in kept.rollouts if rollout.slot == 0]

    def grade(
        completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        pairs = zip(answer, completions, strict=True)
        rewards = [env.grade(Problem([], word), reply["content"]).reward for word, [reply] in pairs]
        sampled.append((fmean(rewards), sum(map(len, completion_ids))))
        return rewards

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.append(Step(*sampled[-1], time.time()))

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        seed=seed,
        max_steps=len(rounds),
        shuffle_dataset=False,
        num_generations=settings.group_size,
        per_device_train_batch_size=settings.group_size,
        gradient_accumulation_steps=GROUPS,
        max_completion_length=settings.gen_max_tokens,
        temperature=settings.gen_temperature,
        # As in grail: fp32 masters under either precision, and on a CPU no second forward pass.
        model_init_kwargs={"dtype": "float32"},
        bf16=settings.dtype == "bfloat16",
        activation_checkpointing=False,
        loss_type="cispo",
        epsilon_high=RATIO_BOUND,
        optim="adamw_torch_fused",
        learning_rate=settings.trainer_lr,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.1,
        max_grad_norm=settings.trainer_max_grad_norm,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        str(resolve_model(str(settings.train_model_id))),
        grade,
        config,
        Dataset.from_list([{"prompt": r.messages, "answer": r.reference} for r in firsts]),
        callbacks=[Clock()],
    )
    chat = trainer.processing_class.apply_chat_template
    for first in firsts:
        if chat(first.messages, add_generation_prompt=True)["input_ids"] != first.prompt_tokens:
            raise SystemExit("TRL would read other prompts than grail did: see the chat template")
    trainer.train()
    return steps


def figures(steps: list[Step]) -> dict[str, Any]:
    """Return one side's figures. The first step warms up, and is not timed."""
    seconds = [round(step.ended - before.ended, 2) for before, step in pairwise(steps)]
    return {
        "median": median(seconds),
        "least": min(seconds),
        "most": max(seconds),
        "seconds": seconds,
        "tokens": [step.tokens for step in steps],
        "rewards": [round(step.reward, 4) for step in steps],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=RESULTS, help="The folder for JSON and SVG")
    args = parser.parse_args()
    if not 2 <= args.steps <= _MOST_STEPS:
        parser.error(f"--steps must be 2 to {_MOST_STEPS}")
    versions = {name: version(name) for name in ("trl", "transformers", "torch")}
    setup = {"dtype": args.dtype, "threads": args.threads}
    only_steps = {"trainer_steps_per_window": 1, "trainer_save_steps": 0, "trainer_eval_windows": 0}
    settings = load_settings(
        Settings, CONFIG, trainer_groups_per_step=GROUPS, **setup, **only_steps
    )
    configure_logging("train", logging.INFO)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ours = run_grail(settings, args.steps, args.seed, folder)
        rounds = list(Rounds(folder).read(range(1, args.steps + 1)))
        theirs = run_trl(settings, rounds, args.seed, folder / "trl")

    sides = {"grail": figures(ours), "trl": figures(theirs)}
    ratio = sides["trl"]["median"] / sides["grail"]["median"]
    record = setup | {"seed": args.seed, "versions": versions, "ratio": ratio} | sides
    curves = {f"{name}: mean reward": list(enumerate(s["rewards"])) for name, s in sides.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"trl-{args.dtype}.json").write_text(json.dumps(record) + "\n")
    (args.out / f"trl-{args.dtype}.svg").write_text(line_chart(curves, "step") + "\n")
    for name, side in sides.items():
        spread = "{median:.1f} s a step ({least:.1f} to {most:.1f})".format(**side)
        print(f"{name}: {spread}, on {fmean(side['tokens'][1:]):.0f} sampled tokens")
    print(f"grail is {ratio:.1f} times as fast")


if __name__ == "__main__":
    main()
