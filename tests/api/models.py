"""Two tiny checkpoints with one byte-level tokenizer: a random one, and one whose weights recite scripts."""

import json
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.tiny import save_tiny_model

VOCAB_SIZE = 384  # More rows than the tokenizer has tokens.
PAD, BOS, EOS, OTHER_EOS = range(4)
SPECIALS = ["<pad>", "<s>", "</s>", "<|end|>"]

# The scripted model follows a cue with its tokens, then EOS. Its only memory is the last token, so each is used once.
SCRIPTS = {
    "story": ["Once", " upon", " a ti", "me, the", " EN", "D came", " at last"],
    "euro": ["cost: ", b"\xe2", b"\x82", b"\xac", " each"],
    "think": ["<think>", "\nLet me", " see.", "\n</th", "ink>\n\n", "Forty", "-two."],
    "calls": [
        "I will look.\n<tool",
        '_call>\n{"name": "wea',
        'ther", "arguments": {"ci',
        'ty": "Oslo"}}\n</tool_call>',
        '\n<tool_call>\n{"name": "clock", ',
        '"arguments": {}}\n</tool_call>',
    ],
    "other": ["Bye", OTHER_EOS, " again"],
    "spare": ["one", VOCAB_SIZE - 1, " two"],
}
STORY = "".join(SCRIPTS["story"])

TEMPLATE = """\
{{- bos_token }}
{%- if tools %}Call with <tool_call>: {{ tools | tojson }}
{% endif %}
{%- for message in messages %}
{%- if message.role == 'system' and not loop.first %}{{ raise_exception('System messages come first') }}{% endif %}
{{- message.role }}: {{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}assistant:
{%- if enable_thinking is false %}<think></think>{% endif %}
{{- '<' + cue + '>' if cue else '' }}
{%- endif %}"""


def _spell(piece):
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    data = piece.encode() if isinstance(piece, str) else piece
    return "".join(chr(byte if byte in printable else 0x100 + others.index(byte)) for byte in data)


def make_tokenizer(scripts):
    pieces = [piece for script in scripts.values() for piece in script if isinstance(piece, str)]
    spellings = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map(_spell, pieces)]
    tokenizer = Tokenizer(models.BPE({spelling: index for index, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens([*SPECIALS, *(f"<{cue}>" for cue in scripts if cue != "think"), "<ponder>"])
    return tokenizer


TOKENIZER = make_tokenizer(SCRIPTS)


def cue(name):
    """The text that starts a script, without its brackets."""
    return "ponder" if name == "think" else name


def script_ids(name, scripts=SCRIPTS, tokenizer=TOKENIZER):
    return [piece if isinstance(piece, int) else tokenizer.token_to_id(_spell(piece)) for piece in scripts[name]]


def save_tokenizer(folder, tokenizer=TOKENIZER):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def save_random_model(folder):
    model = save_tiny_model(folder, vocab_size=VOCAB_SIZE)
    save_tokenizer(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, OTHER_EOS], "top_k": 1}))
    return model


@torch.no_grad()
def save_scripted_model(folder, scripts=SCRIPTS):
    """The layers add nothing, so the head sees the last token alone, and holds the table of what follows it."""
    tokenizer = make_tokenizer(scripts)
    sizes = {"hidden_size": VOCAB_SIZE, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_tiny_model(folder, vocab_size=VOCAB_SIZE, head_dim=16, max_position_embeddings=2**16, **sizes)
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB_SIZE))
    head = model.lm_head.weight.zero_()
    head[EOS] = 2
    for closer in '"}]':  # Under a grammar, end each value as soon as it may end.
        head[tokenizer.token_to_id(closer)] = 1
    for opener in "{o":  # And prefer an object, or <tool_call>, to <think>.
        head[tokenizer.token_to_id(opener)] = 0.5
    for name in scripts:
        for token, following in pairwise(
            [tokenizer.token_to_id(f"<{cue(name)}>"), *script_ids(name, scripts, tokenizer)]
        ):
            head[following, token] = 4
    model.save_pretrained(folder)
    save_tokenizer(folder, tokenizer)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, OTHER_EOS]}))
