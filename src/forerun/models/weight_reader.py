"""Reads a model's weights from a checkpoint, using its family's tensor names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from forerun.backends.base import Backend, InputProfile, Linear, Weight
from forerun.backends.quantization import QuantizedTensor
from forerun.layers.loader import WeightLoader, WeightNames
from forerun.layers.norms import load_norm
from forerun.lazy import torch
from forerun.models.architecture import Architecture, Layer
from forerun.weights.tensors import Tensors

LM_HEAD_NAME = "lm_head"
# Where a decoder's tensors may be, besides under its family's prefix: in a checkpoint without its
# LM head, or in a multimodal one, as transformers 5 and 4 name it, or without its LM head.
_OTHER_PREFIXES = ("", "model.language_model.", "language_model.model.", "language_model.")
_LM_HEAD_TENSORS = ("lm_head.weight", "language_model.lm_head.weight")


class WeightReader:
    def __init__(self, architecture: Architecture, tensors: Tensors) -> None:
        self.architecture = architecture
        self._tensors = tensors
        self._names = _detect_names(architecture.names, tensors)

    def compute_fingerprint(self) -> str:
        """Identify the weights and the architecture, identically in every process."""
        return repr((self._tensors.compute_fingerprint(), self.architecture))

    def read_dtype(self) -> torch.dtype:
        """Quantized weights have none, and bfloat16 has the range for their KV cache."""
        embedding = self.read_embeddings()[0]
        return torch.bfloat16 if isinstance(embedding, QuantizedTensor) else embedding.dtype

    def read_embeddings(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the token embedding, and the learned position embedding if there is one."""
        tokens = self._read_embedding("embedding", self.architecture.vocabulary_size)
        if "position_embedding" not in self._names.modules:
            return tokens, None
        return tokens, self._read_embedding("position_embedding", self.architecture.context_length)

    @property
    def has_tied_head(self) -> bool:
        """As in transformers, a stored lm_head takes precedence over tie_word_embeddings."""
        return self.architecture.tied and not any(map(self._tensors.__contains__, _LM_HEAD_TENSORS))

    def read_head(self, embedding: torch.Tensor) -> torch.Tensor:
        if self.has_tied_head:
            return embedding
        name = next(filter(self._tensors.__contains__, _LM_HEAD_TENSORS), _LM_HEAD_TENSORS[0])
        return self._tensors.read(name, *embedding.shape)

    def load_embeddings(
        self, backend: Backend, tied_head: Weight = None
    ) -> tuple[Weight, Weight | None]:
        """With `tied_head`, the token embedding shares that loaded matrix."""
        tokens, positions = self.read_embeddings()
        token_embedding = backend.load_embedding(tied_head or tokens)
        return token_embedding, None if positions is None else backend.load_embedding(positions)

    def load_head(self, backend: Backend, profile: InputProfile | None, sensitive: bool) -> Weight:
        matrix = self.read_head(self.read_embeddings()[0])
        return backend.load_linear(Linear([matrix], profile=profile, sensitive=sensitive))

    def load_final_norm(self, backend: Backend) -> Weight:
        loader = WeightLoader(self._tensors, self._names, backend)
        return load_norm(loader, "final_norm", self.architecture.final_norm)

    def load_layer(
        self,
        index: int,
        backend: Backend,
        profiles: Mapping[str, InputProfile] | None = None,
        sensitive: bool = False,
        token_embedding: Weight = None,
    ) -> Layer:
        loader = WeightLoader(
            self._tensors, self._names, backend, index, profiles or {}, sensitive, token_embedding
        )
        return self.architecture.layer_class(loader, self.architecture.layers[index])

    def _read_embedding(self, role: str, row_count: int) -> torch.Tensor:
        [name] = self._names.get_module_names(role)
        return self._tensors.read(f"{name}.weight", row_count, self.architecture.hidden_size)


def _detect_names(names: WeightNames, tensors: Tensors) -> WeightNames:
    """Return `names` with the prefix under which `tensors` has the token embedding."""
    for prefix in (names.prefix, *_OTHER_PREFIXES):
        candidate = replace(names, prefix=prefix)
        [embedding_name] = candidate.get_module_names("embedding")
        if f"{embedding_name}.weight" in tensors:
            return candidate
    return names
