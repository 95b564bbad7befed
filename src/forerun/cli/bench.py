"""`forerun bench`: plain against speculative decoding, on this machine."""

import json
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated, Any

from typer import Option

from forerun.cli.comparison import Measurement, measure_drafters
from forerun.cli.display import print_table, show_progress
from forerun.cli.options import ModelFlags, SettingFlags, check_output_path
from forerun.prompt_files import is_missing, read_lines

_MAX_COMPARED_DRAFTS = 8
_TABLE_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_SPEED_COLUMNS = {
    "Prompts": "{prompts}",
    "Same text": "{same_text}",
    "Plain tok/s": "{plain_tokens_per_second:.1f}",
    "Drafted tok/s": "{tokens_per_second:.1f}",
    "Speed-up": "{speed_up:.2f}",
    "Tok/pass": "{tokens_per_pass:.2f}",
}
# Each task's name, and its measurement for each draft. The last one is the total.
_TaskMeasurements = list[tuple[str, list[Measurement]]]


def bench(
    model_flags: ModelFlags,
    setting_flags: SettingFlags,
    prompts: Annotated[
        Path | None,
        Option(help='JSON Lines with "prompt" and optionally "task", or a prompt a line.'),
    ] = None,
    per_task: Annotated[int | None, Option(min=1, help="Use each task's first N prompts.")] = None,
    compare: Annotated[
        list[str] | None,
        Option(metavar="DRAFT", help="A --draft value to compare; A+B merges two. Repeatable."),
    ] = None,
    plot: Annotated[Path | None, Option(help="Save a plot, as .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time plain against speculative decoding, per task and drafter."""
    if plot:
        check_output_path("plot", plot, (".png", ".svg", ".pdf"))
        if not find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib, which is Forerun's `plot` extra")
    drafts = _list_drafts(model_flags.draft, compare or [])
    tasks = read_prompts(prompts or Path(__file__).with_name("prompts.jsonl"))
    tasks = {task: texts[:per_task] for task, texts in tasks.items()}
    measurements = _measure_tasks(model_flags, drafts, tasks, setting_flags.build_options())
    draft_names = dict(zip(ascii_uppercase, map("+".join, drafts), strict=False))
    if as_json:
        rows = [
            {"task": task, "draft": name} | _summarize_measurement(measurement)
            for task, task_measurements in measurements
            for name, measurement in zip(draft_names.values(), task_measurements, strict=True)
        ]
        print(json.dumps(rows))
    else:
        _print_tables(draft_names, measurements)
    if plot:
        from forerun.cli.bench_plot import save_plot

        save_plot(plot, model_flags.model, draft_names, measurements)


def _list_drafts(draft_flags: list[str] | None, compare_flags: list[str]) -> list[list[str]]:
    """Return the drafters to merge, for each draft to measure."""
    drafts = [draft_flags] if draft_flags else []
    for value in compare_flags:
        names = [value] if Path(value).exists() else value.split("+")
        if not all(names):
            raise ValueError(f"--compare takes --draft values joined by '+', not {value!r}")
        drafts.append(names)
    if len(drafts) > _MAX_COMPARED_DRAFTS:
        raise ValueError(f"bench compares at most {_MAX_COMPARED_DRAFTS} drafts, not {len(drafts)}")
    return drafts or [["auto"]]


def _measure_tasks(
    model_flags: ModelFlags,
    drafts: list[list[str]],
    tasks: dict[str, list[str]],
    options: dict[str, Any],
) -> _TaskMeasurements:
    llms = [replace(model_flags, draft=drafts[0]).load_llm()]
    # `load` refuses `eagle_taps` for a draft without an EAGLE head.
    llms += [replace(model_flags, draft=draft, eagle_taps=None).load_llm() for draft in drafts[1:]]
    prompts = [llms[0].create_user_prompt(text) for texts in tasks.values() for text in texts]
    with show_progress(len(prompts)) as report_progress:
        by_draft = measure_drafters(llms, prompts, options, report_progress)
    iterators = list(map(iter, by_draft))
    by_task = [
        (task, [Measurement.combine(islice(iterator, len(texts))) for iterator in iterators])
        for task, texts in tasks.items()
    ]
    return [*by_task, ("all", list(map(Measurement.combine, by_draft)))]


def read_prompts(path: Path) -> dict[str, list[str]]:
    """Return the prompts in `path`, grouped by task."""
    from forerun.batch.records import is_generation_key

    tasks = defaultdict(list)
    for line in read_lines(path):
        try:
            row = line.parse_record()
            if not isinstance(row.get("prompt"), str) or not row["prompt"]:
                raise ValueError('needs a "prompt" that is a non-empty string')
            for key, value in row.items():
                if key != "prompt" and is_generation_key(key) and not is_missing(value):
                    raise ValueError(f"bench takes settings as flags, and doesn't read {key!r}")
        except ValueError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
        task = row.get("task")
        tasks["prompts" if is_missing(task) or task == "" else str(task)].append(row["prompt"])
    return tasks


def _summarize_measurement(measurement: Measurement) -> dict[str, Any]:
    return {
        "prompts": measurement.prompt_count,
        "same_text": measurement.same_text_count,
        "plain_tokens_per_second": round(measurement.plain_tokens_per_second, 1),
        "tokens_per_second": round(measurement.tokens_per_second, 1),
        "speed_up": round(measurement.speedup, 2),
        "tokens_per_pass": round(measurement.tokens_per_pass, 2),
        "passes": measurement.pass_count,
        "by_depth": [
            {"depth": depth, "drafted": count, "accepted": measurement.accepted_by_depth[depth]}
            for depth, count in sorted(measurement.drafted_by_depth.items())
        ],
        "by_source": [
            {"source": name, "drafted": count, "accepted": measurement.accepted_by_source[name]}
            for name, count in sorted(measurement.drafted_by_source.items())
        ],
    }


def _print_tables(draft_names: dict[str, str], measurements: _TaskMeasurements) -> None:
    """Tables give each draft's label, since its name can be a long path."""
    speed_rows = []
    for task, task_measurements in measurements:
        for label, measurement in zip(draft_names, task_measurements, strict=True):
            summary = _summarize_measurement(measurement)
            cells = [template.format_map(summary) for template in _SPEED_COLUMNS.values()]
            speed_rows.append([task, label, *cells])
    depth_rows = []
    source_rows = []
    for label, total in zip(draft_names, measurements[-1][1], strict=True):
        rates = map(total.compute_depth_rate, _TABLE_DEPTHS)
        depth_rows.append([label, *(f"{rate:.0%}" for rate in rates)])
        for source, drafted_count in sorted(total.drafted_by_source.items()):
            accepted_count = total.accepted_by_source[source]
            rate = f"{accepted_count / drafted_count:.0%}"
            token_share = f"{accepted_count / total.token_count:.0%}"
            source_rows.append([label, source, drafted_count, accepted_count, rate, token_share])

    for label, name in draft_names.items():
        print(f"Draft {label}: {name}")
    print()
    print_table(("Task", "Draft", *_SPEED_COLUMNS), speed_rows)
    print("\nPasses that accept a token, by depth")
    print_table(("Draft", *map(str, _TABLE_DEPTHS)), depth_rows)
    print("\nDraft tokens, by source")
    print_table(("Draft", "Source", "Drafted", "Accepted", "Rate", "Share of text"), source_rows)
