"""Splits a fused matrix whose parts can't share a kernel, such as Q4_K beside Q6_K."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from forerun.backends.base import Linear, Tensor
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.weights import PackedLinear
from forerun.backends.error_feedback import CovarianceProfile
from forerun.backends.quantization import QuantizedTensor


@dataclass(frozen=True)
class SegmentedLinear:
    """Matrices over one input, whose outputs are concatenated."""

    segments: tuple[PackedLinear, ...]
    input_orders: tuple[np.ndarray | None, ...]  # see `QuantizedTensor.input_order`

    @property
    def output_count(self) -> int:
        return sum(segment.output_count for segment in self.segments)


def pack_segments(
    linear: Linear, pack_linear: Callable[[Linear], PackedLinear]
) -> PackedLinear | SegmentedLinear:
    linears, input_orders = zip(*split_linear(linear), strict=True)
    if len(linears) == 1 and input_orders[0] is None:
        return pack_linear(linears[0])
    return SegmentedLinear(tuple(map(pack_linear, linears)), input_orders)


def split_linear(linear: Linear) -> Iterator[tuple[Linear, np.ndarray | None]]:
    """Yield each segment, and the order in which it takes the inputs.

    A segment writes whole groups of outputs, so the next can only start at a multiple of that.
    """
    first_index = output_count = 0
    for end_index, part in enumerate(linear.parts, 1):
        output_count += len(part)
        if end_index == len(linear.parts) or (
            not linear.gated
            and output_count % QUANTIZATION_GROUP_SIZE == 0
            and _get_kernel_key(linear, end_index - 1) != _get_kernel_key(linear, end_index)
        ):
            parts = linear.parts[first_index:end_index]
            input_order = None
            if len(set(map(_get_order_key, parts))) == 1 and _get_order_key(part):
                input_order = part.input_order
                parts = [replace(entry, input_order=None) for entry in parts]
            biases = linear.biases and linear.biases[first_index:end_index]
            sensitive = _is_sensitive(linear, first_index)
            yield replace(linear, parts=parts, biases=biases, sensitive=sensitive), input_order
            first_index = end_index


def _get_kernel_key(linear: Linear, part_index: int) -> Hashable:
    part = linear.parts[part_index]
    if isinstance(part, QuantizedTensor):
        return part.format, _get_order_key(part)
    return _is_sensitive(linear, part_index)


def _is_sensitive(linear: Linear, part_index: int) -> bool:
    profile = linear.profile
    is_selected = isinstance(profile, CovarianceProfile) and part_index in profile.sensitive_parts
    return linear.sensitive or is_selected


def _get_order_key(part: Tensor) -> bytes | None:
    has_order = isinstance(part, QuantizedTensor) and part.input_order is not None
    return part.input_order.tobytes() if has_order else None
