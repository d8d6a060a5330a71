"""Held-out reward of a published checkpoint."""

from grail.checkpoint.feed import Checkpoint
from grail.envs.task import Task
from grail.generate.evaluate import evaluate
from grail.generate.torch_engine import TorchEngine
from grail.model.device import Placement
from grail.model.language_model import LanguageModel

_PROBLEMS = 32
_SAMPLES = 8
_BATCH_GROUPS = 16


def evaluate_checkpoint(placement: Placement, checkpoint: Checkpoint) -> float:
    engine = TorchEngine(LanguageModel(placement), _BATCH_GROUPS)
    engine.load(checkpoint.folder)
    task = Task.open(checkpoint.manifest.policy, checkpoint.folder)
    return evaluate(engine, task, _PROBLEMS, _SAMPLES).mean_reward
