"""The chat page in Chromium, against the script in conftest.py."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSER_PATH = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(BROWSER_PATH is None, reason="needs Chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def shared_page(base_url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER_PATH)
        page = browser.new_page(viewport={"width": 360, "height": 640})
        page.goto(base_url)
        expect(page.get_by_role("alert")).to_have_text("This server needs a valid API key.")
        page.get_by_label("API key").fill("key")
        page.get_by_role("button", name="Done").click()
        expect(page.locator("#model-name")).to_have_text("toy")
        yield page
        browser.close()


@pytest.fixture
def page(shared_page):
    shared_page.get_by_role("button", name="New chat").click()
    yield shared_page
    assert shared_page.page_errors() == []


def send_message(page, text):
    """Return the request's body."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as request_info:
        page.keyboard.press("Enter")
    return request_info.value.post_data_json


def wait_for_reply(page):
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")


def test_reply_shows_reasoning_speed_and_sources(page):
    send_message(page, "Hi")
    wait_for_reply(page)
    expect(page.locator(".reasoning")).to_have_text("Count.")
    expect(page.locator(".content")).to_have_text("One, two. One, two. One, two.")
    expect(page.get_by_label("Speed")).to_contain_text("51 tokens")
    drafted_token = page.locator(".content [data-color]").first
    expect(drafted_token).to_have_css("text-decoration-line", "none")
    page.get_by_label("Color tokens by source").check()
    expect(drafted_token).to_have_css("text-decoration-line", "underline")
    expect(page.locator(".legend")).to_contain_text("lookup")
    reply = send_message(page, "Again")["messages"][1]
    assert (reply["reasoning_content"], reply["content"][:4]) == ("Count.", "One,")
    wait_for_reply(page)


def test_model_text_stays_text(page):
    send_message(page, "Markup <i>a</i>" + "a" * 100)
    wait_for_reply(page)
    expected = ["<img src=x onerror=alert(1)>", "let é;", "<b>Done</b>"]
    expect(page.locator(".content > *")).to_have_text(expected)
    assert page.locator("main :is(img, b, i)").count() == 0
    assert page.locator("main").evaluate("main => main.scrollWidth <= innerWidth")
    assert "TrustedHTML" in page.evaluate(
        "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.message } }"
    )


def test_stop_cancels_the_request(page, scripted_llm):
    send_message(page, "Endless")
    expect(page.get_by_label("Speed")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Speed")).to_contain_text("stopped")
    while scripted_llm.async_engine.load[0]:
        page.wait_for_timeout(10)
    assert page.locator(".content").inner_text().startswith("tick tick")


def test_rejected_message_returns_to_the_composer(page):
    send_message(page, "a" * 9000)
    expect(page.get_by_role("alert")).to_contain_text("context of 8192")
    expect(page.get_by_label("Message")).to_have_value("a" * 9000)
    assert len(send_message(page, "Hi")["messages"]) == 1
    wait_for_reply(page)
