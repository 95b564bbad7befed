"""Mixtures of experts."""

from models.family_case import LAYER_TYPES, FamilyCase, build_rope_parameters

SIZES = {"intermediate_size": 72, "num_local_experts": 5, "num_experts_per_tok": 3}
COMMON = {"rms_norm_eps": 0.01, "rope_parameters": build_rope_parameters()}
# Attention has 6 ops, the router 2 and the experts 8.
EXPERT_LAYER_OP_COUNTS = (16, 3)


def shrink_expert_outputs(model):
    """Rounding changes some rows' experts, and the error of that would hide any other."""
    for name, parameter in model.named_parameters():
        if name.endswith("experts.down_proj"):
            parameter *= 0.3


CASES = {
    "mixtral": FamilyCase(
        sizes=SIZES,
        variants={
            "window": COMMON | {"sliding_window": 9, "hidden_act": "gelu_pytorch_tanh"},
            "one expert": {"num_experts_per_tok": 1, "tie_word_embeddings": True},
        },
        op_counts=[EXPERT_LAYER_OP_COUNTS] * 2,
        initialize=shrink_expert_outputs,
    ),
    "qwen3_moe": FamilyCase(
        sizes={"moe_intermediate_size": 72, "num_experts": 5, "num_experts_per_tok": 3},
        variants={
            "sparse step": COMMON | {"decoder_sparse_step": 2, "attention_bias": True},
            "renormalized": {
                "norm_topk_prob": True,
                "mlp_only_layers": [1],
                "use_sliding_window": True,
                "sliding_window": 70,
            },
        },
        op_counts=[(10, 3), EXPERT_LAYER_OP_COUNTS],
        initialize=shrink_expert_outputs,
    ),
    "granitemoe": FamilyCase(
        sizes=SIZES,
        variants={
            "multipliers": COMMON
            | {
                "attention_bias": True,
                "attention_multiplier": 0.2,
                "embedding_multiplier": 3.0,
                "residual_multiplier": 0.6,
                "logits_scaling": 1.5,
            },
        },
        op_counts=[(17, 3)] * 2,
        initialize=shrink_expert_outputs,
    ),
    "gpt_oss": FamilyCase(
        sizes=SIZES,
        variants={
            "clamped": COMMON
            | {
                "sliding_window": 9,
                "layer_types": LAYER_TYPES,
                "swiglu_alpha": 1.3,
                "swiglu_limit": 1.5,
            },
            "yarn": {"sliding_window": 70, "attention_bias": False},
        },
        op_counts=[EXPERT_LAYER_OP_COUNTS] * 2,
        initialize=shrink_expert_outputs,
    ),
}
