"""`forerun batch`."""

import itertools
from collections.abc import Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from forerun.cli.display import show_progress
from forerun.cli.interrupts import restore_interrupts
from forerun.cli.options import ModelFlags, SettingFlags
from forerun.prompt_files import read_lines

if TYPE_CHECKING:
    from forerun.batch.output import BatchOutput


def batch(
    model_flags: ModelFlags,
    setting_flags: SettingFlags,
    prompts: Annotated[Path, Argument(metavar="IN", help="JSON Lines, or a prompt a line.")],
    out: Annotated[Path, Argument(metavar="OUT", help="JSON Lines, an answer a line.")],
    raw: Annotated[bool, Option("--raw", help="Continue prompts; no chat template.")] = False,
    logprobs: Annotated[int | None, Option(help="Alternatives to report per token.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    workers: Annotated[int | None, Option(min=1, help="On Ray. Default: per GPU or node.")] = None,
) -> None:
    """Answer a file of prompts. Repeat the command to go on after an interruption."""
    from forerun.batch.lines import BatchTask, generate_answers
    from forerun.batch.output import open_output
    from forerun.batch.provenance import compute_provenance
    from forerun.batch.ray_cluster import connect_to_ray
    from forerun.weights.local_models import is_local_model

    if ray is not None and not ray.strip():
        raise ValueError("--ray needs a cluster's address, or auto or local")
    if ray and not find_spec("ray"):
        raise ValueError("--ray needs Forerun's `ray` extra")
    if workers and not ray:
        raise ValueError("--workers needs --ray")
    options = setting_flags.build_options(logprobs=logprobs)
    task = BatchTask(
        model_flags.model,
        model_flags.weights,
        options,
        raw,
        model_flags.revision,
        model_flags.lora,
        model_flags.kv_cache_dtype,
    )
    line_count = None if prompts.is_fifo() else sum(1 for _ in read_lines(prompts))
    lines = enumerate(read_lines(prompts, keep_spaces=raw), 1)
    with open_output(out) as output, ExitStack() as stack:
        first_pending_lines = output.skip_answered(task, lines) or list(itertools.islice(lines, 1))
        remaining_lines = itertools.chain(first_pending_lines, lines)
        stored_count = output.answer_count
        if first_pending_lines or output.noise_mismatch_count < stored_count - output.failure_count:
            _report_older_answers(output, out)
        results: Iterable[dict[str, Any]] = ()
        if first_pending_lines and ray:
            stack.enter_context(connect_to_ray(ray))
            from forerun.batch.ray_data import generate_answers_on_ray

            results = generate_answers_on_ray(
                workers, model_flags.build_load_arguments(), task, remaining_lines
            )
        elif first_pending_lines:
            llm = model_flags.load_llm()
            provenance = compute_provenance(model_flags.build_load_arguments())
            output.check_provenance(provenance.to_json(used_early_exit=False))
            results = generate_answers(llm, task, remaining_lines, provenance)
        elif is_local_model(model_flags.model):
            # The model's files may have changed since the job finished.
            provenance = compute_provenance(model_flags.build_load_arguments() | {"draft": []})
            output.check_provenance(provenance.to_json(used_early_exit=False))
        with (
            show_progress(line_count) as report_progress,
            restore_interrupts() as raise_if_interrupted,
        ):
            for answer in results:
                raise_if_interrupted()  # A converted Ctrl-C must not be stored as a line's error.
                output.write_answer(answer)
                report_progress(output.answer_count, f"{output.answer_count:,} lines")
    _report_totals(output, out, stored_count)
    if output.failure_count == output.answer_count:
        raise typer.Exit(1)


def _report_older_answers(output: "BatchOutput", path: Path) -> None:
    if output.unverified_count:
        typer.echo(
            f"{path} has {output.unverified_count:,} answers from Forerun 0.3.0, which recorded no "
            "digest of the weights: if the model's files have changed, it mixes two models.",
            err=True,
        )
    if output.noise_mismatch_count:
        typer.echo(
            f"{path} has {output.noise_mismatch_count:,} answers from another noise scheme, "
            "in which a seed gave other text. For one scheme throughout, give a new output file.",
            err=True,
        )


def _report_totals(output: "BatchOutput", path: Path, stored_count: int) -> None:
    if output.extra_keys:
        names = ", ".join(f"{key!r:.40}" for key in output.extra_keys)
        typer.echo(f"Copied to `extra`, with no effect on replies: {names}", err=True)
    if error := output.first_error:
        typer.echo(f"First failure, line {error.get('line')}: {error['message']!r}", err=True)
    resumed_note = f", {stored_count:,} of them from before" if stored_count else ""
    totals = (
        f"{output.answer_count:,} lines in {path}{resumed_note}; {output.failure_count:,} failed"
    )
    typer.echo(totals, err=True)
