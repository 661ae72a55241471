import pytest

from tests.tiny import save_tiny_model


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)
