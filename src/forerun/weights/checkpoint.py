"""Finds a model's files, on disk or on the Hub, and reads its tensors one at a time."""

from __future__ import annotations

import hashlib
import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.backends.quantization import QuantizedTensor, dequantize_to_torch
from forerun.errors import ModelError
from forerun.lazy import torch
from forerun.weights import lora as lora_adapters
from forerun.weights.files import ModelFiles, SafetensorsReader
from forerun.weights.gguf.paths import find_gguf_files, list_models
from forerun.weights.quantization_config import QuantizationScheme, parse_quantization_config
from forerun.weights.quantized_safetensors import QuantizedSafetensors
from forerun.weights.tensors import InMemoryTensors, TensorReader, Tensors, check_tensor

if TYPE_CHECKING:
    from forerun.weights.gguf.model import GgufModel

# Each pair is the config and the weights of one exit head format.
TWO_FILE_EXIT_HEAD_FILES = ("early_exit_config.json", "early_exit_heads.safetensors")
COMPACT_EXIT_HEAD_FILES = ("exit_heads.json", "exit_heads.safetensors")

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PICKLE_FILE = "pytorch_model.bin"
_GGUF_DOCUMENTS = ("config.json", "generation_config.json")
# NVIDIA ModelOpt's, GPTQ's and AWQ's. They are read only through config.json's copy.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_METADATA_PATTERNS = ("*.json", "*.jinja", "*.model", "*.txt", "additional_chat_templates/*")
_MAX_DRAFT_BITS = 5  # Wider codes are slower than the int4 that a draft is requantized to.


class Checkpoint:
    """A GGUF file, or a directory or Hub repository with a config and weights.

    Nothing in it is ever executed. A repository's weights are downloaded into `directory` when
    they are first needed.
    """

    def __init__(
        self, source: str | Path, revision: str | None = None, lora: str | Path | None = None
    ) -> None:
        self.name = str(source)
        self._revision = revision
        self.lora = None if lora is None else lora_adapters.LoraAdapter(lora)
        gguf_files = find_gguf_files(self.name, revision)
        self._files, self._gguf_names = gguf_files or (
            ModelFiles(self.name, _has_weights, revision),
            [],
        )
        self.directory = self._files.directory
        if not self.is_gguf:
            self._check_side_files()

    @property
    def is_gguf(self) -> bool:
        return bool(self._gguf_names)

    @cached_property
    def gguf(self) -> GgufModel:
        from forerun.weights.gguf.model import GgufModel  # slow to import

        return GgufModel(self.name, self.list_shard_paths())

    def read_json(self, name: str) -> dict[str, Any]:
        return dict(self.gguf.documents[name]) if self.is_gguf else self._files.read_json(name)

    def has_file(self, name: str) -> bool:
        """A GGUF file has the equivalents of two configs, and none of its neighbors."""
        return name in _GGUF_DOCUMENTS if self.is_gguf else self._files.has_file(name)

    def is_listed(self, name: str) -> bool:
        """Unlike `has_file`, also true for a repository's file that isn't downloaded."""
        return self.has_file(name) if self.is_gguf else self._files.is_listed(name)

    def describe_source(self) -> dict[str, str]:
        """The arguments that open this checkpoint from any working directory."""
        source = {
            "model": ":".join([self._files.location, *self._gguf_names[:1]]),
            "revision": self._revision,
            "lora": self.lora and self.lora.files.location,
        }
        return {key: str(value) for key, value in source.items() if value}

    @property
    def has_safetensors(self) -> bool:
        return not self.is_gguf and self._find_weights_file() is not None

    @property
    def is_quantized(self) -> bool:
        return self.gguf.file.is_quantized if self.is_gguf else bool(self.check_quantization())

    def check_quantization(self) -> QuantizationScheme | None:
        """Return the config's scheme. One that isn't implemented raises `ModelError`."""
        config = self.read_json("config.json") if self.has_file("config.json") else {}
        try:
            return parse_quantization_config(config)
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from error

    @property
    def unread_names(self) -> set[str]:
        """The tensors that `read` hasn't used."""
        return set(self._reader.unread_names)

    def list_shard_paths(self) -> list[Path]:
        """The files of base weights that a load reads, downloaded if necessary."""
        return list(map(self._files.fetch_file, self._gguf_names or self._list_shards()))

    def list_source_paths(self) -> list[Path]:
        """Every file that may determine the model, downloaded if necessary."""
        paths = {*self.list_shard_paths(), *(self.lora.list_paths() if self.lora else ())}
        for pattern in () if self.is_gguf else _METADATA_PATTERNS:
            paths.update(filter(Path.is_file, self.directory.glob(pattern)))
        return sorted(paths)

    def read_dtypes(self) -> dict[str, str]:
        """Each tensor's safetensors type code, such as "BF16", from the headers alone."""
        return SafetensorsReader(self._files, self._list_shards()).read_dtypes()

    def read_all_tensors(self, shard: str | None = None) -> InMemoryTensors:
        """Read all tensors of a small checkpoint, or of one `shard`.

        Only this method reads a pickle, with `weights_only=True`, which rejects executable content.
        """
        if shard or self.has_safetensors:
            reader = SafetensorsReader(self._files, [shard] if shard else self._list_shards())
            tensors = {name: reader.read(name) for name in reader.shard_by_tensor}
            return InMemoryTensors(self.name, tensors)
        path = self._files.fetch_file(_PICKLE_FILE)
        if not path.is_file():
            raise ModelError(f"{self.name} has no model.safetensors or {_PICKLE_FILE}")
        try:
            content = torch.load(path, "cpu", weights_only=True)
            return InMemoryTensors(
                self.name, {name: tensor.detach() for name, tensor in content.items()}
            )
        except Exception as error:  # Unpickling raises many exception types.
            raise ModelError(
                f"{self.name}: {_PICKLE_FILE} isn't a file of plain tensors"
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._reader

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor: torch.Tensor = dequantize_to_torch(self.read_stored(name, shape))
        return tensor

    def read_stored(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self:
            raise ModelError(f"{self.name}: the weights lack the tensor {name}")
        try:
            return check_tensor(self._reader.read(name, shape), name, shape)
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from error

    def view_quantized(self, is_draft: bool) -> Tensors:
        """The same tensors, with quantized matrices as they are stored."""
        return _QuantizedView(self, is_draft)

    def compute_fingerprint(self) -> str:
        """Hash a sample of the bytes. Training plans of 0.3.0 store it, so it must not change."""
        digest = hashlib.sha256()
        for path in [*self.list_shard_paths(), *(self.lora.list_paths() if self.lora else ())]:
            with path.open("rb", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                for start in range(0, size, max(size // 4096, 512)):
                    file.seek(start)
                    digest.update(file.read(512))
        return digest.hexdigest()

    @cached_property
    def _reader(self) -> TensorReader:
        reader: TensorReader
        if self.is_gguf:
            reader = self.gguf.tensors
        elif scheme := self.check_quantization():
            stored = SafetensorsReader(self._files, self._list_shards())
            reader = QuantizedSafetensors(stored, scheme)
        else:
            reader = SafetensorsReader(self._files, self._list_shards())
        return lora_adapters.LoraMerger(reader, self.lora) if self.lora else reader

    def _check_side_files(self) -> None:
        if self._files.is_listed(lora_adapters.CONFIG_FILE):
            advice = "load its base model, and pass it as `lora`"
            raise ModelError(f"{self.name} has {lora_adapters.CONFIG_FILE}; {advice}")
        for filename in _QUANTIZATION_FILES:
            if self._files.is_listed(filename) and not self.check_quantization():
                reason = "config.json has no quantization_config"
                raise ModelError(f"{self.name} has {filename}, but {reason}")
        has_weights = any(map(self._files.is_listed, (_SINGLE_FILE, _INDEX_FILE, _PICKLE_FILE)))
        if not has_weights and (models := list_models(self._files.list_files())):
            advice = f"append :TYPE or :FILE to choose among {', '.join(models):.500}"
            raise ModelError(f"{self.name} holds GGUF files; {advice}")

    def _list_shards(self) -> list[str]:
        filename = self._find_weights_file()
        if filename is None:
            raise ModelError(f"{self.name} has no model.safetensors; pickled weights aren't read")
        if not filename.endswith(".json"):
            return [filename]
        self._files.fetch_file(filename)
        try:
            return _parse_shard_index(self.read_json(filename))
        except TypeError as error:
            raise ModelError(f"{self.name}: {filename}: {error}") from error

    def _find_weights_file(self) -> str | None:
        """The safetensors file or index that transformers would choose."""
        config = self.read_json("config.json") if self.has_file("config.json") else {}
        filename = config.get("transformers_weights")
        if filename is None:
            return next(filter(self._files.is_listed, (_SINGLE_FILE, _INDEX_FILE)), None)
        if not re.fullmatch(r"[^/\\]+\.safetensors(\.index\.json)?", str(filename)):
            reason = f"transformers_weights={filename!r} is not a safetensors file beside it"
            raise ModelError(f"{self.name}: config.json: {reason}")
        return str(filename)


class _QuantizedView:
    def __init__(self, checkpoint: Checkpoint, is_draft: bool) -> None:
        self._checkpoint = checkpoint
        self._is_draft = is_draft

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def read(self, name: str, *shape: int) -> Any:
        tensor = self._checkpoint.read_stored(name, shape)
        is_wide = isinstance(tensor, QuantizedTensor) and tensor.format.bits > _MAX_DRAFT_BITS
        return dequantize_to_torch(tensor).bfloat16() if self._is_draft and is_wide else tensor

    def compute_fingerprint(self) -> str:
        return self._checkpoint.compute_fingerprint()


def _parse_shard_index(index: dict[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise TypeError("weight_map must map tensor names to file names")
    return sorted(set(weight_map.values()))


def _has_weights(directory: Path) -> bool:
    """Whether a cached snapshot has a config and every weight file that goes with it."""
    layouts = [
        TWO_FILE_EXIT_HEAD_FILES,
        COMPACT_EXIT_HEAD_FILES,
        ("config.json", _SINGLE_FILE),
        ("config.json", _PICKLE_FILE),
    ]
    if any(all((directory / name).is_file() for name in layout) for layout in layouts):
        return True
    try:
        shards = _parse_shard_index(json.loads((directory / _INDEX_FILE).read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return all((directory / name).is_file() for name in ("config.json", *shards))
