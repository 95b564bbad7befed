"""Gemma 4. Its full-attention layers have their own head shape."""

from models.family_case import LAYER_TYPES, FamilyCase, build_rope_parameters


def initialize_scalars(model):
    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_(0.7 + index / 8)


ROPE_PARAMETERS = {
    "sliding_attention": build_rope_parameters(),
    "full_attention": build_rope_parameters("proportional", partial_rotary_factor=0.25),
}

CASES = {
    "gemma4_text": FamilyCase(
        sizes={
            "num_hidden_layers": 4,
            "layer_types": LAYER_TYPES * 2,
            "sliding_window": 9,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": 260,
            "hidden_size_per_layer_input": 0,
        },
        variants={
            "shared KV and per-layer inputs": {
                "hidden_size_per_layer_input": 12,
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
                "attention_bias": True,
                "final_logit_softcapping": 3.0,
                "rope_parameters": ROPE_PARAMETERS,
            },
            "experts and keys as values": {
                "enable_moe_block": True,
                "num_experts": 5,
                "top_k_experts": 2,
                "moe_intermediate_size": 24,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
            },
        },
        op_counts=[(28, 3)] * 2 + [(27, 2)] * 2,
        initialize=initialize_scalars,
        error_scale=2.0,  # Attention scores are unscaled, so the softmax amplifies rounding.
    )
}
