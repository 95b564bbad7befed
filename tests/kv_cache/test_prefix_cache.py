"""Prefix reuse over real storage, where each slot holds a checksum of its prefix, and no model."""

import itertools
import random
from unittest.mock import Mock

import pytest
from cache_checks import interrupt_at_each_line

from forerun.backends.cpu.kv_cache import CpuKVStorage
from forerun.backends.paged_storage import PAGE_SIZE, WINDOW_MARGIN
from forerun.backends.state import KVCacheSpec, StateLayout
from forerun.kv_cache import prefix_index
from forerun.kv_cache.manager import KVCacheManager
from forerun.kv_cache.prefix_cache import PrefixCache

PAGE_BYTES = 2 * PAGE_SIZE * 16 * 4


def create_prefix_cache(windows=(None,), long_rope_threshold=None):
    layout = StateLayout([KVCacheSpec(1, 16, window) for window in windows])
    storage = layout.create_storage(lambda group: CpuKVStorage(group, "float32"))
    return PrefixCache(KVCacheManager(storage, long_rope_threshold))


def compute_checksums(token_ids):
    return list(itertools.accumulate(token_ids, lambda total, token: (31 * total + token) % 65521))


def prefill(cache, token_ids, chunk_size=50):
    """Each chunk follows a rejected draft token, unless it starts the sequence."""
    checksums = compute_checksums(token_ids)
    while tokens := token_ids[len(cache) : -1][:chunk_size]:
        start = len(cache)
        values = checksums[start : start + len(tokens)]
        parents = None
        if start and chunk_size % 2:
            parents = [start - 1, start - 1, *range(start + 1, start + len(tokens))]
            tokens = [9, *tokens]
            values = [0, *values]
        metadata = cache.allocate_slots(tokens, parents)
        for state in cache.storage.states:
            for slot, value in enumerate(values, start):
                state._get_slot_views(slot)[0][...] = value
        cache.mark_computed(metadata)
        cache.commit_accepted_tokens(token_ids)


def check_contents(cache):
    checksums = compute_checksums(cache.tokens)
    for state in cache.storage.states:
        for slot in range(max(len(cache) + 1 - (state.window or 10**9), 0), len(cache)):
            assert state._get_slot_views(slot)[0][0, 0] == checksums[slot]


def run_sequence(prefix_cache, prompt, completion=(), owner=""):
    """Return the number of cached tokens."""
    with prefix_cache.match_prefix(prompt, owner) as cache:
        cached_count = len(cache)
        prefill(cache, [*prompt, *completion])
        check_contents(cache)
        prefix_cache.insert_sequence(cache)
    return cached_count


def count_matches(first, second):
    return len(list(itertools.takewhile(bool, map(int.__eq__, first, second))))


def create_tokens(length, seed=0):
    return random.Random(seed).choices(range(3), k=length)


@pytest.mark.parametrize("windows", [(None,), (5,), (None, 70)])
@pytest.mark.parametrize("seed", range(3))
def test_match_is_the_longest_restorable_prefix(windows, seed):
    rng = random.Random(seed)
    prefix_cache = create_prefix_cache(windows)
    prefix_cache.budget = rng.choice([6, 1000]) * PAGE_BYTES
    history = [[]]
    running = []
    for _ in range(60):
        base = rng.choice(history)
        length = rng.choice([len(base), rng.randint(0, len(base)), len(base) // 64 * 64])
        prompt = base[:length] + create_tokens(rng.choice([1, 2, 30, 140]), rng.random())
        owner = rng.choice("aab")
        expected_length = max(
            (
                other.get_restorable_length(count_matches(other.tokens, prompt[:-1]))
                for other in [*prefix_cache._entries, *running]
                if other.owner == owner
            ),
            default=0,
        )
        cache = prefix_cache.match_prefix(prompt, owner, running)
        assert cache.tokens == prompt[:expected_length]
        history.append(prompt + create_tokens(rng.randrange(40), rng.random()))
        prefill(cache, history[-1], rng.randint(20, 90))
        running.append(cache)
        if len(running) > 2:
            with running.pop(rng.randrange(3)) as finished_cache:
                check_contents(finished_cache)
                prefix_cache.insert_sequence(finished_cache)
    for cache in [*running, *prefix_cache._entries]:
        check_contents(cache)
    for cache in running:
        cache.release()
    assert prefix_cache.manager.active_bytes == 0
    prefix_cache.evict_entries(-1)
    assert not any(pool.tables for pool in prefix_cache.manager.pools)
    assert not any(vars(prefix_cache._index).values())


def test_lookup_compares_a_constant_number_of_entries(monkeypatch):
    prefix_cache = create_prefix_cache()
    prompts = [[*create_tokens(70), index, 1, 1] for index in range(200)]
    for prompt in prompts:
        run_sequence(prefix_cache, prompt)
    comparisons = []
    count_common_prefix = prefix_index.count_common_prefix
    monkeypatch.setattr(
        prefix_index,
        "count_common_prefix",
        lambda *arguments: comparisons.append(None) or count_common_prefix(*arguments),
    )
    assert len(prefix_cache.match_prefix([*prompts[77], 5])) == 72
    assert len(comparisons) <= 4


def test_running_caches_that_cannot_extend_the_match_are_not_scanned(monkeypatch):
    prefix_cache = create_prefix_cache()
    running = [prefix_cache.manager.create_cache() for _ in range(8)]
    prompts = [[*create_tokens(100), *[index] * 5] for index in range(8)]
    for cache, prompt in zip(running, prompts, strict=True):
        prefill(cache, prompt)
    count_common_prefix = Mock(wraps=prefix_index.count_common_prefix)
    monkeypatch.setattr("forerun.kv_cache.prefix_cache.count_common_prefix", count_common_prefix)
    with prefix_cache.match_prefix(prompts[5], running=running) as cache:
        assert len(cache) == 104
    assert count_common_prefix.call_count == 2
    for cache in running:
        cache.release()


def test_shared_blocks_count_once_and_eviction_is_least_recently_used_first():
    prefix_cache = create_prefix_cache()
    prefix_cache.budget = 5 * PAGE_BYTES
    prompts = [[*create_tokens(128), *[index] * 10] for index in range(4)]
    for prompt in prompts[:3]:
        run_sequence(prefix_cache, prompt)
    assert prefix_cache.nbytes == 5 * PAGE_BYTES
    prefix_cache.match_prefix(prompts[0]).release()
    run_sequence(prefix_cache, prompts[3])
    assert sorted(entry.tokens[-1] for entry in prefix_cache._entries) == [0, 2, 3]


def test_fork_copies_its_last_page_only_when_it_writes():
    manager = create_prefix_cache().manager
    token_ids = create_tokens(101)
    origin = manager.create_cache()
    prefill(origin, token_ids)
    fork = origin.fork(90)
    assert manager.active_bytes == 2 * PAGE_BYTES
    prefill(fork, [*token_ids[:90], 7, 7])
    assert manager.active_bytes == 3 * PAGE_BYTES
    check_contents(origin)
    check_contents(fork)


def test_windowed_layer_holds_its_window_and_can_roll_back_within_the_margin():
    manager = create_prefix_cache([100]).manager
    token_ids = create_tokens(1000)
    cache = manager.create_cache()
    for length in range(10, 1000, 37):
        prefill(cache, token_ids[:length])
        assert manager.active_bytes <= 5 * PAGE_BYTES
        shorter_length = max(len(cache) - WINDOW_MARGIN, 0)
        with cache.fork(shorter_length) as fork:
            assert len(fork) == shorter_length
            check_contents(fork)
    cache.truncate(500)
    assert (len(cache), manager.active_bytes) == (0, 0)


def test_third_prompt_with_one_system_prompt_restores_a_snapshot():
    prefix_cache = create_prefix_cache([5])
    prompts = [create_tokens(256) + [index] * 300 for index in range(3, 6)]
    assert [run_sequence(prefix_cache, prompt) for prompt in prompts] == [0, 0, 256]


def test_last_sequence_and_its_snapshots_outlive_a_zero_budget():
    prefix_cache = create_prefix_cache([None, 5])
    prefix_cache.budget = 0
    prompt = create_tokens(300)
    run_sequence(prefix_cache, prompt, create_tokens(300, seed=1))
    assert run_sequence(prefix_cache, prompt[:-4] + [7] * 50) == 296


def test_no_prefix_is_shared_across_the_long_rope_threshold():
    prefix_cache = create_prefix_cache(long_rope_threshold=100)
    token_ids = create_tokens(150)
    lengths = [90, 101, 100, 150]
    assert [run_sequence(prefix_cache, token_ids[:n]) for n in lengths] == [0, 0, 89, 100]
    cache = prefix_cache.match_prefix(token_ids[:100])
    with pytest.raises(ValueError, match="long_rope_threshold=100"):
        cache.allocate_slots([1, 2])
    cache.commit_accepted_tokens(token_ids[:101])
    assert (len(cache), cache.uses_long_rope) == (0, True)


def test_memory_is_recovered_after_an_interrupt_at_any_line():
    prefix_cache = create_prefix_cache([None, 2])
    prefix_cache.budget = 8 * PAGE_BYTES
    manager = prefix_cache.manager
    rng = random.Random(0)

    def run_two_turns():
        prompt = create_tokens(100) + create_tokens(50, rng.random())
        run_sequence(prefix_cache, prompt)
        run_sequence(prefix_cache, [*prompt, 1, 2])

    for _ in interrupt_at_each_line(run_two_turns, ("forerun.kv_cache", "forerun.backends")):
        manager.release_orphans([])
        assert manager.active_bytes == 0
        run_sequence(prefix_cache, create_tokens(120))
    prefix_cache.clear()
    assert not any(pool.tables or pool.evictable_bytes for pool in manager.pools)
