"""A tiny checkpoint of each family that sees, with its tokenizer and processor, and what transformers makes of it."""

import base64
import copy
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.tiny import GEMMA4_EDGE, save_tiny_model

_SPECIALS = [
    *("<pad>", "<s>", "</s>", "<image>", "<boi>", "<eoi>", "<video>", "<audio>", "<boa>", "<eoa>", "<|video|>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)),
]
IMAGE, BOI, EOI, VIDEO, AUDIO = range(3, 8)

# It shows the parts of a user's message. Like many, it would print any other role's parts as a Python list.
_TEMPLATE = """\
{%- for message in messages %}{{ message.role }}:
{% if message.content is string or message.role != 'user' %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text | trim }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>
{%- endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""

_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = {**_QWEN_TOWER, "patch_size": 4, "num_position_embeddings": 64}
_QWEN_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 96 * 96}}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI}
_GEMMA4_IDS |= {"video_token_id": VIDEO, "audio_token_id": AUDIO}
_GEMMA4_TOWER = {**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
_GEMMA4_IMAGES = {"patch_size": 2, "max_soft_tokens": 70}
_BOTH_WAYS = {"use_bidirectional_attention": "vision", "pad_token_id": 0, "num_hidden_layers": 4}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


@dataclass(frozen=True)
class Family:
    model_type: str
    text_family: str
    text: dict
    wrapper: dict
    processor: str
    image_processor: str
    images: dict
    placeholder: str = "<image>"


def _qwen(model_type, text_family, text, tower, processor="Qwen3VLProcessor"):
    wrapper = {**_QWEN_IDS, "vision_config": tower}
    images = "Qwen2VLImageProcessorPil", _QWEN_IMAGES
    return Family(model_type, text_family, text, wrapper, processor, *images, "<boi><image><eoi>")


def _gemma4(text, **tower):
    wrapper = {**_GEMMA4_IDS, "vision_config": {**_GEMMA4_TOWER, **tower}}
    return Family("gemma4", "gemma4_text", text, wrapper, "Gemma4Processor", "Gemma4ImageProcessorPil", _GEMMA4_IMAGES)


_DEEPSTACK = {**_QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]}
_QWEN3_5 = _mrope(3, 3, 2, partial_rotary_factor=0.5)
FAMILIES = {
    "qwen3_5": _qwen("qwen3_5", "qwen3_5_text", _QWEN3_5, _QWEN3_TOWER),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_moe_text", _QWEN3_5, _QWEN3_TOWER),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3", {**_mrope(8, 4, 4), "tie_word_embeddings": False}, _DEEPSTACK),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_moe", _mrope(8, 4, 4), _DEEPSTACK),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        "qwen2",
        {**_mrope(2, 3, 3), "use_sliding_window": False},
        {**_QWEN_TOWER, "patch_size": 4, "window_size": 32, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "gemma3": Family(
        "gemma3",
        "gemma3_text",
        {"num_hidden_layers": 3},
        {
            "vision_config": {**_TOWER, "image_size": 24, "patch_size": 2, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            "image_token_index": IMAGE,
            "boi_token_index": BOI,
            "eoi_token_index": EOI,
        },
        "Gemma3Processor",
        "Gemma3ImageProcessorPil",
        {"size": {"height": 24, "width": 24}},
        "<boi>",
    ),
    "gemma4": _gemma4(_BOTH_WAYS, standardize=True),
    "gemma4_edge": _gemma4({**GEMMA4_EDGE, "pad_token_id": 0}, use_clipped_linears=True),
    "gemma4_unified": Family(
        "gemma4_unified",
        "gemma4_unified_text",
        _BOTH_WAYS,
        {**_GEMMA4_IDS, "vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 2}},
        "Gemma4UnifiedProcessor",
        "Gemma4UnifiedImageProcessor",
        {**_GEMMA4_IMAGES, "do_resize": True},
    ),
    "idefics3": Family(
        "idefics3",
        "llama",
        {"pad_token_id": 0},
        {"vision_config": {**_TOWER, "image_size": 32, "patch_size": 4}, "scale_factor": 2, "image_token_id": IMAGE},
        "Idefics3Processor",
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
}


def _make_tokenizer(placeholder):
    """One token for each byte, and for runs of newlines, so that text beside an image's can join it."""
    spellings = [*_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    spellings += [f"w{number}" for number in range(len(spellings), 512)]  # So that every reply has a text.
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(spellings)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIALS)
    names = ("image", "boi", "eoi", "video", "audio", "boa", "eoa")
    roles = {f"{name}_token": f"<{name}>" for name in names} | {
        "vision_start_token": "<boi>",
        "vision_end_token": "<eoi>",
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=roles,
        chat_template=_TEMPLATE.replace("IMAGE", placeholder),
    )


def _make_processor(family, tokenizer):
    processor_class = getattr(transformers, family.processor)
    parts = {"tokenizer": tokenizer, "image_processor": getattr(transformers, family.image_processor)(**family.images)}
    unused = {
        "video_processor": transformers.Qwen2VLVideoProcessor,
        "feature_extractor": transformers.WhisperFeatureExtractor,
    }
    parts |= {name: make() for name, make in unused.items() if name in processor_class.get_attributes()}
    lengths = {"gemma3": {"image_seq_length": 36}, "idefics3": {"image_seq_len": 16}}.get(family.model_type, {})
    return processor_class(**parts, **lengths, chat_template=tokenizer.chat_template)


@dataclass
class Oracle:
    folder: Path
    model: object
    processor: object

    def inputs(self, messages, images, **options):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        given = {"images": [images]} if images else {}
        return self.processor(text=[text], **given, add_special_tokens=False, return_tensors="pt", **options)

    @torch.no_grad()
    def logprobs(self, inputs, output):
        """[positions, vocabulary]; row i is the distribution of token i + 1."""
        more = torch.tensor([output], dtype=torch.long)
        tails = {"input_ids": more, "attention_mask": torch.ones_like(more)}
        tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(more))
        whole = {name: torch.cat([value, tails[name]], 1) if name in tails else value for name, value in inputs.items()}
        if self.model.config.model_type == "gemma4_unified" and "mm_token_type_ids" in whole:
            # Its forward alone lets the full layers look ahead too, unlike Gemma 4's and unlike its own masks here.
            embedded, positions = (
                self.model.get_input_embeddings()(whole["input_ids"]),
                whole["attention_mask"].cumsum(1) - 1,
            )
            whole["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, embedded, whole["attention_mask"], None, positions, whole["mm_token_type_ids"]
            )
        return self.model(**whole, use_cache=False).logits[0].float().log_softmax(-1)

    def scores(self, completion, messages, images):
        """Its own logprobs for all the tokens of a completion that has its prompt's too."""
        tokens = [score.token_id for score in (*completion.prompt_logprobs, *completion.logprobs)]
        return self.logprobs(self.inputs(messages, images), completion.token_ids)[range(len(tokens)), tokens]

    def errors(self, completion, messages, images):
        given = torch.tensor([score.logprob for score in (*completion.prompt_logprobs, *completion.logprobs)])
        return (given - self.scores(completion, messages, images)).abs()

    def check(self, completion, messages, images, tolerance=1e-3, **options):
        """For a greedy completion with logprobs."""
        inputs = self.inputs(messages, images, **options)
        tokens = [*inputs["input_ids"][0].tolist(), *completion.token_ids]
        assert completion.prompt_tokens == inputs["input_ids"].shape[1]
        table = self.logprobs(inputs, completion.token_ids)[:-1]
        expected, scores = table[range(len(table)), tokens[1:]], [*completion.prompt_logprobs, *completion.logprobs]
        assert [score.token_id for score in scores] == tokens[-len(scores) :]
        assert [score.logprob for score in scores] == pytest.approx(expected[-len(scores) :].tolist(), abs=tolerance)
        assert (expected >= table.amax(1) - tolerance)[-len(completion.token_ids) :].all()


def save_vision_model(folder, name, seed=0):
    family = FAMILIES[name]
    text = save_tiny_model(folder / "text", family.text_family, seed, **family.text)
    entries = {key: value for key, value in text.config.to_dict().items() if key not in ("model_type", "architectures")}
    if name == "idefics3":
        entries["model_type"] = "llama"
    wrapper = {**copy.deepcopy(family.wrapper), "tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(family.model_type, text_config=entries, **wrapper)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        for key, tensor in model.state_dict().items():
            if key.endswith(("_min", "_max")):  # The lower bounds stay infinite.
                tensor.clamp_(max=1.0)
            elif key.endswith("A_log"):
                tensor.uniform_(-6, -1)
            elif tensor.dim() < 2:
                tensor.add_(0.2 * torch.randn_like(tensor))
            else:
                tensor.normal_(0, 0.1)
        # A reply must hold no image token, which transformers would count against the images.
        model.lm_head.weight[: len(_SPECIALS)] *= 0.01
    model.save_pretrained(folder)
    tokenizer = _make_tokenizer(family.placeholder)
    tokenizer.save_pretrained(folder)
    processor = _make_processor(family, tokenizer)
    stored = json.loads(processor.image_processor.to_json_string())
    if name.startswith("gemma4"):  # As transformers 5 saves it.
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": stored}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    return Oracle(folder, model.eval(), processor)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def user(*parts):
    """A conversation in transformers' spelling, which the Python API takes too, and its images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}], [part for part in parts if not isinstance(part, str)]
