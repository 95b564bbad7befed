"""Times passes on random weights in the shapes of models that are too large to benchmark whole.

    python benchmarks/shapes.py [--weights int8 int4] [--shapes ...] [--output results.json]

For each shape it reports the fraction of the measured memory bandwidth at which a one-row pass
reads its active bytes. For the recurrent shape it also reports the cost of an 8-node tree,
relative to that tree over a dense model of the same bytes. Times include the LM head and the
commit, and all measurements of a shape are interleaved.

For a shape with a published DFlash drafter, it reports the cost of drafting one tree from a block
of 8, relative to a one-row pass: with the common tokens scored, and with the whole vocabulary.
"""

import argparse
import json
import os
import random
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from harness import Json, time_call
from passes import read_memory
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from forerun.backends.cpu.isa import select_default_isa
from forerun.backends.cpu.memory import allocate_aligned
from forerun.backends.device_config import DeviceConfig
from forerun.models.base import SequenceInput
from forerun.models.dflash import DFlashHead
from forerun.models.dflash_config import read_dflash_config
from forerun.models.families import translate_config
from forerun.models.loading import load_model
from forerun.models.model import Model
from forerun.sampling.settings import Settings
from forerun.speculation.cost_model import MeasuredCostModel
from forerun.speculation.drafters.base import Drafter
from forerun.speculation.drafters.dflash import DFlashDrafter
from forerun.speculation.drafters.neural import COMMON_TOKEN_COUNT
from forerun.speculation.planner import Planner
from forerun.speculation.speculator import Speculator
from forerun.weights.tensors import InMemoryTensors

_QWEN3_5_SIZES = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, Json] = {
    "qwen3.5-2b": {
        **_QWEN3_5_SIZES,
        "model_type": "qwen3_5_text",
        "intermediate_size": 6144,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    # An eighth of the vocabulary, since the per-layer embeddings would take 4.7 GB.
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "vocab_size": 32768,
        "vocab_size_per_layer_input": 32768,
        "hidden_size": 1536,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
    },
    # A twelfth of the layers and of the vocabulary, so that the head keeps its share of a pass.
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936 // 12,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "qwen3-4b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}
# The layer count of the shape's published DFlash drafter, which also taps that many layers.
DFLASH_LAYER_COUNTS = {"qwen3-4b": 5}
DFLASH_BLOCK_SIZE = 8
# For a recurrent shape, a model with attention in every layer and about as many weights.
DENSE_BASELINES: dict[str, Json] = {
    "qwen3.5-2b": {**_QWEN3_5_SIZES, "model_type": "qwen3", "intermediate_size": 7616}
}
TREE_PARENTS = (-1, 0, 1, 2, 3, 0, 1, 5)  # The first three nodes are accepted.
ACCEPTED_NODE_COUNT = 3
PROMPT_LENGTH = 64
ROUND_COUNT = 9


def list_tensor_shapes(config: PreTrainedConfig) -> dict[str, Sequence[int]]:
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    return {name: tensor.shape for name, tensor in tensors.items()}


def create_random_tensors(shapes: dict[str, Sequence[int]]) -> InMemoryTensors:
    """Every matrix is a strided view of one small array, so only the packed weights take memory."""
    values = (0.02 * torch.randn(1 << 25, generator=torch.Generator().manual_seed(0))).bfloat16()
    offsets = random.Random(0)

    def create_tensor(shape: Sequence[int]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        strides = (521, 67, 1)[-len(shape) :]
        return values.as_strided(shape, strides, offsets.randrange(1 << 20))

    tensors = {name: create_tensor(shape) for name, shape in shapes.items()}
    return InMemoryTensors("random", tensors)


def load_random_model(settings: Json, weight_format: str) -> Model:
    config = AutoConfig.for_model(**{"max_position_embeddings": 256} | settings)
    tensors = create_random_tensors(list_tensor_shapes(config))
    return load_model(translate_config(config), tensors, DeviceConfig(weight_format, "cpu"))


def load_random_dflash(settings: Json, layer_count: int, target: Model) -> DFlashDrafter:
    settings = settings | {"num_hidden_layers": layer_count}
    shapes = {
        name.removeprefix("model."): shape
        for name, shape in list_tensor_shapes(AutoConfig.for_model(**settings)).items()
        if "embed_tokens" not in name and "lm_head" not in name
    }
    size = settings["hidden_size"]
    shapes |= {"fc.weight": (size, layer_count * size), "hidden_norm.weight": (size,)}
    tensors = create_random_tensors(shapes)
    tensors.tensors["norm.weight"] *= 12  # Peaked distributions give trees of a realistic size.
    settings |= {"block_size": DFLASH_BLOCK_SIZE, "mask_token_id": 0}
    config = read_dflash_config("random", settings, shapes, ("target", target.architecture))
    return DFlashDrafter(DFlashHead(config, tensors, target))


def create_draft_step(model: Model, drafter: Drafter, token_limit: int) -> Callable[[], int]:
    """Return a function that commits tokens below `token_limit`, drafts from a whole block, and
    returns the number of candidates. The target has computed all the tokens beforehand."""
    length = PROMPT_LENGTH + (2 * ROUND_COUNT + 1) * ACCEPTED_NODE_COUNT
    all_token_ids = random.Random(0).sample(range(token_limit), length)
    cache = model.create_kv_cache()
    model.prefill(cache, all_token_ids)
    capacity = model.measure_capacity()
    planner = Planner(model.nbytes, lambda size: MeasuredCostModel(size, capacity))
    planner.choose_block_depth = lambda *_: DFLASH_BLOCK_SIZE - 1
    speculator = Speculator([drafter], planner)
    token_ids = all_token_ids[:PROMPT_LENGTH]
    sampler = SimpleNamespace(settings=Settings(), seed=0, grammar=None)
    state = speculator.create_state(token_ids, cache, model.context_length, sampler)

    def run_step() -> int:
        token_ids.extend(all_token_ids[len(token_ids) :][:ACCEPTED_NODE_COUNT])
        speculator.propose_drafts([state], 1)
        return state.node_count

    return run_step


def create_tree_step(model: Model, node_count: int) -> Callable[[], None]:
    """Return a function that verifies a tree of random tokens, and commits a path of it."""
    generator = random.Random(0)
    token_ids = generator.sample(range(model.vocabulary_size), PROMPT_LENGTH + 1)
    cache = model.create_kv_cache()
    model.prefill(cache, token_ids)

    def run_step() -> None:
        # The draft tokens, then the token sampled after the accepted path.
        *drafts, next_token = generator.sample(range(model.vocabulary_size), node_count)
        root_slot = len(token_ids) - 1
        parents = [root_slot + parent for parent in TREE_PARENTS[:node_count]]
        model.compute_logits([SequenceInput(cache, [token_ids[-1], *drafts], parents, node_count)])
        token_ids.extend([*drafts[: ACCEPTED_NODE_COUNT - 1], next_token])
        cache.commit_accepted_tokens(token_ids)

    return run_step


def time_interleaved(actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median seconds. An untimed call precedes each timed one, to wake that action's threads."""
    samples = {name: [] for name in actions}
    for _ in range(ROUND_COUNT):
        for name, action in actions.items():
            action()
            samples[name].append(time_call(action))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def measure_shape(shape: str, weight_format: str, thread_count: int) -> Json:
    model = load_random_model(SHAPES[shape], weight_format)
    words = allocate_aligned(1 << 27, np.uint64, huge=True)
    words[:] = 1
    partitions = np.array_split(words, thread_count)
    pool = ThreadPoolExecutor(thread_count)
    actions = {
        "one row": create_tree_step(model, 1),
        "tree": create_tree_step(model, len(TREE_PARENTS)),
    }
    if shape in DENSE_BASELINES:
        dense_model = load_random_model(DENSE_BASELINES[shape], weight_format)
        actions["dense tree"] = create_tree_step(dense_model, len(TREE_PARENTS))
    if shape in DFLASH_LAYER_COUNTS:
        drafter = load_random_dflash(SHAPES[shape], DFLASH_LAYER_COUNTS[shape], model)
        actions["dflash"] = create_draft_step(model, drafter, COMMON_TOKEN_COUNT)
        actions["dflash, whole vocabulary"] = create_draft_step(
            model, drafter, model.vocabulary_size
        )
    actions["read"] = lambda: list(pool.map(read_memory, partitions))
    seconds = time_interleaved(actions)
    bandwidth = words.nbytes / seconds.pop("read")
    result = {
        "seconds": seconds,
        "bytes": model.nbytes,
        "bandwidth": bandwidth,
        "bandwidth_fraction": model.nbytes / seconds["one row"] / bandwidth,
    }
    if shape in DENSE_BASELINES:
        result["dense_bytes"] = dense_model.nbytes
        result["tree_cost_ratio"] = seconds["tree"] / seconds["dense tree"]
    if shape in DFLASH_LAYER_COUNTS:
        names = [name for name in seconds if name.startswith("dflash")]
        result["dflash_cost_ratios"] = {name: seconds[name] / seconds["one row"] for name in names}
        result["dflash_node_counts"] = {name: actions[name]() for name in names}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", nargs="+", choices=["auto", "int8", "int4"], default=["int8"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    thread_count = len(os.sched_getaffinity(0))
    results = {}
    for shape in arguments.shapes:
        for weight_format in arguments.weights:
            name = f"{shape} {weight_format}"
            results[name] = measure_shape(shape, weight_format, thread_count)
            print(name, json.dumps(results[name]), flush=True)
    if arguments.output:
        summary = {"isa": select_default_isa().name, "threads": thread_count, "shapes": results}
        arguments.output.write_text(json.dumps(summary) + "\n")


if __name__ == "__main__":
    main()
