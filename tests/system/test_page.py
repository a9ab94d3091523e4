"""The page at `/`, in a real browser, against a server with an API key."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from running import CPU_DEVICE, settings
from scripted_model import write_reciter
from serving import paused, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
KEY = "sesame"
HTML = '<img src="/loaded" onerror="document.title = \'ran\'">'
TEMPLATE = "{# <think></think> #}{{ messages[-1].content }}"  # the prompt ends with the script's cue
SCRIPTS = {
    "markdown": [
        b"<think>",
        b"Plan it.",
        b"</think>",
        b"Use **bold**",
        b":\n\n- one\n",
        b"- two\n\n",
        b"`a<b`",
    ],
    "html": [HTML.encode(), b"\n\n![picture](/loaded)", b" [link](javascript:alert(1))"],
}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tiny_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "scripted.gguf"
    model = write_reciter(tiny_gguf("qwen3moe"), path, SCRIPTS, {"tokenizer.chat_template": TEMPLATE})
    with serving(settings(model, CPU_DEVICE, memory__experts="50%"), api_key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, server):
    """Logged in. No script may fail, and every request must be for the page's own routes."""
    errors, urls, origin = [], [], f"http://127.0.0.1:{server.port}/"
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(origin)
        log_in(page, KEY)
        expect(page.locator("#state")).to_have_text("ready")
        yield page
    assert errors == []
    assert {url.removeprefix(origin).partition("/")[0] for url in urls} <= {"", "static", "page", "v1"}


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def finished_answer(page):
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")
    return page.locator(".assistant").last


def test_an_answer_is_markdown_with_folded_reasoning_and_survives_a_reload(page):
    say(page, "[[markdown]]")
    for _ in range(2):
        answer = finished_answer(page)
        expect(answer.locator("strong")).to_have_text("bold")
        expect(answer.locator("li")).to_have_text(["one", "two"])
        expect(answer.locator("code")).to_have_text("a<b")
        expect(answer.get_by_text("Plan it.")).to_be_hidden()
        answer.get_by_text("Reasoning").click()
        expect(answer.get_by_text("Plan it.")).to_be_visible()
        page.reload()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#messages article")).to_have_count(0)
    page.get_by_role("link", name="[[markdown]]").click()
    expect(page.locator("#messages article")).to_have_count(2)


def test_html_from_the_user_and_the_model_stays_text(page):
    say(page, f"{HTML}[[html]]")
    answer = finished_answer(page)
    expect(answer).to_contain_text(HTML)
    expect(page.locator(".user")).to_contain_text(HTML)
    expect(answer.get_by_role("link")).to_have_text(["picture"])
    expect(page.locator("#chat img, #history img")).to_have_count(0)
    assert page.title() == "Strata"


def test_stop_and_regenerate_with_the_settings(page, server):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("4")
    page.get_by_role("button", name="Done").click()
    with paused(server.engine):
        say(page, "[[markdown]]")
        page.get_by_role("button", name="Stop").click()
        expect(finished_answer(page)).to_contain_text("Stopped")
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Regenerate").click()
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [
        "Be brief.",
        "[[markdown]]",
    ]
    expect(page.locator(".assistant")).to_contain_text(["4 tokens"])
    expect(page.locator(".assistant")).to_contain_text(["cut off"])


def test_an_error_is_shown(page):
    say(page, "long " * 1000)
    expect(finished_answer(page).locator(".error")).to_contain_text("context")


def test_the_monitor_follows_the_engine(page, server):
    say(page, "[[markdown]]")
    finished_answer(page)
    expect(page.locator("#tiers li").first).to_contain_text("%")
    expect(page.locator("#disk-bytes")).to_contain_text("MiB")
    expect(page.locator("#ram")).to_contain_text("Experts")
    expect(page.locator("#cache .legend")).to_contain_text("GPU")
    totals = server.engine.statistics()
    expect(page.locator("#cache-cell")).to_contain_text(f"{totals.layers} layers")
    page.locator("#cache-map").hover(position={"x": 6, "y": 6})
    expect(page.locator("#cache-cell")).to_contain_text("layer 0, expert 0:")


def test_only_the_files_are_served_without_the_key(page, server):
    paths = ("/", "/static/main.js", "/static/../routes.py", "/page/monitor", "/page/markdown")
    assert [server.fetch(path)[0] for path in paths] == [200, 200, 401, 401, 401]
    page.evaluate("sessionStorage.clear()")
    log_in(page, "wrong")
    expect(page.get_by_text("That key was refused")).to_be_visible()


def test_markdown_past_the_limit_is_refused(server):
    headers = {"x-api-key": KEY}
    assert server.fetch("/page/markdown", {"text": "a" * (1 << 18)}, headers)[0] == 413
    assert server.fetch("/page/markdown", {"text": 1}, headers)[0] == 400
