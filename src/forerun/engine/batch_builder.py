"""Chooses each scheduled sequence's rows: a prefill chunk, forced tokens, or a draft tree."""

from itertools import chain

from forerun.engine.forward_batch import BatchEntry, ForwardBatch
from forerun.engine.scheduler import allocate_prefill_rows
from forerun.engine.sequence import SequenceState
from forerun.models.base import CausalModel, SequenceInput
from forerun.speculation.draft_state import DraftState
from forerun.speculation.speculator import Speculator
from forerun.speculation.tree import Tree


def build_batch(
    sequences: list[SequenceState],
    model: CausalModel,
    speculator: Speculator,
    allow_device_trees: bool,
) -> ForwardBatch:
    can_speculate = model.speculation_support != "nothing"
    undrafted = []
    groups: dict[object, list[SequenceState]] = {}
    is_plain_decoding = True
    for sequence in sequences:
        is_speculative = can_speculate and _is_speculative(sequence, speculator)
        if is_speculative and sequence.is_decoding and not sequence.forced_count:
            groups.setdefault(sequence.tree_group, []).append(sequence)
        else:
            undrafted.append(sequence)
        if not sequence.samples_next_token:
            is_plain_decoding = False
            allow_device_trees &= not sequence.is_decoding
        is_plain_decoding &= not is_speculative
        allow_device_trees &= sequence.sampler.guidance is None  # Its branch needs the tokens.

    entries = _create_undrafted_entries(undrafted, model) if undrafted else []
    if groups:
        other_row_count = ForwardBatch(entries).row_count if entries else 0
        entries += _create_drafted_entries(
            list(groups.values()), speculator, other_row_count, allow_device_trees
        )
    entries += _create_guidance_entries(entries, model)
    return ForwardBatch(entries, is_plain_decoding and all(entry.tree for entry in entries))


def _is_speculative(sequence: SequenceState, speculator: Speculator) -> bool:
    # A tree nearly always has a node that needs every layer, which would undo early exit.
    is_requested = sequence.sampler.settings.speculate and not sequence.exit_threshold
    return bool(is_requested and (speculator.drafters or sequence.sampler.grammar))


def _create_undrafted_entries(
    sequences: list[SequenceState], model: CausalModel
) -> list[BatchEntry]:
    """Sequences beyond the prefill budget get no entry."""
    prefill_rows = model.limits.prefill_rows
    row_counts = {sequence: 1 for sequence in sequences if sequence.is_decoding}
    if len(row_counts) < len(sequences):
        prefills = [sequence for sequence in sequences if sequence not in row_counts]
        row_counts = allocate_prefill_rows(prefills, prefill_rows) | row_counts
    # Forced tokens need logits, so a shared row limit bounds the memory that scoring takes.
    forced_sequence_count = sum(sequence.forced_count > 0 for sequence in row_counts)
    max_chain_rows = prefill_rows // max(forced_sequence_count, 1)
    verifies_chains = forced_sequence_count and model.speculation_support != "nothing"
    entries = []
    for sequence, row_count in row_counts.items():
        if row_count < sequence.uncached_count:
            start = len(sequence.cache)
            chunk = sequence.token_ids[start : start + row_count]
            entries.append(BatchEntry(sequence, SequenceInput(sequence.cache, chunk)))
            continue
        tokens = sequence.token_ids[-1:]
        if verifies_chains and not sequence.exit_threshold:
            tokens += sequence.get_forced_tokens(max_chain_rows - row_count)
        entries.append(_create_tree_entry(sequence, Tree.from_chain(tokens)))
    return entries


def _create_drafted_entries(
    groups: list[list[SequenceState]],
    speculator: Speculator,
    other_row_count: int,
    allow_device_trees: bool,
) -> list[BatchEntry]:
    """The first sequence of each group drafts a tree, which the whole group verifies."""
    branch_count = sum(1 + bool(sequence.sampler.guidance) for sequence in chain(*groups))
    trees = speculator.propose_drafts(
        [_prepare_draft_state(group, speculator) for group in groups],
        other_row_count + branch_count,
        round(branch_count / len(groups)),
        allow_device_trees,
    )
    entries = []
    for (first, *others), tree in zip(groups, trees, strict=True):
        entries.append(_create_tree_entry(first, tree, first.draft_state))
        for sequence in others:
            entries.append(_create_tree_entry(sequence, tree._replace(draft_samples=())))
    return entries


def _create_guidance_entries(entries: list[BatchEntry], model: CausalModel) -> list[BatchEntry]:
    """Each guided sequence's unconditional branch verifies the same tree."""
    branch_entries = []
    for entry in entries:
        sequence = entry.sequence
        tree = entry.tree
        guidance = sequence.sampler.guidance
        if guidance and tree and len(sequence.token_ids) >= sequence.stats.prompt_tokens:
            sequence_input = tree.to_sequence_input(
                *guidance.prepare_cache(model, sequence.token_ids)
            )
            branch_entries.append(BatchEntry(sequence, sequence_input, is_guidance_branch=True))
    return branch_entries


def _prepare_draft_state(group: list[SequenceState], speculator: Speculator) -> DraftState:
    first = group[0]
    remaining_count = min(sequence.max_tree_length - len(sequence.token_ids) for sequence in group)
    max_length = len(first.token_ids) + remaining_count
    if first.draft_state is None:
        first.draft_state = speculator.create_state(
            first.token_ids, first.cache, max_length, first.sampler, first.samples_next_token
        )
    first.draft_state.max_length = max_length
    return first.draft_state


def _create_tree_entry(
    sequence: SequenceState, tree: Tree, draft_state: DraftState | None = None
) -> BatchEntry:
    sequence_input = tree.to_sequence_input(
        sequence.cache, sequence.token_ids, sequence.exit_threshold
    )
    return BatchEntry(sequence, sequence_input, tree, draft_state)
