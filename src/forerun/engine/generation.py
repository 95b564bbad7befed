"""A sequence that the engine samples, or scores, and whose tokens become chunks of a reply."""

import math
from collections.abc import Collection

from forerun.backends.base import Logits
from forerun.chat.reply import ReplyDecoder
from forerun.clock import clock
from forerun.engine.results import Chunk, FinishReason
from forerun.engine.sequence import SequenceState
from forerun.sampling.sampler import Logprob, Sampler
from forerun.speculation.tree import Tree


class GenerationSequence(SequenceState):
    def __init__(
        self,
        prompt_ids: list[int],
        sampler: Sampler,
        reply_decoder: ReplyDecoder,
        eos_ids: Collection[int],
        max_length: int,
        max_seconds: float = math.inf,
    ) -> None:
        """Stops at `max_length` tokens, prompt included, or `max_seconds` after the first token."""
        super().__init__(prompt_ids, sampler, max_length)
        self._max_seconds = max_seconds
        self._reply_decoder = reply_decoder
        self._eos_ids = eos_ids
        self.scored_logprobs: list[Logprob] = []  # complete before the first chunk

    @property
    def samples_next_token(self) -> bool:
        return not self.forced_count

    def score_prompt(self, generates: bool = True) -> None:
        """Before it is submitted, ask for the logprob of each prompt token but the first."""
        self.forced_ids = self.token_ids
        self.token_ids = self.forced_ids[:1]
        if not generates:
            self.max_length = len(self.forced_ids)

    def score_continuation(self, continuation_ids: list[int]) -> None:
        """Before it is submitted, ask for the logprobs of these tokens in place of a reply."""
        self.forced_ids = self.token_ids + continuation_ids
        self.max_length = len(self.forced_ids)

    def accept_tokens(self, tree: Tree, logits: Logits) -> None:
        """Sample as non-speculative decoding would, until a sampled token is not in `tree`."""
        if self.stats.new_tokens:
            self.stats.passes += 1
            self.stats.drafted += len(tree.tokens) - 1
        row = self._score_forced_tokens(tree, logits) if self.forced_ids else 0
        while row is not None and not self.is_done:
            token, logprobs = self.sampler.sample_row(logits, row, tree.get_draft_sample(row))
            row = tree.find_child(row, token)
            self._commit_token(token, logprobs, tree, row)

    def _score_forced_tokens(self, tree: Tree, logits: Logits) -> int | None:
        """Return the row to sample from next, if `tree` has it."""
        row: int | None = 0
        while row is not None and self.forced_count:
            position = len(self.token_ids)
            token = self.forced_ids[position]
            self.scored_logprobs.append(self.sampler.score_row(logits, row, position, token))
            self.token_ids.append(token)
            row = tree.find_child(row, token)
        if len(self.token_ids) == self.max_length:
            self.sampler.release_processors()
            self.stats.prefill_seconds = clock.read_seconds() - self._start_time
            message = self._reply_decoder.finish_message()
            self.output_queue.append(
                Chunk("", [], "target", [], "length", self.stats, message=message)
            )
            self.is_done = True
        return row

    def _commit_token(
        self, token: int, logprobs: list[Logprob], tree: Tree, row: int | None
    ) -> None:
        """`row` is the token's row in `tree`, or None if it wasn't drafted."""
        stats = self.stats
        self.token_ids.append(token)
        stats.new_tokens += 1
        stats.accepted += row is not None
        elapsed = clock.read_seconds() - self._start_time
        if stats.new_tokens == 1:
            stats.prefill_seconds = elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds

        self._reply_decoder.append_token(token)
        stats.reasoning_tokens = self._reply_decoder.reasoning_token_count
        message = None
        finish_reason: FinishReason | None = None
        is_at_limit = (
            len(self.token_ids) == self.max_length or stats.decode_seconds > self._max_seconds
        )
        is_complete = token in self._eos_ids
        if is_at_limit or not self._eos_ids:  # Otherwise a finished grammar is followed by EOS.
            is_complete |= bool(self.sampler.grammar and self.sampler.grammar.is_finished)
        if is_complete or self._reply_decoder.is_stopped or is_at_limit:
            message = self._reply_decoder.finish_message()
            finish_reason = "stop" if is_complete or self._reply_decoder.is_stopped else "length"
            self.sampler.release_processors()
        source = "target" if row is None else tree.sources[row]
        exit_layers = [self.cache.exit_layer] if self.exit_threshold else []
        final_stats = stats if finish_reason else None
        delta = self._reply_decoder.take_delta()
        chunk = Chunk(
            delta.text,
            [token],
            source,
            logprobs,
            finish_reason,
            final_stats,
            exit_layers,
            content=delta.content,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            message=message,
            stop_string=self._reply_decoder.stop_string,
        )
        if self.tracer:
            self.tracer.add_token(token, row)
            if row is None or finish_reason:
                chunk.trace.append(self.tracer.finish_step())
        self.output_queue.append(chunk)
        if finish_reason:
            self.is_done = True
