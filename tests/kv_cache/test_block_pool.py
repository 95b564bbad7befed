"""The pool's counts against a recount of its tables."""

import random

import numpy as np
import pytest

from forerun.backends.block_pool import NO_BLOCK, BlockPool, BlockTable


def create_pool(block_bytes):
    return BlockPool(lambda: np.zeros(1, np.uint8), block_bytes)


@pytest.mark.parametrize("seed", range(5))
def test_counts_match_the_tables_after_random_operations(seed):
    rng = random.Random(seed)
    pool = create_pool(10)
    tables = [BlockTable() for _ in range(6)]
    for _ in range(400):
        table, other = rng.sample(tables, 2)
        index = rng.randint(0, len(table.block_ids))
        match rng.randrange(7):
            case 0:
                pool.release_table(table)
            case 1:
                pool.mark_evictable(table)
            case 2:
                pool.assign_blocks(table, index, other.block_ids[:3])
            case 3:
                pool.assign_blocks(table, index, [NO_BLOCK])
            case _:
                block_id = pool.find_free_block()
                assert not any(block_id in other.block_ids for other in tables)
                pool.assign_blocks(table, index, [block_id])
        references = [i for table in tables for i in table.block_ids if i != NO_BLOCK]
        active_ids = {i for table in tables if not table.is_evictable for i in table.block_ids}
        active_ids.discard(NO_BLOCK)
        assert pool.active_bytes == 10 * len(active_ids)
        assert pool.evictable_bytes == 10 * len(set(references) - active_ids)
        assert all(pool.is_shared(i) == (references.count(i) > 1) for i in references)
        assert set(references) <= pool.blocks.keys()


def test_free_blocks_are_recycled_up_to_a_limit():
    pool = create_pool(8 << 20)
    table = BlockTable()
    for index in range(20):
        pool.assign_blocks(table, index, [pool.find_free_block()])
    block_ids = list(table.block_ids)
    pool.release_table(table)
    assert len(pool.blocks) == 4
    assert pool.find_free_block() in block_ids


def test_dropping_a_table_frees_nothing():
    pool = create_pool(10)
    pool.assign_blocks(BlockTable(), 0, [pool.find_free_block()])
    assert pool.active_bytes == 10
