"""`forerun bench` with several drafts."""

import json
import re
from xml.etree import ElementTree

import model_factories
import pytest

from forerun.cli.comparison import Measurement, measure_drafters
from forerun.llm import LLM

CYCLE = model_factories.create_successor_table(60, {token: (token + 1) % 60 for token in range(60)})


class ThirdTokenWrongDrafter:
    def propose_continuations(self, token_ids):
        return [[token_ids[-1] + 1, token_ids[-1] + 2, 0]]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = model_factories.create_scripted_model(CYCLE)
    return model_factories.save_model(model, tmp_path_factory.mktemp("cycle"))


@pytest.fixture
def bench_command(tmp_path):
    records = [{"prompt": "Hi", "task": "$x_$ [b]"}, {"prompt": "Ho"}, {"prompt": "Ha"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    return ["bench", "--prompts", tmp_path / "p.jsonl", "-n", 9, "--draft-k", 3]


def test_acceptance_is_counted_by_depth_and_source(target):
    """After the first token, 3 passes commit 3 tokens each, and the last has no draft."""
    llm = model_factories.load_llm(target, ThirdTokenWrongDrafter())
    (measurements,) = measure_drafters([llm], [[1], [20]], {"max_tokens": 11, "draft_k": 3})
    total = Measurement.combine(measurements)
    assert (total.prompt_count, total.same_text_count, total.tokens_per_pass) == (2, 2, 2.5)
    assert total.drafted_by_depth == {1: 6, 2: 6, 3: 6}
    assert [total.compute_depth_rate(depth) for depth in (1, 2, 3)] == [0.75, 0.75, 0]
    assert total.drafted_by_source == {"ThirdTokenWrongDrafter": 18}
    assert total.accepted_by_source == {"ThirdTokenWrongDrafter": 12}
    assert total.speedup == pytest.approx(total.plain_seconds / total.seconds)


def test_runs_rotate_and_reuse_neither_prefixes_nor_lookup_tables(target, monkeypatch):
    llms = [model_factories.load_llm(target, "lookup") for _ in range(2)]
    runs = []
    generate = LLM.generate

    def record_run(llm, prompt, **options):
        result = generate(llm, prompt, **options)
        runs.append((llms.index(llm) if options.get("speculate", True) else "plain", result.stats))
        return result

    monkeypatch.setattr(LLM, "generate", record_run)
    measure_drafters(llms, [[0, 1, 2]] * 3, {"max_tokens": 10})
    names, all_stats = zip(*runs[len(llms) :], strict=True)
    assert names == ("plain", 0, 1, 0, 1, "plain", 1, "plain", 0)
    assert {(stats.cached_tokens, stats.accepted) for stats in all_stats} == {(0, 0)}
    assert generate(llms[0], [0, 1, 2], max_tokens=10).stats.accepted  # It has seen the reply.


def test_repeated_draft_merges_and_compare_adds_drafts(run, tiny, bench_command):
    flags = ["--draft", "lookup", "--draft", tiny, "--compare", "none"]
    rows = json.loads(run(*bench_command, *flags, "--compare", f"{tiny}+lookup", "--json")[1])
    drafts = [f"lookup+{tiny}", "none", f"{tiny}+lookup"]
    assert [(row["task"], row["prompts"], row["draft"]) for row in rows] == [
        (*task, draft) for task in [("$x_$ [b]", 1), ("prompts", 2), ("all", 3)] for draft in drafts
    ]
    assert [bool(row["by_source"]) for row in rows[-3:]] == [True, False, True]
    for row in rows:
        assert row["same_text"] == row["prompts"]
        for counts in (row["by_depth"], row["by_source"]):
            assert row["passes"] + sum(item["accepted"] for item in counts) == 8 * row["prompts"]


def test_tables_and_plot_name_each_draft_and_task(run, tiny, bench_command, tmp_path):
    flags = ["--compare", "none", "--compare", tiny, "--plot", tmp_path / "plot.svg"]
    exit_code, stdout, _ = run(*bench_command, *flags)
    assert (exit_code, stdout.splitlines()[:2]) == (0, ["Draft A: none", f"Draft B: {tiny}"])
    assert re.search(r"^ A( +0%){8}", stdout, re.MULTILINE)
    assert re.search(r"^ B +model +\d+ +\d+ +\d+% +\d+%", stdout, re.MULTILINE)
    # matplotlib draws glyphs as paths, after a comment with their text.
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    comments = ElementTree.parse(tmp_path / "plot.svg", parser).iter(ElementTree.Comment)
    assert {"A: none", "$x_$ [b]", "model"} <= {comment.text.strip() for comment in comments}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["bench", "--compare", "lookup+"], "--compare takes"),
        (["bench", *["--compare", "lookup"] * 9], "at most 8"),
        (["bench", "--plot", "plot.txt"], "--plot takes a file name that ends in .png or"),
        (["bench", "--plot", "missing/plot.png"], "--plot can't write missing/plot.png: No such"),
        (["generate", "Hi", "--trace", "notes.txt"], "--trace takes a file name that ends in"),
        (["generate", "Hi", "--trace", "missing/t.html"], "--trace can't write"),
        (["generate", "Hi", "--trace", "directory.html"], "Is a directory"),
        (["generate", "Hi", "--trace", "old.html"], "neither a directory"),
        (["generate", "Hi", "--trace", "new.html"], "neither a directory"),
    ],
)
def test_invalid_flag_is_refused_before_loading_and_changes_no_file(
    run, tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "directory.html").mkdir()
    (tmp_path / "old.html").write_text("old")
    exit_code, _, stderr = run(*arguments, "--model", "./nowhere")
    assert (exit_code, len(stderr.splitlines())) == (1, 1)
    assert expected_message in stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["directory.html", "old.html"]
    assert (tmp_path / "old.html").read_text() == "old"
