"""Logits processors: the stages at which they run, and transformers' own for config keys."""

import copy
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import transformers

from forerun.backends.cpu.torch_threads import limit_torch_to_one_thread
from forerun.errors import InputTypeError
from forerun.lazy import torch
from forerun.sampling.settings import Processor


class Stage(Enum):
    """In order of application, which is transformers' order."""

    BEFORE_PENALTIES = auto()
    AFTER_PENALTIES = auto()
    USER = auto()
    BEFORE_TRUNCATION = auto()  # after temperature, and only when sampling
    AFTER_TRUNCATION = auto()  # after top-k, top-p and min-p, and only when sampling
    WATERMARK = auto()


Pipeline = Mapping[Stage, Sequence[Processor]]


class SequenceContext(NamedTuple):
    prompt_ids: Any  # an int64 tensor, [1, prompt_length]
    max_length: int  # prompt included
    eos_ids: list[int]
    vocabulary_size: int
    suppression_index: int  # the position at which `begin_suppress_tokens` applies


class ConfigProcessor(NamedTuple):
    stage: Stage
    create: Callable[[Any, SequenceContext], Any]  # from the key's value
    neutral_values: tuple[Any, ...] = ()  # with which the key has no effect, besides None and []


def _create_watermark(value: Mapping[str, Any], context: SequenceContext) -> Any:
    if "ngram_len" in value:
        config: Any = transformers.SynthIDTextWatermarkingConfig(**value)
    else:
        config = transformers.WatermarkingConfig(**value)
    return config.construct_processor(context.vocabulary_size, "cpu")


def _create_decay(value: Any, context: SequenceContext) -> Processor:
    prompt_length = context.prompt_ids.shape[1]
    penalty = transformers.ExponentialDecayLengthPenalty(value, context.eos_ids, prompt_length)
    # transformers 5.17 turns an EOS score of -inf, as `min_tokens` sets it, into NaN.
    return lambda ids, scores: penalty(ids, scores).masked_fill(scores.isneginf(), -torch.inf)


# By key of generation_config.json, in order of application.
CONFIG_PROCESSORS = {
    "sequence_bias": ConfigProcessor(
        Stage.BEFORE_PENALTIES, lambda value, _: transformers.SequenceBiasLogitsProcessor(value)
    ),
    "encoder_repetition_penalty": ConfigProcessor(
        Stage.BEFORE_PENALTIES,
        lambda value, context: transformers.EncoderRepetitionPenaltyLogitsProcessor(
            float(value), context.prompt_ids
        ),
        (1,),
    ),
    "no_repeat_ngram_size": ConfigProcessor(
        Stage.AFTER_PENALTIES,
        lambda value, _: transformers.NoRepeatNGramLogitsProcessor(value),
        (0,),
    ),
    "encoder_no_repeat_ngram_size": ConfigProcessor(
        Stage.AFTER_PENALTIES,
        lambda value, context: transformers.EncoderNoRepeatNGramLogitsProcessor(
            value, context.prompt_ids
        ),
        (0,),
    ),
    "bad_words_ids": ConfigProcessor(
        Stage.AFTER_PENALTIES,
        lambda value, context: transformers.NoBadWordsLogitsProcessor(
            value, context.eos_ids or None
        ),
    ),
    "min_length": ConfigProcessor(
        Stage.AFTER_PENALTIES,
        lambda value, context: transformers.MinLengthLogitsProcessor(value, context.eos_ids),
        (0,),
    ),
    "forced_bos_token_id": ConfigProcessor(
        Stage.AFTER_PENALTIES, lambda value, _: transformers.ForcedBOSTokenLogitsProcessor(value)
    ),
    "forced_eos_token_id": ConfigProcessor(
        Stage.AFTER_PENALTIES,
        lambda value, context: transformers.ForcedEOSTokenLogitsProcessor(
            context.max_length, value
        ),
    ),
    "remove_invalid_values": ConfigProcessor(
        Stage.AFTER_PENALTIES, lambda *_: transformers.InfNanRemoveLogitsProcessor(), (False,)
    ),
    "exponential_decay_length_penalty": ConfigProcessor(Stage.AFTER_PENALTIES, _create_decay),
    "suppress_tokens": ConfigProcessor(
        Stage.AFTER_PENALTIES, lambda value, _: transformers.SuppressTokensLogitsProcessor(value)
    ),
    "begin_suppress_tokens": ConfigProcessor(
        Stage.AFTER_PENALTIES,
        lambda value, context: transformers.SuppressTokensAtBeginLogitsProcessor(
            value, context.suppression_index
        ),
    ),
    "top_h": ConfigProcessor(
        Stage.BEFORE_TRUNCATION, lambda value, _: transformers.TopHLogitsWarper(value)
    ),
    "typical_p": ConfigProcessor(
        Stage.AFTER_TRUNCATION, lambda value, _: transformers.TypicalLogitsWarper(value), (1,)
    ),
    "epsilon_cutoff": ConfigProcessor(
        Stage.AFTER_TRUNCATION, lambda value, _: transformers.EpsilonLogitsWarper(value), (0, 1)
    ),
    "eta_cutoff": ConfigProcessor(
        Stage.AFTER_TRUNCATION, lambda value, _: transformers.EtaLogitsWarper(value), (0, 1)
    ),
    "watermarking_config": ConfigProcessor(Stage.WATERMARK, _create_watermark),
}


def apply_processor(processor: Processor, history: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """`history` is int64 [length]; `scores` and the result are float32 [vocabulary]."""
    with limit_torch_to_one_thread():
        result = processor(torch.tensor(history)[None], torch.from_numpy(scores)[None])
        if not isinstance(result, torch.Tensor) or result.shape != (1, len(scores)):
            raise InputTypeError(f"{processor!r} must return a tensor, [1, {len(scores)}]")
        return result.detach()[0].float().cpu().numpy()


def copy_processors(processors: Sequence[Processor]) -> list[Processor]:
    """Return deep copies, which share the models and tokenizers that the originals hold."""
    shared_types = (torch.nn.Module, transformers.PreTrainedTokenizerBase)
    memo: dict[int, Any] = {}
    for processor in processors:
        owner = getattr(processor, "__self__", processor)  # of a bound method
        for value in getattr(owner, "__dict__", {}).values():
            if isinstance(value, shared_types):
                memo[id(value)] = value
    try:
        return copy.deepcopy(list(processors), memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputTypeError(
            f"logits_processors can't be copied for each prompt ({error}); "
            "wrap a processor in a function to share it between prompts"
        ) from error
