"""The page at the root, in headless Chromium."""

import contextlib
import json
import re
import shutil
import socket
import urllib.request

import pytest

from tests.api.models import STORY
from tests.api.serving import serving_in_thread
from tests.images.models import encoded, noise, save_vision_model

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

KEY = "clé"
MARKUP = "<b>bold</b> &amp; <img src=x> €"
REPLY_IS_CUED = """\
{%- if messages[-1].content == 'refuse' %}{{ raise_exception('<i>Not that</i>') }}{% endif %}
{{- messages[-1].content }}"""
UNREACHABLE = "The server cannot be reached."
CODE = 'def f(x):\n\treturn "<b>" + x\n\n    ```\nprint(f("' + "wide " * 40 + '"))'
WITH_CODE = f"Call `f`:\n\n```python\n{CODE}\n```\n\nThat is all."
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


@pytest.fixture(scope="module")
def base_folder(scripted_folder, tmp_path_factory):
    """A model without a chat template."""
    folder = tmp_path_factory.mktemp("base")
    return shutil.copytree(scripted_folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jinja"))


class Restartable:
    """One address, at which servers come and go."""

    def __init__(self):
        self._running = contextlib.ExitStack()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]

    def start(self, folder, **settings):
        self.stop()
        return self._running.enter_context(serving_in_thread(folder, port=self._port, **settings))

    def stop(self):
        self._running.close()


@pytest.fixture
def server():
    server = Restartable()
    yield server
    server.stop()


def reply_with(page, *deltas, ending="data: [DONE]\n\n"):
    """The page gets these deltas in place of the model's."""
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/v1/chat/completions", lambda call: call.fulfill(body=events + ending), times=1)
    page.get_by_label("Message").fill("Hi")
    page.keyboard.press("Enter")
    until_replied(page)


def send_and_hold(page, text, send):
    """The page's request, which gets no answer until the test gives one."""
    held = []
    page.route("**/v1/chat/completions", lambda call: held.append(call), times=1)
    page.get_by_label("Message").fill(text)
    send()
    while not held:
        page.wait_for_timeout(10)
    return held[0]


def until_replied(page):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def contents(body):
    return [message["content"] for message in body["messages"]]


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def say(page, text, route="chat/completions", **changes):
    """The body that the page sends. The server gets it with the changes, and greedy so that it keeps to its script."""

    def forward(call):
        call.continue_(post_data={**call.request.post_data_json, "temperature": 0, **changes})

    until_replied(page)
    page.route(f"**/v1/{route}", forward, times=1)
    with page.expect_request(f"**/v1/{route}") as sent:
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_the_page_needs_no_key_and_has_a_strict_policy(url):
    with urllib.request.urlopen(url) as reply:
        assert reply.headers["Content-Type"] == "text/html; charset=utf-8"
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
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
    assert set(asked[1:]) == {f"{url}/{path}" for path in ("metrics", "v1/models", "model_info", "v1/chat/completions")}


def test_turns_build_on_each_other_and_a_refused_one_is_left_out(chat):
    say(chat, "<euro>")
    say(chat, "refuse")
    expect(chat.get_by_role("alert")).to_contain_text("<i>Not that</i>")
    expect(chat.get_by_text("left out of the conversation")).to_be_visible()
    expect(chat.get_by_label("Message")).to_have_value("refuse")
    sent = [(message["role"], message["content"]) for message in say(chat, "<story>")["messages"]]
    assert sent == [("user", "<euro>"), ("assistant", "cost: € each"), ("user", "<story>")]
    expect(chat.locator(".answer").last).to_have_text(STORY)
    chat.get_by_role("button", name="New chat").click()
    assert len(say(chat, "<story>")["messages"]) == 1
    expect(chat.locator("article")).to_have_count(2)


def test_markup_stays_text(chat):
    say(chat, MARKUP, guided_choice=[MARKUP])
    expect(chat.locator("article")).to_have_text([MARKUP, MARKUP], use_inner_text=True)
    reply_with(chat, {"reasoning_content": MARKUP, "content": f"`{MARKUP}`\n```<img>\n{MARKUP}"})
    expect(chat.locator(".reasoning:not(:empty), code")).to_have_text([MARKUP] * 3)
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
    reply_with(chat, {"reasoning_content": "Hm", "content": "So"}, ending=ending)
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
    expect(page.get_by_role("status")).to_have_text(UNREACHABLE)
    expect(page.locator("#queued")).not_to_have_text("0")


def test_it_follows_restarts_from_a_base_model_to_a_chat_model_and_back(page, server, base_folder, scripted_folder):
    plain = page.get_by_text("no chat template")
    page.goto(server.start(base_folder, served_model_name="base"))
    assert say(page, "<story>", "completions")["prompt"] == "<story>"
    expect(page.locator(".answer")).to_have_text(STORY)
    expect(plain).to_be_visible()

    server.stop()
    expect(page.get_by_role("status")).to_have_text(UNREACHABLE)
    server.start(scripted_folder, served_model_name="tuned", chat_template=REPLY_IS_CUED)
    expect(page.locator("#model")).to_have_text("tuned")
    expect(page.get_by_text("The model is now tuned.")).to_be_visible()
    expect(page.get_by_role("status")).to_be_hidden()
    expect(plain).to_be_hidden()
    assert contents(say(page, "<other>")) == ["<story>", STORY, "<other>"]
    expect(page.locator(".answer").last).to_have_text("Bye")

    # A hidden tab sees no outage, and the name stays the same.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, writable: true})")
    server.start(base_folder, served_model_name="tuned", context_length=64)
    assert say(page, "<other>", "completions")["max_tokens"] == 32
    expect(plain).to_be_visible()
    until_replied(page)
    server.start(scripted_folder, served_model_name="tuned", chat_template=REPLY_IS_CUED)
    assert len(say(page, "<story>")["messages"]) == 7
    expect(plain).to_be_hidden()


def test_a_restart_breaks_a_reply_off_and_the_chat_goes_on(page, server, scripted_folder):
    page.goto(server.start(scripted_folder, chat_template=REPLY_IS_CUED))
    say(page, "<story>", ignore_eos=True, max_tokens=60_000)
    expect(page.locator(".answer")).to_contain_text(STORY)
    server.start(scripted_folder, chat_template=REPLY_IS_CUED)
    expect(page.get_by_role("alert")).to_have_text("The server has shut down.")
    question, answer, _ = contents(say(page, "<other>"))
    assert (question, answer[: len(STORY)]) == ("<story>", STORY)
    expect(page.locator(".answer").last).to_have_text("Bye")


def test_the_key_form_shows_an_outage_and_follows_the_servers_key(page, server, scripted_folder):
    form, status, refusal = page.get_by_label("API key"), page.get_by_role("status"), page.locator("#refusal")
    page.goto(server.start(scripted_folder, api_key="first"))
    expect(form).to_be_focused()
    server.stop()
    expect(status).to_have_text(UNREACHABLE)
    give_key(page, "first")

    server.start(scripted_folder, api_key="second", served_model_name="locked")
    expect(refusal).to_have_text("The API key is missing or wrong.")
    expect(page.get_by_text(UNREACHABLE)).to_have_count(0)
    server.stop()
    expect(status).to_have_text(UNREACHABLE)

    server.start(scripted_folder, served_model_name="open")
    expect(page.locator("#model")).to_have_text("open")
    expect(form).to_be_hidden()
    expect(status).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_double_click_neither_stops_its_own_reply_nor_sends_a_draft(chat):
    send, stop = (chat.get_by_role("button", name=name) for name in ("Send", "Stop"))
    held = send_and_hold(chat, "<story>", send.dblclick)
    held.continue_(post_data={**held.request.post_data_json, "temperature": 0})
    expect(chat.locator("article")).to_have_text(["<story>", STORY], use_inner_text=True)
    until_replied(chat)
    send_and_hold(chat, "Hi", send.click)
    chat.get_by_label("Message").fill("A draft")
    stop.dblclick(delay=50)
    expect(chat.locator(".assistant .note").last).to_have_text("Stopped.")
    expect(chat.get_by_label("Message")).to_have_value("A draft")


def test_a_question_that_is_stopped_before_its_first_token_stays_in_the_context(chat):
    send_and_hold(chat, "First", chat.get_by_role("button", name="Send").click)
    chat.get_by_role("button", name="Stop").click()
    assert contents(say(chat, "<story>")) == ["First", "<story>"]
    expect(chat.locator(".answer").last).to_have_text(STORY)


def test_the_focus_returns_to_the_message_when_a_reply_ends_under_stop(chat):
    held = send_and_hold(chat, "Hi", chat.get_by_role("button", name="Send").click)
    chat.get_by_role("button", name="Stop").focus()
    held.fulfill(body="data: [DONE]\n\n")
    expect(chat.get_by_label("Message")).to_be_focused()


def test_reasoning_is_apart_from_the_answer_and_is_not_sent_back(chat):
    reply_with(chat, {"reasoning_content": "Let me see."}, {"content": "Forty-two."})
    expect(chat.locator("details .reasoning")).to_have_text("Let me see.")
    chat.get_by_text("Reasoning").click()
    expect(chat.locator(".assistant")).to_have_text("Reasoning Forty-two.", use_inner_text=True)
    assert contents(say(chat, "<story>")) == ["Hi", "Forty-two.", "<story>"]


@pytest.mark.parametrize("has_clipboard_api", [True, False], ids=["localhost", "plain HTTP"])
def test_code_is_in_a_block_that_can_be_copied(chat, has_clipboard_api):
    if not has_clipboard_api:
        chat.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    code = f"{CODE}  # {has_clipboard_api}"  # The clipboard outlives a tab.
    text = WITH_CODE.replace(CODE, code)
    reply_with(chat, {"content": text})
    expect(chat.locator("figcaption span")).to_have_text("python")
    expect(chat.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    chat.get_by_role("button", name="Copy").click()
    expect(chat.get_by_role("button", name="Copied", exact=True)).to_be_visible()
    chat.get_by_label("Message").press("Control+V")
    expect(chat.get_by_label("Message")).to_have_value(code)
    assert contents(say(chat, "<story>"))[1] == text


def test_code_is_found_however_the_reply_is_cut_into_events(chat):
    for text, prose, code in (
        (WITH_CODE, ["Call f:", "That is all."], [CODE]),
        ("1. Run:\r\n   ~~~sh\r\n   ls\r\n     -l\r\n   ~~~\r\n2. Look.", ["1. Run:", "2. Look."], ["ls\n  -l"]),
        ("````md\n```js\na\n```\n````\n```\ncut sh", [], ["```js\na\n```", "cut sh"]),
        ("```a``` is no fence,\n\n  nor is ` or ``", ["```a``` is no fence,\n\n  nor is ` or ``"], []),
    ):
        for pieces in ([text], text):
            reply_with(chat, *({"content": piece} for piece in pieces))
            answer = chat.locator(".answer").last
            assert (answer.locator("p").all_text_contents(), answer.locator("pre").all_text_contents()) == (prose, code)


def test_a_small_phone_gives_the_conversation_most_of_its_screen(chat):
    chat.set_viewport_size({"width": 320, "height": 568})
    reply_with(chat, {"content": WITH_CODE})
    assert chat.get_by_role("log").bounding_box()["height"] > 400
    for part in ("html", "main", "dl"):
        assert chat.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth"), part
    expect(chat.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_the_end_stays_in_view_while_the_box_grows_unless_the_reader_has_scrolled_up(chat):
    reply_with(chat, {"content": "line\n" * 100 + "`end`"})
    for lines in (3, 6):
        chat.get_by_label("Message").fill("draft\n" * lines)
        expect(chat.locator("code")).to_be_in_viewport(ratio=0.9)
    chat.get_by_role("log").evaluate("log => log.scrollTop = 0")
    chat.get_by_label("Message").fill("")
    chat.evaluate("new Promise(done => setTimeout(() => requestAnimationFrame(() => requestAnimationFrame(done))))")
    expect(chat.locator(".user")).to_be_in_viewport()


def test_the_message_box_grows_up_to_a_limit_and_shrinks_once_sent(chat):
    box, heights = chat.get_by_label("Message"), []
    for lines in (1, 4, 400):
        box.fill("\n".join(["line"] * lines))
        heights.append(box.bounding_box()["height"])
    assert heights[0] * 2 < heights[1] < heights[2] < chat.viewport_size["height"] / 3
    say(chat, "<story>")
    assert box.bounding_box()["height"] == heights[0]


def test_only_a_model_that_sees_takes_an_image(page, server, scripted_folder, tmp_path):
    save_vision_model(tmp_path, "idefics3")
    page.goto(server.start(tmp_path, context_length=160))
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image", exact=True).click()
    files = [
        {"name": f"{seed}.png", "mimeType": "image/png", "buffer": encoded(noise(40, 40, seed))} for seed in (0, 1)
    ]
    chooser.value.set_files(files)
    expect(page.get_by_label("Remove the image")).to_have_count(2)
    page.get_by_label("Remove the image").first.click()
    page.get_by_label("Message").fill("What is it?")
    with page.expect_response("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert sent.value.status == 200
    assert [part["type"] for part in sent.value.request.post_data_json["messages"][0]["content"]] == [
        "image_url",
        "text",
    ]
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 40)
    expect(page.get_by_label("Remove the image")).to_have_count(0)

    server.start(scripted_folder)
    expect(page.locator("#attach")).to_be_hidden()
