"""Images on a network: mined on each engine, audited, trained on, saved and shown."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from grail.cli.settings import LocalnetSettings
from grail.envs.base import Grade
from grail.envs.data.rows import IMAGES
from grail.envs.shapes import Shapes
from grail.generate.engine import EngineError
from grail.localnet.cheats import MINERS
from grail.localnet.plan import RunFolder
from grail.localnet.planning import plan_run
from grail.miner.miner import Miner
from grail.model.canary import Canary
from grail.model.images import PNG_URL, as_pillow, picture_of, read_url
from grail.model.language_model import LanguageModel
from grail.model.messages import image_urls
from grail.model.vision import Vision
from grail.ops.export import export_groups, sealed_groups
from grail.ops.offline_report import write_offline_report
from grail.ops.report import ShownGroup
from grail.protocol.episode import Episode, PlacedImage
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.verdict import Outcome
from grail.rl.buffer import ReplayBuffer
from grail.rl.limits import Limits
from grail.rl.stored_buffer import StoredBuffer
from grail.rl.workers import open_workers
from grail.telemetry.events import Events
from grail.trainer.chats import ChatReader
from tests.support.agents import Questions, plug_in
from tests.support.engine_server import APIS, attached
from tests.support.mesh import degrees, saved
from tests.support.models import CPU, CPU_BF16, loaded, random_tokens
from tests.support.net import Net
from tests.support.training import buffered, call, learner, offline
from tests.support.vision import SeeingServer, noise, showing, stock_model

SETTINGS = {"group_size": 4, "gen_max_tokens": 16, "trainer_groups_per_step": 2}
TOWER, PROJECTION = "model.vision_model.", "model.connector."


@pytest.fixture(autouse=True)
def rewards_differ(monkeypatch):
    """A random model cannot count."""
    monkeypatch.setattr(Shapes, "grade", lambda env, problem, text: Grade(len(text), False))


def mined(net, *names, window=30):
    for name in names:
        miner = net.miner(name, MINERS.get(name, Miner))
        miner.max_groups = 2
        miner.mine(window)


def is_paid(net, report, name):
    audit = net.audit_of(report, name)
    return {v.outcome for v in audit.verdicts} == {Outcome.ACCEPTED} and audit.credit > 0


def changed_parts(before, after):
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    names = [name for name in old if not torch.equal(old[name], new[name])]
    return {part for part in (TOWER, PROJECTION) if any(name.startswith(part) for name in names)}


@pytest.mark.parametrize("freezes", [False, True])
def test_shapes_are_mined_and_trained_on_and_a_wrong_image_is_caught(
    tmp_path, tiny_vlm, provers, freezes
):
    settings = SETTINGS | {"trainer_freeze_vision": freezes, "trainer_lr": 0.05}
    net = Net(tmp_path, tiny_vlm, provers, env_id="shapes", **settings)
    mined(net, "honest", "wrong-image")
    net.train(30)
    report = net.report(validator := net.validator())
    cheat = net.audit_of(report, "wrong-image")
    assert is_paid(net, report, "honest") and cheat.credit == 0 and cheat.failure
    assert not any(b.check == "prompt" for verdict in cheat.verdicts for b in verdict.breaches)

    net.ledger.advance(120)
    mined(net, "honest", window=120)
    assert is_paid(net, net.report(validator, 120), "honest")
    trained = net.miner("honest").prepare(120).checkpoint.folder
    assert changed_parts(tiny_vlm, trained) == {PROJECTION, *[TOWER] * (not freezes)}
    assert type(stock_model(trained)).__name__ == "Idefics3ForConditionalGeneration"

    opened = net.owner, net.feed(net.owner), LanguageModel(CPU)
    export_groups(*opened, [30], None, tmp_path / "r.parquet")
    row = pq.read_table(tmp_path / "r.parquet").to_pylist()[0]
    honest = net.address("honest")
    [sealed] = [s for s in sealed_groups(*opened, 30, 1, 1) if s.assignment.hotkey == honest]
    [url] = image_urls(json.loads(row["chat"])["messages"])
    assert row["messages"][0]["content"].startswith("How many")
    assert ShownGroup.of("honest", sealed).images == [url]
    chats = ChatReader(sealed.task.tokenizer, "instructed", 512).read([tmp_path / "r.parquet"])
    assert chats[0].call.images[0].picture == read_url(url)


def test_miners_get_a_columns_images_from_the_checkpoint(tmp_path, tiny_vlm, provers):
    (data := tmp_path / "data").mkdir()
    rows = [{"prompt": "How many", "answer": "2", "image": f"{n}.jpg"} for n in range(4)]
    (data / "rows.json").write_text(json.dumps(rows))
    for number, row in enumerate(rows):
        noise(number).save(data / row["image"])
    net = Net(tmp_path, tiny_vlm, provers, env_id="custom", env_data=str(data), **SETTINGS)
    shutil.rmtree(data)
    mined(net, "honest", "wrong-image")
    report = net.report(net.validator())
    assert is_paid(net, report, "honest") and net.audit_of(report, "wrong-image").credit == 0


class Looking(Questions):
    """Shows a picture that depends on the first reply."""

    async def play(self, problem, agents):
        messages = [showing("many", noise(int(problem.answer)))]
        messages.append(reply := await agents["assistant"].chat(messages))
        messages.append(showing(noise(len(reply["content"])), "red"))
        return (await agents["assistant"].chat(messages))["content"]


def test_an_observation_that_is_an_image_is_replayed(tmp_path, monkeypatch, tiny_vlm, provers):
    monkeypatch.syspath_prepend(plug_in(tmp_path, "questions", f"{__name__}:Looking"))
    monkeypatch.setattr("grail.trainer.node.require_repeatable", lambda *_: None)  # it is slow
    net = Net(tmp_path, tiny_vlm, provers, env_id="questions", **SETTINGS)
    mined(net, "honest", "wrong-image")
    net.train(30)
    report = net.report(net.validator())
    assert is_paid(net, report, "honest") and net.audit_of(report, "wrong-image").credit == 0
    [step] = Events(net.state("trainer")).read("trained")
    assert step["gradient_norm"] > 0 and step["mismatch"] < 1e-3
    sealed, _ = sealed_groups(net.owner, net.feed(net.owner), LanguageModel(CPU), 30, 1, 1)
    [rollout] = ShownGroup.of("any", sealed).rollouts
    assert [(turn.extends, len(turn.images)) for turn, _ in rollout.calls] == [(None, 1), (0, 1)]


@pytest.mark.parametrize("kind", APIS)
def test_a_server_is_sent_each_image_and_must_not_tile_it(tmp_path, tiny_vlm, provers, kind):
    net = Net(tmp_path, tiny_vlm, provers, env_id="shapes", **SETTINGS)
    with closing(SeeingServer(kind, tiny_vlm)) as server, closing(attached(server)) as engine:
        server.abort_after = 9
        miner = replace(net.miner("miner"), engine=engine, max_groups=1)
        context = miner.prepare(30)
        server.open_processor(tiny_vlm)  # which tiles, unlike the checkpoint's
        with pytest.raises(EngineError, match=r"has made \d+ tokens of a prompt with images"):
            list(miner.groups(context))
        server.open_processor(context.checkpoint.folder)
        miner.mine(30)
    assert is_paid(net, net.report(net.validator()), "miner")


def test_a_node_with_a_wrong_tower_has_an_outage(tmp_path, tiny_vlm, provers, monkeypatch):
    net = Net(tmp_path, tiny_vlm, provers, env_id="shapes", **SETTINGS)
    folder = net.miner("miner").prepare(30).checkpoint.folder
    assert Canary.read(folder).feature_error(loaded(folder, CPU_BF16)) < 0.05
    values = Vision.pixel_values
    monkeypatch.setattr(Vision, "pixel_values", lambda *given: values(*given)[::-1].copy())
    with pytest.raises(OutageError, match="our features of an image on cpu differ"):
        loaded(folder)


def test_a_model_and_a_revision_that_take_no_images_are_refused(tmp_path, tiny, tiny_vlm, provers):
    with pytest.raises(ConfigError, match="this model takes none here"):
        Net(tmp_path / "text", tiny, provers, env_id="shapes")
    with pytest.raises(ConfigError, match="takes images needs protocol revision 2"):
        Net(tmp_path / "first", tiny_vlm, provers, revision=1)


def test_a_vision_model_selects_revision_2_and_reads_the_column(tmp_path, tiny, tiny_vlm, provers):
    noise(1).save(tmp_path / "a.png")
    (file := tmp_path / "rows.csv").write_text("prompt,answer,image\nHow,1,a.png\nmany,2,a.png\n")
    data = {"env_id": "custom", "env_data": str(file)}
    net = Net(tmp_path, tiny_vlm, provers, **data)
    assert net.miner("honest").prepare(30).task.policy.revision == 2
    for model, revision in [(tiny, 1), (tiny_vlm, 2)]:
        settings = LocalnetSettings(train_model_id=str(model), **data)
        plan, mix = plan_run(RunFolder(tmp_path / "run"), settings, "", None, 1, [])
        [rows] = mix.datasets.values()
        assert plan.recipe.get("revision", 1) == revision
        assert (IMAGES in rows.train[0].details) == (model == tiny_vlm)


def test_an_offline_run_adapts_a_model_and_shows_the_picture(tmp_path, tiny_vlm):
    sizes = {"trainer_eval_problems": 1, "lora_rank": 2, "trainer_lr": 0.05}
    offline(tiny_vlm, tmp_path, Limits(1), env_id="shapes", **SETTINGS | sizes)
    assert changed_parts(tiny_vlm, tmp_path / "model") == {TOWER, PROJECTION}
    write_offline_report(tmp_path, page := tmp_path / "page.html")
    url = page.read_text().partition('<img src="')[2].partition('"')[0]
    assert url.startswith(PNG_URL) and as_pillow(read_url(url)).size == (252, 252)


def mixed_groups():
    """A group with an image, one with two, and one without."""
    rng, groups = np.random.default_rng(0), []
    pictures = [picture_of(noise(seed)) for seed in range(3)]
    for shown in (pictures[:1], pictures[1:], []):
        images = tuple(PlacedImage(each, 1 + 5 * n, 4) for n, each in enumerate(shown))
        prompt = random_tokens(rng, 12) % 32
        calls = (replace(call(prompt, random_tokens(rng, 3) % 32), images=images) for _ in "ab")
        groups.append(buffered([Episode((each,), 0.0) for each in calls]))
    return groups


def test_a_save_holds_each_picture_of_a_group_once():
    text = StoredBuffer.of(ReplayBuffer(groups := mixed_groups())).model_dump_json()
    assert text.count(PNG_URL) == 3 and text.count('"pictures"') == 2
    restored = StoredBuffer.model_validate_json(text).decoded().entries
    for before, after in zip(groups, restored, strict=True):
        assert [c.images for c in before.group.calls] == [c.images for c in after.group.calls]


@pytest.mark.serial
@pytest.mark.slow
def test_ranks_with_images_and_without_take_the_step_of_one_process(tmp_path, tiny_vlm):
    groups = mixed_groups()
    cases = [{}, {"trainer_freeze_vision": True}, degrees(cp=2), degrees(tp=2)]
    with open_workers(CPU, 2) as pair:
        for number, settings in enumerate(cases):
            own = {name: value for name, value in settings.items() if "dist" not in name}
            alone = learner(tiny_vlm, **own)
            split = learner(tiny_vlm, workers=pair, trainer_micro_batch_tokens=16, **settings)
            for each in (alone, split):
                each.step(groups, [[1, -1]] * 3, 0, 0)
            found = saved(split, tmp_path / str(number))
            for name, expected in alone.state().items():
                if name.startswith("means."):
                    torch.testing.assert_close(found[name], expected, atol=1e-6, rtol=1e-3)
        with pytest.raises(ConfigError, match="cannot split a model of type 'idefics3'"):
            learner(tiny_vlm, workers=pair, **degrees(pp=2))
