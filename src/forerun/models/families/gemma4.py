"""Gemma 4: Gemma 3's layer with plain gains, and then

x = layer_scalar * per_layer_input(x)

Values are normalized too. Full-attention layers have larger heads, and may use their keys as their
values. The last layers read the KV cache of the latest earlier layer of their type. With experts,
mlp(x) is rms_norm(dense(rms_norm(x))) + rms_norm(experts(rms_norm(x))).
"""

from dataclasses import dataclass, replace
from typing import Any

from forerun.backends.base import Ops, Rows, Weight
from forerun.errors import ModelError, UnsupportedModelError
from forerun.layers.attention import SelfAttentionConfig, translate_layer_windows
from forerun.layers.block import BlockConfig
from forerun.layers.loader import WeightLoader
from forerun.layers.mlp import MLPConfig, translate_activation
from forerun.layers.moe import MoEConfig
from forerun.layers.norms import NormConfig, load_norm
from forerun.layers.per_layer_input import PerLayerInput, PerLayerInputConfig
from forerun.layers.rope import translate_rope
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.families import gemma, llama

WEIGHT_NAMES = replace(
    gemma.WEIGHT_NAMES,
    modules={
        **gemma.WEIGHT_NAMES.modules,
        "layer": "layers.{}",
        "query": "layers.{}.self_attn.q_proj",
        "query_key": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj"),
        "dense_output_norm": "layers.{}.post_feedforward_layernorm_1",
        "experts_norm": "layers.{}.pre_feedforward_layernorm_2",
        "router": "layers.{}.router.proj",
        "router_scales": "layers.{}.router",
        "experts": "layers.{}.experts",
        "experts_output_norm": "layers.{}.post_feedforward_layernorm_2",
        "per_layer_table": "embed_tokens_per_layer",
        "per_layer_projection": "per_layer_model_projection",
        "per_layer_norm": "per_layer_projection_norm",
        "per_layer_gate": "layers.{}.per_layer_input_gate",
        "per_layer_down": "layers.{}.per_layer_projection",
        "per_layer_output_norm": "layers.{}.post_per_layer_input_norm",
    },
)


@dataclass(frozen=True)
class Gemma4LayerConfig(LayerConfig):
    per_layer_input: PerLayerInputConfig | None

    def count_matrix_weights(self) -> int:
        extra_count = self.per_layer_input.count_matrix_weights() if self.per_layer_input else 0
        return super().count_matrix_weights() + extra_count


class DecoderLayer(gemma.DecoderLayer):
    def __init__(self, loader: WeightLoader, config: LayerConfig) -> None:
        super().__init__(loader, config)
        assert isinstance(config, Gemma4LayerConfig)
        self.per_layer_input = None
        if config.per_layer_input:
            self.per_layer_input = PerLayerInput(loader, config.per_layer_input)
        self.scalar = float(loader.read_parameter("layer", "layer_scalar", 1))

    def forward(self, ops: Ops, x: Rows) -> Rows:
        x = super().forward(ops, x)
        if self.per_layer_input:
            x = self.per_layer_input.forward(ops, x)
        return ops.scale(x, self.scalar)


@dataclass(frozen=True)
class ParallelExpertsConfig:
    dense: MLPConfig
    experts: MoEConfig
    norm: NormConfig

    def count_matrix_weights(self) -> int:
        return self.dense.count_matrix_weights() + self.experts.count_matrix_weights()

    def load(self, loader: WeightLoader) -> "ParallelExperts":
        return ParallelExperts(loader, self)


class ParallelExperts:
    def __init__(self, loader: WeightLoader, config: ParallelExpertsConfig) -> None:
        self._dense = config.dense.load(loader)
        self._dense_output_norm = load_norm(loader, "dense_output_norm", config.norm)
        self._experts_norm = load_norm(loader, "experts_norm", config.norm)
        self._experts = config.experts.load(loader)
        self._experts_output_norm = load_norm(loader, "experts_output_norm", config.norm)

    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        dense = self._dense.forward(ops, x, input_norm=input_norm, residual=None)
        total = ops.norm(dense, self._dense_output_norm, residual=residual)
        routed = self._experts.forward(ops, x, input_norm=self._experts_norm, residual=None)
        return ops.norm(routed, self._experts_output_norm, residual=total)


def translate_config(config: Any) -> Architecture:
    norm = NormConfig(config.hidden_size, config.rms_norm_eps)
    per_layer_input = _translate_per_layer_input(config, norm)
    layers = []
    for index, window in enumerate(translate_layer_windows(config)):
        attention = _translate_attention(config, index, window)
        is_wide = config.use_double_wide_mlp and attention.kv_layer_index is not None
        mlp = _translate_mlp(config, norm, 2 if is_wide else 1)
        layers.append(Gemma4LayerConfig(norm, attention, mlp, per_layer_input))
    return replace(
        llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


def _translate_attention(config: Any, index: int, window: int | None) -> SelfAttentionConfig:
    layer_type = config.layer_types[index]
    layer_config = config.per_layer_config[index]
    head_norm = NormConfig(layer_config.head_dim, config.rms_norm_eps)
    return SelfAttentionConfig(
        hidden_size=config.hidden_size,
        query_head_count=config.num_attention_heads,
        kv_head_count=layer_config.num_key_value_heads,
        head_dim=layer_config.head_dim,
        scale=1.0,
        rope=translate_rope(config.per_layer_config[layer_type], layer_config.head_dim, layer_type),
        window=window,
        qk_norm=head_norm,
        value_norm=replace(head_norm, has_weight=False),
        has_qkv_bias=config.attention_bias,
        has_output_bias=config.attention_bias,
        kv_layer_index=_find_kv_layer(config, index),
        uses_keys_as_values=config.attention_k_eq_v and layer_type == "full_attention",
    )


def _find_kv_layer(config: Any, index: int) -> int | None:
    owner_count = config.num_hidden_layers - config.num_kv_shared_layers
    if index < owner_count:
        return None
    owners = [i for i in range(owner_count) if config.layer_types[i] == config.layer_types[index]]
    if not owners:
        raise ModelError(f"num_kv_shared_layers leaves no KV cache for layer {index} to read")
    return owners[-1]


def _translate_mlp(config: Any, norm: NormConfig, width_factor: int) -> BlockConfig:
    dense = MLPConfig(
        hidden_size=config.hidden_size,
        intermediate_size=width_factor * config.intermediate_size,
        activation=translate_activation(config.hidden_activation),
        gated=True,
        has_bias=False,
    )
    if not config.enable_moe_block:
        return dense
    experts = MoEConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        expert_count=config.num_experts,
        active_expert_count=config.top_k_experts,
        activation=dense.activation,
        renormalizes=True,
        router_norm_epsilon=config.rms_norm_eps,
        has_expert_scales=True,
    )
    return ParallelExpertsConfig(dense, experts, norm)


def _translate_per_layer_input(config: Any, norm: NormConfig) -> PerLayerInputConfig | None:
    if not config.hidden_size_per_layer_input:
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise UnsupportedModelError("vocab_size_per_layer_input < vocab_size is not implemented")
    return PerLayerInputConfig(
        size=config.hidden_size_per_layer_input,
        norm=norm,
        activation=translate_activation(config.hidden_activation),
        layer_count=config.num_hidden_layers,
        vocabulary_size=config.vocab_size_per_layer_input,
    )


MODEL_TYPES = {"gemma4_text": translate_config}
