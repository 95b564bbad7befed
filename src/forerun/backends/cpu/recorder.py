"""Traces a model function once, recording its ops in a table instead of executing them."""

import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from forerun.backends.base import MAX_ROWS, Attention, Norm
from forerun.backends.cpu.attention import create_attention_fields
from forerun.backends.cpu.batch import BatchBuffers
from forerun.backends.cpu.compiler import get_kernel_address
from forerun.backends.cpu.experts import ExpertRecorder, PackedExperts
from forerun.backends.cpu.formats.base import GROUPS_PER_CHUNK, QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.formats.precision import pad_group_count
from forerun.backends.cpu.formats.registry import get_format
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels import attention, elementwise, kv_cache, linear, permute, rows
from forerun.backends.cpu.kernels.kv_cache import KVLayout
from forerun.backends.cpu.kernels.linear import EncodeFields
from forerun.backends.cpu.memory import allocate_aligned, round_up
from forerun.backends.cpu.pool import OpTable
from forerun.backends.cpu.segments import SegmentedLinear
from forerun.backends.cpu.weights import Embedding, PackedLinear
from forerun.backends.recurrent import Convolution, DeltaRule


@dataclass(eq=False)
class Buffer:
    array: np.ndarray  # float32 [MAX_ROWS, width padded to whole groups], zero past `width`
    width: int

    @property
    def stride(self) -> int:
        return int(self.array.shape[1])


class Recorder:
    """The native backend's implementation of `Ops`."""

    def __init__(self, isa: Isa, cache_dtype: str, batch: BatchBuffers) -> None:
        self._isa = isa
        self._cache_dtype = cache_dtype
        self._batch = batch
        self.table = OpTable()
        self._free_arrays: dict[int, list[np.ndarray]] = defaultdict(list)
        self._encoded = allocate_aligned(0, np.uint8)
        self._input_version = allocate_aligned(1, np.int64)
        self._transposed_inputs = allocate_aligned((batch.thread_count, 0), np.float32)
        # By group count, since the padding of `squared_steps` must stay zero.
        self._get_float_inputs = functools.cache(_allocate_float_inputs)
        self._expert_recorder = ExpertRecorder(isa, batch, self.table)

    def allocate_buffer(self, width: int) -> Buffer:
        """Ops run in order, so an array is reused once the model function drops its buffer."""
        free_arrays = self._free_arrays[width]
        if free_arrays:
            array = free_arrays.pop()
        else:
            array = allocate_aligned(
                (MAX_ROWS, round_up(width, QUANTIZATION_GROUP_SIZE)), np.float32
            )
        buffer = Buffer(array, width)
        weakref.finalize(buffer, free_arrays.append, array)
        return buffer

    def embed(
        self, tokens: Embedding, positions: Embedding | None = None, *, scale: float = 1.0
    ) -> Buffer:
        output = self.allocate_buffer(tokens.width)
        fields = rows.EmbedFields(
            state=self._batch.state,
            tokens=tokens.table,
            scale=np.array([scale], np.float32),
            positions=positions.table if positions else None,
            stride=output.stride,
            output=output.array,
            stream_stride=tokens.stream_stride,
            balance=tokens.balance,
        )
        dtypes = (tokens.dtype, (positions or tokens).dtype)
        kernel = get_kernel_address(rows.embed, self._isa, *dtypes)
        self.table.add(kernel, self._batch.row_count, fields)
        return output

    def norm(self, x: Buffer, norm: Norm, *, residual: Buffer | None = None) -> Buffer:
        output = self.allocate_buffer(x.width)
        self._add_encode_op(x, norm, None, output.array)
        return self.add(residual, output) if residual else output

    def linear(
        self,
        x: Buffer,
        weight: PackedLinear | SegmentedLinear,
        *,
        input_norm: Norm | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        residual: Buffer | None = None,
        output_count: int | None = None,
    ) -> Buffer:
        if scale != 1 or softcap:
            return self._combine(
                self.linear(x, weight, input_norm=input_norm, output_count=output_count),
                "tanh" if softcap else None,
                input_scale=scale / (softcap or 1),
                output_scale=softcap or 1,
                addend=residual,
                column_count=output_count,
            )
        output = self.allocate_buffer(weight.output_count)
        if isinstance(weight, PackedLinear):
            self._add_matmul_ops(x, input_norm, weight, residual, output, 0, output_count)
            return output
        first_column = 0
        for segment, input_order in zip(weight.segments, weight.input_orders, strict=True):
            inputs = x
            norm = input_norm
            if input_order is not None:
                inputs = self._permute(self.norm(x, norm) if norm else x, input_order)
                norm = None
            self._add_matmul_ops(inputs, norm, segment, residual, output, first_column)
            first_column += segment.output_count
        return output

    def _permute(self, x: Buffer, input_order: np.ndarray) -> Buffer:
        output = self.allocate_buffer(x.width)
        fields = permute.PermuteFields(x.array, input_order, x.width, x.stride, output.array)
        kernel = get_kernel_address(permute.permute_columns, self._isa)
        self.table.add(kernel, self._batch.row_count, fields)
        return output

    def _add_matmul_ops(
        self,
        x: Buffer,
        input_norm: Norm | None,
        weight: PackedLinear,
        residual: Buffer | None,
        output: Buffer,
        first_column: int,
        output_count: int | None = None,
    ) -> None:
        encoded = self._encode_inputs(x, input_norm, weight).encoded
        scratch_size = 16 + MAX_ROWS * len(weight.balance)
        if weight.format == "fixed" and scratch_size > self._transposed_inputs.shape[1]:
            self._transposed_inputs = allocate_aligned(
                (self._batch.thread_count, scratch_size), np.float32, huge=True
            )
        assert residual is None or residual.width == output.width
        group_count = len(weight.balance) // QUANTIZATION_GROUP_SIZE
        float_inputs, squared_steps = self._get_float_inputs(group_count)
        fields = linear.MultiplyFields(
            row_count_address=self._batch.row_count,
            encoded=encoded,
            group_count=group_count,
            packed=weight.packed,
            stream_stride=weight.stream_stride,
            bias=weight.bias,
            activation=weight.activation,
            is_gated=int(weight.is_gated),
            residual=residual.array[:, first_column:] if residual else None,
            output=output.array[:, first_column:],
            stride=output.stride,
            weight_residuals=weight.residuals,
            residual_offsets=weight.residual_offsets,
            noise_models=weight.noise_models,
            input_version=self._input_version,
            float_inputs=float_inputs,
            squared_steps=squared_steps,
            transposed_inputs=self._transposed_inputs,
            transposed_stride=self._transposed_inputs.strides[0],
        )
        kernel = get_kernel_address(linear.multiply, self._isa, weight.format)
        panel_count = weight.panel_count
        if output_count:
            panel_count = -(-output_count // self._isa.panel_width)
        assert panel_count <= weight.panel_count
        weight_count = panel_count * self._isa.panel_width * weight.input_count
        self.table.add(kernel, panel_count, fields, weight_count)

    def experts(
        self,
        x: Buffer,
        router_logits: Buffer,
        experts: PackedExperts,
        *,
        input_norm: Norm | None = None,
        scale: float = 1.0,
        residual: Buffer | None = None,
    ) -> Buffer:
        output = self.allocate_buffer(x.width)
        encode_rows = functools.partial(self._encode_inputs, x, input_norm)
        addend = residual.array if residual else None
        self._expert_recorder.record_layer(
            experts, router_logits.array, encode_rows, scale, addend, output.array
        )
        return output

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return x if factor == 1 else self._combine(x, input_scale=factor)

    def add(self, x: Buffer, y: Buffer, *, scale: float = 1.0) -> Buffer:
        return self._combine(y, input_scale=scale, addend=x)

    def multiply(self, x: Buffer, y: Buffer, *, activation: str | None = None) -> Buffer:
        return self._combine(x, activation, factor=y)

    def write_kv_cache(self, qkv: Buffer, weight: Attention) -> Buffer:
        """Returns `qkv` itself: the attention kernel normalizes and rotates its queries."""
        assert qkv.width == weight.input_width
        if not weight.shares_kv:
            layout = KVLayout(weight.kv.head_dim, self._cache_dtype)
            kernel = get_kernel_address(kv_cache.write_kv_cache, self._isa, layout)
            fields = create_attention_fields(weight, qkv.array, self._batch, self.table)
            self.table.add(kernel, weight.kv.kv_head_count, fields)
        return qkv

    def attention(self, qkv: Buffer, weight: Attention) -> Buffer:
        output = self.allocate_buffer(weight.query_head_count * weight.kv.head_dim)
        layout = KVLayout(weight.kv.head_dim, self._cache_dtype)
        kernel = get_kernel_address(attention.attend, self._isa, layout)
        fields = create_attention_fields(weight, qkv.array, self._batch, self.table)
        tiles = self._batch.get_query_tiles(weight.query_head_count, weight.kv)
        fields = fields._replace(
            tiles=tiles.fields, output=output.array, output_stride=output.stride
        )
        self.table.add(kernel, tiles.item_count, fields)
        return output

    def causal_convolution(self, x: Buffer, weight: Convolution) -> Buffer:
        output = self.allocate_buffer(weight.spec.channel_count)
        group = self._batch.recurrent_groups[weight.spec]
        self.table.add(*group.create_convolution_op(weight, x.array, output.array))
        return output

    def gated_delta_rule(
        self, qkv: Buffer, gates: Buffer, projection: Buffer, rule: DeltaRule
    ) -> Buffer:
        output = self.allocate_buffer(rule.spec.head_count * rule.spec.value_dim)
        arrays = (buffer.array for buffer in (qkv, gates, projection, output))
        self.table.add(*self._batch.recurrent_groups[rule.spec].create_delta_rule_op(rule, *arrays))
        return output

    def _combine(
        self,
        x: Buffer,
        function_name: str | None = None,
        *,
        input_scale: float = 1.0,
        output_scale: float = 1.0,
        factor: Buffer | None = None,
        addend: Buffer | None = None,
        column_count: int | None = None,
    ) -> Buffer:
        """See `elementwise.combine`. The padding stays zero, unless an input is not finite."""
        output = self.allocate_buffer((factor or x).width)
        assert x.width in (1, output.width) and (addend or output).width == output.width
        column_count = round_up(column_count or output.width, QUANTIZATION_GROUP_SIZE)
        fields = elementwise.ElementwiseFields(
            row_count_address=self._batch.row_count,
            column_count=column_count,
            x=x.array,
            x_stride=x.stride,
            is_broadcast=int(x.width < output.width),
            scales=np.array([input_scale, output_scale], np.float32),
            factor=factor.array if factor else None,
            addend=addend.array if addend else None,
            output=output.array,
            stride=output.stride,
        )
        kernel = get_kernel_address(elementwise.combine, self._isa, function_name)
        self.table.add(kernel, -(-column_count // elementwise.COLUMNS_PER_ITEM), fields)
        return output

    def _encode_inputs(
        self, source: Buffer, norm: Norm | None, weight: PackedLinear
    ) -> EncodeFields:
        assert source.width == weight.input_count
        group_count = source.stride // QUANTIZATION_GROUP_SIZE
        group_bytes = get_format(weight.format).get_input_group_bytes(self._isa)
        size = MAX_ROWS * round_up(group_count, GROUPS_PER_CHUNK) * group_bytes
        if size > len(self._encoded):
            self._encoded = allocate_aligned(size, np.uint8, huge=True)
        return self._add_encode_op(source, norm, weight, self._encoded)

    def _add_encode_op(
        self, source: Buffer, norm: Norm | None, weight: PackedLinear | None, output: np.ndarray
    ) -> EncodeFields:
        gain = norm.gain if norm else np.ones(source.width, np.float32)
        bias = norm.bias if norm and norm.bias is not None else np.zeros(0, np.float32)
        center, balance = (weight.center, weight.balance) if weight else (0, 1)
        group_count = source.stride // QUANTIZATION_GROUP_SIZE
        float_inputs, squared_steps = self._get_float_inputs(group_count)
        fields = linear.EncodeFields(
            row_count_address=self._batch.row_count,
            x=source.array,
            group_count=group_count,
            width=source.width,
            gain=_pad_vector(gain, source.stride) / balance,
            bias=(_pad_vector(bias, source.stride) - center) / balance,
            epsilon=np.array([norm.epsilon if norm else 0], np.float32),
            encoded=output,
            input_version=self._input_version,
            float_inputs=float_inputs,
            squared_steps=squared_steps,
        )
        norm_type = None
        if norm is not None:
            norm_type = "layer" if norm.centered else "rms"
        weight_format = weight.format if weight else None
        kernel = get_kernel_address(linear.encode, self._isa, weight_format, norm_type)
        self.table.add(kernel, self._batch.row_count, fields)
        return fields


def _allocate_float_inputs(group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `float_inputs` and `squared_steps` of `linear.EncodeFields`."""
    float_inputs = allocate_aligned((MAX_ROWS, group_count * QUANTIZATION_GROUP_SIZE), np.float32)
    return float_inputs, allocate_aligned((MAX_ROWS, pad_group_count(group_count)), np.float32)


def _pad_vector(vector: np.ndarray, size: int) -> np.ndarray:
    return np.pad(vector, (0, size - len(vector)))
