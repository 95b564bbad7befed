"""Prompts to token ids, and ids back to text."""

import inspect
import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, cast

import tokenizers
import transformers
from jinja2 import TemplateError

from forerun.errors import InputTypeError, InputValueError, ModelError
from forerun.weights.byte_order_marks import open_unmarked_directory, remove_template_marks
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.files import get_first_line
from forerun.weights.tokenizer_options import infer_tokenizer_options

# Raw text, chat messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
# Inserted into each special token string in a message, so that the message can't end its own
# turn or start another. Digits pass unchanged through a template's `tojson` and `repr`.
_ESCAPE = str(10**19 + secrets.randbelow(9 * 10**19))
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_RESERVED_VARIABLES = {"self", "messages", "conversations"}
# A template is a program, which can fail in these ways on input that it doesn't expect.
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, RecursionError)


class PromptTooLong(InputValueError):
    pass


class Tokenizer:
    """A checkpoint's tokenizer. Without one, prompts are token ids and all text is empty."""

    def __init__(self, name: str, hf_tokenizer: Any = None) -> None:
        self._name = name
        self.hf_tokenizer = hf_tokenizer
        if getattr(hf_tokenizer, "chat_template", None) == "":
            logging.getLogger("forerun").warning(
                "%s has an empty chat template, so it runs as a base model.", name
            )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Tokenizer":
        if checkpoint.is_gguf:
            return cls(checkpoint.name, checkpoint.gguf.create_tokenizer())
        if not any(map(checkpoint.has_file, _TOKENIZER_FILES)):
            return cls(checkpoint.name)
        try:
            with open_unmarked_directory(checkpoint.directory) as directory:
                hf_tokenizer = _load_tokenizer(checkpoint, directory)
            hf_tokenizer.chat_template = remove_template_marks(hf_tokenizer.chat_template)
        except Exception as error:  # tokenizers raises plain Exception
            for name in filter(checkpoint.has_file, ("tokenizer_config.json", "tokenizer.json")):
                checkpoint.read_json(name)  # Its error names the file.
            reason = get_first_line(error)
            raise ModelError(f"{checkpoint.name}: can't load the tokenizer: {reason}") from error
        if not isinstance(hf_tokenizer.model_max_length, int | float):
            raise ModelError(
                f"{checkpoint.name}: tokenizer_config.json: model_max_length must be a number, "
                f"not {hf_tokenizer.model_max_length!r:.40}"
            )
        return cls(checkpoint.name, hf_tokenizer)

    @property
    def has_template(self) -> bool:
        return self.hf_tokenizer is not None and bool(self.hf_tokenizer.chat_template)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return {} if self.hf_tokenizer is None else dict(self.hf_tokenizer.get_vocab())

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """Decodes as `hf_tokenizer` does, whichever library implements that."""
        if hasattr(self.hf_tokenizer, "backend_tokenizer"):
            return cast(tokenizers.Tokenizer, self.hf_tokenizer.backend_tokenizer)
        names = {str(token): token for token in self.vocabulary.values()}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(names))
        if self.hf_tokenizer is not None:
            backend.decoder = tokenizers.decoders.Decoder.custom(
                _DelegatingDecoder(self.hf_tokenizer)
            )
        return backend

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The string of each token that decoded text omits, by id."""
        if self.hf_tokenizer is None:
            return {}
        if hasattr(self.hf_tokenizer, "backend_tokenizer"):
            added_tokens = self.backend.get_added_tokens_decoder()
            return {index: token.content for index, token in added_tokens.items() if token.special}
        token_ids = self.hf_tokenizer.all_special_ids
        return dict(zip(token_ids, self.hf_tokenizer.convert_ids_to_tokens(token_ids), strict=True))

    @cached_property
    def anchor_ids(self) -> list[int]:
        """An ordinary token to prepend when decoding, so that leading spaces are preserved."""
        for token in range(self.backend.get_vocab_size()):
            if self.backend.decode([token]).isalnum():
                return [token]
        return []

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self.vocabulary))

    def create_user_prompt(self, text: str) -> Prompt:
        """Wrap `text` in a user message if the model has a chat template."""
        return [{"role": "user", "content": text}] if self.has_template else text

    def encode(self, prompt: Any, max_token_count: int) -> list[int]:
        """Return token ids. Text that can't fit in `max_token_count` raises before tokenization.

        Messages go to the template as they are. `ChatRenderer` adapts a user's to it.
        """
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple):
            type_name = type(prompt).__name__
            raise InputTypeError(
                f"a prompt is text, a list of messages or a list of ids, not a {type_name}"
            )
        if not prompt:
            raise InputValueError("the prompt is empty")
        if isinstance(prompt, str):
            return self._encode_text(prompt, max_token_count, add_special_tokens=True)
        if is_chat(prompt):
            messages = self.escape_special_tokens(prompt)
            text = self.apply_template(self.get_template_source([]), messages)
            return self.encode_rendered(text, max_token_count)
        for token in prompt:
            if type(token) is not int and (
                not isinstance(token, Integral) or isinstance(token, bool)
            ):
                raise InputTypeError(
                    f"a prompt list holds messages or token ids, not {token!r:.40}"
                )
        return [int(token) for token in prompt]

    def encode_rendered(self, text: str, max_token_count: int) -> list[int]:
        """Encode a template's output, which includes any BOS."""
        return self._encode_text(text, max_token_count, add_special_tokens=False)

    def _encode_text(self, text: str, max_token_count: int, add_special_tokens: bool) -> list[int]:
        if self.hf_tokenizer is None:
            raise InputValueError(f"{self._name} has no tokenizer, so a prompt must be token ids")
        length = len(text) - text.count(_ESCAPE) * len(_ESCAPE)
        if length > 16 * max_token_count and length > max_token_count * self._max_token_length:
            raise PromptTooLong(
                f"the prompt's {length} characters can't fit in {max_token_count} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputValueError(
                f"the prompt isn't valid Unicode at character {error.start}"
            ) from None
        pieces = text.split(_ESCAPE)
        encoded = self.hf_tokenizer(pieces, add_special_tokens=add_special_tokens, verbose=False)
        token_ids = [token for piece_ids in encoded.input_ids for token in piece_ids]
        if len(pieces) == 1 or not hasattr(self.hf_tokenizer, "backend_tokenizer"):
            return token_ids
        # Separately encoded pieces each get a prefix space, and can't merge across an escape.
        # They are the fallback if the vocabulary maps plain text to a special token's id.
        joined_ids = self._unescaping_backend.encode(text, add_special_tokens=False).ids
        is_special = self.special_tokens.__contains__
        is_safe = list(filter(is_special, joined_ids)) == list(filter(is_special, token_ids))
        return joined_ids if is_safe else token_ids

    @cached_property
    def _unescaping_backend(self) -> tokenizers.Tokenizer:
        """A copy that removes escapes while normalizing, after special tokens are matched."""
        state = json.loads(self.backend.to_str())
        unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        normalizers = [unescape, state["normalizer"]] if state["normalizer"] else [unescape]
        state["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        state["truncation"] = state["padding"] = None
        for token in state["added_tokens"]:
            if token["special"]:
                token["normalized"] = False
        if state["model"]["type"] == "Unigram":  # It would prefer a special token's own piece.
            for index, entry in enumerate(state["model"]["vocab"]):
                if index in self.special_tokens:
                    entry[1] = -1e6
        return tokenizers.Tokenizer.from_str(json.dumps(state))

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        """Matches a special token's first character."""
        names = (name for name in self.special_tokens.values() if len(name) > 1)
        return re.compile(f"(?={'|'.join(map(re.escape, names)) or '(?!)'}).", re.DOTALL)

    def escape_special_tokens(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {
                self.escape_special_tokens(key): self.escape_special_tokens(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return list(map(self.escape_special_tokens, value))
        if isinstance(value, str):
            return self._special_token_pattern.sub(rf"\g<0>{_ESCAPE}", value)
        return value

    def get_template_source(self, tools: list[dict[str, Any]]) -> str:
        if not self.has_template:
            raise InputValueError(f"{self._name} has no chat template; pass the prompt as text")
        return str(self.hf_tokenizer.get_chat_template(tools=tools or None))

    def check_template_variables(self, variables: Mapping[str, Any]) -> None:
        """`apply_chat_template` takes variables and its own arguments as keywords alike."""
        if not variables:
            return
        arguments = inspect.signature(self.hf_tokenizer.apply_chat_template).parameters.keys()
        reserved_names = (arguments | _RESERVED_VARIABLES) - {"documents", "add_generation_prompt"}
        if names := sorted(reserved_names & variables.keys()):
            raise InputValueError(f"chat_template_kwargs can't set {names[0]!r}")

    def apply_template(
        self, source: str, messages: list[dict[str, Any]], /, **variables: Any
    ) -> str:
        """The caller escapes `messages` and `variables`."""
        options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
        try:
            return str(self.hf_tokenizer.apply_chat_template(messages, **options | variables))
        except _TEMPLATE_ERRORS as error:
            reason = get_first_line(error).replace(_ESCAPE, "")
            raise InputValueError(f"the chat template refused the messages: {reason}") from error


class _DelegatingDecoder:
    """A `tokenizers` decoder for a tokenizer of another library. Token names are decimal ids."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer

    def decode_chain(self, names: list[str]) -> list[str]:
        # The clean-up would rewrite text that has already been streamed.
        return [
            self._hf_tokenizer.decode(list(map(int, names)), clean_up_tokenization_spaces=False)
        ]


def _load_tokenizer(checkpoint: Checkpoint, directory: Path) -> Any:
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory, trust_remote_code=False, **infer_tokenizer_options(checkpoint)
    )
    if not hasattr(hf_tokenizer, "backend_tokenizer") or not checkpoint.has_file("tokenizer.json"):
        return hf_tokenizer
    stored = checkpoint.read_json("tokenizer.json")
    if "ByteLevel" not in json.dumps(stored.get("decoder")):
        return hf_tokenizer
    # DeepSeek's byte-level tokenizers declare this class, which replaces their pipeline with
    # SentencePiece's. transformers 5.17 doesn't detect that.
    if type(hf_tokenizer).__name__ == "LlamaTokenizer":
        return transformers.TokenizersBackend.from_pretrained(directory)
    # Other classes substitute their own steps too: GPT2Tokenizer omits SmolLM2's split of digits.
    steps = {name: stored.get(name) for name in ("normalizer", "pre_tokenizer")}
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    original = tokenizers.Tokenizer.from_str(json.dumps(steps | {"model": empty_model}))
    for name in steps:
        setattr(hf_tokenizer.backend_tokenizer, name, getattr(original, name))
    return hf_tokenizer


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
