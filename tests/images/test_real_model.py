import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3ImageProcessorPil

import aserve
from tests.images.models import user

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the shape? Answer briefly."


def drawing(colour, size=(400, 300)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), min(size) // 3, fill=colour)
    return image


@pytest.mark.hub
@pytest.mark.parametrize(
    "sizes",
    [{"size": {"longest_edge": 1024}}, {}],
    ids=["three tiles", "the model's own sizes"],
)
def test_transformers_greedy_text_and_logprobs(sizes):
    messages, images = user(drawing("red", (400, 180)), QUESTION)
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor = Idefics3ImageProcessorPil.from_pretrained(MODEL, **sizes)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=images, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    output = model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    expected = torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), tokens]
    del model

    with aserve.LLM(MODEL, device="cpu", max_total_tokens=2048, mm_processor_kwargs=sizes) as llm:
        completion = llm.chat(messages, temperature=0, max_tokens=12, logprobs=True)
    assert (completion.prompt_tokens, completion.token_ids) == (inputs["input_ids"].shape[1], tokens)
    assert [score.logprob for score in completion.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert completion.text == processor.decode(tokens, skip_special_tokens=True)
    assert "red" in completion.text.lower()


@pytest.mark.hub
@pytest.mark.gpu
def test_it_answers_rightly_in_bfloat16():
    colours = ["red", "green", "blue", "yellow"]
    with aserve.LLM(MODEL, dtype="bfloat16", max_total_tokens=16384) as llm:
        answers = llm.chat([user(drawing(colour), QUESTION)[0] for colour in colours], temperature=0, max_tokens=12)
    assert [[colour for colour in colours if colour in answer.text.lower()] for answer in answers] == [
        [colour] for colour in colours
    ]
