"""Measures the input statistics of each linear layer, which guide quantization.

Built-in text is run one layer at a time, so the unquantized model is never fully in memory. The
statistics only redistribute rounding error: any values would give a valid model.
"""

import contextlib
import itertools
import logging
import pickle
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forerun.backends.base import InputProfile, SequenceMetadata
from forerun.backends.error_feedback import CovarianceProfile
from forerun.chat.tokenizer import Tokenizer
from forerun.jit import hash_sources
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.layers.moe import MoEConfig
from forerun.models.architecture import Architecture, Layer
from forerun.models.calibration_ops import CalibrationBackend, RecordingOps
from forerun.models.heap import trim_heap
from forerun.models.input_statistics import measure_covariance, measure_profile
from forerun.models.sensitivity import (
    GradientOps,
    MatrixId,
    OutputGradient,
    SegmentSensitivity,
    estimate_divergences,
    select_segments,
)
from forerun.models.weight_reader import LM_HEAD_NAME, WeightReader
from forerun.storage import get_or_create_cached
from forerun.weights.progress import track_progress

# Limits on the layers' weights that keep 8 bits. The first is a fraction of them all, and keeps a
# model smaller than its Q4_K_M file. The second is a fraction of those that a token reads, and
# bounds the slowdown of a model with routed experts.
SENSITIVE_WEIGHT_FRACTION = 0.09
SENSITIVE_ACTIVE_WEIGHT_FRACTION = 0.28
_MAX_SEQUENCE_LENGTH = 512
_TOKENS_PER_CHANNEL = 4  # A narrow model's covariances need fewer tokens.
_GRADIENT_SEQUENCE_COUNT = 2  # All of them with routed experts, since each sees few of the tokens.
_GRADIENT_SEQUENCE_LENGTH = 128  # A backward pass takes twice as long as a forward one.

# Each layer's profiles by `Linear.name`, and then the LM head's under `LM_HEAD_NAME`.
type Profiles = list[dict[str, InputProfile]]
type _MapFunction = Callable[..., Iterator[Any]]


def create_calibration_sequences(
    architecture: Architecture, tokenizer: Tokenizer | None
) -> list[list[int]]:
    """Tokenize the calibration samples. Without a tokenizer, return seeded random token ids."""
    path = Path(__file__).with_name("calibration_samples.toml")
    generator = np.random.RandomState(0)
    max_length = min(architecture.context_length, _MAX_SEQUENCE_LENGTH)
    sequences: list[list[int]] = []
    for sample in tomllib.loads(path.read_text("utf-8"))["samples"]:
        token_ids = generator.randint(architecture.vocabulary_size, size=256).tolist()
        if tokenizer and tokenizer.hf_tokenizer:
            token_ids = _encode_sample(tokenizer, **sample)
        sequences.append([token % architecture.vocabulary_size for token in token_ids[:max_length]])
        if sum(map(len, sequences)) >= _TOKENS_PER_CHANNEL * architecture.hidden_size:
            break
    return sequences


def _encode_sample(tokenizer: Tokenizer, text: str, prompt: str = "") -> list[int]:
    prompt_ids = tokenizer.encode(tokenizer.create_user_prompt(prompt), 4096) if prompt else []
    return [*prompt_ids, *tokenizer.hf_tokenizer.encode(text, add_special_tokens=not prompt)]


def measure_input_profiles(reader: WeightReader, token_ids: list[int]) -> Profiles:
    """The quick calibration, of int8 weights and of draft models."""

    def serialize_profiles() -> bytes:
        logging.getLogger("forerun").info("Calibrating for quantization; the result is cached.")
        return pickle.dumps(_Calibration(reader, [token_ids], map).measure_profiles(False))

    cache_key = repr((hash_sources(Path(__file__)), reader.compute_fingerprint(), token_ids))
    profiles: Profiles = pickle.loads(
        get_or_create_cached("profiles", cache_key, serialize_profiles)
    )
    return profiles


def measure_covariance_profiles(
    reader: WeightReader, sequences: list[list[int]], thread_count: int
) -> Profiles:
    """The calibration of an int4 target. No bit of the result depends on a thread count."""
    logging.getLogger("forerun").info("Calibrating for int4; later loads reuse the result.")
    with _create_serial_workers(thread_count) as map_tasks, torch.inference_mode(False):
        calibration = _Calibration(reader, sequences, map_tasks)
        profiles = calibration.measure_profiles(True)
        sensitivities = calibration.measure_sensitivities(profiles)
    max_weight_count = min(
        SENSITIVE_WEIGHT_FRACTION * sum(segment.weight_count for segment in sensitivities),
        SENSITIVE_ACTIVE_WEIGHT_FRACTION * calibration.active_weight_count,
    )
    for segment in select_segments(sensitivities, max_weight_count):
        layer_profiles = profiles[segment.layer_index]
        name = segment.matrix.name
        layer_profiles[name] = _mark_sensitive(layer_profiles[name], segment)
    return profiles


def _mark_sensitive(profile: InputProfile, segment: SegmentSensitivity) -> CovarianceProfile:
    assert isinstance(profile, CovarianceProfile)
    if segment.matrix.expert is None:
        return replace(profile, sensitive_parts=profile.sensitive_parts.union(segment.parts))
    return replace(profile, sensitive_experts=profile.sensitive_experts | {segment.matrix.expert})


@contextlib.contextmanager
def _create_serial_workers(thread_count: int) -> Iterator[_MapFunction]:
    """Each task runs torch on one thread, since its sums' order depends on the thread count."""

    def limit_threads() -> None:
        torch.get_num_threads()  # torch sets its own count on a thread's first use
        torch.set_num_threads(1)

    default_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(thread_count, initializer=limit_threads)
    try:
        yield executor.map
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(default_count)  # The workers also changed it for new threads.


class _Calibration:
    """All arithmetic is in the tasks of `map_tasks`: one for each sequence, or for each matrix."""

    def __init__(
        self, reader: WeightReader, sequences: list[list[int]], map_tasks: _MapFunction
    ) -> None:
        self._reader = reader
        self._architecture = reader.architecture
        self._sequences = sequences
        self._map_tasks = map_tasks
        self._backend = CalibrationBackend(reader.architecture)
        self._embedding, self._positions = reader.read_embeddings()
        self._ops = [RecordingOps(self._architecture, self._allocate_slots(s)) for s in sequences]
        # Of the sequences that have gradients: each layer's inputs, then the last one's outputs.
        self._hidden_states: list[list[torch.Tensor]] = []
        self.active_weight_count = 0

    def measure_profiles(self, has_covariances: bool) -> Profiles:
        scale = self._architecture.embedding_scale
        states = [ops.embed(self._embedding, self._positions, scale=scale) for ops in self._ops]
        states = [x.float() for x in states]
        profiles = []
        for index in track_progress(range(len(self._architecture.layers)), "Calibrating"):
            if has_covariances:
                self._hidden_states.append(self._copy_gradient_rows(states))
            states = list(self._map_tasks(self._load_layer(index).forward, self._ops, states))
            profiles.append(self._summarize_inputs(has_covariances))
        self._hidden_states.append(self._copy_gradient_rows(states))
        self.active_weight_count = self._backend.nbytes // 4
        final_norm = self._reader.load_final_norm(self._backend)

        def measure_head_profile(sequences: list[torch.Tensor]) -> InputProfile:
            return measure_profile([self._ops[0].norm(x, final_norm) for x in sequences])

        [head_profile] = self._map_tasks(measure_head_profile, [states])
        return [*profiles, {LM_HEAD_NAME: head_profile}]

    def measure_sensitivities(self, profiles: Profiles) -> list[SegmentSensitivity]:
        """Call after `measure_profiles`."""
        all_ops = self._backpropagate_head()
        sensitivities = []
        layer_indices = range(len(self._architecture.layers))[::-1]
        for index in track_progress(layer_indices, "Measuring sensitivity"):
            sensitivities += self._backpropagate_layer(index, all_ops, profiles[index])
        return sensitivities

    def _copy_gradient_rows(self, states: list[torch.Tensor]) -> list[torch.Tensor]:
        # Gemma 4's block holds its experts beside a dense MLP.
        blocks = (getattr(layer.mlp, "experts", layer.mlp) for layer in self._architecture.layers)
        has_experts = any(isinstance(block, MoEConfig) for block in blocks)
        sequence_count = len(states) if has_experts else _GRADIENT_SEQUENCE_COUNT
        return [x[:_GRADIENT_SEQUENCE_LENGTH].clone() for x in states[:sequence_count]]

    def _summarize_inputs(self, has_covariances: bool) -> dict[str, InputProfile]:
        def summarize_input(name: str) -> InputProfile:
            sequences, weights = zip(*(ops.inputs.pop(name) for ops in self._ops), strict=True)
            if has_covariances:
                return measure_covariance(sequences, weights[0])
            return measure_profile(sequences)

        # The widest input takes longest, so it starts first.
        inputs = self._ops[0].inputs
        names = sorted(inputs, key=lambda name: -inputs[name].rows.shape[1])
        return dict(zip(names, self._map_tasks(summarize_input, names), strict=True))

    def _backpropagate_head(self) -> list[GradientOps]:
        final_norm = self._reader.load_final_norm(self._backend)
        trim_heap()
        head = self._reader.read_head(self._reader.read_embeddings()[0])

        def create_ops(recording_ops: RecordingOps, x: torch.Tensor) -> GradientOps:
            token_ids = recording_ops.sequences[0].tokens[: len(x)]
            ops = GradientOps(self._architecture, self._allocate_slots(token_ids))
            for index, cache in recording_ops.keys_and_values.items():
                ops.keys_and_values[index] = cache[:, :, : len(x)]
            ops.backpropagate_head(self._architecture, x, final_norm, head)
            return ops

        return list(self._map_tasks(create_ops, self._ops, self._hidden_states.pop()))

    def _backpropagate_layer(
        self, index: int, all_ops: list[GradientOps], profiles: dict[str, InputProfile]
    ) -> list[SegmentSensitivity]:
        layer = self._load_layer(index)

        def backpropagate_sequence(
            ops: GradientOps, x: torch.Tensor
        ) -> dict[MatrixId, OutputGradient]:
            # A new recurrent state, which holds no graph of a later layer.
            ops.sequences = [self._allocate_slots(ops.sequences[0].tokens)]
            return ops.backpropagate_layer(layer, x)

        def measure_segments(matrix: MatrixId) -> list[SegmentSensitivity]:
            profile = profiles[matrix.name]
            if not isinstance(profile, CovarianceProfile):
                return []
            divergences = estimate_divergences([entry[matrix] for entry in gradients], profile)
            segments = []
            for parts, outputs in self._backend.segments.get(matrix.name, {}).items():
                weight_count = len(divergences[outputs]) * len(profile.mean)
                divergence = float(divergences[outputs].sum())
                segments.append(SegmentSensitivity(index, matrix, parts, weight_count, divergence))
            return segments

        gradients = list(
            self._map_tasks(backpropagate_sequence, all_ops, self._hidden_states.pop())
        )
        return list(itertools.chain(*self._map_tasks(measure_segments, gradients[0])))

    def _load_layer(self, index: int) -> Layer:
        trim_heap()
        return self._reader.load_layer(index, self._backend, token_embedding=self._embedding)

    def _allocate_slots(self, token_ids: Sequence[int]) -> SequenceMetadata:
        return SequenceKVCache(self._backend.create_kv_storage()).allocate_slots(token_ids)
