"""Applies a model's generation_config.json as transformers' `generate` does."""

import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from forerun.chat.tokenizer import PromptTooLong
from forerun.errors import InputValueError, check_value
from forerun.lazy import torch
from forerun.sampling.processors import (
    CONFIG_PROCESSORS,
    Pipeline,
    SequenceContext,
    Stage,
    apply_processor,
    copy_processors,
)
from forerun.sampling.settings import Processor, Settings
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.files import get_first_line

_SETTING_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{name: name for name in ("top_k", "top_p", "min_p", "repetition_penalty", "guidance_scale")},
}
# Keys that select a decoding method that isn't implemented, and their neutral values.
_UNSUPPORTED_KEYS = {
    "token_healing": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}
_SAMPLING_STAGES = (Stage.BEFORE_TRUNCATION, Stage.AFTER_TRUNCATION)
_LEGACY_MAX_LENGTH = 20  # transformers 4 wrote this default into config.json


def read_generation_config(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """Return the name and the content of the file that holds the model's generation settings."""
    model_config = dict[str, Any]()
    outer_config = checkpoint.read_json("config.json")
    for section in (outer_config.get("text_config"), outer_config):
        if isinstance(section, Mapping):
            model_config |= {key: value for key, value in section.items() if value is not None}
    if not checkpoint.has_file("generation_config.json"):
        if model_config.get("max_length") == _LEGACY_MAX_LENGTH:
            del model_config["max_length"]
        return "config.json", model_config
    config = dict(checkpoint.read_json("generation_config.json"))
    if config.get("eos_token_id") in (None, []):
        config["eos_token_id"] = model_config.get("eos_token_id")
    return "generation_config.json", config


class ModelDefaults:
    """The settings, stop conditions and processors that a generation config specifies."""

    def __init__(
        self, config: Mapping[str, Any], vocabulary_size: int, tokenizer_eos_id: int | None
    ) -> None:
        config = {key: value for key, value in config.items() if value not in (None, [])}
        _reject_unsupported_keys(config)
        self._vocabulary_size = vocabulary_size
        self.options = {name: config.get(key) for key, name in _SETTING_NAMES.items()}
        if config.get("do_sample"):
            self.options["temperature"] = config.get("temperature", 1.0)
        Settings.from_options(self.options)

        # A chat model's config often names the end of a document, and only its tokenizer the end
        # of a turn.
        eos_ids = self._read_token_ids("eos_token_id", config.get("eos_token_id"))
        self.eos_ids = frozenset(eos_ids + self._read_token_ids("eos_token", tokenizer_eos_id))
        self._suppressed_ids = self._read_token_ids(
            "suppress_tokens", config.get("suppress_tokens")
        )
        self._max_length = config.get("max_length", 2**63)
        check_value("max_length", self._max_length, "a positive integer", int, lambda x: x > 0)
        self.max_seconds = config.get("max_time", math.inf)
        check_value("max_time", self.max_seconds, "a number of seconds", Real, lambda x: x >= 0)

        self._processor_values = {
            key: config[key]
            for key, processor in CONFIG_PROCESSORS.items()
            if key in config and config[key] not in processor.neutral_values
        }
        if "min_new_tokens" in config or not self.eos_ids:
            self._processor_values.pop("min_length", None)
        for key in self._processor_values:
            self._validate_processor(key)

    def compute_max_length(self, settings: Settings, prompt_length: int) -> int:
        """Return the length, prompt included, at which a sequence stops."""
        if settings.max_tokens:
            return prompt_length + settings.max_tokens
        if prompt_length >= self._max_length:
            raise PromptTooLong(
                f"the prompt has {prompt_length} tokens, but the model's generation config has "
                f"max_length={self._max_length}; set max_tokens to override it"
            )
        return int(self._max_length)

    def plan_processors(
        self,
        settings: Settings,
        prompt_ids: list[int],
        max_length: int,
        has_grammar: bool,
        copy_user_processors: bool,
    ) -> tuple[Settings, Callable[[], Pipeline] | None]:
        """Return a sequence's settings, and a factory of its processors if it needs any."""
        values = self._select_processor_values(settings)
        keys = list(values)
        if keys == ["suppress_tokens"] and not has_grammar:
            # A device can apply a bias, but not a processor.
            biases = {**settings.logit_bias, **dict.fromkeys(self._suppressed_ids, -math.inf)}
            settings = settings.model_copy(update={"logit_bias": biases})
            keys = []
        if not keys and not settings.logits_processors:
            return settings, None

        def create_pipeline() -> Pipeline:
            user_processors = list(settings.logits_processors or ())
            if user_processors and copy_user_processors:
                user_processors = copy_processors(user_processors)
            pipeline = {Stage.USER: user_processors}
            for key in keys:
                processor = self._create_processor(key, values[key], prompt_ids, max_length)
                pipeline.setdefault(CONFIG_PROCESSORS[key].stage, []).append(processor)
            return pipeline

        return settings, create_pipeline

    def _select_processor_values(self, settings: Settings) -> dict[str, Any]:
        """Return the config keys that apply to a request, in order of application."""
        values = dict(self._processor_values)
        if settings.logits_processors is not None and not settings.logits_processors:
            values = {key: value for key, value in values.items() if key == "suppress_tokens"}
        return {
            key: values[key]
            for key, processor in CONFIG_PROCESSORS.items()
            if key in values and (settings.temperature or processor.stage not in _SAMPLING_STAGES)
        }

    def _create_processor(
        self, key: str, value: Any, prompt_ids: list[int], max_length: int
    ) -> Processor:
        forces_bos = len(prompt_ids) == 1 and "forced_bos_token_id" in self._processor_values
        context = SequenceContext(
            prompt_ids=torch.tensor([prompt_ids]),
            max_length=max_length,
            eos_ids=sorted(self.eos_ids),
            vocabulary_size=self._vocabulary_size,
            suppression_index=len(prompt_ids) + forces_bos,
        )
        processor: Processor = CONFIG_PROCESSORS[key].create(value, context)
        return processor

    def _validate_processor(self, key: str) -> None:
        """Run a key's processor once, since transformers checks some values only on first use."""
        scores = np.zeros(self._vocabulary_size, np.float32)
        value = self._processor_values[key]
        try:
            processor = self._create_processor(key, value, [0], 2)
            apply_processor(processor, np.zeros(1, np.int64), scores)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise InputValueError(
                f"{key}={value!r:.80} is invalid: {get_first_line(error)}"
            ) from error

    def _read_token_ids(self, key: str, value: Any) -> list[int]:
        """Ids outside the vocabulary are dropped, as they can never be generated."""
        if value is None:
            return []
        token_ids = value if isinstance(value, list) else [value]
        for token in token_ids:
            check_value(key, token, "a token id or a list of them", int)
        return [token for token in token_ids if 0 <= token < self._vocabulary_size]


def _reject_unsupported_keys(config: Mapping[str, Any]) -> None:
    for key, neutral_value in _UNSUPPORTED_KEYS.items():
        if key == "penalty_alpha" and (config.get("do_sample") or config.get("top_k") in (0, 1)):
            continue  # transformers doesn't run contrastive search in these cases
        if config.get(key, neutral_value) != neutral_value:
            raise InputValueError(
                f"{key}={config[key]!r:.80} is not supported; "
                "remove the key from a local copy of the model to decode without it"
            )
    if config.get("num_beams", 1) != 1:
        message = f"num_beams={config['num_beams']} is not applied: beam search is not supported"
        warnings.warn(f"generation_config.json: {message}", stacklevel=2)
