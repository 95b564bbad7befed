"""The native work-stealing loop that executes a table of ops.

An op is a kernel and a number of work items. Each thread has a cursor over its own partition of
the current op's items, so it streams adjacent weights, and steals from one other partition at a
time once its own is empty. The thread that completes an op's last item distributes the next op. A
thread is waited for only while it holds an item, so CPU contention slows a pass but cannot stall
it, and the calling thread can complete a pass alone.
"""

from forerun.backends.cpu.builder import I32, I64, VOID, Builder, Pointer, Value, Variable
from forerun.backends.cpu.isa import Isa, get_host_machine

# An op is OP_WORDS int64s: the kernel's address, the address of its item count, then its fields.
OP_WORDS = 24
# Shared state is int64s in 128-byte lines: threads never write to one line at the same time.
LINE_WORDS = 16
THREAD_COUNT_OFFSET = 0
TABLE_OFFSET = 1
END_OP_OFFSET = 2
IS_RUNNING_OFFSET = LINE_WORDS
COMPLETED_COUNT_OFFSET = 2 * LINE_WORDS
CURSORS_OFFSET = 3 * LINE_WORDS
# A cursor is one word, so a single atomic add both claims items and identifies their op:
# op << 48 | end << 24 | next.
MAX_OPS = 1 << 15
MAX_ITEMS = 1 << 23
_ITEM_MASK = (1 << 24) - 1
_YIELD_SPIN_LIMIT = 400  # Spin iterations before a thread starts calling sched_yield.
_BATCH_DIVISOR = 3  # A claim takes this fraction of a partition's remaining items.
_STEAL_INTERVAL = 32  # Spin iterations between reads of another thread's cursor.
IDLE_SPIN_LIMIT = 12_000  # Spin iterations (a few ms) before a worker thread blocks.


def run_dispatch_loop(builder: Builder, isa: Isa) -> None:
    """kernel(state, thread_index, first_op). Thread 0 starts the run and returns at its end."""
    address, thread_index, first_op = builder.parameters
    state = address.to_pointer(I64)
    is_caller = thread_index.equals(0)
    with builder.if_then(is_caller):
        (state + IS_RUNNING_OFFSET).store_release(1)
        _distribute_items(builder, state, first_op)

    idle_count = builder.create_variable(0)
    victim_offset = builder.create_variable(1)
    with builder.while_loop(
        lambda: is_caller.select(
            (state + IS_RUNNING_OFFSET).load_acquire().not_equals(0),
            idle_count.value < IDLE_SPIN_LIMIT,
        )
    ):
        completed_count, op_index = _run_available_items(
            builder, state, thread_index, victim_offset, idle_count.value
        )
        idle_count.value = (completed_count > 0).select(builder.to_value(0), idle_count.value + 1)
        with builder.if_then(completed_count > 0):
            item_count = _load_item_count(state, op_index)
            previous_count = (state + COMPLETED_COUNT_OFFSET).fetch_add(completed_count)
            with builder.if_then((previous_count + completed_count).equals(item_count)):
                (state + COMPLETED_COUNT_OFFSET).store_release(0)
                _distribute_items(builder, state, op_index + 1)
        with builder.if_then(completed_count.equals(0)):
            if get_host_machine() == "x86_64" and isa.machine != "aarch64":
                builder.call("llvm.x86.sse2.pause", VOID)
            with builder.if_then(idle_count.value > _YIELD_SPIN_LIMIT):
                builder.call("sched_yield", I32)


def _run_available_items(
    builder: Builder,
    state: Pointer,
    thread_index: Value,
    victim_offset: Variable,
    idle_count: Value,
) -> tuple[Value, Value]:
    """Run the items of this thread and then of one victim. Returns their count and op's index.

    They all belong to one op, which cannot complete until this thread has reported them. Victims
    take turns: if every thread scanned all cursors, an op's traffic would be quadratic in threads.
    """
    thread_count = state[THREAD_COUNT_OFFSET]
    completed_count = builder.create_variable(0)
    op_index = builder.create_variable(0)
    # Idle threads mostly poll their own cursor, which causes no cache-line contention.
    should_steal = (idle_count % _STEAL_INTERVAL).equals(0)
    turn = builder.create_variable(0)
    with builder.while_loop(
        lambda: turn.value <= (should_steal | (completed_count.value > 0)).zero_extend(I64)
    ):
        owner = (thread_index + turn.value * victim_offset.value) % thread_count
        cursor = state + CURSORS_OFFSET + owner * LINE_WORDS
        _drain_cursor(builder, state, cursor, thread_index, completed_count, op_index)
        with builder.if_then(turn.value > 0):
            victim_offset.value = victim_offset.value % (thread_count - 1).max(1) + 1
        turn.value += 1
    return completed_count.value, op_index.value


def _drain_cursor(
    builder: Builder,
    state: Pointer,
    cursor: Pointer,
    thread_index: Value,
    completed_count: Variable,
    op_index: Variable,
) -> None:
    """Claim items in shrinking batches, since an atomic add stalls the stream of weights."""
    remaining_count = builder.create_variable(_count_remaining_items(cursor.load_acquire()))
    with builder.while_loop(lambda: remaining_count.value > 0):
        batch_size = (remaining_count.value + (_BATCH_DIVISOR - 1)) // _BATCH_DIVISOR
        claim = cursor.fetch_add(batch_size)
        claimed_count = _count_remaining_items(claim).min(batch_size)
        for offset in builder.range(0, claimed_count):
            op_index.value = claim >> 48
            record = _get_op_record(state, op_index.value)
            item = (claim & _ITEM_MASK) + offset
            builder.call_address(record[0], (record + 2).to_address(), item, thread_index)
            completed_count.value += 1
        remaining_count.value = _count_remaining_items(cursor.load_acquire())


def _distribute_items(builder: Builder, state: Pointer, first_op: Value) -> None:
    """Partition the items of the next op that has any among the threads, or end the run."""
    end_op = state[END_OP_OFFSET]
    op_index = _skip_empty_ops(builder, state, first_op, end_op)
    with builder.if_then(op_index < end_op):
        item_count = _load_item_count(state, op_index)
        partition_count = state[THREAD_COUNT_OFFSET].min(item_count)
        # Only nonempty partitions are written, so the op cannot complete before the last write.
        for thread in builder.range(0, partition_count):
            start = item_count * thread // partition_count
            stop = item_count * (thread + 1) // partition_count
            (state + CURSORS_OFFSET + thread * LINE_WORDS).store_release(
                op_index << 48 | stop << 24 | start
            )
    with builder.if_then(op_index >= end_op):
        (state + IS_RUNNING_OFFSET).store_release(0)


def _skip_empty_ops(builder: Builder, state: Pointer, first_op: Value, end_op: Value) -> Value:
    """An op without items has no thread to complete it."""
    op_index = builder.create_variable(first_op)
    search_end = builder.create_variable(end_op)
    with builder.while_loop(lambda: op_index.value < search_end.value):
        is_empty = _load_item_count(state, op_index.value).equals(0)
        search_end.value = is_empty.select(end_op, 0)
        op_index.value += is_empty.zero_extend(I64)
    return op_index.value


def _count_remaining_items(cursor: Value) -> Value:
    """Negative once more than all items have been claimed."""
    return (cursor >> 24 & _ITEM_MASK) - (cursor & _ITEM_MASK)


def _get_op_record(state: Pointer, op_index: Value) -> Pointer:
    return state[TABLE_OFFSET].to_pointer(I64) + op_index * OP_WORDS


def _load_item_count(state: Pointer, op_index: Value) -> Value:
    return _get_op_record(state, op_index)[1].to_pointer(I64)[0]
