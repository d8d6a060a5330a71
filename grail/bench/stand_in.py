"""A local network under mainnet's constants, whose checkpoints have three tokens and no model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grail.checkpoint.publish import Parent, Snapshot, publish_checkpoint
from grail.model.files import CONFIG_FILE, WEIGHTS_FILE, weight_files
from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE, connect_local
from grail.network.subnet import Subnet
from grail.network.wallet import Hotkey
from grail.protocol.constants import MAINNET
from grail.trainer.run import Run

_CONFIG = {  # enough for a node to plan its memory
    "model_type": "llama",
    "vocab_size": 3,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2**20,
}


class StandInNetwork:
    """A ledger with registered hotkeys, and a trainer that has published once."""

    def __init__(self, folder: Path, run: Run, others: int, model: Path | None = None) -> None:
        """UID 0 is the trainer, and may validate. It publishes `model`, if one is given."""
        self._folder, self._run, self._model = folder, run, model
        hotkeys = [Hotkey.from_seed(n.to_bytes(32)) for n in range(1 + others)]
        self.ledger = Ledger.create(folder / LEDGER_FILE, b"bench", hotkeys[0].address)
        for uid, hotkey in enumerate(hotkeys):
            self.ledger.register(uid, hotkey.address, permit=uid == 0)
        self.ledger.advance(1)
        self.trainer, self.others = self.connect(hotkeys[0]), hotkeys[1:]
        self._parent: Parent | None = None
        self.publish()

    def connect(self, hotkey: Hotkey) -> Subnet:
        """Return the network as this hotkey sees it."""
        return replace(connect_local(self._folder, hotkey), constants=MAINNET)

    def publish(self) -> None:
        """Publish the next checkpoint."""
        step = self._parent.manifest.step + 1 if self._parent else 0
        folder = self._folder / f"step-{step}"
        if self._model:
            self._copy_model(self._model, folder)
        else:
            self._write_stand_in(step, folder)
        snapshot = Snapshot(folder, self._run.policy(folder), step, None)
        self._parent = publish_checkpoint(self.trainer, snapshot, self._parent)

    def _copy_model(self, model: Path, folder: Path) -> None:
        folder.mkdir()
        for file in weight_files(model):
            shutil.copyfile(file, folder / file.name)
        for name, data in self._run.side_files(model).items():
            (folder / name).write_bytes(data)

    def _write_stand_in(self, step: int, folder: Path) -> None:
        words = Backend(models.WordLevel({"<stop>": 0, "<other>": 1, "word": 2}, "<other>"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="<stop>", chat_template=template
        )
        tokenizer.save_pretrained(folder)
        (folder / CONFIG_FILE).write_text(json.dumps(_CONFIG))
        save_file({"step": np.array([step])}, folder / WEIGHTS_FILE)
