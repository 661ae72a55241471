"""Tiny random pooling checkpoints, saved by transformers and sentence-transformers themselves."""

import random
import string

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LENGTH = 160
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "yes", "no", *string.ascii_lowercase]
PAIR_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'query' %}q {% elif m.role == 'document' %}d {% endif %}{{ m.content }} "
    "{% endfor %}[SEP] a"
)
_COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": LENGTH + 2,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_FAMILIES = {
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
    "llama": {"num_key_value_heads": 1},
}


def texts(*lengths, seed=0):
    """Of so many tokens, without the special ones."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(string.ascii_lowercase, k=length)) for length in lengths]


def save_model(folder, family, auto_class=transformers.AutoModel, chat_template=None, **entries):
    config = transformers.AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES.get(family, {}), **entries})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config)
        for name, tensor in model.named_parameters():
            if "norm" in name.lower() or "bias" in name:
                tensor.add_(0.2 * torch.randn_like(tensor))
            elif family == "modernbert":  # It scales its initial weights down.
                tensor.normal_(0, 0.1)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_max_length=LENGTH,
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")],
    ).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, family, modes=("mean",), dense=False, normalize=True):
    """Returns the oracle."""
    stages = [modules.Transformer(save_model(folder / "base", family)), modules.Pooling(64, modes)]
    if dense:
        stages += [modules.Dense(64 * len(modes), 48), modules.Dense(48, 24, bias=False, activation_function=None)]
    model = SentenceTransformer(modules=stages + [modules.Normalize()] * normalize, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def save_cross_encoder(folder, family, num_labels=1, **entries):
    """Returns the oracle."""
    auto_class = transformers.AutoModelForSequenceClassification
    return CrossEncoder(save_model(folder, family, auto_class, num_labels=num_labels, **entries), device="cpu")
