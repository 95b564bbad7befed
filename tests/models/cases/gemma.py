"""Gemma 2 and 3."""

from models.family_case import LAYER_TYPES, FamilyCase, build_rope_parameters

COMMON = {
    "rms_norm_eps": 0.01,
    "attention_bias": True,
    "query_pre_attn_scalar": 24,
    "final_logit_softcapping": 5.0,
    "attn_logit_softcapping": 3.0,
    "sliding_window": 9,
    "layer_types": LAYER_TYPES,
}
OP_COUNTS = [(14, 3)] * 2


def center_norm_weights(model):
    """A gain is 1 + weight."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter -= 1


CASES = {
    "gemma2": FamilyCase(
        variants={
            "softcaps": COMMON | {"rope_parameters": build_rope_parameters()},
            "long window": {"sliding_window": 70, "hidden_activation": "silu"},
        },
        op_counts=OP_COUNTS,
        initialize=center_norm_weights,
    ),
    "gemma3_text": FamilyCase(
        variants={
            "scaled": COMMON
            | {
                "rope_parameters": {
                    "full_attention": build_rope_parameters("linear", factor=8.0),
                    "sliding_attention": build_rope_parameters(rope_theta=300.0),
                }
            },
            "legacy keys": {
                "sliding_window": 70,
                "sliding_window_pattern": 2,
                "rope_local_base_freq": 300.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "tie_word_embeddings": False,
            },
        },
        op_counts=OP_COUNTS,
        initialize=center_norm_weights,
    ),
}
