"""OpenAI's `/v1/completions`."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import Field, model_validator

from forerun.engine.results import Chunk
from forerun.protocols.base import FailFastList, Json
from forerun.protocols.choice import Choice
from forerun.protocols.errors import ApiError
from forerun.protocols.job import drop_nulls
from forerun.protocols.openai import ChoicesJob, ChoicesRequest
from forerun.sampling.settings import CHAT_SETTINGS

_DEFAULT_MAX_TOKENS = 16  # As in OpenAI's API.
_MAX_TOTAL_CHOICE_COUNT = 1024


class CompletionRequest(ChoicesRequest):
    prompt: FailFastList[FailFastList[int]] | FailFastList[int] | FailFastList[str] | str
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None

    @model_validator(mode="after")
    def _check_choice_counts(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of must equal n", "best_of")
        if len(self.to_prompts()) * self.n > _MAX_TOTAL_CHOICE_COUNT:
            message = f"prompts times n may be at most {_MAX_TOTAL_CHOICE_COUNT}"
            raise ApiError(400, message, "prompt")
        return self

    def to_prompts(self) -> list[Any]:
        is_batch = self.prompt and isinstance(self.prompt, list) and type(self.prompt[0]) is not int
        return list(self.prompt) if is_batch else [self.prompt]

    def to_options(self) -> Json:
        return super().to_options() | {"logprobs": self.logprobs}


class CompletionJob(ChoicesJob[CompletionRequest]):
    request_type = CompletionRequest
    id_prefix = "cmpl-"
    object_type = chunk_object_type = "text_completion"

    def select_defaults(self, defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        selected = {name: value for name, value in defaults.items() if name not in CHAT_SETTINGS}
        return {"max_tokens": _DEFAULT_MAX_TOKENS} | drop_nulls(selected)

    def prepare_request(self, choice: Choice, generates: bool) -> None:
        has_logprobs = choice.request.sampler.settings.logprobs is not None
        if self.api_request.echo and has_logprobs and self._get_scoring_choice(choice) is choice:
            choice.request.score_prompt(generates)
        else:
            super().prepare_request(choice, generates)

    def convert_to_deltas(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        is_first = not choice.chunks
        choice.append_chunks(chunks)
        return [self._format_chunks(choice, chunks, is_first)]

    def format_choice(self, choice: Choice) -> Json:
        return self._format_chunks(choice, choice.chunks, is_first=True)

    @cached_property
    def _prompt_texts(self) -> list[str]:
        decode = self.llm.tokenizer.decode
        return [prompt if isinstance(prompt, str) else decode(prompt) for prompt in self.prompts]

    @cached_property
    def _next_text_offsets(self) -> dict[Choice, int]:
        return {}

    def _get_scoring_choice(self, choice: Choice) -> Choice:
        """A prompt's first choice scores it for all, unless another may be streamed earlier."""
        if self.api_request.stream:
            return choice
        return self.choices[choice.prompt_index * self.api_request.n]

    def _format_chunks(self, choice: Choice, chunks: Sequence[Chunk], is_first: bool) -> Json:
        text = "".join(chunk.text for chunk in chunks)
        if is_first and self.api_request.echo:
            text = self._prompt_texts[choice.prompt_index] + text
        has_logprobs = choice.request.sampler.settings.logprobs is not None
        return {
            "text": text,
            "logprobs": self._format_logprobs(choice, chunks, is_first) if has_logprobs else None,
            "finish_reason": choice.finish_reason,
            **self.format_token_fields(chunks),
            **(self.format_prompt_ids(choice) if is_first else {}),
        }

    def _format_logprobs(self, choice: Choice, chunks: Sequence[Chunk], is_first: bool) -> Json:
        entries = [entry for chunk in chunks for entry in chunk.logprobs]
        tokens = [entry.token for entry in entries]
        prompt_length = len(self._prompt_texts[choice.prompt_index])
        start_offset = prompt_length if is_first else self._next_text_offsets[choice]
        count_characters = self.logprob_formatter.count_characters
        offsets = list(itertools.accumulate(map(count_characters, tokens), initial=start_offset))
        self._next_text_offsets[choice] = offsets.pop()
        if not (is_first and self.api_request.echo):
            return self.logprob_formatter.format_columns(tokens, entries, offsets)
        # Counted from the end, because the text lacks any BOS or space that the tokenizer added.
        suffix_lengths = itertools.accumulate(map(count_characters, reversed(choice.prompt_ids)))
        prompt_offsets = [max(prompt_length - length, 0) for length in suffix_lengths][::-1]
        prompt_entries = self._get_scoring_choice(choice).request.scored_logprobs
        return self.logprob_formatter.format_columns(
            choice.prompt_ids + tokens, [None, *prompt_entries, *entries], prompt_offsets + offsets
        )
