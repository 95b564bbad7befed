"""Structured output: llguidance computes the mask of allowed next tokens."""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping

import llguidance
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from forerun.chat.lark_builder import LarkBuilder
from forerun.chat.scanner import TokenSymbols
from forerun.chat.syntax import ReplySyntax
from forerun.chat.tokenizer import Tokenizer
from forerun.errors import InputValueError
from forerun.sampling.grammar_probe import check_compile_cost
from forerun.sampling.grammar_tokenizer import create_grammar_tokenizer
from forerun.sampling.schemas import convert_schema
from forerun.sampling.settings import Settings

MAX_GRAMMAR_LENGTH = 1 << 16  # characters of a schema or a pattern
_MAX_REPLY_GRAMMAR_LENGTH = 1 << 22  # with every tool's schema
_FREE_TEXT = 'a\n"\t]}\\0'  # Only a grammar that takes any text is likely to take this.
# In an error, the position and the quoted lines of a grammar that the user didn't write.
_SOURCE_LOCATION = re.compile(r"^at \d+\(\d+\): | \d+ \| \w+: .*")
_TOKEN_REFERENCE = re.compile(r"<\[[0-9]+\]>")


class _CompiledGrammar:
    """Copies of a matcher share one lexer, with its cache of states and any error in it."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._tokenizer = tokenizer
        self._grammar = grammar
        self.free_text_ids = tokenizer.greedy_tokenize(_FREE_TEXT)
        self.reset_lexer()

    def reset_lexer(self) -> None:
        """Compile again, so that later matchers share nothing with earlier ones."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InputValueError(_format_error(matcher))
        self._initial_matcher = matcher

    def create_matcher(self) -> LLMatcher:
        return self._initial_matcher.deep_copy()


class Grammar:
    """The grammar state of one sequence."""

    def __init__(self, compiled: _CompiledGrammar, vocabulary_size: int) -> None:
        self._compiled = compiled
        self._vocabulary_size = vocabulary_size
        self._tokens: list[int] = []
        self._matcher = compiled.create_matcher()
        self._lookahead_matcher = compiled.create_matcher()  # the only one to see draft tokens

    @property
    def is_finished(self) -> bool:
        """Whether nothing but EOS can follow."""
        return self._matcher.is_stopped()

    def compute_mask(self) -> np.ndarray:
        """Return the mask of allowed next tokens, bool [tokens]."""
        return self._run_with_retry(self._compute_mask)

    def compute_mask_after(self, draft_tokens: list[int]) -> np.ndarray:
        """Return a mask for the draft token after `draft_tokens`, bool [tokens].

        In unconstrained text, such as reasoning, it is the current mask: an exact one would take
        milliseconds, and rule out almost nothing.
        """
        matcher = self._lookahead_matcher
        free_text_ids = self._compiled.free_text_ids
        if not self.is_finished and matcher.validate_tokens(free_text_ids) == len(free_text_ids):
            return self.compute_mask()
        consumed_count = matcher.try_consume_tokens(draft_tokens)
        allowed = self._compute_mask(matcher)
        allowed &= consumed_count == len(draft_tokens)
        if not matcher.rollback(consumed_count) or matcher.is_error():
            self._lookahead_matcher = self._matcher.deep_copy()
        return allowed

    def consume_token(self, token: int) -> None:
        if self.is_finished:
            return
        self._run_with_retry(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)
        if not self._lookahead_matcher.consume_token(token):
            self._lookahead_matcher = self._matcher.deep_copy()

    def compute_forced_tokens(self) -> list[int]:
        """Return the next tokens that the grammar forces."""
        return [] if self.is_finished else self._lookahead_matcher.compute_ff_tokens()

    def _compute_mask(self, matcher: LLMatcher) -> np.ndarray:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        allowed[self._vocabulary_size :] = False
        return allowed

    def _run_with_retry[T](self, operation: Callable[[LLMatcher], T]) -> T:
        """Another request, or a draft token, may have put the shared lexer over a limit. So an
        error counts only if it recurs with a new lexer."""
        result = operation(self._matcher)
        if not self._matcher.is_error():
            return result
        self._compiled.reset_lexer()
        self._matcher = self._compiled.create_matcher()
        self._matcher.consume_tokens(self._tokens)
        self._lookahead_matcher = self._matcher.deep_copy()
        result = operation(self._matcher)
        if self._matcher.is_error():
            raise InputValueError(f"grammar matching failed: {_format_error(self._matcher)}")
        return result


class GrammarCompiler:
    """Compiles grammars for one model."""

    def __init__(
        self, tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._eos_ids = eos_ids
        self._compile_cached = functools.lru_cache(maxsize=16)(_compile_reply_grammar)

    @functools.cached_property
    def llguidance_tokenizer(self) -> LLTokenizer:
        """The llguidance tokenizer, with each token's bytes. Creating it takes about a second."""
        return create_grammar_tokenizer(self._tokenizer, self._vocabulary_size, self._eos_ids)

    def create_grammar(
        self,
        settings: Settings,
        syntax: ReplySyntax | None = None,
        special_tokens: Mapping[int, str] | None = None,
    ) -> Grammar | None:
        """Return the grammar of a whole reply, in which `settings` constrain only the answer."""
        syntax = syntax or ReplySyntax()
        names = settings.list_grammar_settings()
        if not names and not syntax.tools.needs_grammar:
            return None
        if syntax.tools.callable_tools:
            names.append("tools")
        tokenizer = self.llguidance_tokenizer
        builder = LarkBuilder(TokenSymbols(special_tokens or {}, syntax.markers), convert_schema)
        try:
            start = syntax.match_reply(builder, _match_answer(builder, settings))
            reply_grammar = builder.build_grammar(start)
            compiled = self._compile_cached(tokenizer, reply_grammar, settings.grammar)
        except RecursionError:
            raise InputValueError(f"{' or '.join(names)}: it is nested too deeply") from None
        except (TypeError, ValueError) as error:
            raise InputValueError(f"{' or '.join(names)}: {error}") from None
        return Grammar(compiled, self._vocabulary_size)


def _compile_reply_grammar(
    tokenizer: LLTokenizer, reply_grammar: str, user_grammar: str | None
) -> _CompiledGrammar:
    """`user_grammar` is nested in `reply_grammar`, where an unmatched brace would close its block.

    It is therefore compiled alone first, which also gives errors its own line numbers.
    """
    if user_grammar is not None:
        _compile_lark(tokenizer, user_grammar)
    try:
        return _compile_lark(tokenizer, reply_grammar)
    except ValueError as error:
        raise InputValueError(_SOURCE_LOCATION.sub("", str(error))) from None


def _compile_lark(tokenizer: LLTokenizer, lark_grammar: str) -> _CompiledGrammar:
    _check_length(lark_grammar, _MAX_REPLY_GRAMMAR_LENGTH)
    # The check's tokenizer has only bytes.
    byte_grammar = _TOKEN_REFERENCE.sub("<[1]>", lark_grammar)
    check_compile_cost(LLMatcher.grammar_from_lark(byte_grammar), llguidance.__path__[0])
    return _CompiledGrammar(tokenizer, LLMatcher.grammar_from_lark(lark_grammar))


def _match_answer(builder: LarkBuilder, settings: Settings) -> str | None:
    if settings.json_object:
        return builder.match_schema({"type": "object"})
    if settings.json_schema is not None:
        _check_length(json.dumps(settings.json_schema))
        return builder.match_schema(dict(settings.json_schema))
    if settings.choices is not None:
        _check_length("".join(settings.choices))
        return builder.match_any(map(builder.match_text, settings.choices))
    if settings.regex is not None:
        _check_length(settings.regex)
        if settings.regex.replace("\\\\", "").endswith("\\"):  # `regex_to_lark` would drop it.
            raise InputValueError("the pattern ends with an unescaped backslash")
        return builder.add_rule(f"/{llguidance.regex_to_lark(settings.regex, '')}/")
    if settings.grammar is not None:
        _check_length(settings.grammar)
        return builder.add_rule(f"%lark {{\n{settings.grammar}\n}}")
    return None


def _check_length(source: str, max_length: int = MAX_GRAMMAR_LENGTH) -> None:
    if len(source) > max_length:
        raise InputValueError(f"length {len(source)} exceeds {max_length} characters")


def _format_error(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300]
