"""Random draft heads in their published layouts, and helpers to compare their logits."""

import json

import model_factories
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from models.cases.gemma4 import CASES as GEMMA4_CASES
from models.cases.gemma4 import initialize_scalars
from models.cases.recurrent import CASES as RECURRENT_CASES

BLOCK_SIZE = 5
MASK_TOKEN = 259
PROMPTS = [list(range(3, 73)), [9, 8, 7]]
OPTIONS = {"max_tokens": 14, "temperature": 1.0, "seed": 3}


def create_dflash_reference():
    if not hasattr(transformers, "MuseGlimmerAssistantModel"):
        pytest.skip("this release of transformers has no DFlash")
    config = transformers.MuseGlimmerAssistantConfig(
        **model_factories.DECODER_SIZES,
        layer_types=["full_attention"] * 2,
        target_layer_ids=[0, 2],
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
    )
    torch.manual_seed(1)
    return model_factories.randomize_parameters(transformers.MuseGlimmerAssistantModel(config))


def save_dflash(directory, reference, layout, **overrides):
    """Returns the directory, and the tensors that only this layout has."""
    layer_config = model_factories.DECODER_SIZES | {
        "vocab_size": 260,
        "rms_norm_eps": reference.config.rms_norm_eps,
        "rope_theta": reference.config.rope_parameters["rope_theta"],
    }
    shared = {"block_size": BLOCK_SIZE, "num_target_layers": 3}
    options = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 2]}
    generator = torch.Generator().manual_seed(2)
    extra = {}

    def add_tensors(shapes):
        for name, shape in shapes.items():
            extra[f"{name}.weight"] = torch.randn(shape, generator=generator) / 5

    if layout == "authors":
        config = layer_config | {"architectures": ["DFlashDraftModel"], "dflash_config": options}
    elif layout == "speculators":
        config = {
            "speculators_model_type": "dflash",
            "transformer_layer_config": layer_config,
            "aux_hidden_state_layer_ids": [1, 3],
            "mask_token_id": MASK_TOKEN,
            "draft_vocab_size": 100,
        }
        add_tensors({"lm_head": (100, 96)})
        extra["d2t"] = torch.arange(100)
    else:
        config = layer_config | options | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 7}
        add_tensors(
            {"embed_tokens": (260, 96), "lm_head": (260, 96), "confidence_head.proj": (1, 96)}
        )
        add_tensors({"markov_head.markov_w1": (260, 7), "markov_head.markov_w2": (260, 7)})
    tensors = {
        name.replace("encoder.output_norm_enc", "hidden_norm").removeprefix("encoder."): tensor
        for name, tensor in reference.state_dict().items()
    }
    directory.mkdir()
    safetensors.torch.save_file(tensors | extra, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config | shared | overrides))
    return directory, extra


def save_mtp_model(directory):
    """Returns the target, and transformers' MTP layer, whose weights are saved with it."""
    from transformers.modeling_layers import MtpLayer
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    model = RECURRENT_CASES["qwen3_5_text"].create_model("qwen3_5_text")
    layer_index = model.config.layer_types.index("full_attention")
    layer = MtpLayer(model.config, qwen.Qwen3_5DecoderLayer, qwen.Qwen3_5RMSNorm, layer_index)
    model_factories.randomize_parameters(layer)
    path = model_factories.save_model(model, directory) / "model.safetensors"
    published_names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    published_names |= {"eh_proj": "fc", "mtp_block": "layers.0", "post_norm": "norm"}
    tensors = safetensors.torch.load(path.read_bytes())
    for name, tensor in layer.state_dict().items():
        module, _, parameter = name.partition(".")
        tensors[f"mtp.{published_names[module]}.{parameter}"] = tensor
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return model, layer


def create_assistant(target, **options):
    """A Gemma 4 assistant for a transformers model: narrower, and with fewer query heads."""
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    sizes |= {"layer_types": target.config.layer_types[:2], "num_kv_shared_layers": 0}
    case = GEMMA4_CASES["gemma4_text"]
    settings = model_factories.DECODER_SIZES | case.sizes | sizes
    for key in ("vocab_size", "rope_parameters", "attention_k_eq_v"):
        settings[key] = getattr(target.config, key)
    if target.config.attention_k_eq_v:
        settings["num_global_key_value_heads"] = 1
    text_config = transformers.Gemma4TextConfig(**settings)
    options = {
        "backbone_hidden_size": 96,
        "num_centroids": 13,
        "centroid_intermediate_top_k": 4,
    } | options
    config = transformers.Gemma4AssistantConfig(text_config=text_config, **options)
    torch.manual_seed(1)
    assistant = transformers.Gemma4AssistantForCausalLM(config)
    initialize_scalars(model_factories.randomize_parameters(assistant))
    if config.use_ordered_embeddings:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(260))
    return assistant


def record_draft_logits(monkeypatch, drafter_class):
    """Each entry is a node's committed tokens, its draft tokens, and its logits."""
    records = []
    compute_logits = drafter_class.compute_logits

    def record(drafter, requests, full_vocabulary):
        results = compute_logits(drafter, requests, full_vocabulary)
        for request, logits in zip(requests, results, strict=True):
            for node, row in zip(request.node_indices, np.array(logits), strict=True):
                path = []
                while node:
                    path.insert(0, int(request.nodes["token"][node]))
                    node = request.nodes["parent"][node]
                records.append((list(request.state.token_ids), path, row))
        return results

    monkeypatch.setattr(drafter_class, "compute_logits", record)
    return records


def generate_with_prefix_hit(llm, **options):
    """A batch, and then a prompt that continues the first one."""
    results = llm.generate_batch(PROMPTS, **OPTIONS | options)
    results.append(llm.generate([*PROMPTS[0], 5, 6], **OPTIONS | options))
    assert results[-1].stats.cached_tokens
    return [result.tokens for result in results]
