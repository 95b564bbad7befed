"""Fairness between requests, the cache budget, and errors in a pass."""

import errno
import random

import model_factories
import numpy as np
import pytest
import torch

from forerun.backends import memory
from forerun.backends.base import DeviceCapacity
from forerun.backends.out_of_memory import translate_out_of_memory
from forerun.engine.synchronized import SynchronizedEngine

MIB = 1 << 20


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = model_factories.create_random_model(max_position_embeddings=4096).bfloat16()
    return model_factories.save_model(model, tmp_path_factory.mktemp("long"))


@pytest.fixture
def llm(model_directory):
    return model_factories.load_llm(model_directory)


def create_prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def submit_request(llm, prompt, owner="", **options):
    request = llm.request(prompt, **options)
    request.owner = owner
    llm.engine.submit(request)
    return request


def count_steps_until_done(llm, request):
    step_count = 0
    while not request.is_done:
        assert llm.engine.step()
        step_count += 1
    return step_count


def measure_page_bytes(llm):
    return sum(pool.block_bytes for pool in llm.engine.model.cache_manager.pools)


@pytest.mark.parametrize("owner", ["a", "b"])
@pytest.mark.parametrize("long_count", [1, 40])
def test_short_request_finishes_during_a_long_prefill(llm, owner, long_count):
    expected = llm.generate([1, 2, 3], max_tokens=4).tokens
    long_requests = [
        submit_request(llm, create_prompt(3000, seed), "a") for seed in range(long_count)
    ]
    llm.engine.step()
    request = submit_request(llm, [1, 2, 3], owner, max_tokens=4)
    assert count_steps_until_done(llm, request) == 4
    assert llm.result(request).tokens == expected
    assert not any(other.stats.new_tokens for other in long_requests)


def test_cached_conversation_continues_during_a_long_prefill(llm):
    conversation = create_prompt(1500, seed=1)
    llm.generate(conversation, max_tokens=1)
    submit_request(llm, create_prompt(2000))
    llm.engine.step()
    assert count_steps_until_done(llm, submit_request(llm, [*conversation, 5], max_tokens=1)) == 1


def test_long_prefill_progresses_under_continuous_short_requests(llm):
    request = submit_request(llm, create_prompt(640), max_tokens=1)
    for seed in range(10):
        for index in range(3):
            submit_request(llm, create_prompt(60, 3 * seed + index + 1), max_tokens=1)
        llm.engine.step()
    assert request.is_done


def test_identical_long_prompts_are_prefilled_once(llm):
    results = llm.generate_batch([create_prompt(1000)] * 3, max_tokens=1)
    assert all(result.stats.cached_tokens >= 1000 - 128 for result in results[1:])


@pytest.mark.parametrize("page_count", [10_000, 12])
def test_owner_with_a_full_queue_does_not_delay_another(llm, page_count):
    llm.engine.scheduler.budget = page_count * measure_page_bytes(llm)
    for index in range(3 * llm.engine.model.limits.max_sequences):
        submit_request(llm, [index, 1], "a", max_tokens=500)
    for _ in range(5):
        llm.engine.step()
    requests = [submit_request(llm, [index, 2], "b", max_tokens=5) for index in range(2)]
    assert sum(count_steps_until_done(llm, request) for request in requests) <= 6


@pytest.mark.parametrize("seed", range(4))
def test_random_workload_matches_unbatched_output_within_the_budget(llm, seed):
    rng = random.Random(seed)
    prompts = [create_prompt(rng.choice([1, 9, 70, 400]), index % 12) for index in range(30)]
    expected = [llm.generate(prompt, max_tokens=12).tokens for prompt in prompts]
    llm.forget()
    scheduler = llm.engine.scheduler
    page_bytes = measure_page_bytes(llm)
    scheduler.budget = scheduler.max_bytes = rng.choice([8, 14, 40]) * page_bytes
    requests = []
    for prompt in prompts:
        requests.append(submit_request(llm, prompt, rng.choice("aabc"), max_tokens=12))
        llm.engine.step()
    assert [llm.result(request).tokens for request in requests] == expected
    assert not llm.engine.step()
    assert scheduler.load[:2] == (0, 0)
    assert scheduler.load[2] <= scheduler.max_bytes


def test_drafter_cache_counts_toward_the_budget(model_directory):
    cache_bytes = []
    for draft in (None, model_directory):
        llm = model_factories.load_llm(model_directory, draft)
        submit_request(llm, create_prompt(130), max_tokens=40, draft_k=2)
        for _ in range(4):
            llm.engine.step()
        cache_bytes.append(llm.engine.scheduler.load[2])
    assert cache_bytes[1] == 2 * cache_bytes[0]


def test_paused_streams_count_toward_the_budget(llm):
    prompts = [create_prompt(200, seed) for seed in range(4)]
    expected = [llm.generate(prompt, max_tokens=50).tokens for prompt in prompts]
    llm.forget()
    scheduler = llm.engine.scheduler
    scheduler.budget = scheduler.max_bytes = 6 * measure_page_bytes(llm)
    streams = [llm.stream(prompt, max_tokens=50) for prompt in prompts]
    first_tokens = []
    for stream in streams:
        first_tokens.append(next(stream).tokens)
        while llm.engine.step():
            pass
        assert scheduler.load[2] <= scheduler.max_bytes
    for tokens, stream in zip(first_tokens, streams, strict=True):
        tokens += [chunk.tokens[0] for chunk in stream]
    assert first_tokens == expected


def test_a_hundred_unread_streams_stay_within_a_small_budget(llm):
    prompts = [create_prompt(40, seed) for seed in range(100)]
    expected = [result.tokens for result in llm.generate_batch(prompts[::33], max_tokens=36)]
    scheduler = llm.engine.scheduler
    scheduler.budget = scheduler.max_bytes = 40 * measure_page_bytes(llm)
    [pool] = llm.engine.model.cache_manager.pools
    requests = [submit_request(llm, prompt, max_tokens=36) for prompt in prompts]
    for request in requests:
        request.has_backpressure = True
    while llm.engine.step():
        # The budget is enforced before each pass, in which each sequence may add a page.
        assert len(pool.blocks) <= 40 + llm.engine.model.limits.max_sequences
    assert scheduler.load[2] <= scheduler.max_bytes
    assert all(request.is_paused for request in requests)
    assert [llm.result(request).tokens for request in requests[::33]] == expected


def test_samples_share_one_prefill_and_its_memory(llm):
    llm.engine.scheduler.budget = 24 * measure_page_bytes(llm)
    requests = [submit_request(llm, create_prompt(600), max_tokens=9) for _ in range(6)]
    for _ in range(7):
        llm.engine.step()
    assert [request.stats.cached_tokens for request in requests] == [0] + [599] * 5
    assert llm.engine.scheduler.load == (6, 0, (9 + 6) * measure_page_bytes(llm))


@pytest.mark.parametrize("max_tokens", [3, 100])
def test_guidance_cache_counts_toward_the_budget_and_is_released(tmp_path, max_tokens):
    model = model_factories.create_random_model().bfloat16()
    llm = model_factories.load_llm(model_factories.save_model(model, tmp_path, guidance_scale=2.0))
    request = submit_request(llm, [1, 2], max_tokens=max_tokens)
    llm.engine.step()
    assert llm.engine.scheduler.load[2] == 2 * measure_page_bytes(llm)
    llm.engine.step()
    llm.engine.step()
    request.is_done = True
    llm.forget()
    assert llm.engine.scheduler.load == (0, 0, 0)


def test_oversized_request_fails_in_isolation_with_one_line_error(llm):
    expected = llm.generate([1, 2], max_tokens=30).tokens
    llm.engine.scheduler.max_bytes = 8 * measure_page_bytes(llm)
    oversized_request = submit_request(llm, create_prompt(2000))
    small_request = submit_request(llm, [1, 2], max_tokens=30)
    with pytest.raises(MemoryError, match=r"\A[^\n]*lower max_tokens[^\n]*\Z"):
        llm.result(oversized_request)
    assert llm.result(small_request).tokens == expected


@pytest.mark.parametrize(
    ("membership", "directory", "file_names", "statistic"),
    [
        ("0::/", "", ("memory.max", "memory.current"), "inactive_file"),
        ("0::/pod/container", "pod", ("memory.max", "memory.current"), "active_file"),
        (
            "5:cpu:/\n4:memory:/docker/1f",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_inactive_file",
        ),
    ],
)
def test_capacity_respects_the_cgroup_limit_and_usage(
    tmp_path, monkeypatch, membership, directory, file_names, statistic
):
    (tmp_path / "pod/container").mkdir(parents=True)
    (tmp_path / "pod/container/memory.max").write_text("max\n")
    (tmp_path / "pod/container/memory.current").write_text("1\n")
    (tmp_path / directory).mkdir(exist_ok=True)
    (tmp_path / directory / file_names[0]).write_text(f"{100 * MIB}\n")
    (tmp_path / directory / file_names[1]).write_text(f"{90 * MIB}\n")
    (tmp_path / directory / "memory.stat").write_text(f"anon 5\n{statistic} {30 * MIB}\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_MOUNT", tmp_path)
    assert DeviceCapacity().cache_bytes == pytest.approx(28 * MIB)


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("allocate", "device"),
    [
        (lambda: np.empty(1 << 60, np.uint8), "host"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "host"),
        (lambda: raise_error(OSError(errno.ENOMEM, "Cannot allocate memory")), "host"),
        (lambda: raise_error(RuntimeError("MPS backend out of memory (MPS allocated: 1")), "GPU"),
    ],
)
def test_allocation_failure_is_one_line(allocate, device):
    pattern = rf"\Athe model doesn't fit in the {device}'s memory; [^\n]+\Z"
    with pytest.raises(MemoryError, match=pattern), translate_out_of_memory("the model", "advice"):
        allocate()


def test_error_in_a_batched_pass_is_logged(llm, caplog):
    compute_logits = llm.engine.model.compute_logits

    def fail_if_batched(sequence_inputs):
        if len(sequence_inputs) > 1:
            raise IndexError("batched pass")
        return compute_logits(sequence_inputs)

    expected = llm.generate_batch([[1], [2]], max_tokens=1)
    llm.engine.model.compute_logits = fail_if_batched
    results = llm.generate_batch([[1], [2]], max_tokens=1)
    assert [result.tokens for result in results] == [result.tokens for result in expected]
    assert [record.exc_info[0] for record in caplog.records] == [IndexError]


def test_result_raises_if_no_output_can_arrive(llm):
    request = llm.request([1], max_tokens=2)
    with pytest.raises(ValueError, match="not submitted"):
        next(SynchronizedEngine(llm.engine).iterate_chunks(request))
    llm.engine.submit(request)
    assert len(llm.result(request).tokens) == 2
    with pytest.raises(ValueError, match="already been read"):
        llm.result(request)


def test_weights_exceeding_the_cgroup_limit_raise_memory_error(tmp_path, monkeypatch):
    model = model_factories.create_random_model()
    directory = model_factories.save_model(model, tmp_path / "model")
    matrix_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.ndim == 2)
    monkeypatch.setattr(memory, "_read_cgroup_headrooms", lambda: [matrix_bytes - 1])
    with pytest.raises(MemoryError, match=r"doesn't fit in the host's memory; .*int8"):
        model_factories.load_llm(directory)
    assert model_factories.load_llm(directory, weights="int8").generate([1], max_tokens=2).tokens
