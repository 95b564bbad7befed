"""Draft heads for the tests of the Triton back end, which may run on an older transformers."""

import json

import model_factories
import torch
from safetensors.torch import save_file


def save_small_dflash(directory, target_config, layout):
    """One random layer, for a transformers config. `layout` is as in `head_factories`."""
    hidden_size = target_config.hidden_size
    vocabulary_size = target_config.vocab_size
    sizes = {"hidden_size": hidden_size, "vocab_size": vocabulary_size, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "max_position_embeddings": target_config.max_position_embeddings}
    tensors = model_factories.create_random_model("qwen3", 1, **sizes).model.state_dict()
    del tensors["embed_tokens.weight"]
    config = sizes | {"block_size": 4, "mask_token_id": 0, "target_layer_ids": [0]}
    config["architectures"] = ["Qwen3DSparkModel" if layout == "dspark" else "DFlashDraftModel"]
    shapes = {"fc": (hidden_size, hidden_size), "hidden_norm": (hidden_size,)}
    if layout == "speculators":
        config["draft_vocab_size"] = 100
        shapes["lm_head"] = 100, hidden_size
        tensors["d2t"] = torch.arange(100)
    if layout == "dspark":
        config["markov_rank"] = 7
        shapes |= {f"markov_head.markov_w{index}": (vocabulary_size, 7) for index in (1, 2)}
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    tensors |= model_factories.create_random_weights(shapes)
    save_file(tensors, directory / "model.safetensors")
    return directory
