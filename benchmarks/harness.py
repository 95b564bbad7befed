"""Shared benchmark code: prompts and timing helpers."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

Json = dict[str, Any]
TARGET_MODEL_ID = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP_PROMPT_IDS = list(range(1000, 1016))


@dataclass(frozen=True)
class Prompt:
    task: str
    text: str
    token_ids: list[int]


def read_prompts(path: Path, model: str, count_per_task: int, for_tuning: bool) -> list[Prompt]:
    """Read evenly spaced Spec-Bench prompts of each task. Ids divisible by 4 are tuning-only."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts_by_task = defaultdict(list)
    for record in map(json.loads, path.read_text().splitlines()):
        if (record["id"] % 4 == 0) == for_tuning:
            texts_by_task[record["task"]].append(record["prompt"])

    prompts = []
    for index in range(count_per_task):
        for task, texts in texts_by_task.items():
            text = texts[index * len(texts) // count_per_task]
            prompts.append(Prompt(task, text, _encode_chat(tokenizer, text)))
    return prompts


def create_long_prompts(path: Path, model: str, length: int, count: int) -> list[Prompt]:
    """Each is a one-line request to summarize `length` tokens of articles of its own."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    records = map(json.loads, path.read_text().splitlines())
    articles = iter([record["prompt"] for record in records if record["task"] == "summarization"])
    prompts = []
    for _ in range(count):
        token_ids = []
        while len(token_ids) < length:
            token_ids += tokenizer.encode(" " + next(articles), add_special_tokens=False)
        words = tokenizer.decode(token_ids[:length]).split()
        text = " ".join([*words, "Summarize each article above."])
        prompts.append(Prompt("long", text, _encode_chat(tokenizer, text)))
    return prompts


def _encode_chat(tokenizer: Any, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def alternate_order(names: Iterable[str], round_index: int) -> list[str]:
    """Reverse `names` in odd rounds, so that drift in machine speed affects all cases equally."""
    return list(names)[::-1] if round_index % 2 else list(names)


def time_call(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
