"""A small byte-level tokenizer with every family's markers, and ways to walk a grammar over it."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from aserve.api.grammar import GrammarCompiler

CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = DEEPSEEK_MARKERS = [
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
]


class Vocabulary:
    def __init__(self, markers=True, spare_rows=0, eos=("</s>", "<|eot|>"), special=()):
        merges = [("Ġ", "Ġ"), ("a", "b"), ('"', ":"), ("{", '"'), ('"', "}"), ("}", "}"), ("Ċ", "Ċ")]
        tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
        backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["</s>", "<|eot|>", *special])
        if markers:
            backend.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"])
            backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", *DEEPSEEK_MARKERS, "[last]"])
        self.backend = backend
        self.size = backend.get_vocab_size() + spare_rows
        self.eos = {backend.token_to_id(token) for token in eos}
        self.compiler = GrammarCompiler(PreTrainedTokenizerFast(tokenizer_object=backend), self.size, self.eos)

    def encode(self, text):
        return self.backend.encode(text).ids

    def allowed(self, position):
        mask = np.full(-(-self.size // 32), -1, np.int32)
        position.fill_mask(mask)
        return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())

    def accepts(self, spec, text):
        """Whether some tokens that the masks allow spell the text and then end."""
        position = self.compiler.compile(spec).start()
        rest = self.encode(text)
        while rest:
            allowed = self.allowed(position)
            if rest[0] not in allowed:  # A mask may insist on another spelling of the same text.
                ahead = self.backend.decode(rest, skip_special_tokens=False)
                fitting = [t for t in allowed if (s := self.backend.decode([t])) and ahead.startswith(s)]
                if not fitting:
                    return False
                rest = [fitting[0], *self.encode(ahead.removeprefix(self.backend.decode(fitting[:1])))]
            position.advance(rest.pop(0))
        return self.eos <= self.allowed(position)

    def sample(self, spec, rng):
        """A random text of the grammar. Closing tokens are favoured so that it ends."""
        position = self.compiler.compile(spec).start()
        closers = {self.backend.token_to_id(token) for token in '"}]),'} | set(self.backend.get_added_tokens_decoder())
        tokens = []
        while len(tokens) < 5000:
            allowed = self.allowed(position)
            spelled = self.encode("</parameter>")  # Chance alone would never spell this end of a free text.
            if len(allowed) > 150 and rng.random() < 0.1:
                while spelled and spelled[0] in self.allowed(position):
                    position.advance(spelled[0])
                    tokens.append(spelled.pop(0))
                continue
            token = rng.choice(sorted((rng.random() < 0.4 and allowed & closers) or allowed))
            position.advance(token)
            if token in self.eos:
                return self.backend.decode(tokens, skip_special_tokens=False)
            tokens.append(token)
        raise AssertionError("The grammar never ended.")
