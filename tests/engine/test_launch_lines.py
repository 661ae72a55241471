"""Command lines as people have them for SGLang, changed only in their paths and ports."""

import pytest

from tests.api.models import VOCAB_SIZE, save_tokenizer
from tests.api.serving import Client
from tests.command import address_of, process
from tests.tiny import save_tiny_model

FINE_TUNED_GEMMA = (
    "--model-path {0} --tokenizer-path {0} --port 0 --tokenizer-mode auto --dtype bfloat16 --served-model-name sglang "
    "--mem-fraction-static 0.5 --random-seed 0 --enable-torch-compile"
)


@pytest.fixture
def read_only_gemma(tmp_path):
    save_tiny_model(tmp_path, "gemma2", vocab_size=VOCAB_SIZE)
    save_tokenizer(tmp_path)
    tmp_path.chmod(0o555)
    yield tmp_path
    tmp_path.chmod(0o755)


async def test_a_compiled_gemma_from_a_folder_that_it_must_not_write_to(read_only_gemma):
    def contents():  # Permissions do not stop root.
        return {path: path.stat().st_mtime_ns for path in (read_only_gemma, *read_only_gemma.rglob("*"))}

    before, flags = contents(), FINE_TUNED_GEMMA.format(read_only_gemma).split()
    async with process("-m", "aserve", *flags) as child, Client(await address_of(child)) as client:
        assert await client.status("/health") == 200
        assert (await client.json("/server_info"))["plan"]["compile_size"]
        reply = await client.complete(model="sglang", prompt="Hello", max_tokens=30, ignore_eos=True)
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("sglang", 30)
    assert contents() == before
