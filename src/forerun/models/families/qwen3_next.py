"""Qwen3-Next: Qwen3.5's equations. Its projections are fused, and some layers may lack experts."""

from dataclasses import replace
from typing import Any

from forerun.models.architecture import Architecture
from forerun.models.families import qwen3_5, qwen3_moe

WEIGHT_NAMES = replace(
    qwen3_5.WEIGHT_NAMES,
    modules={
        **qwen3_5.WEIGHT_NAMES.modules,
        "delta_input": "layers.{}.linear_attn.in_proj_qkvz",
        "delta_gates": "layers.{}.linear_attn.in_proj_ba",
    },
)

DecoderLayer = qwen3_5.DecoderLayer


def translate_config(config: Any) -> Architecture:
    mlps = qwen3_moe.translate_mlps(
        config,
        renormalizes=config.norm_topk_prob,
        shared_intermediate_size=config.shared_expert_intermediate_size,
    )
    return qwen3_5.translate_model(config, mlps, WEIGHT_NAMES, is_interleaved=True)


MODEL_TYPES = {"qwen3_next": translate_config}
