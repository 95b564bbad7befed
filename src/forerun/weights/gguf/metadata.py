"""Typed access to a GGUF architecture's keys, which refuses by name any that go unused."""

from typing import Any

import numpy as np

from forerun.errors import ModelError
from forerun.weights.gguf.file import GgufFile

_MAX_SIZE = 1 << 24
_MAX_HEAD_SIZE = 1 << 14
_REQUIRED: Any = object()
# These repeat a tensor's shape, or concern only images.
_REDUNDANT_KEYS = (
    *("vocab_size", "feed_forward_length", "attention.value_length", "attention.value_length_swa"),
    *("rope.dimension_sections", "rope.section_order", "n_deepstack_layers", "tensor_data_layout"),
)
# These have no effect at the given values.
_NEUTRAL_VALUES = {
    "attention.causal": (True,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "rope.scaling.yarn_ext_factor": (1.0,),
}


class Metadata:
    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file = file
        self._prefix = f"{architecture}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in file.metadata.items()
            if key.startswith(self._prefix)
        }
        self._used_keys = set(_REDUNDANT_KEYS)
        self.layer_count = self.get("block_count") - self.get("nextn_predict_layers", default=0)
        if not 0 < self.layer_count <= len(file.tensors):
            raise ModelError(f"{self._prefix}block_count doesn't match the tensors")

    def get(self, key: str, kind: type = int, default: Any = _REQUIRED) -> Any:
        self._used_keys.add(key)
        if key in self._values:
            return self._check_value(key, self._values[key], kind)
        if default is _REQUIRED:
            raise ModelError(f"the key {self._prefix}{key} is missing")
        return default

    def get_head_size(self, key: str, default: Any = _REQUIRED) -> int:
        """RoPE's frequencies are computed for this size before any tensor's shape is checked."""
        size: int = self.get(key, default=default)
        if not 0 < size <= _MAX_HEAD_SIZE:
            raise ModelError(f"{self._prefix}{key}={size} is not from 1 to {_MAX_HEAD_SIZE}")
        return size

    def get_per_layer(self, key: str, kind: type = int, default: Any = _REQUIRED) -> list[Any]:
        """The key holds a list, or one value for all layers. `default` is a list."""
        values = self._values.get(key)
        if not isinstance(values, list):
            value = self.get(key, kind, default)
            return default if value is default else [value] * self.layer_count
        self._used_keys.add(key)
        if len(values) < self.layer_count:
            raise ModelError(f"{self._prefix}{key} has fewer entries than there are layers")
        return [self._check_value(key, value, kind) for value in values[: self.layer_count]]

    def get_layer_pattern(self, key: str, default_period: int) -> list[bool]:
        """The key holds a flag for each layer, or a period whose last layer is false."""
        if isinstance(self._values.get(key), list):
            return self.get_per_layer(key, bool)
        period = self.get(key, default=default_period)
        return [not period or (index + 1) % period > 0 for index in range(self.layer_count)]

    def read_vector(self, name: str) -> list[float] | None:
        return self.file.read_values(name) if name in self.file.tensors else None

    def ignore_keys(self, *keys: str) -> None:
        self._used_keys.update(keys)

    def reject_unused_keys(self) -> None:
        for key, value in self._values.items():
            if key not in self._used_keys and value not in _NEUTRAL_VALUES.get(key, ()):
                raise ModelError(f"{self._prefix}{key}={value!r:.40} is not implemented")

    def _check_value(self, key: str, value: Any, kind: type) -> Any:
        is_valid = type(value) is kind
        if is_valid and kind in (int, float):
            is_valid = 0 <= value <= (_MAX_SIZE if kind is int else np.finfo(np.float32).max)
        if not is_valid:
            raise ModelError(f"{self._prefix}{key}={value!r:.40} is not a valid {kind.__name__}")
        return value
