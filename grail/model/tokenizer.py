"""Text to tokens and back, the same on every node."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast

from grail.model.files import CONFIG_FILE, PROCESSOR_TEMPLATE_FILE, read_json
from grail.model.vision import Placeholders, Vision, no_images
from grail.protocol.errors import ConfigError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import ThinkingMode

# Llama 3's template writes today's date into the prompt, which nodes would disagree on.
_STOPPED_CLOCK = "{% macro strftime_now(format) %}01 Jan 2026{% endmacro %}"
_GENERATION_FILE = "generation_config.json"
_SAMPLE_REPLY = "SampleReply"


class Tokenizer:
    """A chat model's tokenizer, with its stop tokens and the digest that a policy pins."""

    def __init__(self, folder: Path, template: str = "") -> None:
        """Load a model's tokenizer. `template` is a chat template to use in place of its own."""
        try:
            # Not AutoTokenizer: its classes may rebuild what tokenizer.json says, by release.
            self._inner = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
        own, self.vision = self._inner.chat_template, Vision.read(folder)
        if self.vision and not own and (folder / PROCESSOR_TEMPLATE_FILE).exists():
            own = read_json(folder / PROCESSOR_TEMPLATE_FILE).get("chat_template")
        chosen = template or (own.get("default") if isinstance(own, dict) else own)
        if not isinstance(chosen, str):
            lacks = "no chat template named default" if own else "no chat template"
            raise ConfigError(
                f"the tokenizer in {folder} has {lacks}: use a chat model, or set "
                "GRAIL_CHAT_TEMPLATE"
            )

        # Used directly, since the wrapper changes its settings on each call and threads share it.
        self._backend = self._inner.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._template = chosen
        config, self._generation = (
            read_json(path) if path.exists() else {}
            for path in (folder / CONFIG_FILE, folder / _GENERATION_FILE)
        )
        size = (config.get("text_config") or config).get("vocab_size")
        self._parts = self._parts_for_template()
        self.embeddings = size if isinstance(size, int) else 2**31
        stops = [self._inner.eos_token_id]
        for ids in (config.get("eos_token_id"), self._generation.get("eos_token_id")):
            stops.extend(ids if isinstance(ids, list) else [ids])
        self._is_given = bool(template)
        if template:
            stops.extend(self._end_of_turn())
        self.stop_ids = frozenset(stop for stop in stops if type(stop) is int and 0 <= stop < 2**31)
        self.digest = tagged_hash(
            "tokenizer",
            (folder / "tokenizer.json").read_bytes(),
            chosen,
            *sorted(self.stop_ids),
        ).hex()

    def changed_files(self) -> dict[str, bytes]:
        """Return the files that give any other reader of the model our template and stop tokens."""
        files = {}
        if (
            self.vision or self._template != self._inner.chat_template
        ):  # a processor reads only this
            files["chat_template.jinja"] = self._template.encode()
        if self._is_given:
            generation = self._generation | {"eos_token_id": sorted(self.stop_ids)}
            files[_GENERATION_FILE] = json.dumps(generation, indent=2).encode()
        return files

    def images(self) -> Placeholders:
        """Return how images are spelt. Raises `ConfigError` if the model takes none."""
        if not self.vision:
            raise no_images()
        if not (mark := self.control_tokens.get(self.vision.placeholder)):
            raise ConfigError(
                f"the model's image token, id {self.vision.placeholder}, is no added token of its "
                "tokenizer: use the tokenizer that it was trained with"
            )
        before, after = (len(self.encode(text)) for text in self.vision.frame)
        return Placeholders(self.vision, mark, (before, after))

    def _parts_for_template(self) -> Placeholders | None:
        """Return `images()` if the template wants content as parts, as a processor's does."""
        if not self.vision:
            return None
        self._parts = images = self.images()
        try:
            text = self.render([{"role": "user", "content": images.mark + _SAMPLE_REPLY}], True)
        except ConfigError:
            return None
        return images if images.mark in text and _SAMPLE_REPLY in text else None

    def require_embedded(self, tokens: Iterable[int]) -> None:
        """Raise `ConfigError` if the model has no embedding for one of a template's tokens."""
        if (token := max(tokens, default=0)) >= self.embeddings:
            raise ConfigError(
                f"the chat template or the system prompt has the token {self.spell([token])!r} "
                f"(id {token}), beyond the model's {self.embeddings} embeddings: resize those, or "
                "do without that token in GRAIL_CHAT_TEMPLATE and GRAIL_SYSTEM_PROMPT"
            )

    def encode_chat(self, messages: Sequence[Mapping[str, str]], mode: ThinkingMode) -> list[int]:
        """Return a chat's tokens, up to where the assistant starts to write."""
        return self.encode(self.render(messages, is_open=True, thinks=mode == "native"))

    def _end_of_turn(self) -> list[int]:
        """Return the special token, if any, that the template puts after the assistant's reply."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAMPLE_REPLY}]
        after = self.render(turns, is_open=False).partition(_SAMPLE_REPLY)[2]
        added = self._backend.get_added_tokens_decoder()
        ends = [t for t in self.encode(after.strip())[:1] if t in added and added[t].special]
        self.require_embedded(ends)
        return ends

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        is_open: bool,
        thinks: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        """Return a chat's text. If it `is_open`, that ends where the assistant starts to write."""
        try:
            text = self._inner.apply_chat_template(
                [self._parts.as_parts(m) if self._parts else dict(m) for m in messages],
                tools=[dict(tool) for tool in tools] or None,
                tokenize=False,
                add_generation_prompt=is_open,
                enable_thinking=thinks,
                chat_template=_STOPPED_CLOCK + self._template,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ConfigError(f"the model's chat template failed: {error}") from error
        return str(text)

    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no special ones added."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_with_offsets(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Return a text's tokens, each with its place in the text."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return list(zip(encoding.ids, encoding.offsets, strict=True))

    def encode_as_text(self, text: str) -> list[int]:
        """Return a text's tokens, among which is no control token even if the text spells one."""
        tokens = []
        for token in self._text_backend.encode(text, add_special_tokens=False).ids:
            spelling = self.control_tokens.get(token)  # a vocabulary can have it as a word too
            if spelling and spelling in text and len(spelling) > 1:
                tokens += [each for letter in spelling for each in self.encode_as_text(letter)]
            elif not spelling or spelling == self._inner.unk_token:
                tokens.append(token)
        return tokens

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The spelling of each added token, special or not, but for runs of white space."""
        added = self._backend.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.content.strip()}

    @cached_property
    def _text_backend(self) -> Any:
        described = json.loads(self._backend.to_str())
        return tokenizers.Tokenizer.from_str(json.dumps(described | {"added_tokens": []}))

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
