"""Training on a mesh of real gloo processes, beside the same training in one process."""

import filecmp
from dataclasses import replace

import numpy as np
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from grail.bench.memory import Rehearsal
from grail.memory.sizes import Work
from grail.model.scoring import score_calls
from grail.protocol.episode import Episode
from tests.support.families import write_family
from tests.support.models import loaded, random_tokens, write_tiny_model
from tests.support.training import SAMPLING, buffered, call, learner, train_config

TOLERANCE, MEMORY_TOLERANCE = 1e-4, 0.15
MODELS = {
    # Its norms see only a rank's own heads, and no degree divides its vocabulary or its MLP.
    "dense": {"family": "qwen3", "vocab_size": 151, "intermediate_size": 97},
    "tied": {"family": "qwen2", "tie_word_embeddings": True, "num_hidden_layers": 3},
    "deep": {"tie_word_embeddings": True, "num_hidden_layers": 5},
}
_LARGER = {
    "dense": {"family": "qwen3"},
    "experts": {"family": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2},
}
_SIZES = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "head_dim": 64,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 4,
}
# Every term of the loss counts, and every step is clipped.
TERMS = {"trainer_entropy_coef": 0.01, "trainer_max_grad_norm": 0.05, "trainer_lr": 1e-4}
_METRICS = ("loss", "gradient_norm", "tokens", "entropy", "kl", "mismatch")


def degrees(**by_kind):
    return {f"dist_{kind}_degree": degree for kind, degree in by_kind.items()}


def write_model(folder, name, seed=0):
    if name not in MODELS:
        return write_family(folder, name, seed)
    return write_tiny_model(folder, seed=seed, pad_token_id=None, **MODELS[name])


def dialogues(folder, seed, *episodes):
    """A group whose episodes have turns of these lengths. What lies between turns has no loss."""
    rng, model, played = np.random.default_rng(seed), loaded(folder), []
    prompt = random_tokens(rng, 7)
    for turns in episodes:
        history, calls = prompt, []
        for length in turns:
            turn = call(history, random_tokens(rng, length))
            own = score_calls(model, [turn], SAMPLING)[0].logprobs.numpy()
            calls.append(replace(turn, logprobs=own + 0.2 * rng.normal(size=length).astype("f")))
            history = np.concatenate((history, turn.completion, random_tokens(rng, 3)))
        played.append(Episode(tuple(calls), 0))
    return buffered(played)


def batches(folder):
    """Micro-batches of uneven lengths, and then one token, which leaves most ranks idle."""
    groups = [dialogues(folder, 0, (40, 2, 9), (1,), (3, 5)), dialogues(folder, 1, (2, 2), (11,))]
    return (groups, [[1, -2, 0.5], [-1, 3]]), ([dialogues(folder, 2, (1,))], [[1]])


def saved(trained, folder):
    """Save a learner, and return the save's whole tensors."""
    trained.save(folder)
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"))


def errors(workers, name, folder, settings):
    """Take two steps, and return the worst relative errors of the metrics and of the gradient.

    Before the second, the mesh resumes from the lone process's save, since AdamW magnifies
    rounding. That step's clipped gradient is read from AdamW's first moment. In the end the lone
    process resumes from the mesh's save, and both must publish the same bytes.
    """
    model, other = (write_model(folder / str(seed), name, seed) for seed in (0, 1))
    shared = TERMS | {n: value for n, value in settings.items() if not n.startswith("dist_")}
    alone = learner(model, reference=other, **shared)
    split = learner(
        model, reference=other, workers=workers, trainer_micro_batch_tokens=32, **shared | settings
    )

    def step(batch, number):
        expected, found = (each.step(*batch, number, 0.1).metrics for each in (alone, split))
        assert expected["gradient_norm"] > TERMS["trainer_max_grad_norm"]
        assert abs(found["changed_share"] - expected["changed_share"]) < 1e-3
        return [abs(found[n] / expected[n] - 1) for n in _METRICS]

    uneven, one_token = batches(model)
    of_metrics, of_gradient = step(one_token, 0), []
    alone.save(folder / "alone")
    split.load(folder / "alone")
    kept = {n: 0.9 * own for n, own in alone.state().items() if n.startswith("means.")}
    of_metrics += step(uneven, 1)
    expected, found = alone.state(), saved(split, folder / "split")
    for key, before in kept.items():
        largest = (expected[key] - before).abs().max()
        of_gradient.append((found[key] - expected[key]).abs().max() / largest)
    alone.load(folder / "split")
    alone.save_weights(folder / "alone.safetensors")
    split.save_weights(folder / "split.safetensors")
    assert filecmp.cmp(folder / "alone.safetensors", folder / "split.safetensors", shallow=False)
    return float(np.max(of_metrics)), float(np.max(of_gradient))


def memory(workers, name, folder, settings):
    """Return the bytes that rank 0 plans for a step, and the most that its allocator holds."""
    config = train_config(trainer_micro_batch_tokens=416, **settings)
    model = write_tiny_model(folder, **_SIZES, **_LARGER[name])
    rehearsal = Rehearsal(model, workers, Work(8, 32, 96), config=config)
    # Now and then gloo frees a buffer on its own thread, where the profiler does not see it.
    figures = min((rehearsal.measure("learner") for _ in range(2)), key=lambda f: f["peak_bytes"])
    return figures["planned_bytes"], figures["peak_bytes"]
