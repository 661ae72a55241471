import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.serving import serving_in_thread

openai = pytest.importorskip("openai")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
def test_the_openai_client_gets_transformers_greedy_text():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def greedy(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=20, do_sample=False)
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = greedy(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    prompt = "Smileys: 😀 😃 😄"
    continuation = greedy(prompt)
    assert "Paris" in answer

    with (
        serving_in_thread(MODEL, max_total_tokens=2048) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as gpt,
    ):
        request = {"model": MODEL, "max_tokens": 20, "temperature": 0}
        assert gpt.chat.completions.create(messages=messages, **request).choices[0].message.content == answer
        chunks = gpt.chat.completions.create(messages=messages, stream=True, **request)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        assert gpt.completions.create(prompt=prompt, **request).choices[0].text == continuation
        chunks = gpt.completions.create(prompt=prompt, stream=True, **request)
        assert "".join(chunk.choices[0].text for chunk in chunks) == continuation
