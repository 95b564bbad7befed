"""A training run: generate a corpus with the target, train a head on it, and publish the head."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import Accelerator

from forerun.llm import LLM
from forerun.models.families import read_architecture
from forerun.models.weight_reader import WeightReader
from forerun.storage import write_atomically
from forerun.training.corpus import Corpus, TrainingSequence, split_into_batches
from forerun.training.corpus_generator import CorpusGenerator, get_token_limit
from forerun.training.data import read_examples
from forerun.training.optimizer import WhitenedOptimizer
from forerun.training.run_directory import RunDirectory
from forerun.training.teacher import Teacher, TensorDict
from forerun.weights.checkpoint import Checkpoint

ProgressCallback = Callable[[float, str], None]  # (elapsed seconds, description)
_CHECKPOINT_INTERVAL_SECONDS = 120.0
_INITIALIZATION_TOKEN_COUNT = 24_000
_EVALUATION_TOKEN_COUNT = 4_000  # For the evaluation at each checkpoint.
_OPTIMIZER_STATE_KEY = "optimiser"  # As spelled in stored checkpoints.


class Learner(Protocol):
    """One kind of head. The class name is stored in the run's plan."""

    feature_layers: tuple[int, ...]  # The last is the output of the target's last layer.
    learning_rate: float
    generation_time_fraction: float  # The part of the time budget that generates the corpus.

    @property
    def file_names(self) -> tuple[str, ...]:
        """In write order. The last file marks the directory as a complete head."""

    def initialize_weights(
        self, teacher: Teacher, batch: Sequence[TrainingSequence]
    ) -> TensorDict: ...

    def compute_loss(
        self,
        teacher: Teacher,
        weights: TensorDict,
        batch: Sequence[TrainingSequence],
        progress: float,
    ) -> torch.Tensor: ...

    def compute_matches(
        self, teacher: Teacher, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> torch.Tensor:
        """Whether each draft token is the target's argmax: bool [tokens, draft steps or heads]."""

    def export_files(
        self, teacher: Teacher, weights: TensorDict, sequences: Sequence[TrainingSequence]
    ) -> dict[str, bytes]: ...


@dataclass(frozen=True)
class TrainingOptions:
    minutes: float
    step_count: int | None = None  # If set, it ends the learning phase in place of `minutes`.
    seed: int = 0
    learning_rate: float | None = None  # The peak. By default, the learner's.


class TrainingResult(NamedTuple):
    acceptance_rates: list[float]  # On the held-out sequences, by draft step or head.
    held_out_prompts: list[list[int]]
    # None for a head that an earlier release staged.
    token_count: int | None = None
    step_count: int | None = None


class Trainer:
    def __init__(
        self,
        learner: Learner,
        checkpoint: Checkpoint,
        output_directory: Path,
        options: TrainingOptions,
        report_progress: ProgressCallback,
        print_notice: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`print_notice` receives the messages that must persist after the progress bar."""
        self._learner = learner
        self._checkpoint = checkpoint
        self._reader = WeightReader(read_architecture(checkpoint), checkpoint)
        self._output_directory = output_directory
        self._options = options
        self._budget_seconds = 60 * options.minutes
        self._report_progress = report_progress
        self._print_notice = print_notice
        self._clock = clock

    def train_head(
        self,
        load_llm: Callable[[], LLM],
        device: torch.device,
        data_path: Path | None,
        overwrite: bool,
    ) -> TrainingResult:
        directory = RunDirectory(self._output_directory, self._learner.file_names, overwrite)
        head_kind = [type(self._learner).__name__, *self._learner.feature_layers]
        with directory.acquire_lock():
            if not directory.check_plan(self._checkpoint, head_kind, data_path):
                self._print_notice(
                    "Forerun 0.3.0 began this run, and recorded only a sample of the weights and "
                    "the data's name and size; small edits to them can't be detected."
                )
            if not directory.has_staged_head:
                corpus = Corpus(directory.work_directory)
                if not directory.checkpoint_path.exists():
                    self._generate_corpus(corpus, load_llm(), data_path)
                self._print_corpus_summary(corpus, data_path)
                directory.stage_head(*self._fit_head(corpus, device, directory.checkpoint_path))
            result = TrainingResult(*directory.publish_head())
        directory.remove_work_directory()
        return result

    def _generate_corpus(self, corpus: Corpus, llm: LLM, data_path: Path | None) -> None:
        start_time = self._clock() - corpus.generation_seconds
        time_limit = self._learner.generation_time_fraction * self._budget_seconds
        generator = CorpusGenerator(
            llm, self._learner.feature_layers, data_path, len(corpus), self._options.seed
        )
        sequences = generator.generate_sequences()
        try:
            while len(corpus) < 2 or corpus.generation_seconds < time_limit:
                sequence = next(sequences, None)
                if sequence is None:
                    break
                if len(corpus) >= 2 and not corpus.has_capacity_for(sequence):
                    self._print_notice(
                        "Generation stopped early, to leave half of the free disk space."
                    )
                    break
                corpus.add_sequence(sequence, self._clock() - start_time)
                description = f"Generating: {corpus.token_count:,} tokens"
                self._report_progress(corpus.generation_seconds, description)
        finally:
            corpus.save_shard()
            generator.close()
        if len(corpus) < 2:
            raise ValueError(
                f"training needs at least 2 sequences, as one is held out, but has {len(corpus)}"
            )

    def _print_corpus_summary(self, corpus: Corpus, data_path: Path | None) -> None:
        example_count = sum(1 for _ in read_examples(data_path)) if data_path else len(corpus)
        counts = f"{len(corpus):,} of {example_count:,}" if data_path else f"{len(corpus):,}"
        message = (
            f"Using {counts} texts: {corpus.token_count:,} tokens, {len(corpus.held_out)} held out."
        )
        if len(corpus) < example_count:
            message += " The rest need more --minutes or disk space."
        self._print_notice(message)
        if corpus.truncated_count:
            limit = get_token_limit(self._reader.architecture.context_length)
            self._print_notice(f"{corpus.truncated_count:,} texts were cut at {limit:,} tokens.")

    def _fit_head(
        self, corpus: Corpus, device: torch.device, checkpoint_path: Path
    ) -> tuple[dict[str, bytes], TrainingResult]:
        """Return the head's files, and the result. Resumes from `checkpoint_path`, if any."""
        teacher = Teacher(self._reader, corpus.training, device)
        torch.manual_seed(self._options.seed)
        state: dict[str, Any] = {"seconds": corpus.generation_seconds, "steps": 0}
        if checkpoint_path.exists():
            state = torch.load(checkpoint_path, device, weights_only=True)
        else:
            batch = next(corpus.iterate_batches(_INITIALIZATION_TOKEN_COUNT, self._options.seed))
            batch = [sequence.to(device) for sequence in batch]
            state["weights"] = self._learner.initialize_weights(teacher, batch)
        held_out = [sequence.to(device) for sequence in corpus.held_out]
        evaluation_batch = next(split_into_batches(held_out, _EVALUATION_TOKEN_COUNT))
        next_checkpoint_seconds = state["seconds"]
        rates_text = ""
        for optimizer in self._run_steps(teacher, corpus, state):
            if state["seconds"] >= next_checkpoint_seconds:
                buffer = io.BytesIO()
                torch.save(state | {_OPTIMIZER_STATE_KEY: optimizer.state_dict()}, buffer)
                write_atomically(checkpoint_path, buffer.getvalue())
                rates = self._measure_acceptance(teacher, state["weights"], evaluation_batch)
                rates_text = ", ".join(f"{rate:.0%}" for rate in rates)
                next_checkpoint_seconds = state["seconds"] + _CHECKPOINT_INTERVAL_SECONDS
            # With a step count, the bar still ends where the run does.
            learning_seconds = self._budget_seconds - corpus.generation_seconds
            self._report_progress(
                corpus.generation_seconds + self._get_progress(corpus, state) * learning_seconds,
                f"Training: step {state['steps']}, held-out acceptance {rates_text}",
            )
        with torch.no_grad():
            files = self._learner.export_files(teacher, state["weights"], held_out)
        rates = self._measure_acceptance(teacher, state["weights"], held_out)
        prompts = [x.token_ids[: x.completion_start].tolist() for x in corpus.held_out]
        return files, TrainingResult(rates, prompts, corpus.token_count, state["steps"])

    def _run_steps(
        self, teacher: Teacher, corpus: Corpus, state: dict[str, Any]
    ) -> Iterator[torch.optim.Optimizer]:
        """Update `state`, the checkpoint's content, and yield the optimizer after each step."""
        device = teacher.lm_head.device
        accelerator = Accelerator(cpu=device.type == "cpu", device_placement=False)
        start_time = self._clock() - state["seconds"]
        weights = state["weights"]
        parameters = [
            tensor.requires_grad_()
            for name, tensor in weights.items()
            if not name.startswith("fixed.")
        ]
        optimizer = accelerator.prepare(
            WhitenedOptimizer(parameters, teacher.architecture.hidden_size)
        )
        if _OPTIMIZER_STATE_KEY in state:
            optimizer.load_state_dict(state.pop(_OPTIMIZER_STATE_KEY))
        batch_tokens = 1024 if device.type == "cpu" else 4096
        batches = corpus.iterate_batches(batch_tokens, self._options.seed + state["steps"])
        peak_rate = self._options.learning_rate or self._learner.learning_rate
        while (progress := self._get_progress(corpus, state)) < 1 or not state["steps"]:
            state["steps"] += 1
            warmup_factor = state["steps"] / 20
            decay_factor = max(1.5 * (1 - progress), 0.02)
            optimizer.param_groups[0]["lr"] = peak_rate * min(warmup_factor, 1, decay_factor)
            batch = [sequence.to(device) for sequence in next(batches)]
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = self._learner.compute_loss(teacher, weights, batch, progress)
            accelerator.backward(loss)
            if accelerator.clip_grad_norm_(parameters, 10.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
            state["seconds"] = self._clock() - start_time
            yield optimizer

    def _get_progress(self, corpus: Corpus, state: dict[str, Any]) -> float:
        """The completed fraction of the learning phase, from 0 to 1."""
        if self._options.step_count:
            return float(min(state["steps"] / self._options.step_count, 1))
        if state["seconds"] >= self._budget_seconds:
            return 1.0
        elapsed_seconds = state["seconds"] - corpus.generation_seconds
        return float(elapsed_seconds / (self._budget_seconds - corpus.generation_seconds))

    @torch.no_grad()
    def _measure_acceptance(
        self, teacher: Teacher, weights: TensorDict, sequences: Sequence[TrainingSequence]
    ) -> list[float]:
        matches = [
            self._learner.compute_matches(teacher, weights, batch)
            for batch in split_into_batches(sequences, 512)
        ]
        return torch.cat(matches).float().mean(0).nan_to_num().tolist()
