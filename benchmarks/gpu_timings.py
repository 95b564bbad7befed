"""One part of gpu.py: speeds on random weights of Llama's shapes, as JSON lines.

Random weights say nothing about acceptance, so this reports no end-to-end speed-up.
"""

import argparse
import gc
import importlib
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it at import, which transformers causes.

from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

from forerun.backends.base import Backend
from forerun.backends.device_config import DeviceConfig
from forerun.backends.state import StateLayout
from forerun.chat.tokenizer import Tokenizer
from forerun.engine.engine import Engine
from forerun.engine.forward_batch import BatchEntry, ForwardBatch
from forerun.llm import LLM
from forerun.models.dflash import DFlashHead
from forerun.models.dflash_config import read_dflash_config
from forerun.models.eagle import EagleHead
from forerun.models.eagle_config import read_config
from forerun.models.families import translate_config
from forerun.models.loading import load_model
from forerun.models.model import Model
from forerun.speculation.drafters.base import Drafter
from forerun.speculation.drafters.dflash import DFlashDrafter
from forerun.speculation.drafters.draft_model import ModelDrafter
from forerun.speculation.drafters.eagle import EagleDrafter
from forerun.speculation.tree import Tree
from forerun.weights.tensors import InMemoryTensors

SHAPE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPE_KEYS += ("num_key_value_heads", "vocab_size")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


class Figure(NamedTuple):
    name: str
    value: Any
    at_least: float | None = None  # the goal on an H100 or H200
    at_most: float | None = None


Figures = Iterator[Figure]


class Workload(NamedTuple):
    large_shape: tuple[int, ...]
    small_shape: tuple[int, ...]
    context_length: int
    token_count: int  # to time
    prefill_length: int
    sequence_count: int
    node_count: int  # of a tree
    reply_count: int  # to time, after one to warm up

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self.large_shape if name == "8B" else self.small_shape


FULL = Workload(
    (4096, 14336, 32, 32, 8, 128256), (2048, 8192, 16, 32, 8, 128256), 1000, 64, 4096, 256, 32, 3
)
TINY = Workload((32, 32, 3, 1, 1, 64), (16, 16, 1, 1, 1, 64), 4, 2, 8, 2, 4, 1)


def measure_seconds(action: Callable[[], object], run_count: int) -> float:
    """The median, after as many runs again to compile and capture."""
    times = []
    for _ in range(2 * run_count):
        start = time.perf_counter()
        action()
        getattr(torch, DEVICE).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[run_count:])


def create_prompt(model: Model, length: int) -> list[int]:
    """New each time, so that no cache has seen it."""
    return random.choices(range(model.vocabulary_size), k=length)


def create_reference(shape: tuple[int, ...]) -> Any:
    config = LlamaConfig(**dict(zip(SHAPE_KEYS, shape, strict=True)), max_position_embeddings=8192)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval().requires_grad_(False)


def create_model(reference: Any, weights: str = "auto", is_draft: bool = False) -> Model:
    """Without calibration, which takes minutes. It would also keep some int4 matrices at 8 bits."""

    class UncalibratedConfig(DeviceConfig):
        def create_backend(self, layout: StateLayout, dtype: torch.dtype) -> Backend:
            return DeviceConfig(weights, DEVICE, "triton").create_backend(layout, dtype)

    device_config = UncalibratedConfig("auto", DEVICE, "triton")
    tensors = InMemoryTensors("random", reference.state_dict())
    return load_model(translate_config(reference.config), tensors, device_config, draft=is_draft)


def create_dflash(reference: Any, target: Model) -> DFlashDrafter:
    """Five of the target's layers and blocks of 16, as in the published drafters."""
    layer_count = min(5, len(target.layers))
    config = reference.config.to_dict() | {
        "num_hidden_layers": layer_count,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": list(range(layer_count))},
    }
    layers = reference.model.layers[:layer_count].state_dict()
    tensors = {f"layers.{name}": tensor for name, tensor in layers.items()}
    for name, tensor in layers.items():
        if name.endswith("q_proj.weight"):
            gain = tensor.new_ones(reference.config.head_dim)
            tensors |= {f"layers.{name}".replace("q_proj", f"{x}_norm"): gain for x in "qk"}
    tensors["fc.weight"] = layers["0.self_attn.o_proj.weight"].repeat(1, layer_count)
    tensors["norm.weight"] = tensors["hidden_norm.weight"] = layers["0.input_layernorm.weight"]
    head_config = read_dflash_config("random", config, tensors, ("random", target.architecture))
    return DFlashDrafter(DFlashHead(head_config, InMemoryTensors("random", tensors), target))


def create_eagle(reference: Any, target: Model) -> EagleDrafter:
    width = reference.config.hidden_size
    draft_size = reference.config.vocab_size // 4
    config = reference.config.to_dict() | {"draft_vocab_size": draft_size}
    layer = reference.model.layers[0].state_dict()
    for name in ("q_proj", "k_proj", "v_proj"):
        layer[f"self_attn.{name}.weight"] = layer[f"self_attn.{name}.weight"].repeat(1, 2)
    gain = layer["hidden_norm.weight"] = layer["input_layernorm.weight"]
    tensors = {f"layers.0.{name}": tensor for name, tensor in layer.items()}
    tensors["fc.weight"] = layer["self_attn.o_proj.weight"].repeat(1, 3)
    tensors["norm.weight"] = gain
    tensors["lm_head.weight"] = torch.randn(draft_size, width) / 9
    tensors["d2t"] = torch.zeros(draft_size, dtype=torch.int64)
    head_config = read_config("random", config, tensors, ("random", target.architecture))
    return EagleDrafter(EagleHead(head_config, InMemoryTensors("random", tensors), target))


def create_llm(model: Model, *drafters: Drafter) -> LLM:
    return LLM(Engine(model, drafters), Tokenizer("random"), {})


def force_full_blocks(llm: LLM, node_count: int) -> None:
    """Make the planner draft whole blocks and verify full trees, though none is accepted."""
    planner = llm.engine.speculator.planner
    begin_step = planner.begin_step

    def begin_unpriced_step(*arguments: int) -> None:
        begin_step(*arguments)
        planner.min_score = 1e-6

    planner.begin_step = begin_unpriced_step
    planner.choose_block_depth = lambda _, __, miss_probabilities, *___: len(miss_probabilities)
    planner.choose_verification_count = lambda scores: min(len(scores), node_count - 1)


def measure_step(llm: LLM, work: Workload, **options: Any) -> tuple[float, float]:
    """A whole step of `llm.generate`: its median seconds, and its mean count of nodes."""
    model = llm.engine.model
    times = []
    for _ in range(1 + work.reply_count):
        prompt = create_prompt(model, work.context_length)
        stats = llm.generate(prompt, max_tokens=work.token_count + 1, **options).stats
        times.append(stats.decode_seconds / stats.passes)
    return statistics.median(times[1:]), 1 + stats.drafted / stats.passes


def measure_pass_seconds(model: Model, work: Workload, node_count: int) -> float:
    llm = create_llm(model)
    runner = llm.engine.runner
    cache = model.create_kv_cache()
    text = create_prompt(model, work.context_length)
    sequence = llm.request(text)
    model.prefill(cache, text)
    parents = [(node - 1) // 2 for node in range(node_count)]
    tree = Tree(create_prompt(model, node_count), parents, [""] * node_count)

    def run_pass() -> None:
        entry = BatchEntry(sequence, tree.to_sequence_input(cache, text), tree)
        runner.wait_for_output(runner.launch_batch(ForwardBatch([entry])))
        cache.commit_accepted_tokens(())

    return measure_seconds(run_pass, work.token_count // 2)


def measure_batch_speed(model: Model, work: Workload) -> float:
    """Tokens a second, once every sequence is decoding."""
    llm = create_llm(model)
    prompts = [create_prompt(model, work.context_length) for _ in range(work.sequence_count)]
    requests = [llm.request(prompt) for prompt in prompts]
    for request in requests:
        llm.engine.submit(request)
    while not all(request.stats.new_tokens > 2 for request in requests):
        llm.engine.step()
    start_count = sum(request.stats.new_tokens for request in requests)
    start = time.perf_counter()
    for _ in range(work.token_count // 2):
        llm.engine.step()
    token_count = sum(request.stats.new_tokens for request in requests) - start_count
    return token_count / (time.perf_counter() - start)


def measure_peer_speed(generate: Callable[[torch.Tensor, int], Any], work: Workload) -> float:
    """Tokens a second, from two replies of different lengths, so that prefill cancels."""
    ids = torch.arange(work.context_length, device=DEVICE) % 50
    times = []
    for multiple in (3, 1, 3, 1, 3, 1):  # The first four compile and capture.
        start = time.perf_counter()
        generate(ids, multiple * work.token_count).cpu()
        times.append(time.perf_counter() - start)
    return 2 * work.token_count / (times[-2] - times[-1])


def measure_transformers(shape_name: str, work: Workload) -> Figures:
    """A static cache makes `generate` compile its step, with CUDA graphs."""
    reference = create_reference(work.get_shape(shape_name))
    options = {"cache_implementation": "static", "do_sample": False, "eos_token_id": None}
    speed = measure_peer_speed(
        lambda ids, count: reference.generate(ids[None], max_new_tokens=count, **options), work
    )
    yield Figure(f"{shape_name}, compiled transformers, tokens a second", speed)


def measure_gpt_fast(shape_name: str, work: Workload) -> Figures:
    """Its checkout must be on the path."""
    sys.modules["tokenizer"] = SimpleNamespace(get_tokenizer=None)  # It needs sentencepiece.
    peer, peer_model = map(importlib.import_module, ("generate", "model"))
    keys = "dim", "intermediate_size", "n_layer", "n_head", "n_local_heads", "vocab_size"
    sizes = dict(zip(keys, work.get_shape(shape_name), strict=True))
    with torch.device(DEVICE):
        model = peer_model.Transformer(peer_model.ModelArgs(block_size=8192, **sizes)).to(DTYPE)
    peer.decode_one_token = torch.compile(
        peer.decode_one_token, mode="reduce-overhead", fullgraph=True
    )
    generate = partial(peer.generate, model, batch_size=1, interactive=False, draft_model=None)
    speed = measure_peer_speed(lambda ids, count: generate(ids, count)[0], work)
    yield Figure(f"{shape_name}, gpt-fast, tokens a second", speed)


def measure_decoding(shape_name: str, weights: str, min_share: float, work: Workload) -> Figures:
    buffer = torch.randn(1 << (31 if DEVICE == "cuda" else 10), device=DEVICE)
    bandwidth = buffer.nbytes / measure_seconds(buffer.sum, 8)
    yield Figure("card", torch.cuda.get_device_name() if DEVICE == "cuda" else "none")
    yield Figure("bandwidth, GB/s", bandwidth / 1e9)
    model = create_model(create_reference(work.get_shape(shape_name)), weights)
    attention = model.architecture.attention_configs[0]
    token_bytes = 2 * len(model.layers) * attention.kv_head_count * attention.head_dim
    byte_count = model.nbytes + token_bytes * DTYPE.itemsize * work.context_length
    seconds, _ = measure_step(create_llm(model), work)
    name = f"{shape_name}, {weights}"
    yield Figure(f"{name}, tokens a second", 1 / seconds)
    yield Figure(f"{name}, share of bandwidth", byte_count / seconds / bandwidth, min_share)


def measure_trees_and_sampling(work: Workload) -> Figures:
    target = create_model(create_reference(work.large_shape))
    plain_seconds, tree_seconds = (
        measure_pass_seconds(target, work, node_count) for node_count in (1, work.node_count)
    )
    name = f"{work.node_count}-node pass, in plain passes"
    yield Figure(name, tree_seconds / plain_seconds, at_most=1.10)
    llm = create_llm(target)
    greedy_seconds, _ = measure_step(llm, work)
    for name, top_k, max_ratio in (("top-p", 0, 1.03), ("top-k and top-p", 50, None)):
        seconds, _ = measure_step(llm, work, temperature=0.8, top_p=0.9, top_k=top_k)
        yield Figure(f"{name} step, in plain steps", seconds / greedy_seconds, at_most=max_ratio)


def measure_drafter(name: str, max_ratio: float | None, work: Workload) -> Figures:
    reference = create_reference(work.large_shape)
    target = create_model(reference)
    plain_seconds, _ = measure_step(create_llm(target), work)
    options = {}
    if name == "DFlash":
        llm = create_llm(target, create_dflash(reference, target))
        force_full_blocks(llm, work.node_count)
    elif name == "depth-6 EAGLE-3":
        llm = create_llm(target, create_eagle(reference, target))
        options = {"tree": (work.node_count, 5, 8)}
    else:
        draft = create_model(create_reference(work.small_shape), "int8", is_draft=True)
        llm = create_llm(target, ModelDrafter(draft, target))
        options = {"tree": (work.node_count, 3, 8)}
    seconds, node_count = measure_step(llm, work, **options)
    yield Figure(f"{name} step, nodes", node_count)
    yield Figure(f"{name} step, in plain steps", seconds / plain_seconds, at_most=max_ratio)


def measure_throughput(work: Workload) -> Figures:
    reference = create_reference(work.large_shape)
    target = create_model(reference)
    llm = create_llm(target)
    length = work.prefill_length
    seconds = measure_seconds(lambda: llm.generate(create_prompt(target, length), max_tokens=1), 3)
    yield Figure("prefill, tokens a second", length / seconds)
    ids = torch.tensor([create_prompt(target, length)], device=DEVICE)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        peer_seconds = measure_seconds(lambda: reference(ids, logits_to_keep=1), 3)
    yield Figure("prefill, share of transformers' speed", peer_seconds / seconds, 0.8)
    llm.forget()
    reference.to("meta")  # The batch's KV cache needs the memory.
    gc.collect()
    speed = measure_batch_speed(target, work)
    yield Figure(f"{work.sequence_count} sequences, tokens a second", speed, 5000)


PARTS = {
    "8B": partial(measure_decoding, "8B", "auto", 0.88),
    "8B-int8": partial(measure_decoding, "8B", "int8", 0.80),
    "8B-int4": partial(measure_decoding, "8B", "int4", 0.65),
    "1B": partial(measure_decoding, "1B", "auto", 0.60),
    "trees": measure_trees_and_sampling,
    "dflash": partial(measure_drafter, "DFlash", 1.35),
    "eagle": partial(measure_drafter, "depth-6 EAGLE-3", 1.45),
    "draft-model": partial(measure_drafter, "depth-4 draft model", None),
    "throughput": measure_throughput,
    "transformers-8B": partial(measure_transformers, "8B"),
    "transformers-1B": partial(measure_transformers, "1B"),
    "gpt-fast-8B": partial(measure_gpt_fast, "8B"),
    "gpt-fast-1B": partial(measure_gpt_fast, "1B"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--tiny", action="store_true", help="check this script, on any machine")
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.tiny:
        parser.error("no CUDA device is available; --tiny runs in Triton's interpreter")
    for part in arguments.parts:
        for figure in PARTS[part](TINY if arguments.tiny else FULL):
            fields = {key: value for key, value in figure._asdict().items() if value is not None}
            print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    main()
