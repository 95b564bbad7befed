"""Parses the arguments that `generate` passes to a custom loop, and rejects unsupported ones."""

from typing import Any

import torch

from forerun.models.adapter import CACHE_NAMES

# Unsupported generation config options, each with the value that disables it.
_UNSUPPORTED_OPTIONS = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "output_attentions": False,
    "output_hidden_states": False,
}
_ALLOWED_INPUTS = {
    "use_cache",
    "logits_to_keep",
    "cache_position",
    "attention_mask",
    "position_ids",
}


def remove_padding(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> list[list[int]]:
    if attention_mask is None:
        return list(input_ids.tolist())
    rows = input_ids.expand_as(attention_mask)
    return [row[mask.bool()].tolist() for row, mask in zip(rows, attention_mask, strict=True)]


def get_drafting_options(config: Any, prompt_length: int, acceptance: str | None) -> dict[str, Any]:
    options = {"max_tokens": max(config.max_length - prompt_length, 1)}
    if config.do_sample:
        options |= {name: getattr(config, name) for name in ("top_k", "top_p", "min_p")}
        options["temperature"] = config.temperature or 1.0
        options["repetition_penalty"] = config.repetition_penalty
        # Other acceptance rules must consume torch's RNG exactly as `generate` does.
        if acceptance == "ratio":
            options["seed"] = int(torch.randint(2**62, ()))
    return options


def reject_unknown_arguments(model: Any, config: Any, inputs: dict[str, Any]) -> None:
    requested = {
        name: getattr(config, name, None) not in (None, disabled_value)
        for name, disabled_value in _UNSUPPORTED_OPTIONS.items()
    }
    for name, value in inputs.items():
        if value is not None and name not in _ALLOWED_INPUTS:
            requested[name] = name not in CACHE_NAMES or _is_user_cache(value)
    if (position_ids := inputs.get("position_ids")) is not None:
        rows = remove_padding(position_ids, inputs.get("attention_mask"))
        requested["position_ids that don't count from 0"] = any(
            row != list(range(len(row))) for row in rows
        )
    requested["encoder-decoder models"] = model.config.is_encoder_decoder
    requested["a quantized cache_implementation"] = config.cache_implementation == "quantized"
    # PEFT inserts virtual tokens in `prepare_inputs_for_generation`, which this loop never calls.
    peft_model = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
    peft_config = getattr(peft_model, "active_peft_config", None)
    requested["PEFT prompt learning"] = getattr(peft_config, "is_prompt_learning", False)
    reject_unsupported_features([name for name, is_requested in requested.items() if is_requested])


def reject_unsupported_features(names: list[str]) -> None:
    if names:
        raise ValueError(f"forerun.hf doesn't support {', '.join(names)}; use model.generate")


def _is_user_cache(cache: Any) -> bool:
    """Distinguish a user's KV cache from the empty one that `generate` creates."""
    layer_keys = (getattr(layer, "keys", None) for layer in getattr(cache, "layers", ()))
    return getattr(cache, "_is_user_defined", False) or any(
        keys is not None and keys.numel() for keys in layer_keys
    )
