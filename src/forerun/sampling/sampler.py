"""Samples one sequence's tokens. It sees only committed prefixes, in order, once each."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from forerun.backends.base import DeviceRows, Logits
from forerun.backends.device_decoding import SamplingInput, fetch_summary
from forerun.backends.logits import LogitsSummary
from forerun.errors import InputValueError, NanLogitsError
from forerun.numerics import compute_log_softmax
from forerun.sampling import rejection_sampling
from forerun.sampling.distribution import Distribution
from forerun.sampling.grammar import Grammar
from forerun.sampling.guidance import GuidanceBranch
from forerun.sampling.processors import Pipeline, Stage, apply_processor
from forerun.sampling.seeds import derive_seed
from forerun.sampling.settings import Settings
from forerun.sampling.top_tokens import apply_mask, find_top_probabilities

_FINAL_STAGES = (Stage.BEFORE_TRUNCATION, Stage.AFTER_TRUNCATION, Stage.WATERMARK)
_UNTRUNCATED = Settings(temperature=1.0)


@dataclass(frozen=True)
class Logprob:
    """Under the model's own distribution, unless `logprobs_mode` is "processed"."""

    token: int
    logprob: float
    top: dict[int, float]  # the most probable tokens, in descending order


class Sampler:
    def __init__(
        self,
        settings: Settings,
        prompt_ids: Sequence[int],
        vocabulary_size: int,
        eos_ids: Collection[int],
        grammar: Grammar | None = None,
        choice_index: int = 0,
        create_pipeline: Callable[[], Pipeline] | None = None,
    ) -> None:
        """`create_pipeline` supplies all processors, in place of `settings.logits_processors`.

        `settings.negative_prompt` has been converted to token ids.
        """
        unknown_ids = [token for token in settings.logit_bias if token >= vocabulary_size]
        if unknown_ids:
            limit = f"the vocabulary of {vocabulary_size}"
            raise InputValueError(f"logit_bias has the token id {unknown_ids[0]}, outside {limit}")
        self.seed = derive_seed(settings.seed, prompt_ids, choice_index)
        self.settings = settings
        self._reports_processed = settings.logprobs_mode == "processed"
        self._eos_ids = list(eos_ids)
        self._vocabulary_size = vocabulary_size
        self.grammar = grammar
        self.guidance = None
        if settings.guidance_scale is not None and settings.guidance_scale != 1:
            negative_ids = cast(list[int] | None, settings.negative_prompt)
            self.guidance = GuidanceBranch(settings.guidance_scale, prompt_ids, negative_ids)
        self._create_pipeline = create_pipeline
        self._prompt_length = self._length = len(prompt_ids)
        self._token_ids = np.array(prompt_ids, np.int64)  # has spare capacity past `_length`
        self._biased_ids = np.array(list(settings.logit_bias), np.int64)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        has_penalty = settings.presence_penalty or settings.frequency_penalty
        has_adjustments = settings.logit_bias or settings.repetition_penalty != 1 or has_penalty
        self._has_processors = bool(create_pipeline or settings.logits_processors)
        self._changes_logits = bool(
            self._has_processors or grammar or has_adjustments or settings.min_tokens
        )

    @cached_property
    def _pipeline(self) -> Pipeline:
        """Created on first use, since processors can be large and a batch can be long."""
        if self._create_pipeline:
            return self._create_pipeline()
        return {Stage.USER: self.settings.logits_processors or ()}

    def release_caches(self) -> None:
        if self.guidance:
            self.guidance.release_cache()

    def release_processors(self) -> None:
        """Free the processors' state once the sequence has ended."""
        self.release_caches()
        self._pipeline = {}

    def sample_row(
        self, logits: Logits, row: int, draft_sample: rejection_sampling.DraftSample | None
    ) -> tuple[int, list[Logprob]]:
        """Commit and return the next token, and its logprob if requested.

        A device may already have sampled it. `logits` is not modified.
        """
        top_count = self.settings.logprobs
        summary = fetch_summary(logits, 1)
        if summary and summary.sampled_tokens[row] >= 0:
            token = self._commit_token(int(summary.sampled_tokens[row]))
            if top_count is None:
                return token, []
            return token, [_read_summary_logprob(summary, row, top_count)]
        raw_scores = np.asarray(logits[row])
        token, scores = self._select_token(raw_scores, row, draft_sample)
        self._commit_token(token)
        if top_count is None:
            return token, []
        reported_scores = scores if self._reports_processed else raw_scores
        return token, [compute_logprob(reported_scores, token, top_count)]

    def score_row(self, logits: Logits, row: int, position: int, token: int) -> Logprob:
        """Return the logprob that `sample_row` would report for `token`. A prompt's is raw."""
        scores = np.asarray(logits[row])
        if self._reports_processed and position >= self._prompt_length:
            _, scores = self._select_token(scores, row, None)
            if self.grammar and scores[token] == -np.inf and not self.grammar.compute_mask()[token]:
                raise InputValueError(f"the grammar rules out token id {token} at {position=}")
            self._commit_token(token)
        if np.isnan(scores.max()):
            raise NanLogitsError("the logits contain NaN, from the model's weights")
        return compute_logprob(scores, token, self.settings.logprobs or 0)

    def _select_token(
        self, logits: np.ndarray, row: int, draft_sample: rejection_sampling.DraftSample | None
    ) -> tuple[int, np.ndarray]:
        """Return the next token and, if `_reports_processed`, the scores it was sampled from."""
        if self.grammar and self.grammar.is_finished:
            # Only EOS can follow, whatever `min_tokens` and the processors would rule out.
            return self._force_token(self._eos_ids[int(logits[self._eos_ids].argmax())])
        settings = self.settings
        scores = self.guidance.guide_logits(logits, row) if self.guidance else logits
        has_final_stages = False
        if self._changes_logits:
            allowed = self.grammar.compute_mask() if self.grammar else None
            scores = self.process_logits(scores, allowed)
            has_final_stages = not self._pipeline.keys().isdisjoint(_FINAL_STAGES)
        if (has_final_stages or self._reports_processed) and math.isfinite(scores.max()):
            scores = self._apply_final_stages(scores)
            settings = _UNTRUNCATED if settings.temperature else settings
        token = int(scores.argmax())  # the lowest id among equals, or a NaN
        if not math.isfinite(scores[token]):
            return self._force_token(self._select_nonfinite_token(scores, token))
        if settings.temperature > 0:
            distribution = Distribution(scores, settings)
            if draft_sample:
                token = rejection_sampling.verify_draft_token(
                    distribution.compute_probabilities(), draft_sample, self.seed, self._length
                )
            else:
                token = distribution.sample(self.seed, self._length)
        return token, scores

    def _force_token(self, token: int) -> tuple[int, np.ndarray]:
        scores = np.full(self._vocabulary_size, -np.inf, np.float32)
        scores[token] = 0
        return token, scores

    def create_device_input(
        self, paths: np.ndarray, device_rows: DeviceRows | None
    ) -> SamplingInput | None:
        """Return the input for sampling on a device, or None if only the host can sample."""
        needs_distribution = self.settings.acceptance == "ratio" or self._reports_processed
        if self._has_processors or self.grammar or self.guidance or needs_distribution:
            return None
        history = self._token_ids[: self._length]
        completion = history[self._prompt_length :]
        return SamplingInput(
            self.settings, self.seed, history, completion, self._eos_ids, paths, device_rows
        )

    def _commit_token(self, token: int) -> int:
        if self.grammar:
            self.grammar.consume_token(token)
        if self._length == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * self._length)
        self._token_ids[self._length] = token
        self._length += 1
        return token

    def sample_draft_token(
        self, logits: np.ndarray, token_ids: list[int]
    ) -> rejection_sampling.DraftSample | None:
        """Sample from a draft model's logits after `token_ids`.

        Processors may be stateful, so they are skipped. Rejection sampling is exact for any
        draft distribution.
        """
        padded = np.full(self._vocabulary_size, -np.inf, np.float32)
        padded[: len(logits)] = logits
        scores = self._apply_adjustments(padded, np.array(token_ids))
        if not math.isfinite(scores.max()):
            return None
        probabilities = Distribution(scores, self.settings).compute_probabilities()
        return rejection_sampling.sample_draft_token(probabilities, self.seed, len(token_ids))

    def process_logits(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """Apply everything that precedes temperature. `allowed` is the grammar's mask."""
        scores = self._apply_stage(Stage.BEFORE_PENALTIES, logits.copy(), allowed)
        scores = self._apply_adjustments(scores, self._token_ids[: self._length])
        scores = self._apply_stage(Stage.AFTER_PENALTIES, scores, allowed)
        scores = self._apply_stage(Stage.USER, scores)
        return scores if allowed is None else apply_mask(scores, allowed, -np.inf)

    def _apply_stage(
        self, stage: Stage, scores: np.ndarray, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        """A processor that rules out every `allowed` token is skipped at this position."""
        for processor in self._pipeline.get(stage, ()):
            result = apply_processor(processor, self._token_ids[: self._length], scores)
            if allowed is None or apply_mask(result, allowed, -np.inf).max() != -np.inf:
                scores = result
        return scores

    def _apply_final_stages(self, scores: np.ndarray) -> np.ndarray:
        """Return scores that already include temperature, top-k, top-p and min-p."""
        if temperature := self.settings.temperature:
            scores = Distribution(scores, Settings(temperature=temperature)).truncate_scores()
            scores = self._apply_stage(Stage.BEFORE_TRUNCATION, scores)
            truncation_settings = self.settings.model_copy(update={"temperature": 1.0})
            scores = Distribution(scores, truncation_settings).truncate_scores()
            scores = self._apply_stage(Stage.AFTER_TRUNCATION, scores)
        return self._apply_stage(Stage.WATERMARK, scores)

    def _apply_adjustments(self, scores: np.ndarray, history: np.ndarray) -> np.ndarray:
        settings = self.settings
        completion = history[self._prompt_length :]
        if settings.logit_bias:
            scores[self._biased_ids] += self._biases
        penalty = np.float32(settings.repetition_penalty)
        if penalty != 1:
            seen_scores = scores[history]
            scores[history] = np.where(
                seen_scores < 0, seen_scores * penalty, seen_scores / penalty
            )
        if settings.presence_penalty or settings.frequency_penalty:
            tokens, counts = np.unique(completion, return_counts=True)
            scores[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts
        if len(completion) < settings.min_tokens:
            scores[self._eos_ids] = -np.inf
        return scores

    @staticmethod
    def _select_nonfinite_token(scores: np.ndarray, best_token: int) -> int:
        if np.isnan(scores[best_token]):
            raise NanLogitsError(
                "the logits contain NaN, from the model's weights or from a processor"
            )
        if scores[best_token] < 0:
            raise InputValueError("every token has been ruled out")
        return best_token


def compute_logprob(logits: np.ndarray, token: int, top_count: int) -> Logprob:
    logprobs = compute_log_softmax(logits)
    top_tokens = (
        find_top_probabilities(logprobs[None], top_count)[0][0].tolist() if top_count else []
    )
    top = {top_token: float(logprobs[top_token]) for top_token in top_tokens if top_token >= 0}
    return Logprob(token, float(logprobs[token]), top)


def _read_summary_logprob(summary: LogitsSummary, row: int, top_count: int) -> Logprob:
    tokens, logprobs, token, token_logprob = (column[row].tolist() for column in summary)
    pairs = zip(tokens[:top_count], logprobs, strict=False)
    top = {top_token: logprob for top_token, logprob in pairs if logprob > -math.inf}
    return Logprob(token, token_logprob, top)
