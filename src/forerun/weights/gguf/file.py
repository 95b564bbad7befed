"""Parses a GGUF file's header, and maps its tensors.

The `gguf` package's reader takes many seconds on a vocabulary, and trusts every count and offset.
"""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from forerun.backends.quantization import QuantizedTensor
from forerun.errors import ModelError
from forerun.lazy import torch
from forerun.weights.gguf.blocks import QUANTIZED_TYPE_NAMES, create_quantized_tensor

_FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TYPE_NAMES = {int(entry): entry.name for entry in GGMLQuantizationType}
_MAX_DIMENSIONS = 4
# Far above any real header, so that a corrupt length fails before gigabytes are read.
_MAX_ITEM_COUNT = 1 << 24
_MAX_HEADER_BYTES = 1 << 28


class TensorInfo(NamedTuple):
    path: Path
    type_name: str
    byte_shape: tuple[int, ...]  # outermost axis first; the last counts a row's bytes
    offset: int


class GgufFile:
    """One file, or the parts of a split one. Every tensor is checked to lie within its part."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        for index, path in enumerate(paths):
            try:
                metadata = self._read_part(path)
                part_count = metadata.get("split.count") or 1  # A merged file stores 0.
                if metadata.get("split.no", 0) != index or part_count != len(paths):
                    raise ValueError("split.no and split.count don't match the file's name")
            except (OSError, ValueError) as error:
                raise ModelError(f"{path} is not a readable GGUF file: {error}") from error
            self.metadata = self.metadata or metadata

    @property
    def is_quantized(self) -> bool:
        return any(info.type_name not in _FLOAT_DTYPES for info in self.tensors.values())

    def read_tensor(self, name: str) -> "torch.Tensor | QuantizedTensor":
        """Each call maps the tensor again, so that its pages are released with the result."""
        type_name = self.tensors[name].type_name
        data = self._map_bytes(name)
        if type_name in _FLOAT_DTYPES:
            return torch.from_numpy(data).view(getattr(torch, _FLOAT_DTYPES[type_name]))
        if data.ndim == 1:
            return torch.from_numpy(create_quantized_tensor(data[None], type_name).dequantize()[0])
        return create_quantized_tensor(data, type_name)

    def read_values(self, name: str) -> list[float]:
        """Imports no torch, since a load from a packed file also translates the config."""
        ggml_type = GGMLQuantizationType[self.tensors[name].type_name]
        return list(gguf.dequantize(self._map_bytes(name), ggml_type).ravel().tolist())

    def _map_bytes(self, name: str) -> np.ndarray:
        path, _, byte_shape, offset = self.tensors[name]
        return np.asarray(np.memmap(path, np.uint8, "c", offset, byte_shape))

    def _read_part(self, path: Path) -> dict[str, Any]:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            parser = _HeaderParser(data)
            metadata, tensor_count = parser.read_metadata()
            entries = [parser.read_tensor_entry() for _ in range(tensor_count)]
            file_size = len(data)
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment % 8:
            raise ValueError(f"general.alignment={alignment!r:.40} is not a multiple of 8")
        data_start = parser.offset + -parser.offset % alignment
        end_offset = 0
        for offset, name, type_name, byte_shape in sorted(entries):
            if name in self.tensors or offset < end_offset or offset % alignment:
                raise ValueError(f"the tensor {name!r:.80} is repeated, misaligned or overlapping")
            end_offset = offset + math.prod(byte_shape)
            if data_start + end_offset > file_size:
                raise ValueError(f"it is truncated: {name!r:.80} ends past its {file_size} bytes")
            self.tensors[name] = TensorInfo(path, type_name, byte_shape, data_start + offset)
        return metadata


class _HeaderParser:
    """Raises `ValueError`. Every item consumes bytes, so time is bounded by the file's size."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.offset = 0

    def read_metadata(self) -> tuple[dict[str, Any], int]:
        """Also returns the count of tensor entries, which come next."""
        if self._read_integer(4) != gguf.GGUF_MAGIC:
            raise ValueError("it doesn't start with 'GGUF'")
        if (version := self._read_integer(4)) not in (2, 3):
            raise ValueError(f"its version is {version}; little-endian 2 and 3 are read")
        tensor_count = self._read_count()
        metadata: dict[str, Any] = {}
        for _ in range(self._read_count()):
            key = self._read_string()
            if key in metadata:
                raise ValueError(f"the key {key!r:.80} is repeated")
            value_type = self._read_integer(4)
            if value_type == GGUFValueType.ARRAY:
                metadata[key] = self._read_values(self._read_integer(4), self._read_count())
            else:
                [metadata[key]] = self._read_values(value_type, 1)
        return metadata, tensor_count

    def read_tensor_entry(self) -> tuple[int, str, str, tuple[int, ...]]:
        """Return the offset, name, type and `TensorInfo.byte_shape`."""
        name = self._read_string()
        dimension_count = self._read_integer(4)
        if not 1 <= dimension_count <= _MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name!r:.80} has {dimension_count} dimensions")
        *outer_sizes, width = reversed([self._read_integer(8) for _ in range(dimension_count)])
        while outer_sizes[:1] == [1]:  # GGML pads shapes with ones, and some writers keep them.
            del outer_sizes[0]
        type_id = self._read_integer(4)
        type_name = _TYPE_NAMES.get(type_id, str(type_id))
        if type_name not in (*_FLOAT_DTYPES, *QUANTIZED_TYPE_NAMES):
            raise ValueError(f"the tensor {name!r:.80} has the unimplemented type {type_name}")
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType(type_id)]
        if width % block_size or 0 in (*outer_sizes, width):
            raise ValueError(f"the tensor {name!r:.80} is empty or has a partial {type_name} block")
        byte_shape = (*outer_sizes, width // block_size * block_bytes)
        return self._read_integer(8), name, type_name, byte_shape

    def _read_values(self, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [self._read_string() for _ in range(count)]
        scalar_type = gguf.GGUFReader.gguf_scalar_to_np.get(GGUFValueType(value_type))
        if scalar_type is None:
            raise ValueError("it has an array of arrays")
        data = self._read_bytes(count * np.dtype(scalar_type).itemsize)
        return list(np.frombuffer(data, scalar_type).tolist())

    def _read_string(self) -> str:
        return self._read_bytes(self._read_integer(8)).decode(errors="replace")

    def _read_count(self) -> int:
        count = self._read_integer(8)
        if count > _MAX_ITEM_COUNT:
            raise ValueError(f"a count of {count} at byte {self.offset - 8} is too large")
        return count

    def _read_integer(self, byte_count: int) -> int:
        return int.from_bytes(self._read_bytes(byte_count), "little")

    def _read_bytes(self, count: int) -> bytes:
        start = self.offset
        self.offset += count
        if self.offset > min(len(self._data), _MAX_HEADER_BYTES):
            raise ValueError(f"its header is truncated or corrupt at byte {start}")
        return self._data[start : self.offset]
