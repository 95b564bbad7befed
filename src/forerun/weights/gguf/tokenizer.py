"""Rebuilds a tokenizer and its generation settings from a GGUF file's metadata."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from forerun.errors import ModelError
from forerun.weights.byte_order_marks import remove_template_marks

_SPACE = "\u2581"
_MAX_MERGED_LENGTH = 256  # Bounds the time, which is quadratic in the length of a token.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _create_word_pattern(digits: str, letters: str = r"\p{L}") -> str:
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_PREFIX}[{letters}]+|{digits}|{punctuation}|{_WHITESPACE}"


def _create_cased_pattern(digits: str, suffix: str = "") -> str:
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_PREFIX}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


class _ByteLevelRules(NamedTuple):
    pattern: str | None = None  # None for GPT-2's
    splits_digits: bool = False
    ignores_merges: bool = False  # A word that is in the vocabulary is one token.
    is_nfc: bool = False
    adds_bos: bool = False  # unless the file says otherwise


_LLAMA3_PATTERN = _create_word_pattern(r"\p{N}{1,3}")
# By `tokenizer.ggml.pre`.
_BYTE_LEVEL_RULES = {
    name: rules
    for names, rules in {
        ("gpt-2", "phi-2"): _ByteLevelRules(),
        ("smollm", "refact", "starcoder"): _ByteLevelRules(splits_digits=True),
        ("dbrx",): _ByteLevelRules(_LLAMA3_PATTERN),
        ("smaug-bpe",): _ByteLevelRules(_LLAMA3_PATTERN, ignores_merges=True),
        ("llama3", "llama-v3", "llama-bpe", "lfm2"): _ByteLevelRules(
            _LLAMA3_PATTERN, ignores_merges=True, adds_bos=True
        ),
        ("qwen2", "deepseek-r1-qwen"): _ByteLevelRules(_create_word_pattern(r"\p{N}"), is_nfc=True),
        ("qwen35",): _ByteLevelRules(_create_word_pattern(r"\p{N}", r"\p{L}\p{M}"), is_nfc=True),
        ("tekken", "pixtral"): _ByteLevelRules(
            _create_cased_pattern(r"\p{N}"), ignores_merges=True, adds_bos=True
        ),
        ("gpt-4o",): _ByteLevelRules(
            _create_cased_pattern(r"\p{N}{1,3}", f"{_CONTRACTION}?"), ignores_merges=True
        ),
    }.items()
    for name in names
}
_SPECIAL_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file has keys for only three end-of-sequence ids, so llama.cpp also matches these by name.
_END_TOKENS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>"),
}
# Qwen and Gemma have "</s>" too, as an HTML tag.
_CONTROL_END_TOKEN = "</s>"
_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self._get_list("tokens", str)
        normal_types: list[int] = [TokenType.NORMAL] * len(self.tokens)
        self._types: list[int] = self._get_list("token_type", int) or normal_types
        if len(self._types) != len(self.tokens):
            raise ModelError("tokenizer.ggml.token_type and tokenizer.ggml.tokens differ in length")
        # The converter pads the vocabulary to the embedding's size.
        while self.tokens and re.fullmatch(r"\[PAD\d+\]", self.tokens[-1]):
            self.tokens.pop()
            self._types.pop()
        # Some published files mislabel an end token, which a prompt would then spell in pieces.
        for index, token in enumerate(self.tokens):
            if token in _END_TOKENS and self._types[index] == TokenType.NORMAL:
                self._types[index] = TokenType.CONTROL

    def create_generation_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"eos_token_id": self._list_end_ids()}
        if suppressed_ids := self._get_list("suppress_tokens", int):
            config["suppress_tokens"] = suppressed_ids
        for key, name in _SAMPLING_KEYS.items():
            value = self._metadata.get(f"general.sampling.{key}")
            if value is not None:
                # The file's float32 stands for the short decimal in generation_config.json.
                config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
        return config | {"do_sample": bool(config.get("temperature"))}

    def create_hf_tokenizer(self) -> Any:
        from transformers import TokenizersBackend  # slow to import

        backend, adds_bos = self._create_backend()
        # Phi-3's special tokens absorb the whitespace after them.
        strips = self._get("model") == "llama" and self._metadata["general.architecture"] == "phi3"
        special_types = (TokenType.CONTROL, TokenType.UNKNOWN)
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    special=token_type in special_types,
                    normalized=False,
                    rstrip=strips and token.startswith("<|") and token != "<|endoftext|>",
                )
                for token, token_type in zip(self.tokens, self._types, strict=True)
                if token_type in (*special_types, TokenType.USER_DEFINED)
            ]
        )
        special_tokens = {
            f"{name}_token": self.tokens[token_id]
            for name, key in _SPECIAL_TOKEN_KEYS.items()
            if (token_id := self._get_token_id(key)) is not None
        }
        backend.post_processor = self._create_post_processor(adds_bos)
        return TokenizersBackend(
            tokenizer_object=backend, chat_template=self._read_templates(), **special_tokens
        )

    def _list_end_ids(self) -> list[int]:
        named_ids = {
            token: index
            for index, token in enumerate(self.tokens)
            if token in _END_TOKENS
            or (token == _CONTROL_END_TOKEN and self._types[index] == TokenType.CONTROL)
        }
        end_ids = {*map(self._get_token_id, ("eos", "eot", "eom")), *named_ids.values()}
        if "<|return|>" in named_ids:  # In gpt-oss's format, <|end|> only separates messages.
            end_ids.discard(named_ids.get("<|end|>"))
        return sorted(token_id for token_id in end_ids if token_id is not None)

    def _create_backend(self) -> tuple[Tokenizer, bool]:
        """Also returns whether such a tokenizer adds BOS by default."""
        model = self._get("model")
        if model in ("llama", "gemma4"):
            return self._create_sentencepiece_backend(), True
        if model != "gpt2":
            raise ModelError(f"tokenizer.ggml.model={model!r} is not implemented")
        rules = self._select_byte_level_rules()
        backend = Tokenizer(
            BPE(self._index_tokens(), self._read_merges(), ignore_merges=rules.ignores_merges)
        )
        if self._get("normalizer.nfc", rules.is_nfc):
            backend.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Digits(True)] if rules.splits_digits else []
        if rules.pattern:
            steps.append(pre_tokenizers.Split(Regex(rules.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.pattern))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        return backend, rules.adds_bos

    def _select_byte_level_rules(self) -> _ByteLevelRules:
        architecture = self._metadata["general.architecture"]
        name = self._get("pre", "gpt-2" if architecture == "gpt2" else None)
        if name not in _BYTE_LEVEL_RULES:
            raise ModelError(f"tokenizer.ggml.pre={name!r} is not implemented")
        # The converter labels Granite 3.1's tokenizer "refact", though it doesn't split digits.
        # The context length tells it from earlier Granites.
        context_length = self._metadata.get(f"{architecture}.context_length")
        if name == "refact" and architecture.startswith("granite") and context_length == 131072:
            name = "gpt-2"
        return _BYTE_LEVEL_RULES[name]

    def _create_sentencepiece_backend(self) -> Tokenizer:
        architecture = self._metadata["general.architecture"]
        # The converter spells user-defined runs of spaces with real spaces.
        self.tokens = [
            token if token.strip(" ") else token.replace(" ", _SPACE) for token in self.tokens
        ]
        vocabulary = self._index_tokens()
        # Gemma's scores don't follow its merges' order, but its ids do.
        scores = [] if architecture.startswith("gemma") else self._get_list("scores", float)
        unknown_id = self._get_token_id("unknown")
        model = BPE(
            vocabulary,
            self._read_merges() or _derive_merges(vocabulary, scores),
            unk_token=None if unknown_id is None else self.tokens[unknown_id],
            fuse_unk=True,
            byte_fallback=True,
        )
        backend = Tokenizer(model)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.normalizer = normalizers.Replace(" ", _SPACE)
        if self._get("add_space_prefix", self._get("model") == "llama"):
            steps.append(decoders.Strip(" ", left=1))
            if architecture == "phi3":
                prefix = normalizers.Prepend(_SPACE)
                backend.normalizer = normalizers.Sequence([prefix, backend.normalizer])
            else:
                backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        backend.decoder = decoders.Sequence(steps)
        return backend

    def _create_post_processor(self, adds_bos: bool) -> TemplateProcessing:
        is_added = {
            # Gemma 4 needs BOS, though its first files say otherwise.
            "bos": self._get("add_bos_token", adds_bos) or self._get("model") == "gemma4",
            "eos": self._get("add_eos_token", False),
        }
        added_ids = {
            name: token_id
            for name in is_added
            if is_added[name] and (token_id := self._get_token_id(name)) is not None
        }
        return TemplateProcessing(
            single=[name for name in ("bos", "$A", "eos") if name in ("$A", *added_ids)],
            special_tokens=[
                {"id": name, "ids": [token_id], "tokens": [self.tokens[token_id]]}
                for name, token_id in added_ids.items()
            ],
        )

    def _read_templates(self) -> str | dict[str, str] | None:
        templates = {
            match[1] or "default": template
            for key, template in self._metadata.items()
            if (match := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key))
        }
        if not all(isinstance(template, str) for template in templates.values()):
            raise ModelError("tokenizer.chat_template is not a string")
        sources: dict[str, str] = remove_template_marks(templates)
        return sources if len(sources) > 1 else sources.get("default")

    def _index_tokens(self) -> dict[str, int]:
        """A repeated token has its first id."""
        return {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    def _read_merges(self) -> list[tuple[str, str]]:
        pairs = [merge.partition(" ")[::2] for merge in self._get_list("merges", str)]
        tokens = set(self.tokens)
        for left, right in pairs:
            if not tokens.issuperset((left, right, left + right)):
                raise ModelError(f"the merge of {left!r} and {right!r} isn't in the vocabulary")
        return pairs

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _get_list(self, key: str, kind: type) -> list[Any]:
        values = self._get(key, [])
        if not isinstance(values, list) or any(type(value) is not kind for value in values[:1]):
            raise ModelError(f"tokenizer.ggml.{key} is not a list of {kind.__name__}")
        return list(values)

    def _get_token_id(self, name: str) -> int | None:
        """Converters write an id outside the vocabulary, such as -1, for a missing token."""
        default_ids = _SENTENCEPIECE_DEFAULT_IDS if self._get("model") == "llama" else {}
        token_id = self._get(f"{name}_token_id", default_ids.get(name))
        return token_id if type(token_id) is int and 0 <= token_id < len(self.tokens) else None


def _derive_merges(vocabulary: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two tokens that spell a third, the highest score first."""
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    if scores:
        tokens.sort(key=lambda token: -scores[vocabulary[token]])
    return [
        (token[:index], token[index:])
        for token in tokens
        for index in range(1, min(len(token), _MAX_MERGED_LENGTH))
        if token[:index] in vocabulary and token[index:] in vocabulary
    ]
