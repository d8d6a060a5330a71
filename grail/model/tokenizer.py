"""Text to tokens and back, the same on every node."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast

from grail.model.files import CONFIG_FILE, read_json
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import ThinkingMode

# Llama 3's template writes today's date into the prompt, which nodes would disagree on.
_STOPPED_CLOCK = "{% macro strftime_now(format) %}01 Jan 2026{% endmacro %}"


class Tokenizer:
    """A chat model's tokenizer, with its stop tokens and the digest that a policy pins."""

    def __init__(self, folder: Path) -> None:
        try:
            # Not AutoTokenizer: its classes may rebuild what tokenizer.json says, by release.
            self._inner = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
        if not isinstance(self._inner.chat_template, str):
            raise ConfigError(f"the tokenizer in {folder} has no chat template: use a chat model")

        # Used directly, since the wrapper changes its settings on each call and threads share it.
        self._backend = self._inner.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._template = _STOPPED_CLOCK + self._inner.chat_template
        stops = [self._inner.eos_token_id]
        for name in (CONFIG_FILE, "generation_config.json"):
            if (folder / name).exists():
                ids = read_json(folder / name).get("eos_token_id")
                stops.extend(ids if isinstance(ids, list) else [ids])
        self.stop_ids = frozenset(stop for stop in stops if type(stop) is int and 0 <= stop < 2**31)
        self.digest = tagged_hash(
            "tokenizer",
            (folder / "tokenizer.json").read_bytes(),
            self._inner.chat_template,
            *sorted(self.stop_ids),
        ).hex()

    def encode_chat(self, messages: Sequence[Mapping[str, str]], mode: ThinkingMode) -> list[int]:
        """Return a chat's tokens, up to where the assistant starts to write."""
        try:
            text = self._inner.apply_chat_template(
                [dict(message) for message in messages],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=mode == "native",
                chat_template=self._template,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ConfigError(f"the model's chat template failed: {error}") from error
        return self.encode(str(text))

    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no special ones added."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Return a completion's text, less its final stop token. Unknown ids are dropped."""
        if tokens and tokens[-1] in self.stop_ids:
            tokens = tokens[:-1]
        return self.spell(tokens)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return each token's text. A character that spans several goes to the last."""
        stream = DecodeStream(skip_special_tokens=False)
        return [(stream.step(self._backend, token) if token >= 0 else "") or "" for token in tokens]

    def spell(self, tokens: Sequence[int]) -> str:
        """Return the text of all these tokens, special ones included."""
        known = [token for token in tokens if token >= 0]
        return str(self._backend.decode(known, skip_special_tokens=False))
