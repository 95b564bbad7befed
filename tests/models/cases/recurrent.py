"""Hybrids of attention and recurrent layers."""

import torch
from models.cases.experts import shrink_expert_outputs
from models.family_case import FamilyCase, build_rope_parameters

# The last layer is recurrent, so prefill stops inside it.
QWEN_SIZES = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 3,
}
QWEN_SETTINGS = {
    "rms_norm_eps": 0.01,
    "attention_bias": True,
    "hidden_act": "gelu_pytorch_tanh",
    "rope_parameters": build_rope_parameters(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
}
EXPERT_SIZES = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}


def initialize_qwen(model):
    """A gain is 1 + weight, except in Gated DeltaNet. Some heads keep their state for long."""
    shrink_expert_outputs(model)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            parameter -= 1
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-6, 1, len(parameter)))


CASES = {
    "qwen3_5_text": FamilyCase(
        sizes=QWEN_SIZES,
        variants={
            "biased": QWEN_SETTINGS,
            "default": {
                "num_hidden_layers": 4,
                "layer_types": None,
                "linear_num_value_heads": 2,
                "tie_word_embeddings": True,
            },
        },
        op_counts=[(12, 6), (10, 3), (12, 6)],
        initialize=initialize_qwen,
    ),
    "qwen3_5_moe_text": FamilyCase(
        sizes=QWEN_SIZES | EXPERT_SIZES | {"intermediate_size": None},
        variants={"biased": QWEN_SETTINGS},
        op_counts=[(26, 6), (24, 3), (26, 6)],
        error_scale=1.5,
        initialize=initialize_qwen,
    ),
    "qwen3_next": FamilyCase(
        sizes=QWEN_SIZES | EXPERT_SIZES,
        variants={
            "one sparse layer": QWEN_SETTINGS
            | {
                "rope_parameters": build_rope_parameters(partial_rotary_factor=0.5),
                "norm_topk_prob": False,
                "mlp_only_layers": [1, 2],
            },
            "sparse step": {"decoder_sparse_step": 2},
        },
        op_counts=[(26, 6), (10, 3), (12, 6)],
        error_scale=1.5,
        initialize=initialize_qwen,
    ),
    "lfm2": FamilyCase(
        sizes={"num_hidden_layers": 3},
        variants={
            "biased": {
                "layer_types": ["conv", "full_attention", "conv"],
                "conv_bias": True,
                "conv_L_cache": 4,
                "norm_eps": 0.01,
                "block_ffn_dim_multiplier": 1.3,
                "block_multiple_of": 24,
                "rope_parameters": build_rope_parameters(),
            },
            "legacy keys": {"full_attn_idxs": [2], "block_ff_dim": 90, "tie_embedding": False},
            "no attention": {
                "full_attn_idxs": [],
                "use_cache": False,
                "block_auto_adjust_ff_dim": False,
            },
        },
        op_counts=[(9, 3), (10, 3), (9, 3)],
    ),
}
