"""Packs matrices for the matmul kernel.

A weight is [panel of 64 outputs][tile of inputs][output][word], so a program reads one contiguous
range. A tile of floats has 64 inputs. A tile of codes has 128, in 16-bit words: bit field f of
word w holds input f * word_count + w. Each quantization term is [panel][index][output].
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import functional

from forerun.backends.base import Linear
from forerun.backends.cpu.segments import split_linear
from forerun.backends.cuda.kernels import linear as kernels
from forerun.backends.cuda.kernels.dequantization import PANEL_SIZE, QUANTIZED_TILE_SIZE
from forerun.backends.cuda.kernels.rowwise import MAX_SPLITS
from forerun.backends.cuda.matrices import CodeFormat, DeviceMatrix, Terms, load_matrix

_PANEL_SIZE: int = PANEL_SIZE.value
_TILE_SIZE = QUANTIZED_TILE_SIZE.value
_OUTPUT_ALIGNMENT = 256  # the widest tile of outputs
_MIN_SPLIT_SIZE = 256
_TARGET_PROGRAM_COUNT = 256  # enough loads in flight to saturate an H100's memory


@dataclass(frozen=True, eq=False)
class PackedLinear:
    """See `DeviceMatrix`."""

    weight: torch.Tensor
    code_format: CodeFormat | None
    terms: Terms
    bias: torch.Tensor | None  # in the order of the weight's outputs
    input_transform: torch.Tensor | None
    input_size: int
    padded_input_size: int
    output_size: int  # after gating
    activation: str | None
    gated: bool

    @property
    def bits(self) -> int:
        return self.code_format.bits if self.code_format else 8 * self.weight.itemsize

    @property
    def padded_output_size(self) -> int:
        return len(self.weight) * _PANEL_SIZE

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + sum(term.nbytes for term in self.terms if term is not None)


@dataclass(frozen=True, eq=False)
class DeviceLinear:
    """A `Linear`, with a segment for each run of parts that one kernel can multiply."""

    segments: Sequence[PackedLinear]
    input_orders: Sequence[torch.Tensor | None]  # see `QuantizedTensor.input_order`

    @property
    def output_size(self) -> int:
        return sum(segment.output_size for segment in self.segments)

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    @cached_property
    def split_count(self) -> int:
        return max(map(_choose_split_count, self.segments))


def load_linear(
    linear: Linear, weight_format: str, dtype: torch.dtype, device: torch.device
) -> DeviceLinear:
    segments = []
    input_orders = []
    for segment, order in split_linear(linear):
        segments.append(pack_linear(segment, load_matrix(segment, weight_format, dtype, device)))
        input_orders.append(None if order is None else torch.tensor(order, device=device))
    return DeviceLinear(segments, input_orders)


def pack_linear(linear: Linear, matrix: DeviceMatrix) -> PackedLinear:
    """`matrix` holds the values of `linear`."""
    output_size, input_size = matrix.values.shape
    padded_input_size = input_size + -input_size % _TILE_SIZE

    def arrange_panels(rows: torch.Tensor, column_count: int, tile_size: int) -> torch.Tensor:
        rows = functional.pad(rows, (0, column_count - rows.shape[1]))
        tiles = _order_outputs(rows, linear.gated).unflatten(1, (-1, tile_size))
        return torch.unflatten(tiles, 0, (-1, _PANEL_SIZE)).transpose(1, 2).contiguous()

    terms = matrix.terms
    if code_format := matrix.code_format:
        codes = arrange_panels(matrix.values, padded_input_size, _TILE_SIZE)
        weight = _pack_words(codes, code_format.bits)
        spans = code_format.scale_span, code_format.group_size
        terms = Terms(
            *(
                None if term is None else arrange_panels(term, padded_input_size // span, 1)
                for term, span in zip(terms, spans * 2, strict=True)
            )
        )
    else:
        weight = arrange_panels(matrix.values, padded_input_size, 64)
    bias = None if matrix.bias is None else arrange_panels(matrix.bias[:, None], 1, 1).flatten()
    return PackedLinear(
        weight=weight,
        code_format=code_format,
        terms=terms,
        bias=bias,
        input_transform=matrix.input_transform,
        input_size=input_size,
        padded_input_size=padded_input_size,
        output_size=output_size // 2 if linear.gated else output_size,
        activation=linear.activation,
        gated=linear.gated,
    )


def stack_linears(linears: Sequence[PackedLinear]) -> PackedLinear:
    """One weight with the padded outputs of each of `linears`, which have one shape and format."""

    def concatenate(tensors: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        return None if tensors[0] is None else torch.cat(tensors)  # type: ignore[arg-type]

    return replace(
        linears[0],
        weight=torch.cat([linear.weight for linear in linears]),
        terms=Terms(*map(concatenate, zip(*(linear.terms for linear in linears), strict=True))),
        bias=concatenate([linear.bias for linear in linears]),
        input_transform=concatenate([linear.input_transform for linear in linears]),
    )


def _choose_split_count(linear: PackedLinear) -> int:
    """It fixes the order of a row's sum, so nothing but the weight's shape may decide it."""
    if linear.activation:  # It needs the whole sum.
        return 1
    input_size = linear.padded_input_size
    split_count = 1
    for candidate in range(2, MAX_SPLITS.value + 1):
        if split_count * len(linear.weight) >= _TARGET_PROGRAM_COUNT:
            break
        if input_size % (candidate * _TILE_SIZE) == 0 and input_size >= candidate * _MIN_SPLIT_SIZE:
            split_count = candidate
    return split_count


def _order_outputs(matrix: torch.Tensor, gated: bool) -> torch.Tensor:
    """Pad the outputs. A gate's outputs alternate with those that they multiply."""
    parts = matrix.unflatten(0, (1 + gated, -1))
    parts = functional.pad(parts, (0, 0, 0, -parts.shape[1] % (_OUTPUT_ALIGNMENT // len(parts))))
    blocks = torch.unflatten(parts, 1, (-1, kernels.GATE_INTERLEAVE.value))
    return blocks.transpose(0, 1).flatten(0, 2)


def _pack_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., 128] to int16 [..., 128 * bits / 16]."""
    fields = torch.unflatten(codes, -1, (16 // bits, -1))
    if bits == 4:
        fields = fields[..., 0::2, :] | fields[..., 1::2, :] << 4
    return fields.mT.contiguous().view(torch.int16).squeeze(-1)
