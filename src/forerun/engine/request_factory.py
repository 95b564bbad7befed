"""Builds the engine's sequences from a prompt and settings."""

import json
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace

from forerun.chat.conversation import ChatOptions, ChatRenderer
from forerun.chat.reply import ReplyDecoder, TextOptions
from forerun.chat.syntax import ReplySyntax
from forerun.chat.token_decoder import TokenDecoder
from forerun.chat.tokenizer import Prompt, PromptTooLong, Tokenizer, is_chat
from forerun.chat.tools import select_tools
from forerun.engine.engine import Engine
from forerun.engine.generation import GenerationSequence
from forerun.errors import InputTypeError, InputValueError
from forerun.sampling.generation_config import ModelDefaults
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.sampler import Sampler
from forerun.sampling.settings import CHAT_SETTINGS, SETTING_FIELDS, Settings


class RequestFactory:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, defaults: ModelDefaults) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._renderer = ChatRenderer(tokenizer)
        self._vocabulary_size = engine.model.vocabulary_size
        self._context_length = engine.model.context_length
        self._special_tokens = self._get_token_strings(defaults.eos_ids) | tokenizer.special_tokens
        self.grammars = GrammarCompiler(tokenizer, self._vocabulary_size, defaults.eos_ids)

    def create_requests(
        self,
        prompt: Prompt,
        settings: Settings,
        choice_indices: Iterable[int],
        copy_processors: bool = False,
    ) -> list[GenerationSequence]:
        token_ids, syntax = self.encode_prompt(prompt, settings, self._context_length - 1)
        self._check_settings(settings)
        defaults = self._defaults
        settings = self._encode_negative_prompt(settings)
        # The reply must also fit after a negative prompt that is longer than the prompt.
        excess_length = max(len(settings.negative_prompt or ()) - len(token_ids), 0)
        max_length = defaults.compute_max_length(settings, len(token_ids))
        max_length = min(max_length, self._context_length - excess_length)
        eos_ids = frozenset(() if settings.ignore_eos else defaults.eos_ids)
        eos_ids = eos_ids.union(settings.stop_token_ids)
        text_options = self._select_text_options(settings, eos_ids)
        settings, create_pipeline = defaults.plan_processors(
            settings, token_ids, max_length, syntax.has_grammar, copy_processors
        )
        # A new message is decoded separately from its prompt. A grammar constrains the tokens'
        # bytes, so the decoder must not strip a leading space.
        continues_prompt = syntax.continues_content or syntax.reasoning == "open"
        continued_ids = token_ids if continues_prompt else []
        requests = []
        for index in choice_indices:
            grammar = self.grammars.create_grammar(settings, syntax, self._special_tokens)
            sampler = Sampler(
                settings, token_ids, self._vocabulary_size, eos_ids, grammar, index, create_pipeline
            )
            token_decoder = TokenDecoder(self._tokenizer, continued_ids, syntax.has_grammar)
            decoder = ReplyDecoder(token_decoder, syntax, text_options)
            request = GenerationSequence(
                token_ids, sampler, decoder, eos_ids, max_length, defaults.max_seconds
            )
            request.exit_threshold = self.resolve_exit_threshold(settings)
            requests.append(request)
        return requests

    def render_prompt(
        self, prompt: Prompt, settings: Settings, max_token_count: int
    ) -> tuple[list[int], ReplySyntax]:
        """Return the prompt's token ids and the reply's syntax. Only a prompt that obviously
        exceeds `max_token_count` is refused."""
        if is_chat(prompt):
            if len(prompt) > max_token_count:  # Checked before the far more expensive rendering.
                raise PromptTooLong(f"{len(prompt)} messages can't fit in {max_token_count} tokens")
            text, syntax = self._renderer.render_chat(prompt, _select_chat_options(settings))
            token_ids = self._tokenizer.encode_rendered(text, max_token_count)
        else:
            token_ids = self._tokenizer.encode(prompt, max_token_count)
            syntax = ReplySyntax()
            for name in CHAT_SETTINGS:
                if getattr(settings, name) != SETTING_FIELDS[name].default:
                    raise InputValueError(f"{name} needs a prompt that is a list of messages")
        return token_ids, _apply_answer_grammar(syntax, settings)

    def encode_prompt(
        self, prompt: Prompt, settings: Settings, max_token_count: int
    ) -> tuple[list[int], ReplySyntax]:
        """As `render_prompt`, for ids that the model is to run."""
        token_ids, syntax = self.render_prompt(prompt, settings, max_token_count)
        if not token_ids:
            raise InputValueError("the prompt is empty")
        self._check_length("prompt", token_ids, max_token_count)
        self._check_token_ids("", token_ids)
        return token_ids, syntax

    def create_scoring_request(
        self, prompt: Prompt, continuation: str | Sequence[int], settings: Settings
    ) -> GenerationSequence:
        (request,) = self.create_requests(prompt, settings, [0], copy_processors=True)
        max_token_count = self._context_length - len(request.token_ids)
        if isinstance(continuation, str) and continuation:
            token_ids = self._encode_continuation(prompt, request.token_ids, continuation)
        elif is_chat(continuation):
            raise InputTypeError("a continuation is text or a list of ids, not a list of messages")
        elif isinstance(continuation, Sized) and not len(continuation):
            token_ids = []
        else:
            token_ids = self._tokenizer.encode(continuation, max_token_count)
        self._check_length("continuation", token_ids, max_token_count)
        self._check_token_ids("continuation: ", token_ids)
        request.score_continuation(token_ids)
        return request

    def resolve_exit_threshold(self, settings: Settings) -> float | None:
        return self._engine.runner.resolve_exit_threshold(settings.early_exit)

    def _check_length(self, name: str, token_ids: list[int], max_token_count: int) -> None:
        if len(token_ids) > max_token_count:
            raise PromptTooLong(
                f"the {name} has {len(token_ids)} tokens, but the model's context of "
                f"{self._context_length} allows at most {max_token_count}"
            )

    def _check_token_ids(self, label: str, token_ids: list[int]) -> None:
        for token in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token < self._vocabulary_size:
                raise InputValueError(
                    f"{label}token id {token} is outside the vocabulary of {self._vocabulary_size}"
                )

    def _encode_continuation(self, prompt: Prompt, prompt_ids: list[int], text: str) -> list[int]:
        """Encode `text` with a text prompt if a token ends between them: some tokenizers would
        otherwise prepend a space."""
        if isinstance(prompt, str):
            joined_ids = self._tokenizer.encode(prompt + text, self._context_length)
            if joined_ids[: len(prompt_ids)] == prompt_ids:
                return joined_ids[len(prompt_ids) :]
        return self._tokenizer.encode_rendered(text, self._context_length)

    def _check_settings(self, settings: Settings) -> None:
        if settings.stop and self._tokenizer.hf_tokenizer is None:
            raise InputValueError("stop strings need a tokenizer, and this model has none")
        if settings.tree and not self._engine.speculator.supports_branching:
            raise InputValueError(
                "tree needs a model and drafters that support branching, but these run only chains"
            )
        self._check_token_ids("stop_token_ids: ", settings.stop_token_ids)

    def _encode_negative_prompt(self, settings: Settings) -> Settings:
        prompt = settings.negative_prompt
        if prompt is None:
            return settings
        if settings.guidance_scale is None:
            raise InputValueError("negative_prompt needs guidance_scale")
        prompt_settings = settings if is_chat(prompt) else Settings()
        try:
            token_ids, _ = self.encode_prompt(prompt, prompt_settings, self._context_length - 1)
        except (TypeError, ValueError) as error:
            raise type(error)(f"negative_prompt: {error}") from None
        return settings.model_copy(update={"negative_prompt": token_ids})

    def _select_text_options(self, settings: Settings, eos_ids: frozenset[int]) -> TextOptions:
        hidden_ids = set(self._special_tokens) if settings.skip_special_tokens else set()
        if not settings.include_stop_str_in_output:
            hidden_ids |= eos_ids
        return TextOptions(
            self._special_tokens, hidden_ids, settings.stop, settings.include_stop_str_in_output
        )

    def _get_token_strings(self, token_ids: Iterable[int]) -> dict[int, str]:
        return {token: self._tokenizer.backend.id_to_token(token) or "" for token in token_ids}


def _select_chat_options(settings: Settings) -> ChatOptions:
    system_text = settings.schema_description or ""
    if system_text and settings.json_schema is not None:
        schema = json.dumps(settings.json_schema, ensure_ascii=False, default=str)
        system_text += f"\nReply with JSON that fits this schema: {schema}"
    return ChatOptions(
        tools=select_tools(settings.tools, settings.tool_choice, settings.parallel_tool_calls),
        enable_thinking=settings.enable_thinking,
        reasoning_effort=settings.reasoning_effort,
        template_variables=settings.chat_template_kwargs,
        continue_final_message=settings.continue_final_message,
        system_text=system_text,
    )


def _apply_answer_grammar(syntax: ReplySyntax, settings: Settings) -> ReplySyntax:
    if not settings.list_grammar_settings():
        return syntax
    markers = (syntax.reasoning_format.start, syntax.reasoning_format.end)
    if any(marker in (settings.regex or settings.grammar or "") for marker in markers):
        syntax = replace(syntax, reasoning="none")  # The grammar describes the reasoning too.
    return replace(syntax, is_answer_constrained=True)
