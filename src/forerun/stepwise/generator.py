"""The lock-step decode loop."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from forerun.backends.cpu.torch_threads import limit_torch_to_one_thread
from forerun.llm import LLM
from forerun.sampling.settings import Processor
from forerun.stepwise.adapters import (
    ForerunAdapter,
    ModelAdapter,
    parse_input_ids,
    to_model_adapter,
)
from forerun.stepwise.alignment import AlignLeft, Alignment
from forerun.stepwise.selection import Multinomial, Selector, check_selected_tokens

# (input_ids [B, n], None) -> whether to stop, for the batch or per row, as in transformers.
Criterion = Callable[[Any, Any], bool | torch.Tensor]


class Token(NamedTuple):
    id: torch.Tensor  # [B]
    logits: torch.Tensor | None  # [B, V], after the logits processors; None for a prompt column


class Generator:
    """Iterates over token columns. The criteria and processor lists may change between steps."""

    def __init__(
        self,
        model: LLM | ModelAdapter,
        input_ids: Sequence[Sequence[int]] | torch.Tensor,
        stopping_criteria: Iterable[Criterion] = (),
        logits_processors: Iterable[Processor] = (),
        probability_processors: Iterable[Processor] = (),
        token_selector: Selector | None = None,
        alignment: Alignment | None = None,
    ) -> None:
        self.model = to_model_adapter(model)
        self.alignment = alignment or AlignLeft()
        if not self.model.supports_alignment(self.alignment):
            raise ValueError(f"the model doesn't support {type(self.alignment).__name__}")
        self.stopping_criteria = list(stopping_criteria)
        self.logits_processors = list(logits_processors)
        self.probability_processors = list(probability_processors)
        self.token_selector = token_selector or Multinomial()
        prompts = parse_input_ids(input_ids)
        self.model.initialize(prompts)
        self._prompt_ids = self.alignment.prepare_inputs(prompts)
        self.inputs = self._prompt_ids[:, : self.alignment.start_index(prompts)].clone()
        self._column_index = 0

    def __iter__(self) -> "Generator":
        return self

    @torch.no_grad()
    def __next__(self) -> Token:
        logits = None
        # Prompt columns skip the stopping criteria, so every column of `inputs` is yielded.
        if self._column_index == self.inputs.shape[1]:
            if self._should_stop():
                raise StopIteration
            logits = self._generate_column()
        self._column_index += 1
        return Token(self.inputs[:, self._column_index - 1].clone(), logits)

    def _should_stop(self) -> bool:
        stopped = torch.tensor(False)
        for criterion in self.stopping_criteria:
            stopped = stopped | torch.as_tensor(criterion(self.inputs, None)).cpu()
        return bool(stopped.all())

    def _generate_column(self) -> torch.Tensor:
        logits = self.model(self.inputs)[:, -1]
        input_ids = self.inputs.to(logits.device)
        is_forerun_model = isinstance(self.model, ForerunAdapter)
        with limit_torch_to_one_thread() if is_forerun_model else nullcontext():
            for processor in self.logits_processors:
                logits = processor(input_ids, logits)
            probabilities = logits.float().softmax(-1)
            for processor in self.probability_processors:
                probabilities = processor(input_ids, probabilities)
            if not (probabilities.sum(-1) > 0).all():
                raise ValueError(f"every token of a row is masked at column {input_ids.shape[1]}")
            tokens = self.token_selector(input_ids, probabilities)
            check_selected_tokens(tokens, probabilities)
            tokens = tokens.to(self.inputs.device)
            extended_ids = torch.cat([self.inputs, tokens[:, None]], dim=1)
            self.inputs = self.alignment.postprocess_inputs(extended_ids, self._prompt_ids)
        return logits


def run_generation(*arguments: Any, streamer: Any = None, **options: Any) -> torch.Tensor:
    """Run a `Generator` to completion and return the token ids [B, n], including the prompts.

    A transformers streamer receives all prompt columns in one call, then each new column.
    """
    generator = Generator(*arguments, **options)
    try:
        if streamer is not None:
            streamer.put(generator.inputs)
        for token in generator:
            if streamer is not None and token.logits is not None:
                streamer.put(token.id)
    finally:
        if streamer is not None:
            streamer.end()
    return generator.inputs
