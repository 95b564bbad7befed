"""Generates training sequences with the target model, using the batching engine."""

import functools
import itertools
import math
import random
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from forerun.engine.generation import GenerationSequence
from forerun.llm import LLM
from forerun.models.model import Model
from forerun.sampling.settings import Options
from forerun.training.corpus import LABEL_COUNT, TrainingSequence
from forerun.training.data import Example, read_examples
from forerun.training.prompt_templates import Gap, PromptSampler

_MAX_INPUT_TOKENS = 2048
_MIN_TOKENS = 4
_COMPLETION = Gap(_MIN_TOKENS, 192)
_TOPIC_TOKEN_COUNT = 24_000  # Topic words come from the lowest ids, which are the common ones.
_MAX_PREFIX_CACHE_BYTES = 1 << 30

# The target's top tokens and their probabilities, by the position whose logits gave them.
type _Labels = dict[int, dict[int, float]]
# Yields each request that it needs, and is resumed once that has finished.
type _Job[Result] = Generator[GenerationSequence, None, Result]


def get_token_limit(context_length: int) -> int:
    """The length at which a prompt or a chat is truncated."""
    return min(context_length - 1, _MAX_INPUT_TOKENS)


class CorpusGenerator:
    def __init__(
        self,
        llm: LLM,
        feature_layers: Sequence[int],
        data_path: Path | None,
        start_index: int,
        seed: int = 0,
    ) -> None:
        """`start_index` is the number of sequences that the corpus already has."""
        self._llm = llm
        self._engine = llm.engine
        self._feature_layers = feature_layers
        model = self._engine.model
        assert isinstance(model, Model)
        self._model = model
        model.feature_layers |= set(feature_layers)
        # The hidden states of finished requests are read from the prefix cache.
        self._prefix_cache = self._engine.scheduler.prefix_cache
        self._prefix_cache.budget = min(self._engine.scheduler.budget, _MAX_PREFIX_CACHE_BYTES)
        self._random = random.Random(f"{seed} {start_index}")
        self._token_limit = get_token_limit(llm.context)
        self._jobs: Iterator[_Job[TrainingSequence]] = (
            self._generate_synthetic_sequence() for _ in itertools.count()
        )
        if data_path:
            examples = itertools.islice(read_examples(data_path), start_index, None)
            self._jobs = map(self._complete_example, examples)
        self._running: dict[_Job[TrainingSequence], GenerationSequence] = {}
        self._finished: dict[_Job[TrainingSequence], TrainingSequence] = {}

    def generate_sequences(self) -> Iterator[TrainingSequence]:
        """Yield sequences until the data file ends, or indefinitely if there is none.

        They keep the file's order, so their count is the index at which to resume.
        """
        started_jobs: deque[_Job[TrainingSequence]] = deque()
        while True:
            free_count = self._model.limits.max_sequences - len(self._running)
            for job in itertools.islice(self._jobs, free_count):
                started_jobs.append(job)
                self._advance_job(job)
            if not self._running:
                return
            self._engine.step()
            for job in [job for job, request in self._running.items() if request.is_done]:
                self._advance_job(job)
            while started_jobs and started_jobs[0] in self._finished:
                sequence = self._finished.pop(started_jobs.popleft())
                if len(sequence.token_ids) >= _MIN_TOKENS:
                    yield sequence

    def close(self) -> None:
        for request in self._running.values():
            request.is_done = True
        self._llm.forget()

    def _advance_job(self, job: _Job[TrainingSequence]) -> None:
        try:
            self._running[job] = next(job)
        except StopIteration as stop:
            del self._running[job]
            self._finished[job] = stop.value
        else:
            self._engine.submit(self._running[job])

    def _complete_example(self, example: Example) -> _Job[TrainingSequence]:
        try:
            token_ids, completion_start = self._encode_prompt(example.prompt)
            return (yield from self._complete_prompt(token_ids, completion_start, {}))
        except ValueError as error:
            raise ValueError(f"{example.location}: {error}") from None

    def _generate_synthetic_sequence(self) -> _Job[TrainingSequence]:
        """The prompt is extended in place, so every row that the target runs is training data."""
        if not self._llm.has_chat_template:
            first_token = self._random.randrange(min(self._llm.vocabulary, 8192))
            return (yield from self._complete_prompt([first_token], 1, {}))
        prefix, suffix = self._user_turn_delimiters
        token_ids = list(prefix)
        labels: _Labels = {}
        max_length = self._token_limit // 2
        for part in self._prompt_sampler.sample_parts():
            if isinstance(part, str):
                token_ids += self._llm.tokenizer.encode(part, add_special_tokens=False)
            elif len(token_ids) < max_length:
                token_ids = yield from self._fill_gap(token_ids, part, 0.9, labels)
                if token_ids[-1] in self._llm.tokenizer.all_special_ids:
                    token_ids.pop()
        token_ids = token_ids[:max_length] + suffix
        labels = {index: top for index, top in labels.items() if index < max_length}
        return (yield from self._complete_prompt(token_ids, len(token_ids), labels))

    def _complete_prompt(
        self, token_ids: list[int], completion_start: int, labels: _Labels
    ) -> _Job[TrainingSequence]:
        is_truncated = len(token_ids) > self._token_limit
        # Most users decode greedily, but sampled completions are more diverse.
        temperature = self._random.choice((0.0, 0.7) if len(token_ids) > 1 else (0.8, 1.0))
        gap = _COMPLETION if completion_start == len(token_ids) else Gap(1, 1)
        token_ids = token_ids[: self._token_limit]
        for index in range(completion_start, len(token_ids)):  # The data file's own answer.
            labels[index - 1] = {token_ids[index]: 1.0}
        token_ids = yield from self._fill_gap(token_ids, gap, temperature, labels)
        with self._prefix_cache.match_prefix(token_ids, prompt_length=0) as cache:
            self._model.prefill(cache, token_ids)
            token_ids = list(cache.tokens)
            layer_states = [
                torch.as_tensor(cache.hidden_states[layer][: len(cache)])
                for layer in self._feature_layers
            ]
        return TrainingSequence(
            torch.tensor(token_ids),
            min(completion_start, len(token_ids) - 2),
            torch.stack(layer_states, 1).to("cpu", torch.bfloat16),
            *_stack_labels(labels, len(token_ids)),
            is_truncated,
        )

    def _fill_gap(
        self, token_ids: list[int], gap: Gap, temperature: float, labels: _Labels
    ) -> _Job[list[int]]:
        """Return `token_ids` and the generated tokens, and add their distributions to `labels`."""
        options: Options = {
            "temperature": temperature,
            "min_p": 0.01,
            "top_k": 0,
            "top_p": 1.0,
            "seed": self._random.getrandbits(63),
            "max_tokens": gap.max_tokens,
            "min_tokens": gap.min_tokens,
            "stop": gap.stop,
            "logprobs": LABEL_COUNT,
        }
        request = self._llm.request(token_ids, **options)
        yield request
        for index, entry in enumerate(self._llm.result(request).logprobs, len(token_ids) - 1):
            labels[index] = {token: math.exp(logprob) for token, logprob in entry.top.items()}
        return list(request.token_ids)

    def _encode_prompt(self, prompt: Any) -> tuple[list[int], int]:
        """Return the token ids and the completion's start index.

        That index is their length, unless `prompt` is a chat that ends with an assistant message.
        """
        if isinstance(prompt, str):
            prompt = self._llm.create_user_prompt(prompt)
        if isinstance(prompt[-1], dict) and prompt[-1]["role"] == "assistant" and prompt[:-1]:
            variables = {"add_generation_prompt": False}
            token_ids = self._llm.encode(prompt, chat_template_kwargs=variables)
            return token_ids, len(self._llm.encode(prompt[:-1]))
        token_ids = self._llm.encode(prompt)
        return token_ids, len(token_ids)

    @functools.cached_property
    def _prompt_sampler(self) -> PromptSampler:
        tokenizer = self._llm.tokenizer
        # A decoder may strip the space before its first token, so each word is decoded twice over.
        pairs = [[token, token] for token in range(min(len(tokenizer), _TOPIC_TOKEN_COUNT))]
        words = ("".join(text.rpartition(" ")[1:]) for text in tokenizer.batch_decode(pairs))
        return PromptSampler(words, self._random)

    @functools.cached_property
    def _user_turn_delimiters(self) -> tuple[list[int], list[int]]:
        """The chat template's tokens before a user message, and between it and the answer."""
        tokenizer = self._llm.tokenizer
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": "\0"}], tokenize=False, add_generation_prompt=True
        )
        prefix, _, suffix = chat.partition("\0")
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        return list(encode(prefix)) or [0], list(encode(suffix))


def _stack_labels(labels: _Labels, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    padding = [0] * LABEL_COUNT
    rows = [labels.get(index, {}) for index in range(length)]
    tokens = [[*row, *padding][:LABEL_COUNT] for row in rows]
    probabilities = [[*row.values(), *padding][:LABEL_COUNT] for row in rows]
    return torch.tensor(tokens, dtype=torch.int32), torch.tensor(probabilities, dtype=torch.float32)
