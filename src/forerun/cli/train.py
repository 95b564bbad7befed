"""`forerun train`."""

import gc
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from forerun.cli.comparison import Measurement, measure_drafters
from forerun.cli.display import print_notice, print_table, show_progress
from forerun.cli.options import TargetFlags

if TYPE_CHECKING:
    from forerun.models.architecture import Architecture
    from forerun.training.trainer import Learner, TrainingResult
    from forerun.weights.checkpoint import Checkpoint

HeadKind = Literal["pointer", "dflash", "eagle", "exits"]
_MEASURED_PROMPT_COUNT = 6
_MEASUREMENT_OPTIONS = {"max_tokens": 64, "temperature": 0}


@dataclass
class TrainFlags:
    out: Annotated[Path, Option(help="The directory for the result.")]
    minutes: Annotated[float, Option(help="For generating texts and training, in all.")] = 60
    data: Annotated[Path | None, Option(help="Prompts or chats. Default: the model's own.")] = None
    steps: Annotated[int | None, Option(help="Train for so many steps, whatever the time.")] = None
    seed: Annotated[int, Option(help="For the texts, the initial weights and the batches.")] = 0
    learning_rate: Annotated[float | None, Option(help="The peak. Default: by kind.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a head in --out.")] = False
    layer: Annotated[
        list[int] | None, Option(help="exits: exit after so many layers. Repeatable.")
    ] = None
    two_files: Annotated[bool, Option("--two-files", help="exits: the two-file format.")] = False


def train(
    model_flags: TargetFlags,
    flags: TrainFlags,
    kind: Annotated[HeadKind, Argument(help="The kind of head.")] = "pointer",
) -> None:
    """Train a drafter for a model. Repeat the command to go on after an interruption."""
    # torch reads it at import. Its threads would otherwise spin while they wait for one that
    # another process has preempted, which slows training more than tenfold on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from forerun.weights.checkpoint import Checkpoint

    _check_flags(kind, model_flags, flags)
    checkpoint = Checkpoint(model_flags.model, model_flags.revision, model_flags.lora)
    result = _run_training(kind, checkpoint, model_flags, flags)
    if result.step_count:
        print(f"Trained on {result.token_count:,} tokens for {result.step_count:,} steps.")
    rates = [f"{rate:.1%}" for rate in result.acceptance_rates]
    prompts = result.held_out_prompts[:_MEASURED_PROMPT_COUNT]
    if kind == "exits":
        print("Held-out acceptance, by head:", ", ".join(rates))
        _print_thresholds(model_flags, flags.out, prompts)
    else:
        first, second = rates
        print(f"Held-out acceptance: {first} for the first draft token, {second} for the second.")
        _measure_and_register_head(checkpoint, model_flags, flags.out, prompts)


def _check_flags(kind: HeadKind, model_flags: TargetFlags, flags: TrainFlags) -> None:
    from forerun.training.data import read_examples

    for name in ("minutes", "steps", "learning_rate"):
        value = getattr(flags, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be a positive number, not {value}")
    if not 0 <= flags.seed < 2**63:
        raise ValueError(f"--seed must be from 0 to 2**63 - 1, not {flags.seed}")
    if kind != "exits" and (flags.layer or flags.two_files):
        raise ValueError(f"--layer and --two-files are for `forerun train exits`, not {kind}")
    if model_flags.backend == "transformers":
        raise ValueError("training reads hidden states, which --backend transformers lacks")
    if flags.data and flags.data.is_fifo():
        raise ValueError(f"--data must be a regular file, which resuming needs, not {flags.data}")
    for _ in read_examples(flags.data) if flags.data else ():
        pass  # Report an invalid line before any work is done.


def _create_learner(
    kind: HeadKind, model_name: str, target: "Architecture", flags: TrainFlags
) -> "Learner":
    from forerun.training.dflash import DFlashLearner
    from forerun.training.eagle import EagleLearner
    from forerun.training.exits import ExitLearner
    from forerun.training.pointer import PointerLearner

    match kind:
        case "pointer":
            return PointerLearner(model_name, target)
        case "dflash":
            return DFlashLearner(model_name, target)
        case "eagle":
            return EagleLearner(model_name, target)
        case "exits":
            return ExitLearner(model_name, target, flags.layer, flags.two_files)


def _run_training(
    kind: HeadKind, checkpoint: "Checkpoint", model_flags: TargetFlags, flags: TrainFlags
) -> "TrainingResult":
    from forerun.backends.device_config import DeviceConfig
    from forerun.models.families import read_architecture
    from forerun.training.trainer import Trainer, TrainingOptions

    device = DeviceConfig(model_flags.weights, model_flags.device, model_flags.backend).torch_device
    learner = _create_learner(kind, model_flags.model, read_architecture(checkpoint), flags)
    options = TrainingOptions(flags.minutes, flags.steps, flags.seed, flags.learning_rate)
    with show_progress(60 * flags.minutes) as report_progress:
        trainer = Trainer(learner, checkpoint, flags.out, options, report_progress, print_notice)
        return trainer.train_head(
            lambda: model_flags.load_target(draft="lookup"), device, flags.data, flags.overwrite
        )


def _print_thresholds(model_flags: TargetFlags, directory: Path, prompts: list[list[int]]) -> None:
    from forerun.training.thresholds import compare_thresholds

    rows = compare_thresholds(model_flags.load_target(draft=str(directory)), prompts)
    formats = ("{:.2f}", "{:.2f}", "{:.1%}", "{:.1f}")
    cells = [list(map(str.format, formats, row.values())) for row in rows]
    print_table(("Threshold", "Speed", "Agreement", "Mean layers"), cells)


def _measure_and_register_head(
    checkpoint: "Checkpoint", model_flags: TargetFlags, directory: Path, prompts: list[list[int]]
) -> None:
    """The head becomes the model's default drafter, unless it would displace a faster one."""
    from forerun.speculation.drafters.trained_heads import find_trained_head, register_trained_head

    def measure_draft(draft: list[str]) -> Measurement:
        gc.collect()  # A GPU may have memory for only one copy of the model.
        llm = model_flags.load_target(draft=draft)
        return Measurement.combine(measure_drafters([llm], prompts, _MEASUREMENT_OPTIONS)[0])

    directory = directory.resolve()
    head = measure_draft(["lookup", str(directory)])
    lookup = measure_draft(["lookup"])
    print(
        f"Speed-up on held-out prompts: {head.speedup:.2f} times plain decoding, "
        f"{head.speedup / (lookup.speedup or 1):.2f} times lookup alone "
        f"({head.tokens_per_pass:.2f} tokens a pass, against {lookup.tokens_per_pass:.2f})."
    )
    if find_trained_head(checkpoint) != directory:
        default = measure_draft(["auto"])
        if set(default.drafted_by_source) - {"lookup"} and default.speedup > head.speedup:
            print_notice(f"The default drafter is faster, at {default.speedup:.2f}, and is kept.")
        else:
            register_trained_head(checkpoint, directory)
    if find_trained_head(checkpoint) == directory:
        print_notice("This model now drafts with the head by default.")
    else:
        print_notice(f"Use the head with: --draft lookup --draft {directory}")
