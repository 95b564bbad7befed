"""Merges a PEFT LoRA adapter into each weight as it is read, as `merge_and_unload` does."""

from __future__ import annotations

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.errors import ModelError
from forerun.lazy import torch
from forerun.weights.files import ModelFiles, SafetensorsReader
from forerun.weights.tensors import TensorReader, check_tensor

CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
# Keys that are applied, that the stored tensors already reflect, or that only concern training.
# Any other key must be unset.
_KNOWN_KEYS = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("fan_in_fan_out", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "bias", "lora_dropout", "inference_mode", "task_type"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# The other initializations also change the base weights.
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# An adapter and its base may be saved from different wrappers of one decoder.
_WRAPPER_PREFIX = re.compile(r"^((base_model|model|transformer|language_model)\.)*")
_EMBEDDINGS = ("embed_tokens", "wte")


class LoraAdapter:
    """Construction checks the config. The weights are downloaded when they are first needed."""

    def __init__(self, source: str | Path) -> None:
        self.files = ModelFiles(str(source), _has_adapter, needs_metadata=False)
        self.config = self.files.read_json(CONFIG_FILE)
        for key, value in self.config.items():
            is_unset = key not in _ALLOWED_VALUES and not value
            if not (key in _KNOWN_KEYS or is_unset or value in _ALLOWED_VALUES.get(key, ())):
                raise ModelError(f"{source}: {CONFIG_FILE}: {key}={value!r:.60} is not implemented")
        if not self.files.is_listed(_WEIGHTS_FILE):
            raise ModelError(f"{source} has no {_WEIGHTS_FILE}; pickled weights aren't read")

    def list_paths(self) -> list[Path]:
        return [self.files.fetch_file(name) for name in (CONFIG_FILE, _WEIGHTS_FILE)]

    @cached_property
    def reader(self) -> SafetensorsReader:
        return SafetensorsReader(self.files, [_WEIGHTS_FILE])

    def compute_scaling(self, module: str) -> tuple[int, float]:
        """The rank of `module`'s update, and its factor."""
        try:
            rank = self._get_module_setting(module, "r", "rank_pattern")
            alpha = self._get_module_setting(module, "lora_alpha", "alpha_pattern")
            return rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            reason = f"r, lora_alpha, rank_pattern or alpha_pattern is invalid: {error}"
            raise ModelError(f"{self.files.name}: {CONFIG_FILE}: {reason}") from error

    def _get_module_setting(self, module: str, key: str, pattern_key: str) -> Any:
        for pattern, value in (self.config.get(pattern_key) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        return self.config.get(key, 8)  # PEFT's default for both keys


class LoraMerger:
    """Implements `TensorReader`."""

    def __init__(self, base: TensorReader, adapter: LoraAdapter) -> None:
        self._base = base
        self._adapter = adapter
        self._stored_names = {
            _strip_wrappers(name): name for name in adapter.reader.shard_by_tensor
        }
        changes_embedding = any(name.startswith(_EMBEDDINGS) for name in self._stored_names)
        has_head = any(f"{prefix}lm_head.weight" in self for prefix in ("", "language_model."))
        if changes_embedding and not has_head:
            reason = "an adapter of an embedding that is tied to the LM head is not implemented"
            raise ModelError(f"{adapter.files.name}: {reason}")

    @property
    def unread_names(self) -> set[str]:
        return self._base.unread_names | set(
            map(_strip_wrappers, self._adapter.reader.unread_names)
        )

    def __contains__(self, name: str) -> bool:
        # A family's name is searched for by prefix, so only the head can come from the adapter.
        is_new_head = name == "lm_head.weight" and self._find_replacement(name) is not None
        return name in self._base or is_new_head

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        weight = self._base.read(name, shape) if name in self._base else None
        if replacement_name := self._find_replacement(name):
            replacement = self._read_adapter_tensor(replacement_name, *shape)
            weight = replacement.to(getattr(weight, "dtype", replacement.dtype))
        module = _strip_wrappers(name).removesuffix(".weight")
        is_embedding = f"{module}.lora_embedding_A" in self._stored_names
        if not (is_embedding or f"{module}.lora_A.weight" in self._stored_names):
            return weight
        if not isinstance(weight, torch.Tensor) or len(shape) != 2:
            raise ModelError(
                f"lora= can't be merged into {name}, which is quantized or not a matrix"
            )
        # GPT-2's layers, whose modules start with c_, are stored as [in, out] too.
        is_transposed = is_embedding or ".c_" in module
        check_tensor(weight, name, shape)
        merged = self._merge(module, weight.t() if is_transposed else weight, is_embedding)
        return (merged.t() if is_transposed else merged).to(weight.dtype)

    def _merge(self, module: str, weight: torch.Tensor, is_embedding: bool) -> torch.Tensor:
        output_count, input_count = weight.shape
        template = f"{module}.lora_embedding_{{}}" if is_embedding else f"{module}.lora_{{}}.weight"
        peft_module = self._stored_names[template.format("A")].rpartition(".lora_")[0]
        rank, scaling = self._adapter.compute_scaling(peft_module.removeprefix("base_model.model."))
        down = self._read_adapter_tensor(template.format("A"), rank, input_count)
        up = self._read_adapter_tensor(template.format("B"), output_count, rank)
        merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=scaling)
        if self._adapter.config.get("use_dora"):
            magnitude = self._read_adapter_tensor(f"{module}.lora_magnitude_vector", output_count)
            merged *= (magnitude / merged.norm(dim=1))[:, None]
        return merged

    def _find_replacement(self, name: str) -> str | None:
        """An adapter may store whole tensors too: `modules_to_save`, biases and embeddings."""
        module, _, parameter = _strip_wrappers(name).rpartition(".")
        candidates = (f"{module}.{parameter}", f"{module}.base_layer.{parameter}")
        return next(filter(self._stored_names.__contains__, candidates), None)

    def _read_adapter_tensor(self, name: str, *shape: int) -> torch.Tensor:
        label = f"{self._adapter.files.name}: {name}"
        if name not in self._stored_names:
            raise ModelError(f"{label} is missing")
        tensor: torch.Tensor = self._adapter.reader.read(self._stored_names[name])
        return check_tensor(tensor, label, shape)


def _strip_wrappers(name: str) -> str:
    return _WRAPPER_PREFIX.sub("", name)


def _has_adapter(directory: Path) -> bool:
    return all((directory / name).is_file() for name in (CONFIG_FILE, _WEIGHTS_FILE))
