"""`aserve.LLM`: lists of prompts, without asyncio."""

import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aserve
from aserve.engine.loop import StepLoop
from tests.api.models import STORY, TOKENIZER
from tests.api.serving import own_threads, small
from tests.command import process
from tests.tiny import oracle_logprobs

ENDLESS = {"ignore_eos": True, "temperature": 0}
STORY_IDS, OTHER_IDS = (TOKENIZER.encode(cue).ids for cue in ("<story>", "<other>"))


@pytest.fixture(scope="module")
def llm(scripted_folder):
    with aserve.LLM(scripted_folder, **small({"chat_template": "{{ messages[-1].content }}"})) as llm:
        yield llm


def texts(completions):
    return [completion.text for completion in completions]


def said(text):
    return [{"role": "user", "content": text}]


def lasting_threads():
    return {thread for thread in own_threads() if thread.name in ("aserve-engine", "aserve-loop")}


def until_busy(llm):
    while llm.flush_cache():
        time.sleep(0.01)


def test_a_list_of_any_kind_gives_a_list_and_one_prompt_one_completion(llm):
    cues, ids = ["<story>", "<other>"], [STORY_IDS, OTHER_IDS]
    for prompts in (cues, tuple(cues), iter(cues), np.array(cues), ids, np.array(ids), [np.array(STORY_IDS), cues[1]]):
        assert texts(llm.generate(prompts, temperature=0)) == [STORY, "Bye"]
    for prompt in ("<story>", STORY_IDS, np.array(STORY_IDS)):
        assert llm.generate(prompt, temperature=0).text == STORY
    assert llm.generate([]) == llm.chat([]) == []
    assert texts(llm.chat(map(said, cues), temperature=0)) == [STORY, "Bye"]
    assert llm.chat(said("<story>"), temperature=0).text == STORY


def test_each_prompt_may_have_its_own_options(llm):
    own = [{"max_tokens": 1}, {}, {"stop": " upon"}]
    assert texts(llm.generate(["<story>"] * 3, own, max_tokens=2, temperature=0)) == ["Once", "Once upon", "Once"]
    assert texts(llm.generate(["<story>"] * 2, {"max_tokens": 1, "temperature": 0})) == ["Once", "Once"]


def test_far_more_prompts_than_the_queue_holds_match_transformers_in_order(random_folder, oracle):
    prompts = [[5 + index] * (1 + index % 7) for index in range(40)]
    lengths = [{"max_tokens": 1 + index * 5 % 9} for index in range(40)]
    with aserve.LLM(random_folder, **small({"max_running_requests": 4, "max_queued_requests": 0})) as llm:
        completions = llm.generate(prompts, lengths, **ENDLESS)
    for prompt, options, completion in zip(prompts, lengths, completions, strict=True):
        rows = oracle_logprobs(oracle, prompt + completion.token_ids)[len(prompt) - 1 : -1]
        assert (len(rows), completion.token_ids) == (options["max_tokens"], rows.argmax(-1).tolist())


def test_a_bad_prompt_is_named_and_ends_the_call_or_fails_alone(llm):
    with pytest.raises(aserve.RequestError, match=r"^prompts\[1\]: .*maximum context length"):
        llm.generate(["Hi", "a" * 70_000], **ENDLESS)
    assert llm.flush_cache()  # The endless prompt was aborted.
    error, story, other = llm.generate([None, "<story>", "<other>"], return_exceptions=True, temperature=0)
    assert (story.text, type(error), other.text) == (STORY, aserve.RequestError, "Bye")


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("generate", [None], "a string or token ids"),
        ("generate", [{"prompt": "Hi"}], "a string or token ids"),
        ("generate", [b"Hi"], "a string or token ids"),
        ("generate", [["a", "b"], [{}]], "1 entries for 2 prompts"),
        ("generate", ["a", 0.5], "sampling_params must be a dict"),
        ("generate", [["a"], {"temprature": 1}], "temprature"),
        ("chat", ["Hi"], "messages must be a list"),
        ("chat", [["Hi"]], r"messages\[0\]: messages must be a list"),
    ],
)
def test_bad_calls_raise(llm, method, arguments, cause):
    with pytest.raises(aserve.RequestError, match=cause):
        getattr(llm, method)(*arguments)


def test_the_progress_bar_stays_out_of_a_log_unless_it_is_asked_for(llm, capsys):
    llm.generate(["<other>"] * 3)
    assert capsys.readouterr().err == ""
    llm.generate(["<other>"] * 3, use_tqdm=True)
    assert "3/3" in capsys.readouterr().err


async def test_it_works_under_a_running_event_loop_as_in_a_notebook(llm):
    assert llm.generate("<story>", temperature=0).text == STORY


def test_an_interrupt_aborts_the_call_and_leaves_the_model_usable(llm):
    def interrupt():
        until_busy(llm)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            llm.generate(["Hi"] * 2, **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert llm.generate("<story>", temperature=0).text == STORY
    assert llm.flush_cache()


def test_threads_share_it_and_closing_fails_their_calls(scripted_folder):
    before = lasting_threads()
    with ThreadPoolExecutor() as pool, aserve.LLM(scripted_folder, **small({})) as llm:
        endless = pool.submit(llm.generate, ["Hi"], return_exceptions=True, **ENDLESS)
        until_busy(llm)
        assert llm.generate("<story>", temperature=0).text == STORY
    assert lasting_threads() == before
    with pytest.raises(aserve.EngineError, match="shut down"):
        endless.result()
    with pytest.raises(aserve.EngineError, match="closed"):
        llm.generate("Hi")
    llm.close()


def test_dropping_it_or_failing_to_start_leaves_no_thread(scripted_folder, tmp_path):
    before = lasting_threads()
    gc.disable()
    try:
        llm = aserve.LLM(scripted_folder, **small({}))
        llm.generate(["Hi"], max_tokens=1)
        assert len(lasting_threads() - before) == 2
        del llm
        assert lasting_threads() == before
    finally:
        gc.enable()
    with pytest.raises(aserve.StartError, match=r"config\.json"):
        aserve.LLM(tmp_path)
    assert lasting_threads() == before


def test_an_engine_that_dies_raises_even_where_errors_are_returned(scripted_folder, monkeypatch):
    with aserve.LLM(scripted_folder, **small({})) as llm:
        monkeypatch.setattr(StepLoop, "_collect", lambda *arguments: 1 / 0)
        with pytest.raises(aserve.EngineError, match="by zero"):
            llm.generate(["a", "b"], return_exceptions=True)


async def test_a_script_that_never_closes_it_exits_cleanly(scripted_folder):
    """Also where, as in Python 3.12, no thread may start once the program is exiting."""
    script = f"""
import atexit, threading, aserve
atexit.register(lambda: print(sum(thread.name == "aserve-engine" for thread in threading.enumerate())))
llm = aserve.LLM({str(scripted_folder)!r}, **{small({})!r})
print(llm.generate("<other>", temperature=0).text)
def refuse(thread): raise RuntimeError("can't create new thread at interpreter shutdown")
threading.Thread.start = refuse
"""
    async with process("-c", script) as child:
        output = (await child.stdout.read()).decode()
        assert (output.splitlines()[-2:], "Traceback" in output, await child.wait()) == (["Bye", "0"], False, 0)
