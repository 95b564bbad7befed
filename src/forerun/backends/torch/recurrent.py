"""Recurrent layers on the torch back end, in float32.

A pass computes a whole tree at once, from its ancestor mask, so that the number of kernel launches
doesn't depend on its rows. A commit applies the accepted updates to every layer at once.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.base import SequenceMetadata
from forerun.backends.recurrent import (
    QK_NORM_EPSILON,
    Convolution,
    DeltaRule,
    get_record_layout,
    locate_nodes,
)
from forerun.backends.state import RecurrentStateSpec


class TorchRecurrentState:
    """One sequence's `LayerState`. Its records hold the logarithm of each decay."""

    def __init__(self, spec: RecurrentStateSpec, layer_count: int, device: torch.device) -> None:
        self._spec = spec
        self._layer_count = layer_count
        self._zero = torch.zeros((), dtype=torch.float32, device=device)
        self.release()

    def release(self) -> None:
        spec = self._spec
        self._committed_length = 0
        self._matrices = self._zero.expand(
            self._layer_count, spec.head_count, spec.key_dim, spec.value_dim
        )
        # The last `tail_length` committed tokens, and then the nodes.
        self._records = self._zero.expand(
            self._layer_count, spec.tail_length, get_record_layout(spec).width
        )

    @property
    def nbytes(self) -> int:
        is_empty = not self._committed_length and self._records.shape[1] == self._spec.tail_length
        return 0 if is_empty else self._matrices.nbytes + self._records.nbytes

    @property
    def min_restorable_length(self) -> int:
        return self._committed_length

    def reserve_slots(self, slot_count: int) -> None:
        layer_count, capacity, width = self._records.shape
        record_count = self._spec.tail_length + slot_count - self._committed_length
        if record_count > capacity:
            records = self._zero.new_empty(layer_count, record_count, width)
            records[:, :capacity] = self._records
            self._records = records

    def commit_slots(self, kept_slots: Sequence[int], first_slot: int) -> None:
        """Replaces both tensors without writing to them, so forks may share them."""
        tail_length = self._spec.tail_length
        indices = [*range(tail_length), *(tail_length + slot - first_slot for slot in kept_slots)]
        records = self._records[:, indices]
        if kept_slots and self._spec.head_count:
            keys, deltas, log_decays = self._split_updates(records[:, tail_length:])
            # The decay from before each token, and then from after the last, to the path's end.
            decays = functional.pad(log_decays, (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2).exp()
            updates = (keys * decays[..., 1:, :]).mT @ deltas
            self._matrices = updates.addcmul_(self._matrices, decays[..., :1, :])
        self._records = records[:, len(kept_slots) :].clone()
        self._committed_length = first_slot + len(kept_slots)

    def fork(self, slot_count: int) -> Self:
        state = copy.copy(self)
        if slot_count:
            assert slot_count >= self._committed_length
            state.commit_slots(range(self._committed_length, slot_count), self._committed_length)
        else:
            state.release()
        return state

    def convolve(
        self, x: torch.Tensor, weight: torch.Tensor, layer: int, metadata: SequenceMetadata
    ) -> torch.Tensor:
        """Record the rows `x`, and return each one's weighted sum of taps."""
        parents, first_node = locate_nodes(metadata, self._committed_length)
        tail_length = self._spec.tail_length
        inputs = self._records[layer, : tail_length + len(parents), : self._spec.channel_count]
        inputs[tail_length + first_node :] = x
        taps = _compute_tap_indices(parents, tail_length, x.device)[first_node:]
        return (inputs[taps] * weight).sum(1)

    def apply_delta_rule(
        self, inputs: Sequence[torch.Tensor], layer: int, metadata: SequenceMetadata
    ) -> torch.Tensor:
        """`inputs` are the queries, keys, values, betas and log decays, each [heads, rows, *].

        A node's matrix is the committed one plus its ancestors' updates, each decayed along the
        path. Each delta is therefore linear in its ancestors', which is a triangular system.
        """
        query, key, value, beta, log_decay = inputs
        parents, first_node = locate_nodes(metadata, self._committed_length)
        records = self._records[layer, self._spec.tail_length :][: len(parents)]
        keys, deltas, log_decays = self._split_updates(records)
        keys[:, first_node:] = key
        log_decays[:, first_node:] = log_decay

        mask = _compute_ancestor_mask(parents, query.device)
        path_terms = mask[first_node:] * log_decays.mT  # [heads, rows, nodes]
        root_decays = path_terms.sum(2, keepdim=True).exp()
        # Summed directly, since a difference of cumulative sums would cancel.
        pair_decays = (path_terms @ (1 - mask).T).exp() * mask[first_node:]

        matrices = self._matrices[layer]
        coefficients = beta * pair_decays * (key @ keys.mT)
        targets = beta * (value - root_decays * (key @ matrices))
        targets -= coefficients[..., :first_node] @ deltas[:, :first_node]
        deltas[:, first_node:] = torch.linalg.solve_triangular(
            coefficients[..., first_node:], targets, upper=False, unitriangular=True
        )
        return root_decays * (query @ matrices) + (pair_decays * (query @ keys.mT)) @ deltas

    def _split_updates(self, records: torch.Tensor) -> list[torch.Tensor]:
        """Return views of the keys, deltas and log decays, each [..., heads, records, *]."""
        head_count = self._spec.head_count
        layout = get_record_layout(self._spec)
        _, *parts, _ = records.tensor_split([*layout[:3], layout.decay_offset + head_count], -1)
        return [part.unflatten(-1, (head_count, -1)).transpose(-3, -2) for part in parts]


@functools.lru_cache(maxsize=64)
def _compute_tap_indices(
    parents: tuple[int, ...], tail_length: int, device: torch.device
) -> torch.Tensor:
    """[nodes, taps]: the index of each tap's record, the oldest first."""
    paths = {-1: list(range(-1, tail_length))}
    for node, parent in enumerate(parents):
        paths[node] = [*paths[parent][1:], tail_length + node]
    return torch.tensor([paths[node] for node in range(len(parents))], device=device)


@functools.lru_cache(maxsize=64)
def _compute_ancestor_mask(parents: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """[nodes, nodes]: 1 where the column is the row's node or one of its ancestors."""
    mask = np.eye(len(parents), dtype=np.float32)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] += mask[parent]
    return torch.from_numpy(mask).to(device)


def apply_convolution(
    x: torch.Tensor,
    convolution: Convolution,
    activate: Callable[[torch.Tensor], torch.Tensor],
    sequences: Sequence[SequenceMetadata],
) -> torch.Tensor:
    channel_count = convolution.spec.channel_count
    inputs = x[:, :channel_count].float()
    if convolution.is_gated:
        inputs = inputs * x[:, 2 * channel_count :]
    results = [
        state.convolve(inputs[rows], convolution.weight, layer, metadata)
        for state, layer, metadata, rows in _list_states(sequences, convolution.layer_index)
    ]
    result = activate(torch.cat(results) + convolution.bias)
    if convolution.is_gated:
        result = result * x[:, channel_count : 2 * channel_count]
    return result.to(x.dtype)


def apply_delta_rule(
    qkv: torch.Tensor,
    gates: torch.Tensor,
    projection: torch.Tensor,
    rule: DeltaRule,
    sequences: Sequence[SequenceMetadata],
) -> torch.Tensor:
    spec = rule.spec
    key_size = rule.key_head_count * spec.key_dim
    queries, keys, values = qkv.float().tensor_split([key_size, 2 * key_size], dim=1)
    b, a = gates.float().chunk(2, dim=1)
    log_decays = -rule.decay_rates * functional.softplus(a + rule.decay_biases)
    inputs = (
        _normalize_heads(queries, rule) * spec.key_dim**-0.5,
        _normalize_heads(keys, rule),
        values.unflatten(1, (spec.head_count, -1)),
        b.sigmoid()[..., None],
        log_decays[..., None],
    )
    results = [
        state.apply_delta_rule([part[rows].transpose(0, 1) for part in inputs], layer, metadata)
        for state, layer, metadata, rows in _list_states(sequences, rule.layer_index)
    ]
    heads = torch.cat(results, dim=1).transpose(0, 1)
    normalized = functional.rms_norm(heads, [spec.value_dim], eps=rule.norm_epsilon)
    output_gates = functional.silu(projection[:, spec.channel_count :].float())
    output: torch.Tensor = (normalized * rule.norm_gain).flatten(1) * output_gates
    return output.to(qkv.dtype)


def _normalize_heads(x: torch.Tensor, rule: DeltaRule) -> torch.Tensor:
    """Return unit vectors, repeated for each value head: [rows, heads, key_dim]."""
    x = x.unflatten(1, (rule.key_head_count, -1))
    x = x * (x.square().sum(2, keepdim=True) + QK_NORM_EPSILON).rsqrt()
    return x.repeat_interleave(rule.spec.head_count // rule.key_head_count, dim=1)


def _list_states(
    sequences: Sequence[SequenceMetadata], layer_index: int
) -> Iterator[tuple[TorchRecurrentState, int, SequenceMetadata, slice]]:
    """Yield each sequence's state, the layer's index in it, its metadata, and its rows."""
    first_row = 0
    for metadata in sequences:
        group_index, layer = metadata.storage.layout.locations[layer_index]
        rows = slice(first_row, first_row + len(metadata.tokens))
        yield metadata.storage.states[group_index], layer, metadata, rows
        first_row = rows.stop
