"""Kernels that assign rows to experts, and that sum the experts' outputs for each row.

A choice is one of a row's selected experts: choice = row * active_count + rank. Sorting the
choices by expert gives each a slot, so that an expert's rows occupy consecutive slots.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.cpu.builder import F32, I32, I64, Builder, Value
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import exp

COMBINE_COLUMNS_PER_ITEM = 4 * QUANTIZATION_GROUP_SIZE
_MIN_FINITE = float(np.finfo(np.float32).min)


class RoutingFields(NamedTuple):
    row_count_address: Any
    expert_count: Any
    active_count: Any
    choice_experts: Any  # int64 [choices]
    choice_weights: Any  # float32 [choices]
    choice_slots: Any  # int64 [choices]
    first_slots: Any  # int64 [experts]
    row_counts: Any  # int64 [experts]
    selected_experts: Any  # int64: those with at least one row, ascending


class SelectFields(NamedTuple):
    routing: Any  # address of `RoutingFields`
    logits: Any  # float32 [rows, lane_count]
    renormalizes: Any
    scales: Any  # float32 [lane_count]


def select_experts(builder: Builder, isa: Isa, lane_count: int) -> None:
    """A work item is a row. `lane_count` is the padded expert count.

    The selected experts are distinct and in range for any logits, including NaN.
    """
    op = builder.load_fields(builder.parameters[0], SelectFields)
    routing = builder.load_fields(op.routing, RoutingFields)
    row = builder.parameters[1]
    logits = (op.logits.to_pointer(F32) + row * lane_count).load(lane_count)
    indices = builder.constant(range(lane_count), I32)
    is_expert = indices < routing.expert_count.to(I32)
    # A key of -inf marks the padding and the experts already selected. NaN sorts first.
    keys = logits.equals(logits).select(logits.max(_MIN_FINITE), math.inf)
    keys = is_expert.select(keys, -math.inf)
    remaining_keys = builder.create_variable(keys)
    choices = routing.choice_experts.to_pointer(I64) + row * routing.active_count
    for rank in builder.range(0, routing.active_count):
        is_maximum = remaining_keys.value.equals(remaining_keys.value.reduce(Value.max))
        expert = is_maximum.select(indices, lane_count).reduce(Value.min)
        choices[rank] = expert.to(I64)
        remaining_keys.value = indices.not_equals(expert).select(remaining_keys.value, -math.inf)

    is_summed = is_expert & (remaining_keys.value.equals(-math.inf) | op.renormalizes.equals(0))
    exponentials = is_summed.select(exp(logits - keys.reduce(Value.max)), 0.0)
    weights = builder.allocate_array(F32, lane_count)
    weights[0] = exponentials / exponentials.sum() * op.scales.to_pointer(F32).load(lane_count)
    choice_weights = routing.choice_weights.to_pointer(F32) + row * routing.active_count
    for rank in builder.range(0, routing.active_count):
        choice_weights[rank] = weights[choices[rank]]


class SortFields(NamedTuple):
    routing: Any
    up_items_per_expert: Any
    down_items_per_expert: Any
    # Addresses of the item counts of later ops.
    choice_count: Any
    up_item_count: Any
    down_item_count: Any


def sort_choices(builder: Builder, isa: Isa) -> None:
    """A counting sort, as a single work item."""
    op = builder.load_fields(builder.parameters[0], SortFields)
    routing = builder.load_fields(op.routing, RoutingFields)
    choice_count = routing.row_count_address.to_pointer(I64)[0] * routing.active_count
    choice_experts = routing.choice_experts.to_pointer(I64)
    choice_slots = routing.choice_slots.to_pointer(I64)
    first_slots = routing.first_slots.to_pointer(I64)
    row_counts = routing.row_counts.to_pointer(I64)
    for expert in builder.range(0, routing.expert_count):
        row_counts[expert] = 0
    for choice in builder.range(0, choice_count):
        choice_slots[choice] = row_counts[choice_experts[choice]]
        row_counts[choice_experts[choice]] += 1

    slot_count = builder.create_variable(0)
    selected_count = builder.create_variable(0)
    for expert in builder.range(0, routing.expert_count):
        first_slots[expert] = slot_count.value
        slot_count.value += row_counts[expert]
        routing.selected_experts.to_pointer(I64)[selected_count.value] = expert
        selected_count.value += row_counts[expert].min(1)
    for choice in builder.range(0, choice_count):
        choice_slots[choice] += first_slots[choice_experts[choice]]

    op.choice_count.to_pointer(I64)[0] = choice_count
    op.up_item_count.to_pointer(I64)[0] = selected_count.value * op.up_items_per_expert
    op.down_item_count.to_pointer(I64)[0] = selected_count.value * op.down_items_per_expert


class CombineFields(NamedTuple):
    routing: Any
    expert_outputs: Any  # float32 [slots, stride]
    scale: Any  # address of a float32
    residual: Any  # shaped like `output`, or 0
    output: Any  # float32 [rows, stride]
    stride: Any


def combine_outputs(builder: Builder, isa: Isa) -> None:
    """A work item is COMBINE_COLUMNS_PER_ITEM columns of every row.

    A row's terms are summed in rank order, which no other row affects.
    """
    op = builder.load_fields(builder.parameters[0], CombineFields)
    routing = builder.load_fields(op.routing, RoutingFields)
    first_column = builder.parameters[1] * COMBINE_COLUMNS_PER_ITEM
    end_column = (first_column + COMBINE_COLUMNS_PER_ITEM).min(op.stride)
    lane_count = QUANTIZATION_GROUP_SIZE
    for row in builder.range(0, routing.row_count_address.to_pointer(I64)[0]):
        first_choice = row * routing.active_count
        for column in builder.range(first_column, end_column, lane_count):
            total = builder.create_variable(builder.zeros(lane_count))
            for choice in builder.range(first_choice, first_choice + routing.active_count):
                slot = routing.choice_slots.to_pointer(I64)[choice]
                term = op.expert_outputs.to_pointer(F32) + (slot * op.stride + column)
                weight = routing.choice_weights.to_pointer(F32)[choice]
                total.value = term.load(lane_count).fma(weight, total.value)
            total.value *= op.scale.to_pointer(F32)[0]
            offset = row * op.stride + column
            with builder.if_then(op.residual.not_equals(0)):
                total.value += (op.residual.to_pointer(F32) + offset).load(lane_count)
            op.output.to_pointer(F32)[offset] = total.value
