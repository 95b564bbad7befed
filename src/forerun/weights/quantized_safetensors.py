"""Presents the tensors of a quantized module as its one `weight`, with no rounding."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.backends.quantization import (
    FLOAT4_LEVELS,
    QuantizationFormat,
    QuantizedTensor,
    QuantizedValues,
)
from forerun.errors import ModelError
from forerun.lazy import torch
from forerun.weights.quantization_config import QuantizationScheme
from forerun.weights.tensors import TensorReader, has_float_dtype

# Scales of activations and of the KV cache, which stay unquantized here, and a redundant shape.
_SKIPPED_TENSOR = re.compile(
    r"\.((input|output|activation|[qkv]|kv)_(scale|zero_point)|input_scale_ub|weight_shape)$"
)
_EXPERT_TENSOR = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's 8 outputs
_MXFP4_FORMAT = QuantizationFormat(4, scale_dtype="e8m0", codebook=FLOAT4_LEVELS)


class QuantizedSafetensors:
    """A module without scales is unquantized, whatever the config lists."""

    def __init__(self, reader: TensorReader, scheme: QuantizationScheme) -> None:
        self._reader = reader
        self._scheme = scheme

    @property
    def unread_names(self) -> set[str]:
        return {
            name
            for name in list(self._reader.unread_names)
            if not _SKIPPED_TENSOR.search(name) and not self._is_placeholder_bias(name)
        }

    def __contains__(self, name: str) -> bool:
        packed_names = (re.sub(r"\.weight$", end, name) for end in (".qweight", ".weight_packed"))
        return any(entry in self._reader for entry in (name, *packed_names)) or bool(
            self._match_mxfp4_expert(name)
        )

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        if match := self._match_mxfp4_expert(name):
            return self._read_mxfp4_expert(match, shape)
        module = name.removesuffix(".weight")
        if len(shape) != 2 or module == name:
            return self._reader.read(name, shape)
        if f"{module}.qweight" in self._reader:
            read_module = self._read_awq if self._scheme.method == "awq" else self._read_gptq
            return read_module(module, *shape)
        if f"{module}.weight_packed" in self._reader:
            return self._read_packed(module, *shape)
        for scale_name in (f"{name}_scale", f"{name}_scale_inv"):  # Both multiply the weights.
            if scale_name in self._reader:
                return self._read_unpacked(name, scale_name, shape)
        return self._reader.read(name, shape)

    def _is_placeholder_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module a bias, of zeros if the model has none."""
        is_gptq_bias = name.endswith(".bias") and f"{name[:-4]}qweight" in self._reader
        return is_gptq_bias and not self._reader.read(name, ()).any()

    def _read_gptq(self, module: str, output_count: int, input_count: int) -> QuantizedTensor:
        words = self._read_array(f"{module}.qweight", "int32").T
        bits = _infer_bits(f"{module}.qweight", words, output_count, input_count)
        zero_points = _unpack_words(self._read_array(f"{module}.qzeros", "int32"), bits)
        zero_points = zero_points + np.uint8(self._scheme.zero_point_offset) & (1 << bits) - 1
        return self._create_integer_tensor(
            module,
            bits,
            _unpack_words(words, bits)[:, :input_count],
            self._read_scales(f"{module}.scales").t(),
            zero_points[:, :output_count].T,
            f"{module}.g_idx",
        )

    def _read_awq(self, module: str, output_count: int, input_count: int) -> QuantizedTensor:
        def read_nibbles(name: str) -> np.ndarray:
            words = self._read_array(f"{module}.{name}", "int32")
            nibbles = _unpack_words(words, 4).reshape(-1, 8)[:, _AWQ_NIBBLE_ORDER]
            return nibbles.reshape(len(words), -1).T

        scales = self._read_scales(f"{module}.scales").t()
        codes = read_nibbles("qweight")
        return self._create_integer_tensor(module, 4, codes, scales, read_nibbles("qzeros"))

    def _read_packed(self, module: str, output_count: int, input_count: int) -> QuantizedTensor:
        """compressed-tensors packs signed values plus 2 ** (bits - 1)."""
        words = self._read_array(f"{module}.weight_packed", "int32")
        bits = _infer_bits(f"{module}.weight_packed", words, output_count, input_count)
        zero_points = None
        if (name := f"{module}.weight_zero_point") in self._reader:
            zero_points = _unpack_words(self._read_array(name, "int32").T, bits).T[:output_count]
        codes = _unpack_words(words, bits)[:, :input_count]
        scales = self._read_scales(f"{module}.weight_scale")
        return self._create_integer_tensor(
            module, bits, codes, scales, zero_points, f"{module}.weight_g_idx"
        )

    def _read_unpacked(self, name: str, scale_name: str, shape: tuple[int, ...]) -> QuantizedTensor:
        scales = self._read_scales(scale_name)
        if self._reader.read(name, shape).dtype == torch.int8:
            zero_points = None
            if f"{name}_zero_point" in self._reader:
                zero_points = self._read_array(f"{name}_zero_point", "int8") ^ 128
            codes = self._read_array(name, "int8") ^ 128
            return self._create_integer_tensor(name, 8, codes, scales, zero_points, f"{name}_g_idx")
        codes = self._read_array(name, "float8_e4m3fn")
        if (codes & 0x7F).max() == 0x7F:
            raise ModelError(f"{name} holds NaN")
        return self._create_tensor(name, codes, scales, bits=8, is_float8=True)

    def _create_integer_tensor(
        self,
        label: str,
        bits: int,
        codes: np.ndarray,
        scales: torch.Tensor,
        zero_points: np.ndarray | None,
        group_index_name: str = "",
    ) -> QuantizedTensor:
        input_order = None
        if group_index_name in self._reader:
            # Activation ordering scatters a group's inputs, so sort them back together.
            group_indices = self._read_array(group_index_name, "int32")[:, 0]
            input_count = codes.shape[1]
            group_size = self._find_block_size(label, input_count, scales.shape[1])
            if not np.array_equal(np.sort(group_indices), np.arange(input_count) // group_size):
                raise ModelError(f"{group_index_name} doesn't give groups of {group_size} inputs")
            if (np.diff(group_indices) < 0).any():
                input_order = np.argsort(group_indices, kind="stable")
                codes = codes[:, input_order]
        midpoint = 1 << bits - 1
        if zero_points is not None and zero_points.shape != scales.shape:
            raise ModelError(f"{label}: the zero points and the scales differ in shape")
        if zero_points is None or (zero_points == midpoint).all():
            tensor = self._create_tensor(label, codes, scales, bits=bits, zero_point=midpoint)
        else:
            tensor = self._create_tensor(
                label, codes, scales, zero_points, bits=bits, offset_dtype="uint8"
            )
        return replace(tensor, input_order=input_order)

    def _create_tensor(
        self,
        label: str,
        codes: np.ndarray,
        scales: torch.Tensor,
        zero_points: np.ndarray | None = None,
        **format_fields: Any,
    ) -> QuantizedTensor:
        """Repeat each scale for every row and group that it covers."""
        output_count, input_count = codes.shape
        block_height = self._find_block_size(label, output_count, len(scales))
        block_width = self._find_block_size(label, input_count, scales.shape[1])
        if block_width == 1 < input_count:
            raise ModelError(f"{label}: a scale for each weight is not implemented")
        group_size = 16 if block_width % 32 and block_width < input_count else 32
        indices = np.ix_(
            np.arange(output_count) // block_height,
            np.arange(0, input_count, group_size) // block_width,
        )
        scale_dtype = str(scales.dtype).removeprefix("torch.")
        terms = [(scales.view(torch.uint16) if scale_dtype == "bfloat16" else scales).numpy()]
        terms += [] if zero_points is None else [zero_points]
        return QuantizedTensor(
            QuantizationFormat(group_size=group_size, scale_dtype=scale_dtype, **format_fields),
            input_count,
            (codes, *(array[indices] for array in terms)),
        )

    def _find_block_size(self, label: str, length: int, block_count: int) -> int:
        sizes = list(self._scheme.block_sizes)
        if self._scheme.method != "fp8" or not sizes:  # A row or a tensor may share one scale.
            sizes = [length, *sizes, 1]
        for size in sizes:
            if -(-length // size) == block_count:
                return size
        raise ModelError(f"{label}: {block_count} scales for {length} weights don't fit the config")

    def _match_mxfp4_expert(self, name: str) -> re.Match[str] | None:
        match = _EXPERT_TENSOR.fullmatch(name)
        return match if match and f"{match[1]}.down_proj_blocks" in self._reader else None

    def _read_mxfp4_expert(self, match: re.Match[str], shape: tuple[int, ...]) -> Any:
        """gpt-oss stacks its experts, and interleaves the rows of their gate and up matrices."""
        module, expert, role, parameter = match.groups()
        stem = f"{module}.{'down' if role == 'down' else 'gate_up'}_proj"
        rows = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}[role]

        def read_rows(suffix: str, *row_shape: int) -> torch.Tensor:
            stack: torch.Tensor = self._reader.read(self._require(stem + suffix), ())
            row_count = shape[0] * (1 if role == "down" else 2)
            is_typed = suffix == "_bias" or stack.dtype == torch.uint8
            if (
                stack.shape[1:] != (row_count, *row_shape)
                or len(stack) <= int(expert)
                or not is_typed
            ):
                raise ModelError(f"{stem + suffix} doesn't have the config's shape or dtype")
            return stack[int(expert), rows]

        if parameter == "bias":
            return read_rows("_bias")
        blocks = read_rows("_blocks", shape[1] // 32, 16).flatten(1).numpy()
        scales = read_rows("_scales", shape[1] // 32).numpy()
        return QuantizedTensor(
            _MXFP4_FORMAT,
            2 * blocks.shape[1],
            (blocks, scales),
            lambda words, scales: QuantizedValues(_unpack_words(words, 4), scales),
        )

    def _read_scales(self, name: str) -> torch.Tensor:
        scales: torch.Tensor = self._reader.read(self._require(name), ())
        if not has_float_dtype(scales) or scales.ndim > 2 or not scales.numel():
            raise ModelError(f"{name} is not a matrix of 16-bit or 32-bit floats")
        return scales if scales.ndim == 2 else scales.reshape(-1, 1)

    def _read_array(self, name: str, dtype: str) -> np.ndarray:
        """A matrix, or a vector as a column. 8-bit types are returned as uint8."""
        tensor: torch.Tensor = self._reader.read(self._require(name), ())
        if tensor.dtype != getattr(torch, dtype) or tensor.ndim > 2 or not tensor.numel():
            raise ModelError(f"{name} is not a matrix of {dtype}")
        matrix = tensor if tensor.ndim == 2 else tensor.reshape(-1, 1)
        return (matrix.view(torch.uint8) if tensor.itemsize == 1 else matrix).numpy()

    def _require(self, name: str) -> str:
        if name not in self._reader:
            raise ModelError(f"the weights lack the tensor {name}")
        return name


def _infer_bits(name: str, words: np.ndarray, output_count: int, input_count: int) -> int:
    """A config may give each module its own bit width."""
    for bits in (4, 8):
        if words.shape == (output_count, -(-input_count * bits // 32)):
            return bits
    raise ModelError(f"{name} doesn't hold {output_count} by {input_count} codes of 4 or 8 bits")


def _unpack_words(words: np.ndarray, bits: int) -> np.ndarray:
    """Split each row into uint8 codes, the lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
