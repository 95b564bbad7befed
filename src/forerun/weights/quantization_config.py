"""Identifies a safetensors checkpoint's quantization scheme, and refuses any other by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import ModelError

# transformers' key, llm-compressor's earlier one, and MLX's.
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class QuantizationScheme:
    method: str
    block_sizes: tuple[int, ...] = ()  # Counts of inputs or outputs that may share a scale.
    zero_point_offset: int = 0  # GPTQ's first format stores each zero point minus 1.


def parse_quantization_config(config: Mapping[str, Any]) -> QuantizationScheme | None:
    """Settings for activations and the KV cache are skipped: they only approximate floats."""
    for section in (config, config.get("text_config")):
        for key in _QUANTIZATION_KEYS:
            if isinstance(section, Mapping) and (settings := section.get(key)):
                try:
                    return _parse_settings(settings)
                except ModelError as error:
                    raise ModelError(f"config.json: {key}: {error}") from None
                except (AttributeError, TypeError) as error:
                    raise ModelError(f"config.json: {key}: a value has the wrong type") from error
    return None


def _parse_settings(settings: Mapping[str, Any]) -> QuantizationScheme:
    method = _require(
        settings,
        "quant_method",
        ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4"),
    )
    if method == "compressed-tensors":
        return QuantizationScheme(method, _parse_compressed_tensors(settings))
    if method == "awq":
        _require(settings, "bits", (4,), 4)
        for key in ("version", "format"):
            _require(settings, key, ("gemm", "GEMM"), "gemm")
        _require(settings, "zero_point", (True,), True)
        return QuantizationScheme(method, _check_block_sizes(settings.get("group_size", 128)))
    if method == "gptq":
        _require(settings, "bits", (4, 8))
        _require(settings, "pack_dtype", ("int32",), "int32")
        _require(settings, "is_marlin_format", (False,), False)
        _require(settings, "rotation", (None,))
        _require(settings, "adapter", (None,))
        formats = [
            _require(settings, key, ("gptq", "gptq_v2"), "gptq")
            for key in ("checkpoint_format", "format")
        ]
        overrides = (settings.get("dynamic") or {}).values()
        sizes = [entry.get("group_size") for entry in (settings, *overrides)]
        return QuantizationScheme(method, _check_block_sizes(*sizes), "gptq_v2" not in formats)
    _require(settings, "fmt", ("e4m3",), "e4m3")
    return QuantizationScheme(method, _check_block_sizes(*settings.get("weight_block_size") or ()))


def _parse_compressed_tensors(settings: Mapping[str, Any]) -> tuple[int, ...]:
    _require(settings, "quantization_status", ("compressed", "frozen"), "compressed")
    for key in ("transform_config", "moe_sparsity_config"):
        _require(settings, key, (None, {}))
    _require(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    sizes = []
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _require(group, "format", _COMPRESSED_FORMATS, settings.get("format"))
            is_float = _require(weights, "type", ("int", "float"), "int") == "float"
            _require(weights, "num_bits", (8,) if is_float else (4, 8), 8)
            _require(weights, "symmetric", (True,) if is_float else (True, False), True)
            _require(weights, "strategy", ("tensor", "channel", "group", "block", None))
            _require(
                weights, "scale_dtype", (None, "torch.float32", "torch.float16", "torch.bfloat16")
            )
            sizes += [weights.get("group_size"), *(weights.get("block_structure") or ())]
    return _check_block_sizes(*sizes)


def _require(
    settings: Mapping[str, Any], key: str, allowed: tuple[Any, ...], default: Any = None
) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if value not in allowed:
        expected = " or ".join(map(repr, allowed))
        raise ModelError(f"{key}={value!r:.60} is not implemented; expected {expected}")
    return value


def _check_block_sizes(*sizes: Any) -> tuple[int, ...]:
    """None and -1 stand for a whole row."""
    for size in sizes:
        if size not in (None, -1) and (type(size) is not int or size <= 0 or size % 16):
            raise ModelError(f"group_size={size!r:.40} is not a positive multiple of 16")
    return tuple(size for size in sizes if size not in (None, -1))
