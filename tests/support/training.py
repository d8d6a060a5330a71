"""Groups, learners, trainer nodes and offline runs for tests."""

import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from grail.cli.settings import LocalnetSettings
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_calls
from grail.protocol.episode import ASSISTANT, Call, Episode, Group
from grail.protocol.policy import Sampling
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner
from grail.rl.limits import Limits
from grail.rl.trainer import Trainer
from grail.rl.workers import open_workers
from grail.telemetry.events import Events
from grail.trainer.node import TrainerNode
from grail.trainer.offline import OfflineLoop
from grail.trainer.run import Run
from tests.support.envs import write_lines
from tests.support.models import CPU, loaded, random_tokens

STRATEGIES = ("fsdp2", "ddp", "diloco", "pulse_diloco")
# Everything that has state is switched on.
STATEFUL = {
    "adv_estimator": "rae",
    "trainer_kl_coef": 0.02,
    "trainer_kl_target": 0.001,
    "trainer_schedule": "cosine",
    "trainer_warmup_steps": 2,
    "trainer_total_steps": 8,
    "trainer_steps_per_window": 2,
    "trainer_max_uses": 2,
    "trainer_save_steps": 2,
    "dist_diloco_inner_steps": 3,
}
SAMPLING = Sampling(max_tokens=400, temperature=0.6, top_p=1, top_k=0, repetition_penalty=1)


def train_config(**settings):
    return TrainConfig.of(LocalnetSettings(**settings))


def learner(folder, device=CPU, reference=None, workers=None, **settings):
    return Learner(workers or WorkerGroup(device), train_config(**settings), folder, reference)


def start_trainer(subnet, feed, settings, device, state_dir, limits=None, workers=None):
    workers, limits = workers or WorkerGroup(device), limits or Limits()
    trainer = Trainer(workers, settings, limits, state_dir, Events(state_dir))
    return TrainerNode(subnet, feed, Run.of(settings), trainer, state_dir)


def call(prompt, completion, role=ASSISTANT):
    tokens = (np.array(part, np.int32) for part in (prompt, completion))
    return Call(*tokens, role=role, logprobs=np.full(len(completion), -1, np.float32))


def buffered(episodes, number=0, **changes):
    usual = {"window": 0, "hotkey": "miner", "step": 0, "env": "env"}
    sampled = {"temperature": SAMPLING.temperature, "max_tokens": SAMPLING.max_tokens}
    return BufferedGroup(Group(number, tuple(episodes)), **usual | sampled | changes)


def group(rewards=(0.0, 1.0), role=ASSISTANT, **changes):
    episodes = (Episode((call([7], [8 + n], role),), reward) for n, reward in enumerate(rewards))
    return buffered(episodes, **changes)


def scored_group(folder, lengths, seed=0, skew=0.0):
    """Its sampling logprobs are the model's own, give or take `skew`."""
    rng = np.random.default_rng(seed)
    prompt, completions = random_tokens(rng, 7), [random_tokens(rng, n) for n in lengths]
    return scored(folder, prompt, completions, rng, skew)


def scored(folder, prompt, completions, rng=None, skew=0.0):
    rng, calls = rng or np.random.default_rng(0), [call(prompt, tokens) for tokens in completions]
    rewards, episodes = rng.random(len(calls)).tolist(), []
    scores = score_calls(loaded(folder), calls, SAMPLING)
    for each, own, reward in zip(calls, scores, rewards, strict=True):
        logprobs = own.logprobs.numpy() + skew * rng.normal(size=len(own.logprobs))
        episodes.append(Episode((replace(each, logprobs=logprobs.astype(np.float32)),), reward))
    return buffered(episodes)


def with_own_head(tied, folder):
    """A copy of a tied model, with the same config, whose weights also hold a head."""
    path = shutil.copytree(tied, folder) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(1, dims=0)
    save_file(weights, path, metadata={"format": "pt"})
    return folder


def write_custom_data(folder):
    """Rows that `write_answering_model` sometimes gets right."""
    rows = ({"prompt": f"What is {n}?", "answer": str(2 * (n % 6))} for n in range(40))
    return write_lines(folder / "data.jsonl", rows)


def offline(model, folder, limits, workers=None, seed=0, events=None, **changes):
    """Runs until `limits` stop it. Its task rewards many different words."""
    folder.mkdir(exist_ok=True)
    usual = {
        "env_id": "open_ended",
        "gen_max_tokens": 6,
        "trainer_groups_per_step": 2,
        "trainer_lr": 2e-3,
    }
    settings = LocalnetSettings(train_model_id=str(model), **usual | changes)
    events, engine = events or Events(folder), TorchEngine(LanguageModel(CPU), 4)
    trainer = Trainer(workers or WorkerGroup(CPU), settings, limits, folder, events)
    OfflineLoop(Run.of(settings), trainer, engine, seed, folder).run()
    return events


def killed_in_a_save(model, folder, strategy):
    """As a script: dies in its second save, with a file of it half written."""
    rename, saves = Path.rename, []

    def dying(path, target):
        if path.name == "new":
            saves.append(path)
        if len(saves) == 2:
            next(path.glob("*.distcp")).write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    Path.rename = dying
    torch.set_num_threads(1)
    with open_workers(CPU, 2) as workers:
        offline(model, Path(folder), Limits(), workers, dist_strategy=strategy, **STATEFUL)


if __name__ == "__main__":
    killed_in_a_save(*sys.argv[1:])
