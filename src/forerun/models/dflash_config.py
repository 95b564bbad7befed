"""Parses a block drafter's config: DFlash in its authors' and speculators' layouts, and DSpark."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from forerun.errors import ModelError
from forerun.models.architecture import Architecture
from forerun.models.head_config import check_key_types, check_target_sizes, parse_head_architecture

MAX_BLOCK_SIZE = 64
# Keys of published variants whose equations aren't implemented.
_UNSUPPORTED_KEYS = ("conv_kernel_size", "selector_rank", "use_swa", "attention_sink_bias")


@dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    architecture: Architecture  # Of the drafter's own layers.
    causal_layers: tuple[bool, ...]
    feature_layers: tuple[int, ...]  # The target layers whose inputs are the features.
    block_size: int
    mask_token_id: int
    draft_vocabulary_size: int
    # Whether row j of a block predicts the token after its own position, and not the one at it.
    samples_from_anchor: bool
    markov_rank: int  # Of DSpark's bias on the logits, which the previous token selects.


def is_dflash_config(config: dict[str, Any]) -> bool:
    kind = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    return "dflash" in kind or "dspark" in kind or "dflash_config" in config


def read_dflash_config(
    name: str,
    config: dict[str, Any],
    tensor_names: Collection[str],
    target: tuple[str, Architecture],
) -> DFlashConfig:
    """Parse `config` and check it against `target`, a model's name and architecture."""
    check_dflash_variant(name, config)
    options = config | (config.get("dflash_config") or {})
    layer_config = dict(config.get("transformer_layer_config") or config)
    is_causal = layer_config.pop("is_causal", options.get("causal"))
    architecture = parse_head_architecture(name, config, layer_config, tensor_names, True)
    check_target_sizes(name, config, architecture.vocabulary_size, architecture.hidden_size, target)

    def read_integer(key: str, value: object, minimum: int, maximum: int) -> int:
        if type(value) is not int or not minimum <= value <= maximum:
            expected = f"an integer from {minimum} to {maximum}"
            raise ModelError(f"{name}: config.json: {key} must be {expected}, not {value!r:.40}")
        return value

    vocabulary_size = architecture.vocabulary_size
    target_layer_count = len(target[1].layers)
    feature_layers = _list_feature_layers(options, len(architecture.layers), target_layer_count)
    is_dspark_layout = "dspark" in str(config.get("architectures")).lower()
    has_causal_windows = not options.get("sliding_window_non_causal")
    return DFlashConfig(
        architecture=architecture,
        causal_layers=tuple(
            bool(attention.window and has_causal_windows) if is_causal is None else bool(is_causal)
            for attention in architecture.attention_configs
        ),
        feature_layers=tuple(
            read_integer("a target layer", index, 0, target_layer_count) for index in feature_layers
        ),
        block_size=read_integer("block_size", options.get("block_size"), 2, MAX_BLOCK_SIZE),
        mask_token_id=read_integer(
            "mask_token_id", options.get("mask_token_id"), 0, vocabulary_size - 1
        ),
        draft_vocabulary_size=read_integer(
            "draft_vocab_size",
            options.get("draft_vocab_size") or vocabulary_size,
            1,
            vocabulary_size,
        ),
        samples_from_anchor=bool(options.get("sample_from_anchor", is_dspark_layout)),
        markov_rank=read_integer("markov_rank", options.get("markov_rank") or 0, 0, 1 << 16),
    )


def check_dflash_variant(name: str, config: dict[str, Any]) -> None:
    """Needs no weights, so that a variant is refused before they are downloaded."""
    check_key_types(name, config)
    options = config | (config.get("dflash_config") or {})
    for key in _UNSUPPORTED_KEYS:
        if options.get(key):
            raise ModelError(f"{name}: config.json: {key}={options[key]!r} is not implemented")
    if options.get("markov_rank") and options.get("markov_head_type", "vanilla") != "vanilla":
        head_type = options["markov_head_type"]
        raise ModelError(f"{name}: config.json: markov_head_type={head_type!r} is not implemented")


def _list_feature_layers(
    options: dict[str, Any], layer_count: int, target_layer_count: int
) -> list[int]:
    """The authors' ids name a layer's output, and speculators' name a layer's input."""
    if input_indices := options.get("aux_hidden_state_layer_ids"):
        return list(input_indices)
    output_indices = options.get("target_layer_ids") or [target_layer_count // 2]
    if not options.get("target_layer_ids") and layer_count > 1:
        step = (target_layer_count - 4) / (layer_count - 1)
        output_indices = [round(1 + index * step) for index in range(layer_count)]
    return [index + 1 for index in output_indices]
