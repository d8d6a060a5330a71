"""System prompts, chat templates, and plug-ins under the answer formats."""

import json
import shutil
from collections import Counter

import pytest
from transformers import AutoTokenizer

from grail.checkpoint.manifest import CheckpointManifest
from grail.cli.settings import LocalnetSettings, Settings, load_settings
from grail.envs.base import Environment, Grade, Problem
from grail.envs.tags import chat, read_reply, styled
from grail.envs.task import Task
from grail.localnet.plan import RunFolder
from grail.localnet.planning import plan_run
from grail.model.tokenizer import Tokenizer
from grail.protocol.errors import ConfigError, MalformedError
from grail.trainer.run import Run
from tests.support.envs import write_lines
from tests.support.models import TEMPLATE, VOCABULARY, WORDS
from tests.support.net import Net
from tests.support.records import policy

CHATML = ["<|im_start|>", "<|im_end|>"]


def retokenized(tiny, folder, template, added=()):
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("chat_template.jinja"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def task(model, **settings):
    return Run.of(Settings(train_model_id=str(model), gen_max_tokens=4, **settings)).task(model)


def test_a_base_models_template_and_stop_token_reach_every_node(tiny, tmp_path):
    base = retokenized(tiny, tmp_path / "base", None, CHATML)
    with pytest.raises(ConfigError, match="GRAIL_CHAT_TEMPLATE"):
        task(base)
    net = Net(tmp_path, base, None, chat_template="chatml", system_prompt="the king")
    checkpoint = net.feed(net.owner).for_window(60)
    manifest, folder = checkpoint.manifest, checkpoint.folder
    opened = Task.open(manifest.policy, folder)
    prompt = opened.prompt(int, "train")
    assert prompt.messages == [{"role": "system", "content": "the king"}, *prompt.problem.messages]
    exported = AutoTokenizer.from_pretrained(folder)
    sent = exported.apply_chat_template(prompt.messages, add_generation_prompt=True)["input_ids"]
    assert prompt.tokens.tolist() == sent
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert len(WORDS) + 1 in opened.tokenizer.stop_ids == set(stops)

    assert manifest.format == 2
    with pytest.raises(MalformedError, match="needs format 2"):
        manifest = manifest.model_copy(update={"format": 1})
        CheckpointManifest.parse(manifest.model_dump_json().encode())


def test_a_template_is_a_name_a_file_or_its_text(tiny, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{{ messages[0].content }} is \n")
    text = Settings(chat_template=str(file)).chat_template
    assert Settings(chat_template=text).chat_template == text  # as a local network passes it on
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert tokenizer.apply_chat_template(turns, chat_template=text, tokenize=False) == "Q is "
    base = Settings(chat_template="base").chat_template
    rendered = tokenizer.apply_chat_template(turns, chat_template=base, tokenize=False)
    assert rendered == "User: Q\n\nAssistant: A<stop0>\n\n"
    with pytest.raises(ConfigError, match=r"GRAIL_CHAT_TEMPLATE.*No such file"):
        load_settings(Settings, None, chat_template="missing.jinja")
    with pytest.raises(ConfigError, match="chat template failed"):
        task(tiny, chat_template="{% for %}")


def test_of_several_templates_the_default_is_used(tiny, tmp_path):
    named = retokenized(tiny, tmp_path / "named", {"tool_use": "{{ 1 }}", "default": TEMPLATE})
    assert task(named).policy.format == 1
    question = [{"role": "user", "content": "dog"}]
    assert len({tuple(Tokenizer(m).encode_chat(question, "native")) for m in (tiny, named)}) == 1


@pytest.mark.parametrize("where", ["own", "chat_template", "system_prompt"])
def test_a_token_beyond_the_embeddings_is_refused(where, tiny, tmp_path):
    added = [f"<extra{n}>" for n in range(VOCABULARY + 1 - len(WORDS))]
    text = added[-1] + TEMPLATE
    model = retokenized(tiny, tmp_path / "m", text if where == "own" else TEMPLATE, added)
    with pytest.raises(ConfigError, match=rf"{added[-1]}.*beyond the model's 150 embeddings"):
        task(model, **{} if where == "own" else {where: text})


def test_rows_that_are_too_long_are_counted(tiny, tmp_path):
    rows = [{"prompt": f"{n} " + "dog " * (600 * (n % 2)), "answer": "1"} for n in range(200)]
    opened = task(tiny, env_id="custom", env_data=str(write_lines(tmp_path / "r.jsonl", rows)))
    held_out, too_long = opened.envs["custom"].data.held_out, Counter()
    prompts = list(opened.held_out_prompts(100, too_long))
    assert 0 < too_long["custom"] == sum("dog" in row.prompt for row in held_out)
    assert len(prompts) + too_long["custom"] == len(held_out)


def test_a_local_networks_plan_has_only_what_was_set(tiny, tmp_path):
    folder = RunFolder(tmp_path)
    for given, version in [({}, 1), ({"answer_format": "plain"}, 2)]:
        folder.keep_plan(plan_run(folder, LocalnetSettings(**given), str(tiny), 0, 1, [])[0])
        plan = folder.plan()
        assert (plan.format, plan.recipe.get("answer_format")) == (
            version,
            given.get("answer_format"),
        )


@pytest.mark.parametrize("answer_format", ["boxed", "answer_tag", "plain"])
@pytest.mark.parametrize(("asks", "reads"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_a_plug_in_follows_the_format_or_is_named(asks, reads, answer_format, tiny, caplog):
    class PlugIn(Environment):
        id, version = "plug_in", 1

        def problem(self, seed, split):
            return Problem(chat(self.thinking_mode if asks else "instructed", "Q", "it"), "dog")

        def grade(self, problem, completion):
            reply = read_reply(self.thinking_mode if reads else "instructed", completion)
            return Grade.of(reply.plain == problem.answer)

    env = PlugIn(styled("instructed", answer_format))
    opened = Task(policy(), Tokenizer(tiny), {env.id: env})
    if asks != reads:
        with pytest.raises(ConfigError, match="plug_in does not follow the answer format"):
            opened.require_usable()
    else:
        opened.require_usable()
        assert ("plug_in writes its own prompts" in caplog.text) == (not asks)
