"""The page of `forerun generate --trace`, in Chromium."""

import json
import shutil

import model_factories
import pytest
from playwright.sync_api import sync_playwright

from forerun import Result, Stats, TraceNode, TraceStep
from forerun.cli.trace_page import render_trace_page

BROWSER_PATH = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(BROWSER_PATH is None, reason="needs Chromium on PATH")
MARKUP = "</script><!--<script><img src=x>&amp;{{ data }}"


@pytest.fixture(scope="module")
def shared_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER_PATH)
        yield browser.new_page(viewport={"width": 360, "height": 640})
        browser.close()


@pytest.fixture
def page(shared_page):
    yield shared_page
    assert shared_page.page_errors() == []
    assert {request.url.partition(":")[0] for request in shared_page.requests()} == {"file"}
    assert shared_page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def open_trace(page, path, token_ids, text="", source="lookup"):
    """Each step after the first rejects "z", accepts one token, and samples another."""
    steps = [TraceStep([TraceNode(0, -1, "", None)], [], token_ids[:1], 0, 0.5, 0)]
    for index in range(1, len(token_ids), 2):
        nodes = [
            TraceNode(token_ids[index - 1], -1, "", None),
            TraceNode(ord("z"), 0, "model", 0.7),
            TraceNode(token_ids[index], 0, source, 0.25),
        ]
        steps.append(TraceStep(nodes, [2], token_ids[index : index + 2], 0.001, 0.02, 0.0003))
    stats = Stats(1, new_tokens=len(token_ids), passes=len(steps) - 1, decode_seconds=1)
    result = Result("", token_ids, "length", [], stats, trace=steps)
    html = render_trace_page(result, model_factories.create_byte_tokenizer(), text, text)
    path.write_text(html, encoding="utf-8")
    page.goto(path.as_uri())


def test_generate_writes_a_page_of_its_result(run, tiny, page, tmp_path):
    path = tmp_path / "trace.html"
    flags = ["--draft", tiny, "--draft-k", 3, "--regex", "[a-z]{20}", "--trace", path]
    result = json.loads(run("generate", "Hi", *flags, "--json")[1])
    page.goto(path.as_uri())
    assert page.locator("#reply").text_content() == result["text"] + "</s>"
    assert page.locator("#reply > span").count() == len(result["trace"])
    assert page.locator("#reply .drafted").count() == result["stats"]["accepted"] > 0
    run("generate", "Hi", "-n", 1, "--trace", path)
    page.reload()
    assert page.locator("#step-title").text_content() == "Step 1 of 1"


def test_text_is_never_parsed_as_markup(page, tmp_path):
    reply = f"{MARKUP}\0\x1b\r\u202e\u2028\n日本".encode() + b"\xff!\xf0\x9f"
    token_ids = [*reply, model_factories.EOS, 259]  # The tokenizer has no token 259.
    open_trace(page, tmp_path / "trace.html", token_ids, MARKUP, MARKUP)
    expected = f"{MARKUP}\\x00\\x1b\\x0d\\u202e\u2028\n日本\ufffd!\ufffd</s>"
    assert page.locator("#reply").text_content() == expected
    assert page.locator("#model, #prompt").all_text_contents() == [MARKUP, MARKUP]
    assert MARKUP in page.locator("#legend").text_content()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    page.get_by_role("slider").press("End")
    assert page.locator("#tree bdi").all_text_contents()[:3] == ["\ufffd", "</s>", "#259"]


def test_steps_of_a_long_reply_are_selected_by_keyboard_and_pointer(page, tmp_path):
    open_trace(page, tmp_path / "trace.html", list(b"ab d\n" * 400 + b"e"))
    title = page.locator("#step-title")
    page.keyboard.press("ArrowRight")
    assert title.text_content() == "Step 3 of 1,001"
    assert page.locator("#tree bdi").all_text_contents() == ["·", "d", "↵", "z"]
    captions = ["root", "lookup 25%", "target", "model 70%"]
    assert page.locator("#tree small").all_text_contents() == captions
    assert page.locator("#tree .rejected bdi").all_text_contents() == ["z"]
    times = ["1.0 ms draft", "20.0 ms target", "0.3 ms sample"]
    assert page.locator("#times li").all_text_contents() == times
    page.get_by_role("slider").press("End")
    page.keyboard.press("ArrowLeft")
    assert title.text_content() == "Step 1,000 of 1,001"
    assert 0 < page.locator("[aria-current]").bounding_box()["y"] < title.bounding_box()["y"]
    page.locator("#reply > span").nth(1).click()
    page.get_by_role("button", name="Previous step").click()
    assert page.locator("#outcome").text_content() == "Prefill of a 1-token prompt"


def test_click_anywhere_on_a_bar_selects_its_step(page, tmp_path):
    open_trace(page, tmp_path / "trace.html", list(b"abcde"))
    box = page.locator("#timeline").bounding_box()
    for position in (0.1, 1.1, 2.9, 1.9, 0.9):  # in bars, of which there are 3
        page.mouse.click(box["x"] + box["width"] * position / 3, box["y"] + 10)
        assert page.locator("#step-title").text_content() == f"Step {int(position) + 1} of 3"
