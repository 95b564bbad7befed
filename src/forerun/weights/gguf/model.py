"""A GGUF file as a checkpoint: a config, generation settings, a tokenizer and tensors."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.errors import ModelError
from forerun.weights.files import get_first_line
from forerun.weights.gguf.config import translate_metadata
from forerun.weights.gguf.file import GgufFile
from forerun.weights.gguf.tensors import GgufTensors
from forerun.weights.gguf.tokenizer import GgufVocabulary


class GgufModel:
    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        self._name = name
        self.file = GgufFile(paths)
        try:
            config = translate_metadata(self.file)
            self.vocabulary = GgufVocabulary(self.file.metadata)
            if len(self.vocabulary.tokens) > config["vocab_size"]:
                raise ModelError("tokenizer.ggml.tokens has more entries than token_embd.weight")
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from error
        # What the same model's directory would hold.
        self.documents: dict[str, dict[str, Any]] = {
            "config.json": config,
            "generation_config.json": self.vocabulary.create_generation_config(),
        }

    def create_tokenizer(self) -> Any:
        """A transformers tokenizer, or None if the file has no vocabulary."""
        try:
            return self.vocabulary.create_hf_tokenizer() if self.vocabulary.tokens else None
        except Exception as error:  # tokenizers raises plain Exception
            reason = get_first_line(error)
            raise ModelError(f"{self._name}: can't load the tokenizer: {reason}") from error

    @cached_property
    def tensors(self) -> GgufTensors:
        return GgufTensors(self.file, self.documents["config.json"])
