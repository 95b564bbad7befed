"""Presents a GGUF file's tensors under transformers' names, undoing the converter's changes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import gguf
import numpy as np

from forerun.backends.quantization import QuantizedTensor, TransposedTensor, dequantize_to_torch
from forerun.errors import ModelError
from forerun.weights.gguf.file import GgufFile

# Their query and key rows are reordered, so that RoPE rotates adjacent channels.
_INTERLEAVED_ROPE_ARCHITECTURES = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
# Their norms' weights include the 1 that transformers adds.
_OFFSET_NORM_ARCHITECTURES = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
_ROPE_TENSORS = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}
# Names within a layer that the package's map lacks.
_EXTRA_NAMES = {
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
}
# The fused tensors that may hold a part, and the index of that part, counted from either end.
_FUSED_TENSORS = {
    "attn_q": [("attn_qkv", 0)],
    "attn_k": [("attn_qkv", -2)],
    "attn_v": [("attn_qkv", -1)],
    "attn_qkv": [("attn_qkv_gate", 0)],
    "attn_gate": [("attn_qkv_gate", -1)],
    "ssm_beta": [("ssm_beta_alpha", 0), ("ssm_ba", 0)],
    "ssm_alpha": [("ssm_beta_alpha", -1), ("ssm_ba", -1)],
    "ffn_gate_exps": [("ffn_gate_up_exps", 0)],
    "ffn_up_exps": [("ffn_gate_up_exps", -1)],
}
_LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.*)")
_EXPERT_TENSOR = re.compile(r".*experts\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class _Source(NamedTuple):
    name: str  # in the file
    expert: int | None = None
    part_index: int | None = None  # see _FUSED_TENSORS


class GgufTensors:
    def __init__(self, file: GgufFile, config: Mapping[str, Any]) -> None:
        """`config` is the file's own, from `translate_metadata`."""
        self._file = file
        self._config = config
        self._architecture = file.metadata["general.architecture"]
        self._layer_count = config.get("num_hidden_layers") or config["n_layer"]
        architectures = {name: entry for entry, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(architectures[self._architecture], self._layer_count)
        self.unread_names = {name for name in file.tensors if not self._is_optional(name)}

    def __contains__(self, name: str) -> bool:
        return self._find_source(name) is not None

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        source = self._find_source(name)
        assert source
        self.unread_names.discard(source.name)
        tensor: Any = self._file.read_tensor(source.name)
        if source.expert is not None:
            if len(tensor.shape) != len(shape) + 1 or source.expert >= len(tensor):
                raise ModelError(f"{source.name} lacks expert {source.expert}")
            tensor = tensor[source.expert]
        if source.part_index is not None:
            tensor = tensor[self._select_part_rows(source, len(tensor), shape[0])]
        if self._architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            return TransposedTensor(tensor) if isinstance(tensor, QuantizedTensor) else tensor.t()
        if len(shape) != 2 or 1 in shape or source.name == "position_embd.weight":
            tensor = dequantize_to_torch(tensor)
            if tensor.squeeze().shape == tuple(size for size in shape if size != 1):
                tensor = tensor.reshape(shape)  # The converter drops axes of size 1.
        # The caller reports a wrong shape.
        return self._undo_conversion(name, tensor) if tensor.shape == shape else tensor

    def _is_optional(self, name: str) -> bool:
        """Multi-token prediction layers, and keys and values of layers that share a KV cache."""
        match = re.fullmatch(r"blk\.(\d{1,9})\.(\w+)\..*", name)
        if not match:
            return name in _ROPE_TENSORS
        index = int(match[1])
        if index >= self._layer_count:
            return bool(index < self._file.metadata[f"{self._architecture}.block_count"])
        is_shared = index >= self._layer_count - self._config.get("num_kv_shared_layers", 0)
        return is_shared and match[2] in ("attn_k", "attn_v", "attn_k_norm")

    def _find_source(self, name: str) -> _Source | None:
        stored_name = self._names.get_name(name, try_suffixes=(".weight", ".bias")) or ""
        if "_exps" in stored_name:  # Experts are presented one by one.
            stored_name = ""
        expert = None
        if layer := _LAYER_TENSOR.fullmatch(name):
            if match := _EXPERT_TENSOR.fullmatch(name):
                expert = int(match[1])
                stored_name = f"blk.{layer[1]}.ffn_{match[2]}_exps.{match[3]}"
            elif layer[2] in _EXTRA_NAMES:
                stored_name = f"blk.{layer[1]}.{_EXTRA_NAMES[layer[2]]}"
        if stored_name in self._file.tensors:
            return _Source(stored_name, expert)
        part_name = stored_name.split(".")[2] if stored_name.startswith("blk.") else ""
        for fused_name, part_index in _FUSED_TENSORS.get(part_name, ()):
            if (candidate := stored_name.replace(part_name, fused_name)) in self._file.tensors:
                return _Source(candidate, expert, part_index)
        return None

    def _select_part_rows(self, source: _Source, row_count: int, size: int) -> slice | np.ndarray:
        assert source.part_index is not None
        if ".ssm_ba." in source.name and row_count == 2 * size:  # alternating by key head
            rows = np.arange(row_count).reshape(self._config["linear_num_key_heads"], 2, -1)
            return rows[:, source.part_index].ravel()
        start = source.part_index * size % row_count
        return slice(start, start + size)

    def _undo_conversion(self, name: str, tensor: Any) -> Any:
        if self._architecture in _INTERLEAVED_ROPE_ARCHITECTURES and re.search("[qk]_proj", name):
            rows = np.arange(len(tensor)).reshape(-1, self._config["head_dim"] // 2, 2)
            return tensor[rows.swapaxes(1, 2).ravel()]
        if name.endswith("linear_attn.norm.weight"):
            return tensor
        if self._architecture in _OFFSET_NORM_ARCHITECTURES and name.endswith("norm.weight"):
            return tensor.float() - 1
        if name.endswith(".A_log"):
            tensor = (-tensor.float()).log()
        if ".linear_attn." in name and self._architecture != "qwen3next":
            return self._group_value_heads(name, tensor)
        return tensor

    def _group_value_heads(self, name: str, tensor: Any) -> Any:
        """In the file, value head i belongs to key head i % key_head_count."""
        key_head_count = self._config["linear_num_key_heads"]
        head_count = self._config["linear_num_value_heads"]
        if head_count == key_head_count:
            return tensor
        head_size = 1 if len(tensor) == head_count else self._config["linear_value_head_dim"]
        if ".out_proj." in name:
            head_size = self._config["linear_value_head_dim"]
        channels = np.arange(head_count * head_size).reshape(key_head_count, -1, head_size)
        stored_order = channels.swapaxes(0, 1).ravel()
        if ".out_proj." not in name:
            first_row = len(tensor) - len(stored_order)  # Queries and keys come first.
            return tensor[np.append(np.arange(first_row), first_row + np.argsort(stored_order))]
        if isinstance(tensor, QuantizedTensor):
            return replace(tensor, input_order=stored_order)
        return tensor[:, np.argsort(stored_order)]
