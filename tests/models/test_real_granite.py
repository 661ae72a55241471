import json
from functools import partial

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.serving import serving_in_thread

MODEL = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "The weather now.", "parameters": CITY},
}


@pytest.mark.hub
def test_greedy_text_and_a_tool_call_with_no_flag():
    tokenizer, messages = AutoTokenizer.from_pretrained(MODEL), [{"role": "user", "content": "Describe Paris."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    output = model.generate(prompt, max_new_tokens=24, do_sample=False)
    answer = tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)
    del model
    assert "France" in answer

    with (
        serving_in_thread(MODEL, max_total_tokens=1024) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):
        chat = partial(client.chat.completions.create, model=MODEL, temperature=0)
        assert chat(messages=messages, max_tokens=24).choices[0].message.content == answer
        question = [{"role": "user", "content": "What is the weather in Oslo?"}]
        (call,) = chat(messages=question, tools=[WEATHER], max_tokens=40).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
