"""The tree attention kernel.

Scores are permuted from slot order to position order before any reduction across them, so a row's
result is bitwise independent of the slots of its ancestors. Each segment of SEGMENT_LENGTH
positions has its own softmax, and the partial results are merged in order, so it is also
independent of which threads compute the segments.
"""

import math
from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I32, I64, Builder, Pointer, Value, Variable
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.elementwise import apply_function
from forerun.backends.cpu.kernels.kv_cache import (
    AttentionFields,
    KVLayout,
    ProjectionFields,
    get_head_pointer,
    get_key_pointer,
    get_rope_entry,
    load_head,
)
from forerun.backends.cpu.kernels.numerics import exp
from forerun.backends.cpu.kernels.page_product import MAX_TILE_QUERIES, PageProduct, StridedRows
from forerun.backends.cpu.kernels.rows import BatchFields, RowFields, load_row
from forerun.backends.paged_storage import PAGE_SIZE

SEGMENT_LENGTH = 16 * PAGE_SIZE
# A partial result is a weighted sum of values, then the maximum score and the sum of weights.
PARTIAL_PADDING = 16
_MAX_SCORE, _WEIGHT_SUM = range(2)


class TileFields(NamedTuple):
    """The work items of one pass."""

    tile_count: Any
    tiles: Any  # address of each tile's first query and query count
    split_count: Any  # items that share the segments of one KV head and tile
    # Address of float32 [area, segment, query, partial result]. There is an area for each thread,
    # or for each KV head and tile if those are split.
    partials: Any
    area_size: Any
    arrival_counts: Any  # address of an int64 for each area, zero between ops


def attend(builder: Builder, isa: Isa, layout: KVLayout) -> None:
    """A work item is a KV head, a tile of one sequence's queries, and some of their segments."""
    tile = _QueryTile(builder, isa, layout)
    tile.gather_queries()
    first_segment = tile.min_position.value // SEGMENT_LENGTH + tile.split_index
    last_segment = tile.max_position.value // SEGMENT_LENGTH
    for segment in builder.range(first_segment, last_segment + 1, tile.work.split_count):
        tile.select_segment(segment)
        tile.compute_scores()
        for query_index in builder.range(0, tile.query_count):
            tile.apply_softmax(query_index)
        tile.accumulate_shared_values()
        for query_index in builder.range(0, tile.query_count):
            tile.accumulate_remaining_values(query_index)
    with builder.if_then(tile.register_arrival()):
        for query_index in builder.range(0, tile.query_count):
            tile.merge_segments(query_index)


class _QueryTile:
    def __init__(self, builder: Builder, isa: Isa, layout: KVLayout) -> None:
        self.builder = builder
        self.isa = isa
        self.layout = layout
        address, item, thread = builder.parameters
        self.op = op = builder.load_fields(address, AttentionFields)
        self.state = state = builder.load_fields(op.state, BatchFields)
        self.projection = builder.load_fields(op.queries, ProjectionFields)
        self.work = work = builder.load_fields(op.tiles, TileFields)
        self.split_index = item % work.split_count
        unsplit_item = item // work.split_count
        self.area_index = (work.split_count > 1).select(unsplit_item, thread)
        self.kv_head = unsplit_item // work.tile_count
        self.queries_per_kv_head = op.query_head_count // op.kv_head_count
        # A query's index is row * queries_per_kv_head + its index among its KV head's queries.
        entry = work.tiles.to_pointer(I64) + unsplit_item % work.tile_count * 2
        self.first_query = entry[0]
        self.query_count = entry[1]
        self.first_row = load_row(builder, state, self.first_query // self.queries_per_kv_head)

        # One extra cache line maps each query's scores to different cache sets.
        self.score_stride = 2 * state.slot_capacity + 16
        self.scores = state.scratch.to_pointer(F32) + thread * MAX_TILE_QUERIES * self.score_stride
        self.queries = builder.allocate_array(F32, MAX_TILE_QUERIES * layout.head_dim)
        self.partial_size = layout.padded_head_dim + PARTIAL_PADDING
        self.product = PageProduct(isa, layout, self.query_count)
        # Per query: the number of leading positions whose slot equals the position.
        self.prefix_lengths = builder.allocate_array(I64, MAX_TILE_QUERIES)
        # The first position that any query attends to.
        self.min_position = builder.create_variable(1 << 40)
        self.shared_length = builder.create_variable(1 << 40)  # the minimum of `prefix_lengths`
        self.max_position = builder.create_variable(0)
        self.max_slot = builder.create_variable(0)

    def gather_queries(self) -> None:
        builder = self.builder
        op = self.op
        for query_index in builder.range(0, self.query_count):
            row_index, head, row = self._locate_query(query_index)
            head_dim = self.layout.head_dim
            query = load_head(builder, op, self.projection, row_index, row, head, head_dim)
            scale = builder.create_variable(op.scalars.to_pointer(F32)[0])
            with builder.if_then(self.projection.rope_tables.not_equals(0)):
                scale.value *= get_rope_entry(self.projection, row)[self.projection.rotary_dim]
            self.queries[query_index * head_dim] = self.layout.rotate(query * scale.value)
            last_row = self._find_last_visible_row(row)
            self.prefix_lengths[query_index] = self._trace_ancestors(
                last_row, self._get_path_pointer(query_index)
            )
            self.min_position.value = self.min_position.value.min(self._compute_window_start(row))
            self.shared_length.value = self.shared_length.value.min(
                self.prefix_lengths[query_index]
            )
            self.max_position.value = self.max_position.value.max(last_row.position)
            self.max_slot.value = self.max_slot.value.max(last_row.slot)

    def select_segment(self, segment: Value) -> None:
        self.segment = segment
        self.start_position = self.min_position.value.max(segment * SEGMENT_LENGTH)
        self.end_position = (segment + 1) * SEGMENT_LENGTH
        self.shared_end = self.shared_length.value.min(self.end_position)
        # A tree node's slot may lie in a later segment than its position.
        has_tree_nodes = self.shared_end < self.end_position
        last_slot = has_tree_nodes.select(self.max_slot.value, self.end_position - 1)
        self.first_page = self.start_position // PAGE_SIZE
        self.last_page = last_slot // PAGE_SIZE

    def compute_scores(self) -> None:
        """Score every query against every slot of the segment's pages."""
        builder = self.builder
        layout = self.layout
        lane_count = self.isa.lane_count
        for page in builder.range(self.first_page, self.last_page + 1):
            next_matrix_address = (page < self.last_page).select(
                self._get_key_pointer((page + 1).min(self.last_page)).to_address(),
                self._get_value_pointer(self.first_page).to_address(),
            )
            scores = StridedRows(self.scores + page * PAGE_SIZE, self.score_stride)
            for query_index in builder.range(0, self.query_count):
                scores.get_row(query_index)[0] = builder.zeros(PAGE_SIZE)
            keys = self._get_key_pointer(page)
            steps = builder.to_value(0), builder.to_value(layout.head_dim)
            queries = StridedRows(self.queries, layout.head_dim)
            self.product.accumulate(scores, queries, keys, PAGE_SIZE, steps, next_matrix_address)
            if layout.is_quantized:
                for query_index in builder.range(0, self.query_count):
                    for offset in range(0, PAGE_SIZE, lane_count):
                        target = scores.get_row(query_index) + offset
                        scales = (layout.get_scale_pointer(keys) + offset).load(lane_count)
                        target[0] = target.load(lane_count) * scales

    def apply_softmax(self, query_index: Value) -> None:
        """Convert a query's scores by slot to unnormalized weights by position, zero if masked.

        If the query attends to nothing in the segment, its partial result is never read.
        """
        builder = self.builder
        lane_count = 2 * self.isa.lane_count
        _, _, row = self._locate_query(query_index)
        scores = self.scores + query_index * self.score_stride
        start = self.start_position // lane_count * lane_count
        end = self._compute_segment_end(row)
        for position in builder.range(self.prefix_lengths[query_index].max(start), end):
            scores[position] = scores[self._get_path_pointer(query_index)[position].to(I64)]
        softcap = self.op.scalars.to_pointer(F32)[1]
        with builder.if_then(softcap > 0.0):
            for position in builder.range(start, end, lane_count):
                uncapped = (scores + position).load(lane_count)
                scores[position] = apply_function("tanh", uncapped / softcap) * softcap
        for position in builder.range(start, self._compute_window_start(row).min(end)):
            scores[position] = float("-inf")
        scores[end] = builder.constant([float("-inf")] * lane_count, F32)

        lane_maxima = builder.create_variable(builder.constant([float("-inf")] * lane_count, F32))
        for position in builder.range(start, end, lane_count):
            lane_maxima.value = lane_maxima.value.max((scores + position).load(lane_count))
        max_score = lane_maxima.value.reduce(Value.max)
        total = builder.create_variable(builder.zeros(lane_count))
        for position in builder.range(start, end, lane_count):
            weights = exp((scores + position).load(lane_count) - max_score)
            scores[position] = weights
            total.value += weights
        partial = self._get_partials(self.segment).get_row(query_index)
        partial[0] = builder.zeros(self.layout.padded_head_dim)
        partial[self.layout.padded_head_dim + _MAX_SCORE] = max_score
        partial[self.layout.padded_head_dim + _WEIGHT_SUM] = total.value.sum()

    def accumulate_shared_values(self) -> None:
        """Accumulate the positions that have the same slot for all of the tile's queries."""
        builder = self.builder
        layout = self.layout
        for page in builder.range(self.first_page, (self.shared_end + PAGE_SIZE - 1) // PAGE_SIZE):
            values = self._get_value_pointer(page)
            next_values = self._get_value_pointer((page + 1).min(self.last_page))
            first_step = (self.start_position - page * PAGE_SIZE).max(0)
            end_step = (self.shared_end - page * PAGE_SIZE).min(PAGE_SIZE)
            weights = StridedRows(self.scores + page * PAGE_SIZE, self.score_stride)
            if layout.is_quantized:
                # A copy, since the page's later positions may have other slots.
                scaled = StridedRows(
                    builder.allocate_array(F32, MAX_TILE_QUERIES * PAGE_SIZE), PAGE_SIZE
                )
                for query_index in builder.range(0, self.query_count):
                    scales = layout.get_scale_pointer(values).load(PAGE_SIZE)
                    unscaled = weights.get_row(query_index).load(PAGE_SIZE)
                    scaled.get_row(query_index)[0] = unscaled * scales
                weights = scaled
            self.product.accumulate(
                self._get_partials(self.segment),
                weights,
                values,
                layout.padded_head_dim,
                (first_step, end_step),
                next_values.to_address(),
            )

    def accumulate_remaining_values(self, query_index: Value) -> None:
        """Accumulate one query's other positions in the segment, in order."""
        builder = self.builder
        layout = self.layout
        _, _, row = self._locate_query(query_index)
        partial = self._get_partials(self.segment).get_row(query_index)
        total = builder.create_variable(partial.load(layout.head_dim))
        start = self.shared_end.max(self.start_position)
        for position in builder.range(start, self._compute_segment_end(row)):
            slot = (position < self.prefix_lengths[query_index]).select(
                position, self._get_path_pointer(query_index)[position].to(I64)
            )
            values = self._get_value_pointer(slot // PAGE_SIZE)
            weight = (self.scores + query_index * self.score_stride)[position]
            if layout.is_quantized:
                weight *= layout.get_scale_pointer(values)[slot % PAGE_SIZE]
            index = slot % PAGE_SIZE * layout.padded_head_dim
            value = layout.load_elements(values, index, layout.head_dim)
            total.value = value.fma(weight, total.value)
        partial[0] = total.value

    def register_arrival(self) -> Value:
        """Return whether this item is the last to finish of those that share the tile."""
        is_last: Variable = self.builder.create_variable(1)
        with self.builder.if_then(self.work.split_count > 1):
            counter = self.work.arrival_counts.to_pointer(I64) + self.area_index
            is_last.value = (
                (counter.fetch_add(1) + 1).equals(self.work.split_count).zero_extend(I64)
            )
            with self.builder.if_then(is_last.value.not_equals(0)):
                counter[0] = 0
        condition: Value = is_last.value.not_equals(0)
        return condition

    def merge_segments(self, query_index: Value) -> None:
        """Combine a query's partial results and its sink, and write its output."""
        builder = self.builder
        op = self.op
        layout = self.layout
        row_index, head, row = self._locate_query(query_index)
        first_segment = self._compute_window_start(row) // SEGMENT_LENGTH
        end_segment = self._find_last_visible_row(row).position // SEGMENT_LENGTH + 1
        sink = builder.create_variable(builder.constant(float("-inf"), F32))
        with builder.if_then(op.sinks.not_equals(0)):
            sink.value = op.sinks.to_pointer(F32)[head]
        max_score = builder.create_variable(sink.value)
        for segment in builder.range(first_segment, end_segment):
            partial = self._get_partials(segment).get_row(query_index)
            max_score.value = max_score.value.max(partial[layout.padded_head_dim + _MAX_SCORE])

        def compute_weight(score: Value) -> Value:
            return exp((score - max_score.value).splat(self.isa.lane_count))[0]

        total = builder.create_variable(builder.zeros(layout.head_dim))
        denominator = builder.create_variable(compute_weight(sink.value))
        for segment in builder.range(first_segment, end_segment):
            partial = self._get_partials(segment).get_row(query_index)
            weight = compute_weight(partial[layout.padded_head_dim + _MAX_SCORE])
            total.value = partial.load(layout.head_dim).fma(weight, total.value)
            denominator.value += weight * partial[layout.padded_head_dim + _WEIGHT_SUM]
        output = op.output.to_pointer(F32) + row_index * op.output_stride + head * layout.head_dim
        output[0] = layout.rotate(total.value / denominator.value)
        with builder.if_then(op.has_output_gate.not_equals(0)):
            gates = get_head_pointer(op, self.projection, row_index, head) + layout.head_dim
            lane_count = math.gcd(layout.head_dim, 16)
            for channel in builder.range(0, layout.head_dim, lane_count):
                gate = apply_function("sigmoid", (gates + channel).load(lane_count))
                output[channel] = (output + channel).load(lane_count) * gate

    def _get_partials(self, segment: Value) -> StridedRows:
        area = self.work.partials.to_pointer(F32) + self.area_index * self.work.area_size
        return StridedRows(
            area + segment * (MAX_TILE_QUERIES * self.partial_size), self.partial_size
        )

    def _compute_segment_end(self, row: RowFields) -> Value:
        end: Value = (self._find_last_visible_row(row).position + 1).min(self.end_position)
        return end

    def _trace_ancestors(self, row: RowFields, path: Pointer) -> Value:
        """Write to `path` the slots of `row` and its ancestors that differ from their positions.

        Returns the number of leading positions, for which slot and position are equal.
        """
        slot = self.builder.create_variable(row.slot)
        position = self.builder.create_variable(row.position)
        with self.builder.while_loop(lambda: slot.value.not_equals(position.value)):
            path[position.value] = slot.value.to(I32)
            slot.value = row.parent_slots.to_pointer(I32)[slot.value].to(I64)
            position.value -= 1
        return position.value + 1

    def _locate_query(self, query_index: Value) -> tuple[Value, Value, RowFields]:
        """A query's row index, query head and row fields."""
        row_index = (self.first_query + query_index) // self.queries_per_kv_head
        head = (
            self.kv_head * self.queries_per_kv_head
            + (self.first_query + query_index) % self.queries_per_kv_head
        )
        return row_index, head, load_row(self.builder, self.state, row_index)

    def _find_last_visible_row(self, row: RowFields) -> RowFields:
        is_causal = self.op.is_causal.not_equals(0)
        return row._replace(
            slot=is_causal.select(row.slot, row.last_slot),
            position=is_causal.select(row.position, row.last_slot),
        )

    def _compute_window_start(self, row: RowFields) -> Value:
        first: Value = (row.position + 1 - self.op.window).max(0)
        return first

    def _get_path_pointer(self, query_index: Value) -> Pointer:
        path: Pointer = (
            self.scores + query_index * self.score_stride + self.state.slot_capacity
        ).view(I32)
        return path

    def _get_key_pointer(self, page: Value) -> Pointer:
        return get_key_pointer(self.layout, self.op, self.first_row, self.kv_head, page)

    def _get_value_pointer(self, page: Value) -> Pointer:
        return self._get_key_pointer(page) + self.layout.head_page_bytes
