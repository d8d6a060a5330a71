"""LoRA in the learner, against `peft`'s own model."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from grail.model.adapter import Adapter
from grail.protocol.errors import ConfigError
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner
from grail.rl.lora import going_on_from
from grail.rl.workers import open_workers
from tests.support.models import CPU, CPU_BF16, reference_logits, reference_model
from tests.support.training import learner, scored_group, train_config

ADVANTAGES = [[1, -1], [0.5, -2, 1]]
LORA = {"lora_rank": 3, "trainer_lr": 1e-2, "trainer_warmup_steps": 0}


@pytest.fixture(scope="module")
def batch(tiny):
    return [scored_group(tiny, (1, 3), 0), scored_group(tiny, (40, 1, 9), 1)]


def peft_adapter(base, folder, **options):
    """One that `peft` wrote, and that changes its base."""
    torch.manual_seed(0)
    usual = {"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    model = get_peft_model(reference_model(base), LoraConfig(**usual | options))
    model.save_pretrained(folder)
    return model


def from_adapter(base, folder, workers=None, reference=None, **settings):
    adapter = Adapter.read(folder)
    config = going_on_from(adapter, train_config(**settings))
    return Learner(workers or WorkerGroup(CPU), config, base, reference, adapter=adapter)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "layers_to_transform": [1]}])
def test_the_gradient_is_pefts_with_the_base_as_the_reference(tiny, batch, tmp_path, options):
    plain, base = peft_adapter(tiny, tmp_path, **options), reference_model(tiny)
    for entry, advantages in zip(batch, ADVANTAGES, strict=True):
        for call, advantage in zip(entry.group.calls, advantages, strict=True):
            ours, theirs = (
                (reference_logits(m, call.prompt, call.completion) / 0.6).log_softmax(1)[
                    range(len(call.completion)), call.completion
                ]
                for m in (plain, base)
            )
            gap = theirs.detach() - ours
            ratio = (ours.detach() - torch.from_numpy(call.logprobs)).exp().clamp(max=5)
            ((-ratio * advantage * ours + 0.1 * (gap.exp() - gap - 1)).sum() / 54).backward()

    found = from_adapter(tiny, tmp_path, reference=tiny, trainer_activation_checkpointing=True)
    assert found.accumulate(batch, ADVANTAGES, 0.1)[0]["kl"] > 0.01
    expected = {n: w.grad for n, w in plain.base_model.model.named_parameters() if w.requires_grad}
    torch.testing.assert_close(found.optimizer.gradients(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("device", [CPU, CPU_BF16])
def test_only_adapters_have_state_and_the_merge_is_pefts_in_fp32(tiny, batch, tmp_path, device):
    own, base = learner(tiny, device, **LORA), load_file(tiny / "model.safetensors")
    own.save_weights(tmp_path / "first")
    torch.testing.assert_close(load_file(tmp_path / "first"), base, atol=0, rtol=0)
    for step in range(3):
        own.step(batch, ADVANTAGES, step, 0)
        own.save_weights(tmp_path / "merged")
    assert all(".lora_" in name for name in own.state().keys() - {"steps", "rng"})

    own.save_adapter(tmp_path / "adapter", str(tiny))
    theirs = PeftModel.from_pretrained(reference_model(tiny), tmp_path / "adapter")
    expected = {n: w.bfloat16() for n, w in theirs.merge_and_unload().state_dict().items()}
    merged = load_file(tmp_path / "merged")
    assert merged.keys() == base.keys()
    for name, weight in merged.items():
        assert torch.equal(weight, base[name]) == ("_proj.weight" not in name)
        assert (weight != expected[name]).float().mean() < 0.001  # ties, by the order of a sum


@pytest.mark.serial
def test_two_ranks_take_the_steps_of_one(tiny, batch, tmp_path):
    def train(name, workers=None, **settings):
        own = learner(tiny, reference=tiny, workers=workers, **LORA | settings)
        metrics = [own.step(batch, ADVANTAGES, step, 0.1).metrics for step in range(2)]
        own.save_adapter(tmp_path / name, str(tiny))
        own.save_weights(tmp_path / name / "merged")
        assert (
            load_file(tmp_path / name / "merged").keys()
            == load_file(tiny / "model.safetensors").keys()
        )
        return [metrics[1][key] for key in ("loss", "kl", "gradient_norm")]

    expected = train("one")
    with open_workers(CPU, 2) as pair:
        for strategy in ("fsdp2", "ddp"):
            assert train(strategy, pair, dist_strategy=strategy) == pytest.approx(expected, 1e-3)
        from_adapter(tiny, tmp_path / "fsdp2", pair).save_adapter(tmp_path / "again", str(tiny))
        assert train("outer", pair, dist_strategy="diloco", dist_diloco_inner_steps=1)[1] > 0
    first, again = (
        load_file(tmp_path / n / "adapter_model.safetensors") for n in ("fsdp2", "again")
    )
    torch.testing.assert_close(again, first, atol=0, rtol=0)


def test_targets_choose_layers_and_an_unknown_one_is_refused(tiny):
    chosen = learner(tiny, lora_rank=2, lora_targets="q_proj, layers.1.mlp.up_proj").model.masters
    assert len(chosen) == 6
    with pytest.raises(ConfigError, match=r"'lm_head'.*among down_proj, gate_proj"):
        learner(tiny, lora_rank=2, lora_targets="q_proj,lm_head")


@pytest.mark.parametrize(
    ("options", "edit", "settings", "message"),
    [
        ({"use_dora": True}, {}, {}, "use_dora"),
        ({"modules_to_save": ["norm"]}, {}, {}, "not plain LoRA"),
        ({}, {"init_lora_weights": "pissa"}, {}, "pissa"),
        ({}, {"peft_type": "IA3"}, {}, "IA3"),
        ({}, {"base_model_name_or_path": None}, {}, "base_model_name_or_path"),
        ({}, {"r": 4}, {}, "does not fit its base"),
        ({}, {}, {"lora_rank": 0}, "rank 3, and GRAIL_LORA_RANK is 0"),
        ({}, {}, {"lora_alpha": 1}, "alpha 8, and GRAIL_LORA_ALPHA is 1"),
        ({}, {}, {"lora_targets": "q_proj"}, "down_proj,q_proj, and GRAIL_LORA_TARGETS"),
    ],
)
def test_an_adapter_that_we_would_misread_is_refused(
    tiny, tmp_path, options, edit, settings, message
):
    peft_adapter(tiny, tmp_path, **options)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(ConfigError, match=message):
        from_adapter(tiny, tmp_path, **settings)
