"""The headline: Forerun beside the fastest tuned peer, at 16, 8 and 4 bits. It redraws the chart.

python benchmarks/compare.py spec-bench.jsonl --peers DIRECTORY

peers.toml lists the candidates, and docs/performance.md says what the directory holds. Tuning
results are kept there, so only the first run tunes.
"""

import argparse
import contextlib
import json
import tomllib
from pathlib import Path

import matplotlib
from engines import create_forerun_engine, create_peer_engine, run_peer_server
from harness import TARGET_MODEL_ID, Json, read_prompts
from matplotlib.figure import Figure
from race import expand_alternatives, measure_candidate, read_tuning_prompts, run_race

DIRECTORY = Path(__file__).resolve().parent
RESULTS_PATH = DIRECTORY / "headline.json"
CHART_PATH = DIRECTORY.parent / "docs/speed.svg"
WEIGHT_FORMATS = {"16": "auto", "8": "int8", "4": "int4"}
PROMPTS_PER_TASK = 4
MAX_TOKENS = 96
_TUNING_PATH = Path("tuning.json")


def tune_peers(bit_width: str, prompts_path: Path, names: list[str] | None) -> dict[str, Json]:
    """Return each peer's fastest command at decoding, with its speeds."""
    speeds = json.loads(_TUNING_PATH.read_text()) if _TUNING_PATH.exists() else {}
    prompts = read_tuning_prompts(prompts_path, TARGET_MODEL_ID)
    peers = tomllib.loads((DIRECTORY / "peers.toml").read_text())[bit_width]
    results = {}
    for name in names or peers:
        commands = expand_alternatives([" ".join(peers[name].split())])
        for command in commands:
            if command not in speeds:
                speeds[command] = measure_candidate(command.format(benchmarks=DIRECTORY), prompts)
                _TUNING_PATH.write_text(json.dumps(speeds, indent=1))
        best_command = max(commands, key=lambda command: speeds[command]["decode"])
        results[name] = {"command": best_command, **speeds[best_command]}
    return results


def race_fastest_peer(bit_width: str, prompts_path: Path, tuning: dict[str, Json]) -> Json:
    peer_name = max(tuning, key=lambda name: tuning[name]["decode"])
    prompts = read_prompts(prompts_path, TARGET_MODEL_ID, PROMPTS_PER_TASK, for_tuning=False)
    engine = create_forerun_engine(TARGET_MODEL_ID, weights=WEIGHT_FORMATS[bit_width], device="cpu")
    with run_peer_server(tuning[peer_name]["command"].format(benchmarks=DIRECTORY)) as port:
        engines = {"Forerun": engine, peer_name: create_peer_engine(port)}
        return {"race": run_race(engines, prompts, MAX_TOKENS), "tuning": tuning}


def print_ratios(results: Json) -> None:
    for bit_width, result in results.items():
        (_, ours), (peer_name, peer) = result["race"].items()
        task_ratios = [speed / peer["tasks"][task] for task, speed in ours["tasks"].items()]
        cells = [
            *(
                f"{ours[x]:.1f} / {peer[x]:.1f} = {ours[x] / peer[x]:.2f}"
                for x in ("decode", "prefill")
            ),
            f"{peer['seconds'] / ours['seconds']:.2f}",
            f"{min(task_ratios):.2f} to {max(task_ratios):.2f}",
        ]
        print("", bit_width, peer_name, *cells, "", sep=" | ")


def draw_chart(results: Json) -> None:
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    labels = {}
    for group_index, (bit_width, result) in enumerate(results.items()):
        for offset, (name, speeds) in enumerate(result["race"].items()):
            y = 2.6 * group_index + offset
            bars = axes.barh(y, speeds["decode"], color="#9aa0a6" if offset else "#1b7f5c")
            axes.bar_label(bars, fmt="%.1f", padding=3)
            labels[y] = f"{name}, {bit_width} bits"
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set_xlabel("Tokens a second: SmolLM2-1.7B-Instruct on 2 cores, beside the fastest peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART_PATH, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path, help='JSON Lines with "id", "task" and "prompt"')
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--widths", nargs="*", choices=WEIGHT_FORMATS, default=list(WEIGHT_FORMATS))
    parser.add_argument("--tune", nargs="+", metavar="PEER", help="others keep their last results")
    arguments = parser.parse_args()
    prompts_path = arguments.prompts.resolve()
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    for bit_width in arguments.widths:
        with contextlib.chdir(arguments.peers):
            stored_tuning = results.get(bit_width, {}).get("tuning", {})
            tuning = stored_tuning | tune_peers(bit_width, prompts_path, arguments.tune)
            results[bit_width] = race_fastest_peer(bit_width, prompts_path, tuning)
        results = {width: results[width] for width in WEIGHT_FORMATS if width in results}
        RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")
    print_ratios(results)
    draw_chart(results)


if __name__ == "__main__":
    main()
