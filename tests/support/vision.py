"""Tiny random vision models, with their real processors, and pictures to show them."""

import io
import threading

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from grail.envs.base import image_part
from grail.model.images import as_pillow, read_url
from grail.model.language_model import BUILDING
from grail.protocol.episode import PlacedImage
from tests.support.engine_server import EngineServer
from tests.support.models import STOPS, WORDS

SIDE = 32
MARKS = ["<image>", "<fake_token_around_image>", "<global-img>"]
_WORDS = [*WORDS[:40], *"012345", "How", "many", "red", "green", "blue", "shapes", "?", ":"]
_WORDS = [*dict.fromkeys(_WORDS), *MARKS]
PLACEHOLDER = _WORDS.index(MARKS[0])
# As a processor's does, it takes content only as parts.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }} {% endfor %}<stop0>{% endfor %}"
    "{% if add_generation_prompt %}assistant :{% endif %}"
)
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.15}


def write_vision_model(folder, family="idefics3", seed=0):
    inner = Tokenizer(models.WordLevel({w: n for n, w in enumerate(_WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=WORDS[0], extra_special_tokens=MARKS
    )
    text = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 96}
    text |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": None}
    tower = {"hidden_size": 32, "intermediate_size": 32, "image_size": SIDE, "patch_size": 8}
    # Near white, or random weights would see little but a drawing's background.
    normal = {"image_mean": [0.97, 0.98, 0.99], "image_std": [0.3, 0.4, 0.5]}
    if family == "llava":
        tower["model_type"], own = "clip_vision_model", {}
        sizes = {"size": {"shortest_edge": SIDE}, "crop_size": SIDE}
        processor = transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(**normal, **sizes),
            tokenizer,
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=TEMPLATE,
        )
    else:
        own = {"scale_factor": 2, "pad_token_id": None}
        sizes = {"size": {"longest_edge": 4 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
        images = transformers.Idefics3ImageProcessorPil(**normal, **sizes)
        processor = transformers.Idefics3Processor(
            images, tokenizer, image_seq_len=4, chat_template=TEMPLATE
        )
    processor.save_pretrained(folder)
    config = AutoConfig.for_model(
        family,
        text_config=text | _LAYERS,
        vision_config=tower | _LAYERS,
        tie_word_embeddings=False,
        **own,
    )
    config.image_token_id = PLACEHOLDER
    torch.manual_seed(seed)
    with BUILDING:
        model = AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = STOPS[:2]
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


class SeeingServer(EngineServer):
    """Expands each placeholder with the stock processor of its folder, as both engines do."""

    def __init__(self, kind, folder):
        super().__init__(kind, folder)
        self.lock = threading.RLock()
        self.open_processor(folder)

    def open_processor(self, folder):
        self._processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    def _load(self, folder):
        self.open_processor(folder)
        return super()._load(folder)

    def answer(self, path, body, authorization):
        if not path.endswith("/generate"):
            return super().answer(path, body, authorization)
        key = "token_ids" if self.kind == "vllm" else "input_ids"
        urls = body.get("image_data") or [part["url"] for part in body.get("content_parts", ())]
        ids, images, pictures = [], [], [*map(read_url, urls)]
        for token in body[key]:
            if token != PLACEHOLDER or not pictures:
                ids.append(token)
                continue
            picture = pictures.pop(0)
            [own] = self._processor(text=MARKS[0], images=[as_pillow(picture)])["input_ids"]
            images.append(PlacedImage(picture, len(ids) + list(own).index(PLACEHOLDER), 4))
            ids += map(int, own)
        with self.lock:
            self.images = tuple(images)
            status, reply = super().answer(path, body | {key: ids}, authorization)
        reply["usage" if self.kind == "vllm" else "meta_info"]["prompt_tokens"] = len(ids)
        return status, reply


def stock_model(folder):
    with BUILDING:
        return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def noise(seed, width=40, height=24):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def showing(*pieces, role="user"):
    """A message of these texts and Pillow images."""
    parts = [{"type": "text", "text": p} if isinstance(p, str) else image_part(p) for p in pieces]
    return {"role": role, "content": parts}
