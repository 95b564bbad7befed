"""`LLM`: the public interface of a loaded model."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Unpack

import numpy as np

from forerun.chat.tokenizer import Prompt, Tokenizer, is_chat
from forerun.engine.asynchronous import AsyncEngine
from forerun.engine.caller_driven import CallerDrivenBatch
from forerun.engine.engine import Engine
from forerun.engine.generation import GenerationSequence
from forerun.engine.request_factory import RequestFactory
from forerun.engine.results import Chunk, Result
from forerun.engine.synchronized import SynchronizedEngine
from forerun.errors import InputTypeError, InputValueError, check_value
from forerun.lazy import torch
from forerun.models.base import PREFILL_CHUNK_SIZE, SequenceInput
from forerun.sampling.generation_config import ModelDefaults
from forerun.sampling.sampler import Logprob, Sampler
from forerun.sampling.settings import CHAT_SETTINGS, Options, Settings

_MAX_SAMPLES = 1 << 16


class LLM:
    """A loaded model. Calls from several threads are safe, and share passes."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        config: Mapping[str, Any],
        update_engine: Callable[[Engine, Any], None] | None = None,
    ) -> None:
        """`config` is the content of a generation_config.json. `update_engine` applies a state
        dict to the engine's model."""
        self._update_engine = update_engine
        self._synchronized_engine = SynchronizedEngine(engine)
        self._tokenizer = tokenizer
        self.vocabulary = engine.model.vocabulary_size
        self.context = engine.model.context_length
        tokenizer_eos_id = getattr(tokenizer.hf_tokenizer, "eos_token_id", None)
        model_defaults = ModelDefaults(config, engine.model.vocabulary_size, tokenizer_eos_id)
        self._defaults = model_defaults.options
        self.eos = model_defaults.eos_ids
        self._factory = RequestFactory(engine, tokenizer, model_defaults)
        self.grammars = self._factory.grammars
        self.async_engine = AsyncEngine(self._synchronized_engine)

    def __deepcopy__(self, memo: dict[int, Any]) -> LLM:
        """Copies of a logits processor share the models that it refers to."""
        return self

    @property
    def engine(self) -> Engine:
        """The engine, for the server and the trainer, which call `step` themselves."""
        return self._synchronized_engine.engine

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the checkpoint has none."""
        return self._tokenizer.hf_tokenizer

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_template

    def create_user_prompt(self, text: str) -> Prompt:
        return self._tokenizer.create_user_prompt(text)

    def set_defaults(self, **options: Any) -> None:
        """Set default settings for later calls."""
        defaults = self._defaults | {
            name: value for name, value in options.items() if value is not None
        }
        self._factory.resolve_exit_threshold(Settings.from_options(defaults))
        self._defaults = defaults

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        return self._run_requests([self.request(prompt, **options)])[0]

    def generate_samples(self, prompt: Prompt, n: int, **options: Unpack[Options]) -> list[Result]:
        """Return `n` independent samples, which share one prefill. The first is `generate`'s."""
        return self._run_requests(self.create_requests(prompt, n, **options))

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        settings: Sequence[Options] | None = None,
        progress: bool = False,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Return one result per prompt, each the same as `generate` would return.

        `settings` has one dict for each prompt, which overrides `options`. Each prompt gets its
        own copy of the `logits_processors` objects.
        """
        if isinstance(prompts, str | Mapping):
            raise InputTypeError("generate_batch takes a list of prompts; `generate` takes one")
        prompts = list(prompts)
        Settings.from_options(self._defaults, options)
        overrides = _check_batch_settings(settings, len(prompts))
        requests = []
        for index, (prompt, override) in enumerate(zip(prompts, overrides, strict=True)):
            try:
                merged = self._resolve_settings(prompt, options, override)
                requests += self._factory.create_requests(prompt, merged, [0], copy_processors=True)
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompt {index}: {error}") from None
        return self._run_requests(requests, progress)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Chunk]:
        """Yield one chunk per token. Invalid input raises here; the first `next` starts work."""
        request = self.request(prompt, **options)
        request.has_backpressure = True

        def iterate_chunks() -> Iterator[Chunk]:
            try:
                self.engine.submit(request)
                yield from self._synchronized_engine.iterate_chunks(request)
            finally:
                request.is_done = True

        return iterate_chunks()

    async def generate_async(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """As `generate`. Canceling the task ends the request."""
        chunks = self._iterate_async(prompt, options, is_streaming=False)
        return Result.join([chunk async for chunk in chunks])

    def stream_async(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Chunk]:
        """As `stream`, except that invalid input raises at the first iteration."""
        return self._iterate_async(prompt, options, is_streaming=True)

    def encode(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """Return the prompt's token ids, even if they exceed the context length."""
        settings = self._resolve_settings(prompt, options)
        return self._factory.render_prompt(prompt, settings, 1 << 20)[0]

    def request(
        self, prompt: Prompt, *, choice_index: int = 0, **options: Unpack[Options]
    ) -> GenerationSequence:
        """Return a validated request for `engine.submit`.

        Each `choice_index` has independent sampling noise.
        """
        check_value(
            "choice_index", choice_index, "an integer from 0", int, lambda x: 0 <= x < 2**64
        )
        settings = self._resolve_settings(prompt, options)
        return self._factory.create_requests(prompt, settings, [choice_index])[0]

    def create_requests(
        self, prompt: Prompt, n: int, **options: Unpack[Options]
    ) -> list[GenerationSequence]:
        """Return the requests of choices 0 to `n` - 1."""
        check_value("n", n, f"from 1 to {_MAX_SAMPLES}", Integral, lambda x: 1 <= x <= _MAX_SAMPLES)
        settings = self._resolve_settings(prompt, options)
        return self._factory.create_requests(prompt, settings, range(n), copy_processors=n > 1)

    def result(self, request: GenerationSequence) -> Result:
        """Wait for the result of a submitted request. Other requests advance meanwhile."""
        return Result.join(list(self._synchronized_engine.iterate_chunks(request)))

    def compute_logprobs(
        self, prompt: Prompt, continuation: str | Sequence[int], **options: Unpack[Options]
    ) -> list[Logprob]:
        """Return a `Logprob` for each token of `continuation`, as `generate` would report it."""
        settings = self._resolve_settings(prompt, options)
        request = self._factory.create_scoring_request(prompt, continuation, settings)
        self._run_requests([request])
        return request.scored_logprobs

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Return the next-token logits at each prompt position, float32 [tokens, vocabulary]."""
        token_ids = self._encode_prompt(prompt)
        result = np.empty((len(token_ids), self.vocabulary), np.float32)
        with (
            self._synchronized_engine.acquire_engine() as engine,
            engine.model.create_kv_cache() as cache,
        ):
            model = engine.model
            cache.select_rope(len(token_ids))
            # A model without a reusable cache recomputes the whole prefix for each chunk.
            chunk_size = (
                len(token_ids) if model.speculation_support == "nothing" else PREFILL_CHUNK_SIZE
            )
            for start in range(0, len(token_ids), chunk_size):
                chunk = token_ids[start : start + chunk_size]
                sequence_input = SequenceInput(cache, chunk, None, len(chunk))
                result[start : start + len(chunk)] = model.compute_logits([sequence_input])[0]
                cache.commit_accepted_tokens(token_ids)
        return torch.from_numpy(result)

    def create_caller_driven_batch(
        self, prompts: Sequence[Prompt], start: int | None = None, **options: Unpack[Options]
    ) -> CallerDrivenBatch:
        """Submit the rows of `forerun.stepwise` and `forerun.hf`.

        `options` affect only drafting.
        """
        settings = Settings.from_options(options)
        prompt_ids = [self._encode_prompt(prompt) for prompt in prompts]
        # Rejection sampling needs independent random numbers for each row.
        samplers = [
            Sampler(settings, token_ids, self.vocabulary, (), choice_index=row_index)
            for row_index, token_ids in enumerate(prompt_ids)
        ]
        return CallerDrivenBatch(self._synchronized_engine, prompt_ids, samplers, start)

    def update_weights(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Replace some or all weights, and drop what the old ones computed.

        If a name or a shape is wrong, nothing changes.
        """
        if self._update_engine is None:
            raise RuntimeError("update_weights needs a model from forerun.load")
        with self._synchronized_engine.acquire_engine() as engine:
            engine.step()  # It drops canceled requests.
            running_count, waiting_count, _ = engine.scheduler.load
            if request_count := running_count + waiting_count:
                raise RuntimeError(
                    f"update_weights can't run while {request_count} requests are in progress; "
                    "finish them, or close their streams"
                )
            engine.clear_caches(clear_learned_state=True)
            self._update_engine(engine, state_dict)

    def forget(self, clear_learned_state: bool = True) -> None:
        """Clear the prefix cache and, if `clear_learned_state`, what the drafters have learned."""
        with self._synchronized_engine.acquire_engine() as engine:
            engine.clear_caches(clear_learned_state)

    def _run_requests(
        self, requests: list[GenerationSequence], progress: bool = False
    ) -> list[Result]:
        try:
            for request in requests:
                self.engine.submit(request)
            return list(map(self.result, _track_progress(requests) if progress else requests))
        finally:
            for request in requests:
                request.is_done = True

    async def _iterate_async(
        self, prompt: Prompt, options: Options, is_streaming: bool
    ) -> AsyncGenerator[Chunk]:
        # Tokenizing and compiling a grammar would block the event loop.
        request = await asyncio.to_thread(self.request, prompt, **options)
        with self.async_engine.submit([request], is_streaming) as group:
            async for (chunks,) in group:
                for chunk in chunks:
                    yield chunk

    def _resolve_settings(self, prompt: Prompt, *option_layers: Mapping[str, Any]) -> Settings:
        defaults = self._defaults
        if not is_chat(prompt):
            defaults = {name: defaults[name] for name in defaults if name not in CHAT_SETTINGS}
        return Settings.from_options(defaults, *option_layers)

    def _encode_prompt(self, prompt: Prompt) -> list[int]:
        settings = self._resolve_settings(prompt)
        return self._factory.encode_prompt(prompt, settings, self.context)[0]


def _check_batch_settings(settings: Any, prompt_count: int) -> Sequence[Mapping[str, Any]]:
    """Return each prompt's overrides."""
    if settings is None:
        return [{}] * prompt_count
    if not isinstance(settings, Sequence) or not all(isinstance(x, Mapping) for x in settings):
        raise InputTypeError(f"settings must be a list of dicts, not {settings!r:.80}")
    if len(settings) != prompt_count:
        raise InputValueError(f"settings has {len(settings)} dicts for {prompt_count} prompts")
    return settings


def _track_progress(requests: list[GenerationSequence]) -> Iterable[GenerationSequence]:
    from rich.console import Console
    from rich.progress import track

    # A refresh thread would compete with the engine for a core.
    return track(requests, "Generating", auto_refresh=False, console=Console(stderr=True))
