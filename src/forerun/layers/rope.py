"""Rotary position embeddings. The attention ops apply them."""

import math
from typing import Any

import transformers

from forerun.backends.base import Rope
from forerun.errors import ModelError, UnsupportedModelError
from forerun.lazy import torch

_SCALED_TYPES = ("linear", "yarn", "llama3", "longrope", "proportional")


def translate_rope(
    config: Any, head_dim: int, layer_type: str | None = None, *, allow_partial: bool = False
) -> Rope:
    """Compute the frequencies that a transformers config's `rope_parameters` describe.

    `layer_type` selects their section, if they have one for each. `allow_partial` says that the
    family's attention rotates only the channels that `partial_rotary_factor` covers.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = parameters["rope_type"]
    theta = parameters["rope_theta"]
    if not isinstance(theta, int | float) or not 0 < theta < math.inf:
        raise ModelError(f"rope_theta must be a positive finite number, not {theta!r:.40}")
    rotary_dim = head_dim
    if rope_type != "proportional":  # which has zero frequencies instead
        rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise UnsupportedModelError(f"RoPE over {rotary_dim} channels is not implemented")
    if rotary_dim < head_dim and not allow_partial:
        raise UnsupportedModelError("RoPE over part of a head is not implemented for this family")
    if rope_type in ("default", "dynamic"):
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        return Rope(tuple((1.0 / theta**exponents).tolist()))
    if rope_type not in _SCALED_TYPES:
        raise UnsupportedModelError(f"the RoPE scaling {rope_type!r} is not implemented")

    def compute_frequencies(sequence_length: int | None) -> tuple[tuple[float, ...], float]:
        frequencies, amplitude = transformers.ROPE_INIT_FUNCTIONS[rope_type](
            config, seq_len=sequence_length, layer_type=layer_type
        )
        if 2 * len(frequencies) != rotary_dim:
            raise UnsupportedModelError(
                f"{len(frequencies)} RoPE frequencies for {rotary_dim} channels are not implemented"
            )
        return tuple(frequencies.tolist()), float(amplitude)

    frequencies, amplitude = compute_frequencies(None)
    if rope_type != "longrope":
        return Rope(frequencies, amplitude)
    threshold = parameters["original_max_position_embeddings"]
    return Rope(frequencies, amplitude, compute_frequencies(threshold + 1)[0], threshold)
