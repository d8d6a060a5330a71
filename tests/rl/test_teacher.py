import json
import shutil

import pytest
import torch

from grail.protocol.errors import ConfigError
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner
from grail.rl.losses import distillation
from grail.rl.teacher import resolve_teacher
from tests.support.models import CPU, reference_logits, reference_model, write_tiny_model
from tests.support.training import scored_group, train_config


def test_in_expectation_the_loss_has_the_gradient_of_the_kl_to_the_teacher():
    """Over every token that another, stale policy could have drawn."""
    torch.manual_seed(0)
    logits = torch.randn(20, requires_grad=True)
    student, teacher = logits.log_softmax(0), torch.randn(20).log_softmax(0)
    stale = (logits.detach() + 0.3 * torch.randn(20)).log_softmax(0)
    losses, kls = distillation(student, stale, teacher)
    exact = (student.exp() * (student - teacher)).sum()
    torch.testing.assert_close((stale.exp() * kls).sum(), exact)
    found, expected = (
        torch.autograd.grad(value, logits, retain_graph=True)
        for value in ((stale.exp() * losses).sum(), exact)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("objective", "reward_weight"), [("distill", 0), ("cispo", 1)])
def test_the_teacher_teaches_alone_or_beside_a_reward(tiny, tmp_path, objective, reward_weight):
    teacher = write_tiny_model(tmp_path, "qwen2", seed=1, vocab_size=160)  # padded further
    entry, models, kl = scored_group(tiny, (2, 6)), [*map(reference_model, (tiny, teacher))], 0
    for call, advantage in zip(entry.group.calls, (1, -2), strict=True):
        ours, theirs = (
            (reference_logits(m, call.prompt, call.completion) / 0.6).log_softmax(1)[
                range(len(call.completion)), call.completion
            ]
            for m in models
        )
        gap = (ours - theirs).detach()
        (((0.5 * gap - reward_weight * advantage) * ours).sum() / 8).backward()
        kl += float(gap.sum()) / 8

    settings = {"trainer_objective": objective, "teacher_coef": 0.5}
    config = train_config(teacher_model_id=str(teacher), **settings)
    found = Learner(WorkerGroup(CPU), config, tiny, teacher=resolve_teacher(config, tiny, 512))
    assert found.accumulate([entry], [[1, -2]], 0)[0]["teacher_kl"] == pytest.approx(kl, 1e-4)
    expected = {name: weight.grad for name, weight in models[0].named_parameters()}
    torch.testing.assert_close(found.optimizer.gradients(), expected, atol=1e-4, rtol=1e-3)


def test_a_teacher_that_could_not_read_the_students_tokens_is_refused(tiny, tmp_path):
    def refused(teacher, message):
        with pytest.raises(ConfigError, match=message):
            resolve_teacher(train_config(teacher_model_id=str(teacher)), tiny, 512)

    file = shutil.copytree(tiny, tmp_path / "swapped") / "tokenizer.json"
    stored = json.loads(file.read_text())
    stored["model"]["vocab"] |= {"user": 8, "assistant": 7}
    file.write_text(json.dumps(stored))
    refused(file.parent, "id 7 is 'assistant' there, and 'user' here")
    refused(write_tiny_model(tmp_path / "narrow", vocab_size=149), "149 embeddings")
    refused(write_tiny_model(tmp_path / "short", max_position_embeddings=64), "reads 64 tokens")
    with pytest.raises(ConfigError, match="GRAIL_TEACHER_MODEL_ID"):
        train_config(trainer_objective="distill").check()
