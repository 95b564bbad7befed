"""The custom decode loop. transformers prepares its inputs, processors and stopping criteria."""

import copy
import inspect
from contextlib import closing
from typing import Any

import torch
from transformers import StoppingCriteriaList, StopStringCriteria, TopPLogitsWarper
from transformers.generation import (
    GenerateDecoderOnlyOutput,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from forerun.backends.cpu.torch_threads import limit_torch_to_one_thread
from forerun.engine.caller_driven import CallerDrivenBatch
from forerun.hf.inputs import (
    get_drafting_options,
    reject_unknown_arguments,
    reject_unsupported_features,
    remove_padding,
)
from forerun.hf.wrapping import wrap_model
from forerun.models.adapter import CACHE_NAMES
from forerun.sampling.multinomial import sample_multinomial
from forerun.sampling.nucleus import compute_nucleus_mask


def generate(
    model: Any,
    input_ids: torch.Tensor | None = None,
    generation_config: Any = None,
    draft_model: Any = None,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    streamer: Any = None,
    **options: Any,
) -> Any:
    """Same interface as `model.generate`, with the extra options `acceptance` and `draft_k`."""
    # Reject caches here: transformers would first warn that some of these names are deprecated.
    reject_unsupported_features(
        [name for name in CACHE_NAMES if options.pop(name, None) is not None]
    )
    # In order of decreasing precedence.
    sources = (options, vars(generation_config or object), vars(model.generation_config))
    stop_strings = next(
        (source["stop_strings"] for source in sources if source.get("stop_strings")), None
    )
    # transformers drops `tokenizer` when it calls a custom loop, so create the criterion here.
    if stop_strings and "tokenizer" in options:
        criterion = StopStringCriteria(options.pop("tokenizer"), stop_strings)
        stopping_criteria = StoppingCriteriaList([*(stopping_criteria or ()), criterion])
        if generation_config is None or model.generation_config.stop_strings:
            options["stop_strings"] = None  # Only a keyword overrides the model's default.
        else:
            # transformers deprecates keyword overrides combined with a generation_config.
            generation_config = copy.deepcopy(generation_config)
            generation_config.stop_strings = None
            options.pop("stop_strings", None)
    if input_ids is not None:
        options["inputs"] = input_ids
    return model.generate(
        generation_config=generation_config,
        logits_processor=logits_processor,
        stopping_criteria=stopping_criteria,
        streamer=streamer,
        custom_generate=decode,
        draft_model=draft_model,
        **options,
    )


def decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    draft_model: Any = None,
    acceptance: str | None = None,
    draft_k: int | str | None = None,
    **inputs: Any,
) -> Any:
    """The decode loop for `model.generate(..., custom_generate=forerun.hf.decode)`."""
    # `generate` sends the prompt to its streamer but doesn't pass the streamer to a custom loop,
    # so an iterator streamer would block forever. Read it from the caller's frame instead.
    frame = inspect.currentframe()
    caller_locals = frame.f_back.f_locals if frame and frame.f_back else {}
    streamer = inputs.pop("streamer", None) or caller_locals.get("streamer")
    if draft_model is None:
        draft_model = caller_locals.get("assistant_model")
    try:
        reject_unknown_arguments(model, generation_config, inputs)
        prompts = remove_padding(input_ids, inputs.get("attention_mask"))
        processors = [
            _TopPProcessor(processor) if type(processor) is TopPLogitsWarper else processor
            for processor in logits_processor
        ]
        guidance = _GuidanceProcessor.from_processors(processors)
        if guidance:
            processors[guidance.processor_index] = guidance
            prompts += guidance.build_negative_prompts(input_ids)
        drafting_options = get_drafting_options(generation_config, input_ids.shape[1], acceptance)
        use_mtp = bool(getattr(generation_config, "use_mtp", False))
        llm = wrap_model(model, draft_model, generation_config.max_length, use_mtp)
        batch = llm.create_caller_driven_batch(
            prompts, acceptance=acceptance, draft_k=draft_k, **drafting_options
        )
        with closing(batch):
            processor_list = type(logits_processor)(processors)
            loop = _DecodeLoop(
                batch, processor_list, guidance, generation_config, acceptance == "ratio"
            )
            return loop.generate_sequences(input_ids, stopping_criteria, streamer)
    finally:
        if streamer is not None:
            streamer.end()


class _TopPProcessor:
    """Bit-identical to `TopPLogitsWarper`, which is as slow as a small model's forward pass."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        excluded_mask = compute_nucleus_mask(
            scores.float(),
            lambda logits: logits.softmax(-1),
            self._original.top_p,
            self._original.min_tokens_to_keep,
        )
        return scores.masked_fill(excluded_mask, self._original.filter_value)


class _GuidanceProcessor:
    """Replaces transformers' guidance processor, so that both branches share each forward pass."""

    def __init__(self, processor_index: int, original: Any) -> None:
        self.processor_index = processor_index
        self._original = original
        self.unconditional_logits = torch.empty(0)

    @classmethod
    def from_processors(cls, processors: Any) -> "_GuidanceProcessor | None":
        processor_types = list(map(type, processors))
        if UnbatchedClassifierFreeGuidanceLogitsProcessor not in processor_types:
            return None
        index = processor_types.index(UnbatchedClassifierFreeGuidanceLogitsProcessor)
        return cls(index, processors[index])

    def build_negative_prompts(self, input_ids: torch.Tensor) -> list[list[int]]:
        """Return one unpadded negative prompt per row of `input_ids`."""
        context = self._original.unconditional_context
        negative_ids = input_ids[:, -1:] if context["input_ids"] is None else context["input_ids"]
        prompts = remove_padding(negative_ids, context["attention_mask"])
        if len(input_ids) % len(prompts):
            raise ValueError(
                f"negative_prompt_ids has {len(prompts)} rows for {len(input_ids)} prompts"
            )
        repeat_count = len(input_ids) // len(prompts)
        return [prompt for prompt in prompts for _ in range(repeat_count)]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        unconditional = self.unconditional_logits.log_softmax(-1)
        guided: torch.Tensor = (
            self._original.guidance_scale * (scores.log_softmax(-1) - unconditional) + unconditional
        )
        return guided


class _DecodeLoop:
    def __init__(
        self,
        batch: CallerDrivenBatch,
        processors: Any,
        guidance: _GuidanceProcessor | None,
        config: Any,
        uses_rejection_sampling: bool,
    ) -> None:
        self._uses_rejection_sampling = uses_rejection_sampling
        self._batch = batch
        self._processors = processors
        self._guidance = guidance
        self._config = config
        output_flags = {"scores": config.output_scores, "logits": config.output_logits}
        self._outputs: dict[str, Any] = {
            name: ()
            for name, is_requested in output_flags.items()
            if is_requested and config.return_dict_in_generate
        }

    def generate_sequences(
        self, input_ids: torch.Tensor, stopping_criteria: Any, streamer: Any
    ) -> Any:
        device = input_ids.device
        pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        # A finished row keeps decoding only if its tokens, scores or logits are still returned.
        decodes_finished = not pads_finished or bool(self._outputs)
        unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=device)
        while True:
            logits = torch.from_numpy(self._batch.compute_logits()).to(device)
            with limit_torch_to_one_thread():
                tokens = self._select_tokens(input_ids, logits)
                if pads_finished:
                    tokens = tokens.where(unfinished, self._config._pad_token_tensor.to(device))
                input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
                if streamer is not None:
                    streamer.put(tokens.cpu())
                unfinished = unfinished & ~stopping_criteria(input_ids, self._outputs.get("scores"))
            if not unfinished.any():
                break
            next_tokens = [
                token if is_unfinished or decodes_finished else None
                for token, is_unfinished in zip(tokens.tolist(), unfinished.tolist(), strict=True)
            ]
            branch_count = 2 if self._guidance else 1
            self._batch.append_tokens(next_tokens * branch_count)
        if not self._config.return_dict_in_generate:
            return input_ids
        self._outputs["sequences"] = input_ids
        return GenerateDecoderOnlyOutput(**self._outputs)

    def _select_tokens(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if self._guidance:
            logits, self._guidance.unconditional_logits = logits.chunk(2)
        scores: torch.Tensor = self._processors(input_ids, logits)
        step_outputs = {"scores": scores, "logits": logits}
        self._outputs = {
            name: (*history, step_outputs[name]) for name, history in self._outputs.items()
        }
        if not self._config.do_sample:
            return scores.argmax(-1)
        probabilities = scores.softmax(-1)
        tokens = sample_multinomial(probabilities)
        if not self._uses_rejection_sampling:
            return tokens
        for row_index, row_probabilities in enumerate(probabilities.cpu().numpy()):
            token = self._batch.verify_draft_token(row_index, row_probabilities)
            if token is not None:
                tokens[row_index] = token
        return tokens
