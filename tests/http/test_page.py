"""The page at the root, in headless Chromium."""

import re
import shutil
import urllib.request

import pytest

from tests.api.models import STORY
from tests.api.serving import serving_in_thread

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

KEY = "clé"
MARKUP = "<b>bold</b> &amp; <img src=x> €"
REPLY_IS_CUED = """\
{%- if messages[-1].content == 'refuse' %}{{ raise_exception('<i>Not that</i>') }}{% endif %}
{{- messages[-1].content }}"""
NOT_ZERO = re.compile("[1-9]")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no chromium on PATH.")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        expect.set_options(timeout=30_000)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A tab in which no script may fail, and the policy may have nothing to block."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda line: re.search("Content.Security|Trusted", line.text) and problems.append(line.text))
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def url(scripted_folder):
    with serving_in_thread(scripted_folder, api_key=KEY, chat_template=REPLY_IS_CUED, served_model_name=MARKUP) as url:
        yield url


@pytest.fixture
def chat(page, url):
    page.goto(url)
    give_key(page, KEY)
    expect(page.locator("#model")).to_have_text(MARKUP)
    return page


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def say(page, text, route="chat/completions", **changes):
    """The body that the page sends. The server gets it with the changes, and greedy so that it keeps to its script."""

    def forward(call):
        call.continue_(post_data={**call.request.post_data_json, "temperature": 0, **changes})

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.route(f"**/v1/{route}", forward, times=1)
    with page.expect_request(f"**/v1/{route}") as sent:
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_the_page_needs_no_key_and_has_a_strict_policy(url):
    with urllib.request.urlopen(url) as reply:
        assert reply.headers["Content-Type"] == "text/html; charset=utf-8"
        policy = dict(rule.split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split("; "))
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert all(re.fullmatch(r"'sha256-\S+'", policy[kind]) for kind in ("script-src", "style-src"))


@pytest.mark.parametrize("end", ["", "/", "/?from=a/link#top"])
def test_it_asks_for_the_key_and_stays_under_its_prefix(page, url, end):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url + end)
    give_key(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The API key is missing or wrong.")
    give_key(page, KEY)
    expect(page.get_by_label("API key")).to_be_hidden()
    say(page, "<story>")
    expect(page.locator(".answer")).to_have_text(STORY)
    assert set(asked[1:]) == {f"{url}/{path}" for path in ("metrics", "v1/models", "v1/chat/completions")}


def test_turns_build_on_each_other_and_a_refused_one_is_left_out(chat):
    say(chat, "<euro>")
    say(chat, "refuse")
    expect(chat.get_by_role("alert")).to_contain_text("<i>Not that</i>")
    expect(chat.get_by_label("Message")).to_have_value("refuse")
    sent = [(message["role"], message["content"]) for message in say(chat, "<story>")["messages"]]
    assert sent == [("user", "<euro>"), ("assistant", "cost: € each"), ("user", "<story>")]
    expect(chat.locator(".answer").last).to_have_text(STORY)
    chat.get_by_role("button", name="New chat").click()
    assert len(say(chat, "<story>")["messages"]) == 1
    expect(chat.locator("article")).to_have_count(2)


def test_markup_stays_text(chat):
    say(chat, MARKUP, guided_choice=[MARKUP])
    expect(chat.locator("article")).to_have_text([MARKUP, MARKUP])
    expect(chat.locator("b, img")).to_have_count(0)


def test_a_reply_streams_and_moves_the_gauges_until_it_is_stopped(chat):
    say(chat, "<story>", ignore_eos=True, max_tokens=60_000)
    expect(chat.locator(".answer")).to_contain_text(STORY)
    for gauge, value in {"running": "1", "queued": "0", "speed": NOT_ZERO, "cache": NOT_ZERO}.items():
        expect(chat.locator(f"#{gauge}")).to_have_text(value)
    chat.get_by_role("button", name="Stop").click()
    expect(chat.locator(".assistant .note")).to_have_text("Stopped.")
    expect(chat.locator("#running")).to_have_text("0")


@pytest.mark.parametrize(
    ("ending", "shown"),
    [('data: {"error": {"message": "It failed."}}\n\n', "It failed."), ("", "The reply broke off.")],
)
def test_a_failure_inside_the_stream_is_shown_after_the_text(chat, ending, shown):
    events = 'data: {"choices": [{"delta": {"reasoning_content": "Hm", "content": "So"}}]}\n\n' + ending
    chat.route("**/v1/chat/completions", lambda call: call.fulfill(body=events))
    chat.get_by_label("Message").fill("Hi")
    chat.get_by_role("button", name="Send").click()
    expect(chat.locator(".assistant p")).to_have_text(["Hm", "So", shown])


def test_polling_rests_in_a_hidden_tab_and_reports_a_lost_server(page, url):
    """Headless tabs are always visible, so the test stands in for the browser's flag."""
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.add_init_script("Object.defineProperty(document, 'hidden', {value: true, writable: true})")
    page.goto(url)
    page.wait_for_timeout(1200)
    assert asked == [url]
    page.evaluate("document.hidden = false")
    give_key(page, KEY)
    expect(page.locator("#queued")).to_have_text("0")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_have_text("The server cannot be reached.")
    expect(page.locator("#queued")).not_to_have_text("0")


def test_a_model_without_a_chat_template_continues_the_text(page, scripted_folder, tmp_path):
    shutil.copytree(scripted_folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jinja"))
    with serving_in_thread(tmp_path) as url:
        page.goto(url)
        assert say(page, "<story>", "completions")["prompt"] == "<story>"
        expect(page.locator(".answer")).to_have_text(STORY)
        expect(page.get_by_text("no chat template")).to_be_visible()
        page.close()
