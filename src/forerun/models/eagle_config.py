"""Parses an EAGLE head's config from any of its published layouts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import ModelError
from forerun.models.architecture import Architecture
from forerun.models.head_config import check_key_types, check_target_sizes, parse_head_architecture

FEATURE_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_EAGLE3_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# Keys of published variants that change a head's equations, and the values that are implemented.
_IMPLEMENTED_VALUES: dict[str, tuple[object, ...]] = {
    "speculators_model_type": ("eagle", "eagle3"),
    "parallel_drafting": (False,),
    "parallel_draft_step": (1,),
    "use_mtp_layernorm": (False,),
    "layernorms": (False,),
    "logit_scale": (1,),
}


@dataclass(frozen=True)
class EagleConfig:
    is_eagle3: bool  # EAGLE-3, rather than 1 or 2
    architecture: Architecture  # Of the head's own decoder layers.
    # The target layers whose inputs are the features. For EAGLE-1 and 2, one past the last layer.
    feature_layers: tuple[int, ...]
    target_hidden_size: int
    draft_vocabulary_size: int
    fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False  # EAGLE 3.1: also normalize the next step's hidden states.


def get_default_feature_layers(layer_count: int) -> tuple[int, ...]:
    return tuple(sorted((2, layer_count // 2, layer_count - 3)))


def read_config(
    name: str,
    config: dict[str, Any],
    tensor_names: Collection[str],
    target: tuple[str, Architecture],
    feature_layers: Sequence[int] | None = None,
) -> EagleConfig:
    """Parse `config` and check it against `target`, a model's name and architecture.

    `tensor_names` use `layers.0.` for `midlayer.`. They, not the config, determine the EAGLE
    version and the layer count.
    """
    check_key_types(name, config)
    is_eagle3 = "layers.0.hidden_norm.weight" in tensor_names
    options = (config.get("eagle_config") or {}) | config  # a flag may be at either level
    _check_options(name, options, is_eagle3)
    layer_config = config.get("transformer_layer_config") or config
    architecture = parse_head_architecture(name, config, layer_config, tensor_names, is_eagle3)
    target_layer_count = len(target[1].layers)
    target_hidden_size = config.get("target_hidden_size") or architecture.hidden_size
    check_target_sizes(name, config, architecture.vocabulary_size, target_hidden_size, target)
    if not is_eagle3 and feature_layers is not None:
        raise ValueError(f"eagle_taps is for EAGLE-3, and {name} is an EAGLE-1 or 2 head")
    if is_eagle3:
        feature_layers = _resolve_feature_layers(name, config, feature_layers, target_layer_count)
    else:
        feature_layers = (target_layer_count,)
    return EagleConfig(
        is_eagle3=is_eagle3,
        architecture=architecture,
        feature_layers=feature_layers,
        target_hidden_size=target_hidden_size,
        draft_vocabulary_size=config.get("draft_vocab_size") or architecture.vocabulary_size,
        fc_bias=not is_eagle3 and config.get("bias", config.get("fusion_bias", True)),
        **{flag: bool(options.get(flag)) for flag in _EAGLE3_FLAGS},
    )


def _check_options(name: str, options: dict[str, Any], is_eagle3: bool) -> None:
    implemented_values = _IMPLEMENTED_VALUES | dict.fromkeys(_EAGLE3_FLAGS, (False, is_eagle3))
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        implemented_values[key] = (is_eagle3,)
    for key, values in implemented_values.items():
        if options.get(key) not in (None, *values):
            version = "EAGLE-3" if is_eagle3 else "EAGLE-1 or 2"
            reason = f"{key}={options[key]!r} is not implemented for an {version} head"
            raise ModelError(f"{name}: config.json: {reason}")


def _resolve_feature_layers(
    name: str, config: dict[str, Any], override: Sequence[int] | None, layer_count: int
) -> tuple[int, ...]:
    # The nested key indexes layer outputs, and the top-level key indexes layer inputs.
    output_indices = (config.get("eagle_config") or {}).get(FEATURE_LAYERS_KEY)
    input_indices = output_indices and [index + 1 for index in output_indices]
    if override is not None:
        feature_layers = tuple(override)
    else:
        feature_layers = tuple(
            config.get(FEATURE_LAYERS_KEY)
            or input_indices
            or get_default_feature_layers(layer_count)
        )
    if not feature_layers or not all(
        type(index) is int and 0 <= index <= layer_count for index in feature_layers
    ):
        raise ModelError(
            f"{name} reads layers {list(feature_layers)}, and this model has {layer_count}"
        )
    return feature_layers
