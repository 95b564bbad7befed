"""The step loop: schedule a batch, propose drafts, launch the pass, and process its output."""

import logging
from collections import deque
from collections.abc import Sequence
from functools import partial

from forerun.backends.out_of_memory import translate_out_of_memory
from forerun.clock import clock
from forerun.engine.batch_builder import build_batch
from forerun.engine.device_runner import DeviceModelRunner
from forerun.engine.forward_batch import ForwardBatch
from forerun.engine.model_runner import BatchHandle, EarlyExitModelRunner, ModelRunner
from forerun.engine.scheduler import Scheduler
from forerun.engine.sequence import SequenceState
from forerun.models.base import CausalModel
from forerun.speculation.cost_model import MeasuredCostModel
from forerun.speculation.drafters.base import Drafter
from forerun.speculation.planner import Planner
from forerun.speculation.speculator import Speculator

_logger = logging.getLogger(__name__)
_CACHE_ADVICE = "shorten the prompt or lower max_tokens"


class Engine:
    """Any thread may `submit`, but only one at a time may call anything else."""

    def __init__(self, model: CausalModel, drafters: Sequence[Drafter]) -> None:
        self._step_incomplete = False
        self._bind_model(model, drafters, deque())

    def replace_model(self, model: CausalModel, drafters: Sequence[Drafter]) -> None:
        """No sequence may be running. Those submitted meanwhile run on the new model."""
        self._bind_model(model, drafters, self.scheduler.waiting)

    def submit(self, sequence: SequenceState) -> None:
        self.scheduler.waiting.append(sequence)

    def step(self) -> bool:
        """Advance all schedulable requests, and return whether there were any."""
        if self._step_incomplete:  # An interrupt may have left a drafter's state half updated.
            self.scheduler.discard_drafts()
        self._step_incomplete = True
        if sequences := self._schedule_batch():
            try:
                with translate_out_of_memory("the KV cache", _CACHE_ADVICE, _CACHE_ADVICE):
                    start_time = clock.read_seconds()
                    batch = self._propose_drafts(sequences)
                    launch_time = clock.read_seconds()
                    handle = self.runner.launch_batch(batch)
                    self._process_output(batch, handle, launch_time - start_time, launch_time)
            except Exception as error:
                self._report_failure(sequences, error)
            self.scheduler.release_finished()
        self._step_incomplete = False
        return bool(sequences)

    def clear_caches(self, clear_learned_state: bool) -> None:
        self.scheduler.release_finished()
        self.scheduler.prefix_cache.clear()
        self.speculator.clear_caches(clear_learned_state)

    def _bind_model(
        self, model: CausalModel, drafters: Sequence[Drafter], waiting: deque[SequenceState]
    ) -> None:
        scheduler = Scheduler(model)
        scheduler.waiting = waiting
        self.scheduler = scheduler
        self.model = model
        capacity = model.measure_capacity()
        target_costs = MeasuredCostModel(model.nbytes, capacity, capacity.expert_usage)
        planner = Planner(model.nbytes, partial(MeasuredCostModel, capacity=capacity), target_costs)
        self.speculator = Speculator(drafters, planner, model.speculation_support == "trees")
        self.runner = _create_model_runner(model)
        self._retry_sequences: list[SequenceState] = []  # of a failed pass; each runs alone next

    def _schedule_batch(self) -> list[SequenceState]:
        sequences = self.scheduler.schedule_batch()
        while self._retry_sequences:
            sequence = self._retry_sequences.pop(0)
            if sequence in sequences:
                return [sequence]
        return sequences

    def _propose_drafts(self, sequences: list[SequenceState]) -> ForwardBatch:
        return build_batch(
            sequences, self.model, self.speculator, self.runner.supports_device_trees
        )

    def _process_output(
        self, batch: ForwardBatch, handle: BatchHandle, draft_seconds: float, launch_time: float
    ) -> None:
        output = self.runner.wait_for_output(handle)
        target_seconds = clock.read_seconds() - launch_time
        if output.seconds is not None:
            self.speculator.planner.target_costs.record(batch.row_count, output.seconds)
        results = []
        for entry, logits in zip(batch.entries, output.logits, strict=True):
            if entry.is_guidance_branch and (guidance := entry.sequence.sampler.guidance):
                guidance.logits = logits
            else:
                results.append((entry.sequence, entry.tree, entry.draft_state, logits))
        for sequence, tree, draft_state, logits in results:
            if sequence.tracer:
                sequence.tracer.add_pass(draft_seconds, target_seconds)
            if tree is None:
                continue
            host_row_count = len(tree.tokens)
            if draft_state:
                tree = self.speculator.observe_verification(draft_state, tree, logits)
            if sequence.tracer:
                sequence.tracer.set_tree(tree, host_row_count, draft_state)
            try:
                sequence.accept_tokens(tree, logits)
            except Exception as error:
                sequence.fail(error)
            except BaseException as error:
                # Re-raise Ctrl-C in this thread, even if the request belongs to another thread.
                sequence.fail(RuntimeError(f"interrupted by {type(error).__name__}"))
                raise

    def _report_failure(self, sequences: list[SequenceState], error: Exception) -> None:
        """Only a sequence that fails in a pass of its own is known to be the cause."""
        is_out_of_memory = isinstance(error, MemoryError)
        if is_out_of_memory:
            self.scheduler.prefix_cache.clear()
        if len(sequences) == 1:
            sequences[0].fail(error)
        else:
            message = "a pass over %d sequences failed with %r; retrying each separately"
            _logger.warning(message, len(sequences), error, exc_info=not is_out_of_memory)
            self._retry_sequences = sequences


def _create_model_runner(model: CausalModel) -> ModelRunner:
    if exit_runner := getattr(model, "early_exit_runner", None):
        return EarlyExitModelRunner(model, exit_runner.threshold)
    return DeviceModelRunner(model) if model.has_device_logits else ModelRunner(model)
