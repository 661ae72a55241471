"""Text decoded token by token equals the text decoded at once."""

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from aserve.tokenization.detokenize import DetokenizeParams, IncrementalDetokenizer
from aserve.tokenization.tokenizer import Tokenizer
from tests.api.models import TOKENIZER, VOCAB_SIZE

BYTE_LEVEL = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=TOKENIZER))


def decode_in_steps(tokenizer, ids, **rules):
    decoder = IncrementalDetokenizer(tokenizer, DetokenizeParams(**rules))
    return "".join(map(decoder.step, ids)) + decoder.finish()


@given(st.lists(st.integers(0, VOCAB_SIZE - 1)), st.booleans())
def test_any_tokens_decode_in_steps_as_they_do_at_once(ids, skip):
    assert decode_in_steps(BYTE_LEVEL, ids, skip_special_tokens=skip) == TOKENIZER.decode(ids, skip_special_tokens=skip)


def test_a_sentencepiece_continuation_reads_as_the_joint_decoding():
    spellings = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "▁b"]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    ids = tokenizer.encode("a b  é😀\nb", False)
    assert decode_in_steps(tokenizer, ids[1:]) == " b  é😀\nb"
    assert tokenizer.token_bytes(vocabulary["<0xF0>"]) == b"\xf0"
