"""Engine handling of device-built trees, on a fake device that is faster than Triton's interpreter.

tests/cuda covers the real kernels.
"""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from model_factories import (
    create_random_model,
    create_scripted_model,
    load_llm,
    save_eagle_head,
    save_model,
)
from trace_checks import check_trace

from forerun.backends.device_config import DeviceConfig
from forerun.backends.logits import SAMPLING_PARAMETERS, DeviceLogits
from forerun.backends.torch.backend import TorchBackend
from forerun.sampling import noise
from forerun.sampling.distribution import Distribution
from forerun.sampling.settings import Settings

CPU = torch.device("cpu")


class FakeDeviceLogits(DeviceLogits):
    """Implements device sampling with the host sampler."""

    def select_tokens(self, top_count, parameters=None, scores=None, needs_noise=False):
        samples = torch.full((len(self), 1), -1)
        scores = (self.tensor if scores is None else scores).numpy()
        records = [] if parameters is None else parameters.numpy().view(SAMPLING_PARAMETERS)[:, 0]
        for row, record in enumerate(records):
            if record["inverse_temperature"] == 0:
                samples[row] = int(scores[row].argmax())
            elif record["inverse_temperature"] > 0:
                settings = Settings(
                    temperature=1 / record["inverse_temperature"], top_p=float(record["top_p"])
                )
                distribution = Distribution(scores[row], settings)
                samples[row] = distribution.sample(record["seed"], record["position"])
        tokens = torch.cat([self.tensor.topk(top_count).indices, samples], 1)
        return tokens, self.tensor.log_softmax(1).gather(1, tokens.clamp(min=0))

    @staticmethod
    def compute_noise(seeds, positions, tokens):
        rows = []
        for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True):
            key = np.uint64(noise.derive_position_key(seed, position))
            uniforms = [noise.compute_uniform(key, token) for token in tokens.tolist()]
            rows.append([noise.compute_gumbel(uniform) for uniform in uniforms])
        return torch.tensor(rows)


class FakeDeviceBackend(TorchBackend):
    has_device_logits = True
    as_logits = FakeDeviceLogits

    def create_head_backend(self, layout):
        return FakeDeviceBackend(layout, self._dtype, self._device)

    def compile(self, function, *widths):
        compiled_function = super().compile(function, *widths)

        def run_on_host(batch_metadata, *arrays):
            return compiled_function(list(map(resolve_device_rows, batch_metadata)), *arrays)

        return run_on_host


def resolve_device_rows(metadata):
    """Replace the placeholders for device-built rows with their tokens, parents and positions."""
    if not metadata.device_rows:
        return metadata
    device_tokens, distances = metadata.device_rows
    end_slot = metadata.first_slot + len(metadata.tokens)
    for slot, row_distances in enumerate(distances.tolist(), end_slot - len(device_tokens)):
        if 2 in row_distances:  # Distance 2 marks the parent.
            metadata.parent_slots[slot] = end_slot - len(row_distances) + row_distances.index(2)
    host_row_count = len(metadata.tokens) - len(device_tokens)
    depths = distances.amax(1).numpy()
    device_positions = metadata.positions[host_row_count:] + depths - 1
    return replace(
        metadata,
        tokens=[*metadata.tokens[:host_row_count], *device_tokens.tolist()],
        positions=[*metadata.positions[:host_row_count], *device_positions],
    )


@pytest.fixture
def load_on_fake_device(monkeypatch):
    def create_backend(_, layout, dtype):
        return FakeDeviceBackend(layout, dtype, CPU)

    def load_patched_llm(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(DeviceConfig, "create_backend", create_backend)
            return load_llm(*arguments, backend="torch", **options)

    return load_patched_llm


OPTION_VALUES = {
    "temperature": [0, 0.7],
    "top_p": [1, 0.9],
    "repetition_penalty": [1, 1.3],
    "frequency_penalty": [0, 0.4],
    "min_tokens": [0, 9],
    "max_tokens": [1, 2, 3, 14, 40],
    "tree": [None, None, None, (1, 0, 1), (9, 2, 3), (12, 24, 2), [[0], [0, 0]]],
    "speculate": [True, True, True, False],
}


def sample_prompt_and_options(rng):
    prompt = rng.choices(range(24), k=rng.choice((1, 7, 115)))
    options = {name: rng.choice(values) for name, values in OPTION_VALUES.items()}
    return prompt, options


@pytest.mark.parametrize(
    "draft_names", [[], ["same"], ["lookup", "same"], ["eagle"], ["eagle", "lookup"]]
)
def test_mixed_batches_match_plain_decoding(draft_names, load_on_fake_device, tmp_path):
    model = create_random_model(vocab_size=24, max_position_embeddings=128)
    rng = random.Random(0)
    target_directory = save_model(model, tmp_path / "same", eos_token_id=0)
    save_eagle_head(
        tmp_path / "eagle", model.config, {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    )
    drafts = [name if name == "lookup" else tmp_path / name for name in draft_names]
    llm = load_on_fake_device(target_directory, drafts)
    reference_llm = load_llm(target_directory)
    sources = set()
    for seed in range(8):
        cases = [sample_prompt_and_options(rng) for _ in range(1 + seed)]
        requests = [llm.request(prompt, seed=seed, **options) for prompt, options in cases]
        llm.engine.scheduler.waiting += requests
        for request, (prompt, options) in zip(requests, cases, strict=True):
            while not request.is_done:
                llm.engine.step()
            sources |= {chunk.source for chunk in request.output_queue}
            tokens = llm.result(request).tokens
            assert tokens == reference_llm.generate(prompt, seed=seed, **options).tokens
    assert sources & {"model", "eagle"} or not draft_names


@pytest.mark.parametrize("temperature", [0, 1])
def test_draft_depth_adapts_to_drafter_accuracy(temperature, load_on_fake_device, tmp_path):
    table = np.random.default_rng(0).normal(0, 3, (40, 40))
    target_directory = save_model(create_scripted_model(table), tmp_path / "target")
    inaccurate_directory = save_model(create_scripted_model(-table), tmp_path / "inaccurate")

    def generate_with_draft(draft_directory):
        llm = load_on_fake_device(
            target_directory,
            draft_directory,
            lambda row_count: 1 + row_count / 200,  # Target cost.
            lambda row_count: 0.1,  # Draft cost.
        )
        return llm.generate([1], max_tokens=200, temperature=temperature, seed=0)

    accurate_result = generate_with_draft(target_directory)
    inaccurate_result = generate_with_draft(inaccurate_directory)
    assert accurate_result.tokens == inaccurate_result.tokens
    assert accurate_result.stats.tokens_per_pass > 6
    assert inaccurate_result.stats.drafted < 2 * inaccurate_result.stats.passes


def test_plain_decoding_launches_next_pass_before_fetching_results(load_on_fake_device, tmp_path):
    """Requests also join, pause and stop while a pass is in flight."""
    target_directory = save_model(create_random_model(vocab_size=24), tmp_path, eos_token_id=0)
    llm = load_on_fake_device(target_directory)
    reference_llm = load_llm(target_directory)
    compute_logits = llm.engine.model.compute_logits
    is_overlapped = []

    def compute_and_record(inputs):
        is_overlapped.append(inputs[0].device_rows is not None)
        return compute_logits(inputs)

    llm.engine.model.compute_logits = compute_and_record
    options = {"temperature": 1, "frequency_penalty": 0.3, "min_tokens": 12, "max_tokens": 60}
    llm.generate([1, 2], seed=0, **options)
    assert not is_overlapped[0] and all(is_overlapped[1:])

    streams = [llm.stream([1 + seed], seed=seed, **options) for seed in range(8)]
    tokens = [[] for _ in streams]
    rng = random.Random(0)
    for index in rng.choices(range(8), [40, 9, 5, 1, 1, 1, 1, 1], k=150):
        tokens[index] += [chunk.tokens[0] for chunk in itertools.islice(streams[index], 2)]
    for seed, stream in enumerate(streams):
        tokens[seed] += [chunk.tokens[0] for chunk in stream]
        assert tokens[seed] == reference_llm.generate([1 + seed], seed=seed, **options).tokens


@pytest.mark.parametrize("options", [{}, {"tree": (9, 2, 3)}, {"speculate": False}])
def test_trace_includes_device_built_nodes(options, load_on_fake_device, tmp_path):
    directory = save_model(create_random_model(vocab_size=24), tmp_path)
    llm = load_on_fake_device(directory, directory)
    result = llm.generate([1, 2], max_tokens=12, trace=True, **options)
    check_trace(result, [1, 2])
    assert bool(result.stats.accepted) == options.get("speculate", True)
    assert {node.probability for step in result.trace for node in step.nodes} == {None}
