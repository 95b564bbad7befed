"""Compares a model's weight formats, and GGUF files of it, by size and by mean KL divergence.

    python benchmarks/quantization_error.py spec-bench.jsonl MODEL int4 MODEL-Q4_K_M.gguf

Forerun runs every candidate on the same token ids. The reference is its own default weights, whose
logits are within about 0.02 RMS of float32.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
from load_memory import count_array_bytes

import forerun

SEQUENCE_LENGTH = 256
SEQUENCE_COUNT = 12


def read_sequences(path: Path, llm: forerun.LLM) -> list[list[int]]:
    """Text from each task in turn, after a chat's first token. Ids divisible by 4 are skipped."""

    def encode_prompt(text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return llm.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    probe = encode_prompt("a")
    prefix_length = next(i for i, token in enumerate(encode_prompt("b")) if token != probe[i])
    token_ids_by_task = defaultdict(list)
    for record in map(json.loads, path.read_text().splitlines()):
        if record["id"] % 4:
            token_ids = encode_prompt(record["prompt"])[prefix_length:]
            token_ids_by_task[record["task"]] += token_ids[:SEQUENCE_LENGTH]
    return [
        probe[:1] + token_ids[offset : offset + SEQUENCE_LENGTH - 1]
        for offset in range(0, SEQUENCE_COUNT * SEQUENCE_LENGTH, SEQUENCE_LENGTH)
        for token_ids in token_ids_by_task.values()
        if len(token_ids) >= offset + SEQUENCE_LENGTH
    ][:SEQUENCE_COUNT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("model")
    parser.add_argument("candidates", nargs="+", help="auto, int8, int4, or a GGUF file's path")
    parser.add_argument("--kv-cache-dtype", default="auto", help="of the candidates")
    arguments = parser.parse_args()
    options = {"draft": None, "device": "cpu"}
    llm = forerun.load(arguments.model, **options)
    sequences = read_sequences(arguments.prompts, llm)
    references = [llm.logits(token_ids).log_softmax(1) for token_ids in sequences]
    options["kv_cache_dtype"] = arguments.kv_cache_dtype
    for candidate in arguments.candidates:
        del llm
        if candidate.endswith(".gguf"):
            llm = forerun.load(candidate, **options)
            byte_count = Path(candidate).stat().st_size
        else:
            llm = forerun.load(arguments.model, weights=candidate, **options)
            byte_count = count_array_bytes(llm.engine.model.weights)
        divergences = [
            (reference.exp() * (reference - llm.logits(token_ids).log_softmax(1))).sum(1)
            for token_ids, reference in zip(sequences, references, strict=True)
        ]
        result = {"kl": float(torch.cat(divergences).mean()), "mb": round(byte_count / 1e6)}
        print(json.dumps({"candidate": candidate, **result}), flush=True)


if __name__ == "__main__":
    main()
