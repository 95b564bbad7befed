"""The dispatch loop with item counts that are known only during a pass."""

import numpy as np
import pytest

from forerun.backends.cpu.builder import I64
from forerun.backends.cpu.compiler import get_kernel_address
from forerun.backends.cpu.isa import ISAS
from forerun.backends.cpu.pool import OpTable, get_shared_pool


def count_item(builder, isa):
    builder.parameters[0].to_pointer(I64)[0].to_pointer(I64).fetch_add(1)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("item_counts", [[0], [0, 0, 5], [2, 0, 0, 7, 0]])
def test_ops_without_items_are_skipped(item_counts, thread_count):
    counters = np.zeros((len(item_counts), 1), np.int64)
    table = OpTable()
    for item_count, counter in zip(item_counts, counters, strict=True):
        table.add(get_kernel_address(count_item, ISAS["generic"]), item_count, [counter])
    get_shared_pool(thread_count).run(table)
    assert counters.ravel().tolist() == item_counts
