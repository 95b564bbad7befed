"""Writes a transformers model as a GGUF file, with the changes that llama.cpp's converter makes."""

import re

import gguf
import model_factories
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from transformers.convert_slow_tokenizer import bytes_to_unicode

# A GGUF key under the architecture's name, and the config attributes that may give its value.
CONFIG_KEYS = {
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps"],
    "attention.layer_norm_epsilon": ["layer_norm_epsilon"],
    "attention.sliding_window": ["sliding_window"],
    "attention.scale": ["attention_multiplier"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "attn_logit_softcapping": ["attn_logit_softcapping"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_local_experts", "num_experts"],
    "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
    "ssm.conv_kernel": ["linear_conv_kernel_dim"],
    "ssm.state_size": ["linear_key_head_dim"],
    "ssm.group_count": ["linear_num_key_heads"],
    "ssm.time_step_rank": ["linear_num_value_heads"],
    "shortconv.l_cache": ["conv_L_cache"],
}
ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [
        *map(bytes_to_unicode().get, range(256)),
        "<s>",
        "</s>",
        "<|im_end|>",
    ],
    "tokenizer.ggml.token_type": [1] * 256 + [3] * 3,
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": model_factories.TEMPLATE,
}


def write_file(path, metadata, tensors, type_name="F32", **writer_options):
    """`tensors` are float32 arrays. Matrices are stored as `type_name`."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    for key, value in metadata.items():
        if key != "general.architecture":
            value_type = GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else value_type
            )
    for name, array in tensors.items():
        is_matrix = array.ndim > 1 and array.shape[-1] % 32 == 0 and "gate_inp" not in name
        ggml_type = GGMLQuantizationType[type_name if is_matrix else "F32"]
        stored = gguf.quantize(np.ascontiguousarray(array), ggml_type)
        writer.add_tensor(name, stored, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_model(model, architecture="llama"):
    """Return the metadata and the tensors."""
    config = model.config
    entry = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(entry, config.num_hidden_layers)
    tensors = {}
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if "layer_scalar" in name]
    for name, parameter in [*model.named_parameters(), *scalars]:
        for part_name, array in convert_tensor(
            name, parameter.float().numpy(), config, architecture
        ):
            tensors[names.get_name(part_name, (".weight", ".bias")) or part_name] = array
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        factors = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = np.float32(factors / model.model.rotary_emb.inv_freq.numpy())
    values = convert_config(config, architecture)
    if architecture == "phi3":
        for length in ("long", "short"):
            factors = config.rope_parameters[f"{length}_factor"]
            tensors[f"rope_factors_{length}.weight"] = np.float32(factors)
        values["rope.scaling.original_context_length"] = config.original_max_position_embeddings
        values["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    if architecture == "gemma4":
        frequencies = model.model.rotary_emb.full_attention_inv_freq.numpy()
        tensors["rope_freqs.weight"] = np.where(frequencies > 0, 1, 1e30).astype(np.float32)
    metadata = {f"{architecture}.{key}": value for key, value in values.items()}
    return {"general.architecture": architecture} | metadata | BYTE_TOKENIZER, tensors


def convert_config(config, architecture):
    if architecture == "gemma4":
        return convert_gemma4_config(config)
    values = {
        key: value
        for key, attributes in CONFIG_KEYS.items()
        for attribute in attributes
        if (value := getattr(config, attribute, None))
    }
    if architecture == "gpt2":
        return values | {"feed_forward_length": 4 * config.n_embd}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    values["rope.freq_base"] = rope["rope_theta"]
    values["rope.dimension_count"] = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "yarn":
        values |= {key: rope[name] for key, name in ROPE_KEYS.items() if name in rope}
        values["rope.scaling.type"] = "yarn"
    if architecture == "olmo2" and "attention.sliding_window" in values:
        pattern = [name == "sliding_attention" for name in config.layer_types]
        values["attention.sliding_window_pattern"] = pattern
    if architecture == "gpt-oss":
        values["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "lfm2":
        counts = [config.num_key_value_heads * (name != "conv") for name in config.layer_types]
        values["attention.head_count_kv"] = counts
    if "ssm.state_size" in values:
        values["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        values["full_attention_interval"] = 2
    return values


def convert_gemma4_config(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    owner_count = len(layers) - config.num_kv_shared_layers
    return convert_config(layers[-1], "gemma3") | {
        "feed_forward_length": [
            config.intermediate_size * (2 if index >= owner_count else 1)
            for index in range(len(layers))
        ],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length_swa": layers[0].head_dim,
        "attention.sliding_window_pattern": [
            name != "full_attention" for name in config.layer_types
        ],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "rope.dimension_count": layers[-1].head_dim,
    }


def convert_tensor(name, array, config, architecture):
    """Yields transformers' or GGUF's name for each resulting tensor, and its values."""
    layer = "blk." + "".join(re.findall(r"\.(\d+)\.", name))
    if match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
        parameter = "bias" if match[2] else "weight"
        if architecture == "gpt-oss" and not match[2]:
            array = array.swapaxes(1, 2)
        parts = {"down": array}
        if match[1] == "gate_up":
            halves = (array[:, 0::2], array[:, 1::2])
            halves = halves if architecture == "gpt-oss" else np.split(array, 2, axis=1)
            parts = dict(zip(("gate", "up"), halves, strict=True))
        yield from ((f"{layer}.ffn_{role}_exps.{parameter}", part) for role, part in parts.items())
        return
    if "in_proj_qkvz" in name:
        heads = array.reshape(config.linear_num_key_heads, -1, array.shape[1])
        key_dim = config.linear_key_head_dim
        parts = np.split(heads, [key_dim, 2 * key_dim, heads.shape[1] // 2 + key_dim], axis=1)
        *qkv, z = (part.reshape(-1, array.shape[1]) for part in parts)
        yield f"{layer}.attn_qkv.weight", np.concatenate(qkv)
        yield f"{layer}.attn_gate.weight", z
        return
    if architecture in ("llama", "mistral3", "smollm3", "granite", "granitemoe") and re.search(
        "[qk]_proj", name
    ):
        halves = array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    has_offset_norms = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
    if has_offset_norms and re.search(r"(?<!attn\.)norm\.weight", name):
        array = array + 1
    if re.search(r"\.c_\w+\.weight", name):
        array = array.T
    if architecture.startswith("qwen35") and ".linear_attn." in name and ".norm." not in name:
        array = tile_value_heads(name, array, config)
    renamed = {
        "A_log": "ssm_a",
        "dt_bias": "ssm_dt.bias",
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
        "sinks": "attn_sinks.weight",
        "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    }
    suffix = next(filter(name.endswith, renamed), None)
    array = -np.exp(array) if suffix == "A_log" else array
    yield f"{layer}.{renamed[suffix]}" if suffix else name, np.atleast_1d(array.squeeze())


def tile_value_heads(name, array, config):
    if "out_proj" in name:
        return tile_value_heads("in_proj_z", array.T, config).T
    is_per_channel = re.search("in_proj_qkv|in_proj_z|conv1d", name)
    head_size = config.linear_value_head_dim if is_per_channel else 1
    others, values = np.split(array, [len(array) - config.linear_num_value_heads * head_size])
    grouped = values.reshape(config.linear_num_key_heads, -1, head_size, *array.shape[1:])
    return np.concatenate([others, grouped.swapaxes(0, 1).reshape(values.shape)])
