"""Small models for tests: random ones of each family, and ones that follow a script."""

import copy
import json
from dataclasses import replace

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import forerun
from forerun.backends.base import MAX_ROWS
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.isa import ISAS, is_supported_by_host
from forerun.backends.device_config import DeviceConfig
from forerun.models.families import read_architecture
from forerun.models.loading import load_model
from forerun.speculation.planner import Planner
from forerun.speculation.speculator import Speculator
from forerun.weights.checkpoint import Checkpoint

SMALL_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 256, 257
# Another machine's tiles and layouts run here on the portable form of its instructions.
ALL_ISAS = {
    name: isa if is_supported_by_host(isa) else replace(isa, is_portable=True)
    for name, isa in ISAS.items()
}
I8MM_ISA = ALL_ISAS.pop("i8mm")  # It differs from "neon" in one kernel, which has its own test.
DECODER_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 328,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def create_random_model(family="llama", seed=0, **overrides):
    """Every parameter is random, norms and biases included, so none can be skipped unnoticed."""
    if family == "gpt2":
        sizes = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 512}
    else:
        sizes = DECODER_SIZES
    ids = {"vocab_size": 260, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    sizes = {name: size for name, size in (sizes | overrides).items() if size is not None}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(ids | sizes))
    torch.manual_seed(seed)
    return randomize_parameters(transformers.AutoModelForCausalLM.from_config(config))


def randomize_parameters(model):
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if parameter.ndim == 1 and "weight" in name else 0.0, 0.15)
    return model


def create_scripted_model(table, **overrides):
    """A real Llama whose logits after token t are table[t]."""
    table = torch.as_tensor(np.asarray(table), dtype=torch.float32)
    hidden_size = 64 if len(table) <= 64 else 1024
    sizes = {"hidden_size": hidden_size, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    model = create_random_model(vocab_size=len(table), rms_norm_eps=0.0, **(sizes | overrides))
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    model.model.embed_tokens.weight.copy_(torch.eye(len(table), hidden_size))
    model.lm_head.weight[:, : len(table)] = table.T / hidden_size**0.5
    return model


def create_successor_table(size, pairs, strength=20.0):
    """A table in which each key of `pairs` is almost certainly followed by its value."""
    table = np.zeros((size, size), np.float32)
    for token, successor in dict(pairs).items():
        table[token, successor] = strength
    return table


def create_byte_tokenizer(order=range(256)):
    """Byte b has the id order[b]. It adds a BOS to raw text, and its template writes one."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {bytes_to_unicode()[byte]: int(index) for byte, index in enumerate(order)}
    backend_tokenizer = Tokenizer(models.BPE(vocabulary, []))
    backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend_tokenizer.decoder = decoders.ByteLevel()
    backend_tokenizer.add_special_tokens(["<s>", "</s>"])
    backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def save_model(model, directory, tokenizer=None, **generation):
    model.save_pretrained(directory)
    (directory / "generation_config.json").write_text(json.dumps(generation))
    if tokenizer:
        tokenizer.save_pretrained(directory)
    return directory


def load_bare_model(directory, weights="auto", backend="native", threads=None, isa=None):
    """The bare model, without an engine around it."""

    class FixedIsaConfig(DeviceConfig):
        def create_backend(self, layout, dtype):
            return CpuBackend(layout, weights, dtype, threads, isa)

    checkpoint = Checkpoint(directory)
    device_config = (FixedIsaConfig if isa else DeviceConfig)(weights, "cpu", backend, threads)
    return load_model(read_architecture(checkpoint), checkpoint, device_config)


class FixedCostModel:
    def __init__(self, seconds):
        self.seconds = np.array([seconds(max(rows, 1)) for rows in range(MAX_ROWS + 1)], float)

    def record(self, rows, seconds):
        pass


def load_llm(directory, draft=None, target=None, drafting=lambda rows: 1e-3, **options):
    """An LLM that plans from the given cost curves: by default, always for large trees."""
    llm = forerun.load(directory, draft=draft, **{"device": "cpu"} | options)
    target = target or (lambda rows: 1 + rows / 2000)
    planner = Planner(0, lambda size: FixedCostModel(drafting if size else target))
    speculator = llm.engine.speculator
    llm.engine.speculator = Speculator(speculator.drafters, planner, speculator.supports_branching)
    return llm


def save_eagle_head(directory, target, config=(), tensors=(), seed=0):
    """A random EAGLE-3 head in the authors' layout, for a transformers config."""
    hidden_size = target.hidden_size
    vocabulary = target.vocab_size
    settings = {"hidden_size": hidden_size, "intermediate_size": 80, "vocab_size": vocabulary}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    shapes = {
        "fc": (hidden_size, 3 * hidden_size),
        "norm": (hidden_size,),
        "lm_head": (vocabulary, hidden_size),
    }
    shapes |= {
        f"midlayer.{name}": shape
        for name, shape in get_layer_shapes(hidden_size, 2 * hidden_size).items()
    }
    shapes["midlayer.hidden_norm"] = (hidden_size,)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(settings | dict(config)))
    save_file(create_random_weights(shapes, seed) | dict(tensors), directory / "model.safetensors")
    return directory


def save_scripted_eagle(directory, target):
    """An EAGLE-1 head that passes the newest token to a scripted model's head, so it is perfect."""
    hidden_size = target.hidden_size
    file = directory / "model.safetensors"
    shapes = get_layer_shapes(hidden_size, hidden_size)
    del shapes["input_layernorm"]
    tensors = {f"layers.0.{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    save_eagle_head(directory, target, {"bias": False})
    save_file(
        tensors | {"fc.weight": torch.eye(hidden_size, 2 * hidden_size) * hidden_size**0.5}, file
    )
    return directory


def get_layer_shapes(hidden_size, inputs):
    shapes = {f"self_attn.{name}_proj": (hidden_size // 2, inputs) for name in "kv"}
    shapes |= {
        "self_attn.q_proj": (hidden_size, inputs),
        "self_attn.o_proj": (hidden_size, hidden_size),
    }
    shapes |= {
        "mlp.gate_proj": (80, hidden_size),
        "mlp.up_proj": (80, hidden_size),
        "mlp.down_proj": (hidden_size, 80),
    }
    return shapes | {"input_layernorm": (hidden_size,), "post_attention_layernorm": (hidden_size,)}


def create_random_weights(shapes, seed=0):
    torch.manual_seed(seed)
    return {f"{n}.weight": torch.randn(s) * 0.15 + (len(s) == 1) for n, s in shapes.items()}


def save_exit_heads(directory, base, heads, threshold=0.5):
    """The two-file format, from (weight, bias) pairs."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {"base_model": str(base), "confidence_threshold": threshold}
    config["num_layers_to_check"] = len(heads)
    (directory / "early_exit_config.json").write_text(json.dumps(config))
    tensors = {
        f"{i}.linear.{name}": part.clone()
        for i, head in enumerate(heads)
        for name, part in zip(("weight", "bias"), head, strict=True)
    }
    save_file(tensors, directory / "early_exit_heads.safetensors")
    return directory
