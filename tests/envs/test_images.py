"""Images from files, tables and clients: the same pixels, or a refusal by name."""

import base64
import io
import json
import random
import struct
import zlib

import anthropic
import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from grail.envs.base import Problem, image_part, in_split
from grail.envs.custom import Custom
from grail.envs.data.rows import IMAGES, Dataset, Row, Source
from grail.envs.mix import read_env, read_mix
from grail.envs.shapes import Shapes
from grail.model import images
from grail.model.messages import Chat, in_openai_form, pictures_in, pieces_of
from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import Picture, PlacedImage, PromptDigest
from grail.protocol.errors import ConfigError
from grail.trainer.chats import ChatReader
from grail.trainer.config import RunConfig
from grail.trainer.run import Run
from tests.support.agents import Scripted, played, replayed, task_of
from tests.support.vision import file_of, noise, showing

PNG = file_of(noise(1))
FIRST, SECOND = (images.picture_of(noise(seed)) for seed in (1, 2))


def b64(data):
    return base64.b64encode(data).decode()


def claiming(width, height):
    """A PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_pixels_and_their_hash_are_fixed():
    """A change here is a new revision."""
    ramp = (np.arange(700 * 900 * 3) ** 2 % 251).astype(np.uint8).reshape(700, 900, 3)
    picture = images.decode(file_of(Image.fromarray(ramp)))
    assert repr(picture) == "<image of 512 by 398, b5c85755fec008b1>"
    digest = PromptDigest.of(np.arange(9, dtype=np.int32), (PlacedImage(picture, 2, 4),))
    assert digest.hash.hex() == "99d17bdb77288550095e121530057cb3"
    [drawn] = pictures_in(Chat.of(Shapes().problem(0, "train").messages).messages)
    assert repr(drawn) == "<image of 252 by 252, 2d3ea93101ea270b>"


def test_a_picture_is_upright_on_white_whatever_its_file():
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [
        file_of(noise(1), compress_level=0),
        file_of(noise(1), "BMP"),
        file_of(noise(1), "WEBP", lossless=True),
        file_of(noise(1).transpose(Image.Transpose.ROTATE_90), exif=exif),
    ]
    assert {*map(images.decode, files), images.read_url(images.data_url(FIRST))} == {FIRST}
    assert images.decode(file_of(Image.new("RGBA", (1, 1)))) == Picture(1, 1, b"\xff" * 3)
    assert images.decode(file_of(Image.new("I;16", (1, 1), 0x4000))).rgb == b"\x40" * 3
    assert images.decode(file_of(Image.new("L", (5000, 1)))).height == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (claiming(6000, 6000), "oversized: it has 6000 by 6000 pixels"),
        (claiming(60000, 60000), "oversized: it has over 25,000,000 pixels"),
        (PNG + bytes(images.MAX_FILE_BYTES), "oversized: it has 20,97"),
        (PNG[:200], "broken: image file is truncated"),
        (b"", "broken, or is none of PNG"),
        (file_of(noise(1), "EPS"), "broken, or is none of PNG"),
    ],
    ids=["pixels", "bomb", "bytes", "cut", "empty", "postscript"],
)
def test_an_oversized_or_broken_image_is_refused_by_name(data, cause):
    content = [url_part(images.PNG_URL + b64(data))]
    with pytest.raises(ValueError, match=rf"messages\[0\]: an image is {cause}"):
        Chat.of([{"role": "user", "content": content}])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP"])
def test_a_damaged_file_gives_a_picture_or_a_value_error(kind):
    rng, refused = random.Random(0), 0
    for _ in range(60):
        data = bytearray(file_of(noise(1), kind))
        data[rng.randrange(64)] = rng.randrange(256)
        try:
            picture = images.decode(bytes(data[: rng.choice([None, 40, 300])]))
        except ValueError:
            refused += 1
        else:
            assert len(picture.rgb) == 3 * picture.width * picture.height
    assert 0 < refused < 60


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": [url_part("http://127.0.0.1:1/a.png")]}, "is not fetched"),
        ({"role": "user", "content": [url_part(images.PNG_URL + "é")]}, "not valid base64"),
        ({"role": "user", "content": [{"type": "image"}]}, "has no data"),
        (showing(noise(1), role="system"), "the role system cannot hold an image"),
        (showing(*[noise(1)] * 33), "over 32 images"),
    ],
)
def test_a_message_whose_image_cannot_be_used_is_refused(message, cause):
    with pytest.raises(ValueError, match=cause):
        Chat.of([message])


def test_a_message_keeps_the_order_of_its_texts_and_images():
    chat = Chat.of([showing("a", noise(1), noise(2), "b")])
    assert pieces_of(chat.messages[0]) == ["a", FIRST, SECOND, "b"]
    assert Chat.of([*map(in_openai_form, chat.messages)]).digests == chat.digests
    others = [("a", noise(2), noise(1), "b"), ("ab", noise(1), noise(2)), ("ab",)]
    assert len({chat.digests[0], *(Chat.of([showing(*p)]).digests[0] for p in others)}) == 4


def test_a_generated_problem_falls_in_its_split_by_its_pixels():
    def written(level):
        def generate(seed):
            url = images.PNG_URL + b64(file_of(noise(seed, 4, 4), compress_level=level))
            return Problem([{"role": "user", "content": [url_part(url)]}], str(seed))

        return [in_split(generate, seed, "held_out").answer for seed in range(4)]

    assert written(0) == written(9) and len(set(written(0))) == 4


def test_shapes_asks_for_what_it_draws():
    env, colors = Shapes(), {"red": 0, "green": 1, "blue": 2}
    for seed in range(20):
        problem = env.problem(seed, "train")
        [picture, question] = pieces_of(Chat.of(problem.messages).messages[0])
        cells = np.asarray(images.as_pillow(picture))[42::84, 42::84].reshape(9, 3)
        shown = cells[cells.min(axis=1) < 255].argmax(axis=1)
        assert str((shown == colors[question.split()[2]]).sum()) == problem.answer
    problem = Problem([], "3")
    replies = (" 3.", "There are three shapes.", "2 or 3", "4", "")
    assert [env.grade(problem, reply).reward for reply in replies] == [1, 0.5, 0, 0, 0]


def seen(file, columns=None):
    """The environment of a file, as a model that takes images gets it."""
    [data] = read_mix("custom", str(file), columns=columns, sees=lambda: True).datasets.values()
    return Custom("instructed", "auto", data)


def table(tmp_path, *rows, columns=None):
    (tmp_path / "a.png").write_bytes(PNG)
    noise(2).save(tmp_path / "b.png")
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps({"answer": "1", **row}) + "\n" for row in rows))
    return seen(file, columns)


def asked(env, row=0):
    return pieces_of(Chat.of(env.problem(row, "train").messages).messages[-1])


@pytest.mark.parametrize(
    ("row", "pieces"),
    [
        ({"prompt": "Q", "image": "a.png"}, [FIRST, "Q"]),
        ({"prompt": "Q", "image": images.PNG_URL + b64(PNG)}, [FIRST, "Q"]),
        ({"prompt": "Q", "image": b64(PNG)}, [FIRST, "Q"]),
        (
            {"prompt": "<image> or <image>?", "images": ["b.png", "a.png"]},
            [SECOND, "or", FIRST, "?"],
        ),
        ({"messages": [showing("Q", noise(2))]}, ["Q", SECOND]),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}], "image": "a.png"},
            [FIRST],
        ),
        ({"prompt": "What is <image>?", "image": "ubuntu:24.04"}, ["What is <image>?"]),
        ({"prompt": "Q", "image": None}, ["Q"]),
    ],
)
def test_a_table_holds_images_in_the_usual_ways(tmp_path, row, pieces):
    assert asked(table(tmp_path, row)) == pieces


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "none.png"}, "its image 'none.png' cannot be used: it is no file"),
        ({"image": "cut.png"}, "its image 'cut.png' cannot be used: an image is broken"),
        ({"image": "../a.png"}, "is outside the data's folder"),
        ({"image": "link/a.png"}, "a link leads out of the data's folder"),
        ({"image": "http://127.0.0.1:1/a.png"}, "is not fetched"),
        ({"image": "a.png", "prompt": "<image><image>"}, "places for 2 images, and 1 images"),
    ],
)
def test_a_row_whose_image_cannot_be_used_is_named(tmp_path, row, cause):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path := tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to(tmp_path.parent)
    (tmp_path / "cut.png").write_bytes(PNG[:200])
    with pytest.raises(ConfigError, match=f"rows.jsonl line 1: .*{cause}"):
        table(tmp_path, {"prompt": "Q"} | row)
    assert len(asked(table(tmp_path, {"prompt": "Q"} | row, columns="image="))) == 1


def test_the_trainer_sizes_a_photo_once_and_splits_rows_by_their_images(tmp_path):
    photos = [file_of(noise(n, 1024 if n == 0 else 8, 8), "JPEG") for n in range(30)]
    rows = [
        {"question": "Q", "answer": "1", "image": {"bytes": p, "path": "x.jpg"}} for p in photos
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    [url] = (
        read_env("custom", str(file), "instructed", False, "image=image")
        .data.train[0]
        .details[IMAGES]
    )
    assert Image.open(io.BytesIO(base64.b64decode(url.removeprefix(images.PNG_URL)))).size == (
        512,
        4,
    )
    data = seen(file).data
    assert len(data.train) > 20 and data.held_out


@pytest.mark.parametrize("name", ["image", "Images"])
@pytest.mark.parametrize("cell", ["http://127.0.0.1:1/a.png", "none.png", PNG], ids=range(3))
def test_a_text_model_leaves_the_column_unused(tmp_path, caplog, tiny, name, cell):
    def read(rows):
        pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
        run = Run.of(RunConfig(train_model_id=str(tiny), env_id="custom", env_data=str(file)))
        [data] = run.mix.datasets.values()
        chats = ChatReader(Tokenizer(tiny), "instructed", 512).read([file])
        return run.mix.specs, [*data.held_out], [chat.call.prompt.tolist() for chat in chats]

    rows = [{"prompt": f"Is <image> {n}?", "answer": "1"} for n in range(20)]
    assert read([row | {name: cell} for row in rows]) == read(rows)
    assert f"columns that go unused: {name!r}" in caplog.text


def test_a_checkpoints_model_decides_on_the_column(tmp_path, tiny, tiny_vlm):
    table(tmp_path, {"prompt": "Q", "image": "a.png"})
    run = Run.of(RunConfig(train_model_mode="latest", env_id="custom", env_data=str(tmp_path)))
    for model, count in [(tiny, 0), (tiny_vlm, 1)]:
        [data] = run.on(model).mix.datasets.values()
        assert len(data.train[0].details.get(IMAGES, ())) == count


def test_a_plug_ins_own_images_are_only_details():
    row = Row(prompt="Q", answer="1", details={"images": (images.PNG_URL + b64(PNG),)})
    assert len(set(Source.store([row, Row(prompt="Q", answer="1")]).ranks)) == 1
    assert (
        Custom("instructed", "auto", Dataset([row])).problem_of(row).messages[-1]["content"] == "Q"
    )


def test_supervised_chats_take_the_column_too(tmp_path, tiny_vlm):
    turns = [("user", "many"), ("assistant", "red"), ("user", "How"), ("assistant", "blue")]
    chat = [{"role": role, "content": text} for role, text in turns]
    marked = [*chat[:2], {"role": "user", "content": [{"type": "image"}]}, chat[3]]
    table(tmp_path, {"prompt": "Q"})
    rows = ({"messages": messages, "image": "b.png"} for messages in (chat, marked))
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    episodes = ChatReader(Tokenizer(tiny_vlm), "instructed", 512).read([file])
    shown = [[i.picture for i in call.images] for episode in episodes for call in episode.calls]
    assert shown == [[SECOND], [SECOND], [], [SECOND]]


def test_both_dialects_show_images_in_a_prompt_and_in_a_tool_result(monkeypatch, tiny_vlm):
    second = [noise(2)]

    async def by_openai(problem, agents):
        agent, messages = agents["assistant"], [showing(noise(1), "many")]
        with openai.OpenAI(base_url=agent.base_url, api_key=agent.api_key) as client:
            ask = client.chat.completions.create
            messages.append(ask(model="any", messages=messages).choices[0].message)
            ask(model="any", messages=[*messages, showing(*second, role="tool")])

    async def by_anthropic(problem, agents):
        def block(data):
            return {"type": "image", "source": {"type": "base64", "data": b64(data)}}

        agent, many = agents["assistant"], {"type": "text", "text": "many"}
        with anthropic.Anthropic(
            base_url=agent.anthropic_base_url, api_key=agent.api_key
        ) as client:

            def ask(*contents):
                roles = ("user", "assistant", "user")
                chat = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
                return client.messages.create(model="any", max_tokens=9, messages=chat).content

            linked = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:1/a.png"}}
            with pytest.raises(anthropic.BadRequestError, match="is not fetched"):
                ask([linked])
            result = {"type": "tool_result", "content": [block(file_of(*second, "BMP"))]}
            ask([block(PNG), many], ask([block(PNG), many]), [result])

    task = task_of(monkeypatch, tiny_vlm, by_openai)
    episode = played(task, Scripted(task, "red"))
    assert [[i.picture for i in call.images] for call in episode.calls] == [
        [FIRST],
        [FIRST, SECOND],
    ]
    task = task_of(monkeypatch, tiny_vlm, by_anthropic)
    replay = replayed(task, episode)
    assert (replay.ending, replay.mismatch) == ("returned", None)
    second[0] = noise(3)
    assert "call 2 of 2 is not one" in replayed(task, episode).mismatch.detail


def test_a_part_is_made_of_an_image_or_of_its_file():
    assert image_part(noise(1)) == image_part(file_of(noise(1), "BMP"))
