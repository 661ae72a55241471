"""The models and servers that the tests of the event loop's side share.

A plugin, because fixtures that several conftest.py files imported would start their servers once for each folder.
"""

import pytest

from tests.api.models import save_random_model, save_scripted_model
from tests.api.serving import POOL, Client, serving_in_thread


@pytest.fixture(scope="session")
def random_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("random")


@pytest.fixture(scope="session")
def oracle(random_folder):
    """transformers' copy of the random model."""
    return save_random_model(random_folder)


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    save_scripted_model(folder)
    return folder


@pytest.fixture(scope="session")
def random_url(random_folder, oracle):
    with serving_in_thread(
        random_folder, served_model_name="org/tiny", chunked_prefill_size=32, request_memory_size=2**30
    ) as url:
        yield url


@pytest.fixture(scope="session")
def scripted_url(scripted_folder):
    with serving_in_thread(scripted_folder) as url:
        yield url


@pytest.fixture
async def tiny(random_url):
    """A client of the random model. Afterwards nothing may be left in the engine."""
    async with Client(random_url) as client:
        yield client
        await client.until_load(0)


@pytest.fixture
async def scripted(scripted_url):
    async with Client(scripted_url) as client:
        yield client
        await client.until_load(0)


@pytest.fixture
def gpt(scripted_url):
    """OpenAI's own client of the scripted model."""
    with pytest.importorskip("openai").OpenAI(base_url=f"{scripted_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def strict_url(scripted_folder):
    with serving_in_thread(scripted_folder, max_total_tokens=POOL, slow_client_timeout=0.2) as url:
        yield url


@pytest.fixture
async def strict(strict_url):
    """A client of a server with a small pool and little patience."""
    async with Client(strict_url) as client:
        yield client
        await client.until_load(0)
