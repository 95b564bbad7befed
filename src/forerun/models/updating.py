"""Applies a state dict to a loaded model, for `LLM.update_weights`.

A native model is built again from the new tensors, so its weights are packed or quantized exactly
as at load, and the old model stays intact if that fails.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from forerun.backends.device_config import DeviceConfig
from forerun.chat.tokenizer import Tokenizer
from forerun.errors import InputTypeError, InputValueError, ModelError
from forerun.lazy import torch
from forerun.models.base import CausalModel
from forerun.models.loading import load_model
from forerun.models.model import Model
from forerun.models.weight_reader import WeightReader
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.tensors import InMemoryTensors, Tensors

_LM_HEAD = "lm_head.weight"


class WeightUpdater:
    def __init__(
        self, checkpoint: Checkpoint, device_config: DeviceConfig, tokenizer: Tokenizer
    ) -> None:
        self._checkpoint = checkpoint
        self._file_versions = _read_file_versions(checkpoint.directory)
        self._device_config = device_config
        self._tokenizer = tokenizer
        self._dtype: torch.dtype | None = None
        # Copies of every tensor given so far, since a later update may omit them.
        self._updated_tensors: dict[str, torch.Tensor] = {}
        self._uses_checkpoint_names = True

    def update_model(
        self, model: CausalModel, state_dict: Any, install_model: Callable[[CausalModel], None]
    ) -> None:
        """If `state_dict` is invalid, or `install_model` raises, nothing changes.

        A transformers model is updated in place. Any other is passed to `install_model`.
        """
        _check_state_dict(state_dict)
        if not isinstance(model, Model):
            module = model._model  # type: ignore[attr-defined]
            _check_module_tensors(module.state_dict(), state_dict)
            module.load_state_dict(state_dict, strict=False)
            return
        stored = self._open_stored_tensors(model)
        known = _UpdatedTensors(self._updated_tensors, stored)
        unknown_names = [name for name in state_dict if name not in known]
        if model.architecture.tied and _LM_HEAD in unknown_names:
            unknown_names.remove(_LM_HEAD)
        copies = {name: self._copy_tensor(name, state_dict[name], stored) for name in state_dict}
        # A live model's names can differ from its checkpoint's. Then it must supply every tensor.
        if unknown_names:
            tensors = _UpdatedTensors(copies, None)
        else:
            tensors = _UpdatedTensors(self._updated_tensors | copies, stored)
        try:
            _remove_tied_head(model, tensors)
            device_config = self._select_device_config(model)
            new_model = load_model(model.architecture, tensors, device_config, self._tokenizer)
        except _MissingTensorError as error:
            if unknown_names and (stored or not self._uses_checkpoint_names):
                raise _create_name_error(unknown_names) from None
            raise InputValueError(
                f"state_dict lacks {error}, and the checkpoint's files have changed since they "
                "were loaded; give every tensor"
            ) from None
        if unused_names := tensors.unread_names.intersection(unknown_names):
            raise _create_name_error(sorted(unused_names))
        install_model(new_model)
        self._updated_tensors = tensors.tensors
        self._uses_checkpoint_names &= not unknown_names

    def _open_stored_tensors(self, model: Model) -> Tensors | None:
        """Return None if the checkpoint can't supply the tensors that an update omits."""
        is_stale = _read_file_versions(self._checkpoint.directory) != self._file_versions
        if is_stale or not self._uses_checkpoint_names:
            return None
        stored: Tensors = self._checkpoint
        device_config = self._device_config
        keeps_format = device_config.has_quantized_kernels and device_config.weights == "auto"
        if keeps_format and self._checkpoint.is_quantized:
            stored = self._checkpoint.view_quantized(is_draft=False)
        self._dtype = self._dtype or WeightReader(model.architecture, stored).read_dtype()
        return stored

    def _copy_tensor(self, name: str, tensor: torch.Tensor, stored: Tensors | None) -> torch.Tensor:
        """Convert to the checkpoint's dtype. A 16-bit one may have some vectors in float32."""
        dtype = self._dtype if tensor.is_floating_point() else None
        if dtype and tensor.ndim == 1 and stored and name in stored:
            with contextlib.suppress(ModelError):  # A wrong shape is reported later.
                dtype = stored.read(name, *tensor.shape).dtype
        return tensor.detach().to("cpu", dtype, copy=True).contiguous()

    def _select_device_config(self, model: Model) -> DeviceConfig:
        """`load` falls back to the torch back end for a model that another can't run."""
        from forerun.backends.torch.backend import TorchBackend

        if type(model.backend) is not TorchBackend:
            return self._device_config
        device = str(self._device_config.torch_device)
        return replace(self._device_config, backend="torch", device=device)


class _MissingTensorError(Exception):
    """Its argument is the tensor's name."""


class _UpdatedTensors(InMemoryTensors):
    """The given tensors, and the stored ones for all other names."""

    def __init__(self, tensors: dict[str, torch.Tensor], stored: Tensors | None) -> None:
        super().__init__("state_dict", tensors)
        self.stored = stored

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or bool(self.stored and name in self.stored)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name in self.tensors:
            return super().read(name, *shape)
        if self.stored is None:
            raise _MissingTensorError(name)
        return self.stored.read(name, *shape)

    def compute_fingerprint(self) -> str:
        digest = xxhash.xxh3_128(self.stored.compute_fingerprint().encode() if self.stored else b"")
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


def _check_state_dict(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise InputTypeError(f"state_dict must be a dict, not a {type(state_dict).__name__}")
    for name, tensor in state_dict.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise InputTypeError(f"state_dict[{name!r:.80}] must be a tensor that has values")


def _check_module_tensors(
    current: Mapping[str, torch.Tensor], state_dict: Mapping[str, torch.Tensor]
) -> None:
    if unknown_names := sorted(state_dict.keys() - current.keys()):
        raise _create_name_error(unknown_names)
    for name, tensor in state_dict.items():
        if tensor.shape != current[name].shape:
            expected_shape = list(current[name].shape)
            raise InputValueError(
                f"state_dict: {name} has shape {list(tensor.shape)}; the model has {expected_shape}"
            )


def _remove_tied_head(model: Model, tensors: _UpdatedTensors) -> None:
    """A kept copy would take precedence over the embedding, even after that is updated."""
    is_stored = tensors.stored and _LM_HEAD in tensors.stored
    if not model.architecture.tied or is_stored or _LM_HEAD not in tensors.tensors:
        return
    head = tensors.tensors.pop(_LM_HEAD)
    tensors.unread_names.discard(_LM_HEAD)
    embedding, _ = WeightReader(model.architecture, tensors).read_embeddings()
    if not isinstance(embedding, torch.Tensor) or not torch.equal(head, embedding):
        raise InputValueError(
            f"state_dict: {_LM_HEAD} differs from the embedding that it is tied to"
        )


def _create_name_error(names: list[str]) -> InputValueError:
    suffix = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return InputValueError(f"state_dict has {names[0]!r:.80}{suffix}, which the model doesn't have")


def _read_file_versions(directory: Path) -> dict[str, tuple[int, int]]:
    paths = [*directory.glob("*.safetensors"), *directory.glob("*.gguf")]
    statuses = {path.name: path.stat() for path in paths if path.exists()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}
