"""With a GPU, test_families.py runs in captured graphs too, but in float32."""

import asyncio
from dataclasses import replace

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

import aserve
from aserve.engine.startup.memory import image_bytes
from aserve.engine.startup.resolve import resolve_plan
from aserve.models.registry import open_checkpoint
from aserve.models.vision.tower import VisionTower
from aserve.settings.engine import EngineSettings
from bench.images import model_folder
from tests.images.models import FAMILIES, noise, user

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FAMILIES)
async def test_graphs_in_bfloat16(oracle_of, name):
    oracle, wide, tall = oracle_of(name), noise(60, 42, seed=1), noise(30, 84, seed=2)
    chats = [user("Compare", wide, "with", tall), user("Only text, and a little more of it."), user(tall, "Well?")]
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 8, "logprobs": True, "prompt_logprobs": True}
    settings = {"dtype": "bfloat16", "chunked_prefill_size": 96, "max_total_tokens": 4096, "max_running_requests": 8}
    async with aserve.Engine(oracle.folder, **settings) as engine:
        completions = await asyncio.gather(*(engine.chat(messages, **options) for messages, _ in chats))
    narrow = replace(oracle, model=AutoModelForImageTextToText.from_pretrained(oracle.folder, dtype=torch.bfloat16))
    cases = [(completion, *chat) for completion, chat in zip(completions, chats, strict=True)]
    errors = torch.cat([oracle.errors(*case) for case in cases])
    transformers_errors = torch.cat([narrow.scores(*case) - oracle.scores(*case) for case in cases]).abs()
    assert errors.median() < 2 * transformers_errors.median()


@torch.no_grad()
def test_the_largest_image_stays_within_its_budget():
    settings = EngineSettings(model=str(model_folder()), load_format="dummy")
    plan = resolve_plan(settings, open_checkpoint(settings.model))
    tower = VisionTower(plan.vision, plan.limits.device, plan.dtype)
    tower.load_dummy(0)
    tower.warm_up()
    image = plan.vision.preprocess(Image.new("RGB", (4096, 4096)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert tower(image).shape[1] == plan.max_image_tokens
    assert torch.cuda.max_memory_allocated() - before < image_bytes(plan, peak=0)
